"""How a frozen layer rounds its input, and how its weight is scaled."""

from typing import NamedTuple

# The values of `activations=`. Checkpoints and saved graphs hold these integers.
UNROUNDED = 0  # None: the input keeps its dtype
PER_ROW = 1  # "per_row": one scale for each row
DYNAMIC = 2  # "dynamic": PER_ROW, but int8 gets a finer scale and 16 bits for a row's outliers
STATIC = 3  # "static": the given scale
# In a convolution, PER_ROW and DYNAMIC give each image one scale. Where that is too coarse for
# int8, they scale its patches as a Linear's rows.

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
