"""What an executor tells the planner about the kernels that it can run well."""

import attrs


@attrs.frozen
class Limits:
    nodes: int = 256  # primitives in one kernel
    inputs: int = 40  # tensors that one kernel reads
    outputs: int = 16
    parts: int = 8  # operands of one concatenation
    # A reduction over more elements than `longest_row`, with fewer rows than `fewest_rows`, has no consumer of its
    # input's size in its kernel. So it takes one sweep, which a renderer can split among threads.
    longest_row: int = 32768
    fewest_rows: int = 16
    # The longest row whose reductions may share a kernel with sums down the columns. None: any, even a symbolic one.
    crosswise_row: int | None = 0
    overwrites: bool = True  # whether a kernel can write an output over an input
