"""The frontends turn a program into a graph.

`bytecode/` interprets Python, `fx/` runs FX graphs through that interpreter, and `builder.py` is for graphs written by
hand. The first two record ops with `recording/`, and say with `guards/` which later calls the graph serves.
"""
