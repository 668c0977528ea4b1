"""Guards decide whether a later call may use a recorded graph.

`paths.py` names the values that a call reads, `boundary.py` says what must hold of them and what follows the graph,
and `entry.py` turns that into one Python function. `failures.py` says why that has refused a call.
"""
