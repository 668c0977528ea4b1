"""Guards: when a recorded graph may stand in for a Python call, and the generated function that checks it."""
