"""Checks a convolution's arguments, and works out its sizes and memory format."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

Steps = int | Sequence[int]

MAX_STEP = 1 << 30  # of a stride, padding or dilation


class ConvGeometry(NamedTuple):
    channels_last: int
    transposed: int
    groups: int
    input_size: Sequence[int]
    output_size: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]  # before the image; the output's size implies the rest
    dilation: Sequence[int]

    def kernel_options(self) -> tuple[Sequence[int], Sequence[int], Sequence[int], int, bool]:
        """As the extension takes it. It reads the sizes from the tensors."""
        return self.stride, self.padding, self.dilation, self.groups, bool(self.channels_last)

    def flatten(self) -> tuple[int, ...]:
        """As the list of integers that an operator can take."""
        sizes = (*self.input_size, *self.output_size, *self.stride, *self.padding, *self.dilation)
        return (self.channels_last, self.transposed, self.groups, *sizes)

    @staticmethod
    def unflatten(values: Sequence[int]) -> "ConvGeometry":
        axes = (len(values) - 3) // 5
        parts = [values[start : start + axes] for start in range(3, len(values), axes)]
        return ConvGeometry(values[0], values[1], values[2], *parts)


def is_channels_last(tensor: Tensor) -> bool:
    """Whether stock's convolution would take it for channels last. It need not be dense."""
    sizes, strides = tensor.shape, tensor.stride()
    if len(sizes) < 4 or strides[1] == 0:
        return False
    # Each axis must step over all of the one inside it.
    covered = strides[1] * sizes[1]
    for axis in range(len(sizes) - 1, 1, -1):
        if strides[axis] < covered:
            return False
        covered = strides[axis] * sizes[axis]
    # Images of one value could be either, and count as channels first.
    return strides[0] >= covered and covered != strides[1] and tensor.numel() != 0


def _per_axis(name: str, value: Steps, axes: int, least: int) -> tuple[int, ...]:
    if type(value) is tuple and len(value) == axes:
        for item in value:
            if type(item) is not int or not least <= item <= MAX_STEP:
                break
        else:
            return value
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    if len(values) not in (1, axes):
        raise RuntimeError(f"{name} must be one integer or {axes} of them, got {value}")
    result = []
    for item in values:
        if not hasattr(item, "__index__"):
            raise TypeError(f"{name} must hold integers, got {value!r}")
        if not least <= item.__index__() <= MAX_STEP:
            raise RuntimeError(f"{name} must be from {least} to {MAX_STEP}, got {value}")
        result.append(item.__index__())
    return tuple(result) * (axes // len(result))


def _check_channels(input: Tensor, weight: Tensor, groups: int, transposed: bool) -> None:
    shape = tuple(weight.shape)
    if groups < 1:
        raise RuntimeError(f"groups must be positive, got {groups}")
    if shape[0] < groups or shape[0] % groups != 0:
        raise RuntimeError(
            f"weight of shape {shape} must have a positive multiple of groups={groups}"
            " at dimension 0"
        )
    if 0 in shape[2:]:
        raise RuntimeError(f"weight of shape {shape} has an empty kernel")
    channels = shape[0] if transposed else shape[1] * groups
    if input.shape[1] != channels:
        raise RuntimeError(
            f"with groups={groups} and weight of shape {shape}, input must have {channels}"
            f" channels, but its shape {tuple(input.shape)} has {input.shape[1]}"
        )
    if input.shape[0] != 0 and any(size == 0 for size in input.shape[2:]):
        raise RuntimeError(f"input of shape {tuple(input.shape)} has an empty image")


def _is_same(padding: str, transposed: bool) -> bool:
    if transposed or padding not in ("same", "valid"):
        words = "" if transposed else "'same', 'valid' or "
        raise RuntimeError(f"padding must be {words}integers, got {padding!r}")
    return padding == "same"


def conv_geometry(
    input: Tensor,
    weight: Tensor,
    stride: Steps,
    padding: Steps | str,
    dilation: Steps,
    groups: int,
    transposed: bool,
    output_padding: Steps,
) -> ConvGeometry:
    """``input`` has a batch dimension, and as many dimensions as ``weight``."""
    _check_channels(input, weight, groups, transposed)
    axes = weight.dim() - 2
    sizes = tuple(input.shape[2:])
    strides = _per_axis("stride", stride, axes, 1)
    dilations = _per_axis("dilation", dilation, axes, 1)
    reach = [step * (size - 1) + 1 for step, size in zip(dilations, weight.shape[2:], strict=True)]
    if not isinstance(padding, str):
        total = [2 * side for side in _per_axis("padding", padding, axes, 0)]
    elif _is_same(padding, transposed) and any(step != 1 for step in strides):
        raise RuntimeError("padding='same' is not supported for strided convolutions")
    else:
        total = [size - 1 if padding == "same" else 0 for size in reach]

    if transposed:
        extra = _per_axis("output_padding", output_padding, axes, 0)
        if any(extra[i] >= max(strides[i], dilations[i]) for i in range(axes)):
            raise RuntimeError(
                f"output_padding {extra} must be smaller than either stride {strides}"
                f" or dilation {dilations}"
            )
        out = [(sizes[i] - 1) * strides[i] + reach[i] - total[i] + extra[i] for i in range(axes)]
        if any(size < 1 for size in out):
            raise RuntimeError(
                f"input of size {sizes} and padding {padding} give an output of size {tuple(out)},"
                " which is too small"
            )
    else:
        padded = [sizes[i] + total[i] for i in range(axes)]
        if any(padded[i] < reach[i] for i in range(axes)):
            raise RuntimeError(
                f"kernel size {tuple(reach)}, with its dilation, can't be greater than the padded"
                f" input size {tuple(padded)}"
            )
        out = [(padded[i] - reach[i]) // strides[i] + 1 for i in range(axes)]

    # As in stock, either operand can ask for channels last.
    last = is_channels_last(input) or is_channels_last(weight)
    before = [both // 2 for both in total]
    return ConvGeometry(int(last), int(transposed), groups, sizes, out, strides, before, dilations)


def conv_options(
    axes: int,
    stride: Steps,
    padding: Steps | str,
    dilation: Steps,
    groups: int,
    transposed: bool,
    output_padding: Steps,
) -> tuple[int, ...]:
    """The arguments of `conv_geometry` that are not tensors, as integers."""
    same = isinstance(padding, str) and _is_same(padding, transposed)
    return (
        int(same),
        int(transposed),
        int(groups),
        *_per_axis("stride", stride, axes, 1),
        *_per_axis("padding", 0 if isinstance(padding, str) else padding, axes, 0),
        *_per_axis("dilation", dilation, axes, 1),
        *_per_axis("output_padding", output_padding, axes, 0),
    )


def geometry_for_options(input: Tensor, weight: Tensor, options: Sequence[int]) -> ConvGeometry:
    same, transposed, groups, *steps = options
    axes = len(steps) // 4
    stride, padding, dilation, extra = (steps[i * axes : (i + 1) * axes] for i in range(4))
    sides = "same" if same else padding
    return conv_geometry(input, weight, stride, sides, dilation, groups, bool(transposed), extra)
