"""Python's protocols (attributes, items, operators, iteration, text), carried out so that each step is seen."""
