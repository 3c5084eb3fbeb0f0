"""How a frozen layer rounds its input, and how its weight is scaled."""

from typing import NamedTuple

UNROUNDED = 0  # the input keeps its dtype
# These two give an image one scale. In int8, where that is too coarse, they round patches as rows.
DYNAMIC = 1  # one scale for each row
GROUPED = 2  # in int8, one scale for each 32 values of a row; otherwise as DYNAMIC
STATIC = 3  # the given scale

SIGNED = -1


class Scheme(NamedTuple):
    """The input is rounded to int8 beside int8 weights, and to the weights' format otherwise."""

    activations: int
    input_scale: float = 1.0
    # STATIC int8: codes are -128 to 127 if SIGNED, or else 0 to 255 with this one for zero.
    zero_point: int = SIGNED
    # Of a Linear's weight, with one scale for each block. Zeros mean one for each output channel.
    block_rows: int = 0
    block_cols: int = 0
