"""How the calls of a compiled function are served: by a variant, by a new trace, or eagerly."""
