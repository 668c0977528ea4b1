"""What the Triton and CuPy executors share: all but the spelling of a kernel, and the calls into their libraries."""
