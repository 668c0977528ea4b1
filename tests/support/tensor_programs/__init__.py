"""Random tensor programs, as Python source with its inputs and what the caller does next."""

from tests.support.tensor_programs.drawing import FAMILIES, draw_program

__all__ = ["FAMILIES", "draw_program"]
