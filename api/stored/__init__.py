"""Taking compiled code to another process: through a saved file, or through the disk cache.

Guards hold classes, functions and namespaces by identity, which means nothing elsewhere. So each such object is stored
as a *reference*: a route by which another process finds its own object, and a *fingerprint* that this must match.
What has no route or no fingerprint raises `Unstorable`, and its variant is left out.

From the top down:

    file.py           the saved file: its header, its checksum, and the environment that it is valid in
    dispatchers.py    the variants of a whole function: its own, its segments' and its child modules'
    variants.py       one variant: its guards, its program and its recording
    programs.py       a linked program, and the cache of those
    surroundings.py   what can't change within a process, such as its GPUs, and so has no guard
    packing.py        pickling with references, and with Sferic's closures and generated code by value
    references.py     the routes, and following them
    fingerprints.py   what must be equal of two processes' objects for one to stand for the other
"""
