"""The scales of a published weight: finding them beside it, and checking them."""

import re

import torch
from torch import Tensor

from mixprec._hf.pretrained.files import FileTensor
from mixprec._hf.pretrained.schemes import Declared
from mixprec._ops.frozen import DYNAMIC, SIGNED, STATIC, UNROUNDED, Scheme

# Despite its name, weight_scale_inv multiplies the codes too.
WEIGHT_SCALES = ("weight_scale", "weight_scale_inv", "scale", "qscale_weight")
INPUT_SCALES = ("input_scale", "activation_scale", "qscale_act")


class Companions:
    """Takes the tensors that go with a weight out of those that are unused."""

    def __init__(self, unused: dict[str, FileTensor]) -> None:
        self._unused = unused
        self._all = dict(unused)  # A stored weight may be split into several.

    def take(self, weight: FileTensor, *names: str) -> FileTensor | None:
        if (found := self.find(weight, *names)) is not None:
            self._unused.pop(found.key, None)
        return found

    def take_awq_divisors(self, weight: FileTensor) -> FileTensor | None:
        """AWQ scales up the columns after a GELU, and has the activation divide by those scales."""
        block = weight.key.rsplit(".", 2)[0]
        found = (self._unused.get(f"{block}.{name}.scales") for name in ("act", "gelu_impl"))
        fitting = (x for x in found if x is not None and x.shape == weight.shape[1:])
        return self._unused.pop(x.key) if (x := next(fitting, None)) else None

    def find(self, weight: FileTensor, *names: str) -> FileTensor | None:
        path, _, own = weight.key.rpartition(".")
        keys = [f"{path}.{name}" for name in names]
        if own != "weight":  # Stacked experts, such as down_proj beside down_proj_scale_inv.
            short = *names, *(name.removeprefix("weight_") for name in names)
            stacked = [f"{weight.key}{joint}{name}" for name in short for joint in "_."]
            keys = stacked + keys if "weight" in own else stacked
        if re.search(r"\.shard_\d+$", path):  # The shards of a table share its scale.
            keys += [f"{path.rpartition('.')[0]}.{name}" for name in names]
        return next((self._all[key] for key in keys if key in self._all), None)


def read_scale(scale: FileTensor) -> Tensor:
    """In its own dtype, or in float32 if that is neither bfloat16 nor float16."""
    if not scale.dtype.is_floating_point and scale.dtype != torch.uint8:
        raise scale.error(f"is {scale.dtype}, but a scale must be floating-point, or E8M0 as uint8")
    values = scale.read()
    values = values.view(torch.float8_e8m0fnu) if values.dtype == torch.uint8 else values
    values = values if values.itemsize == 2 else values.float()
    if not values.isfinite().all():
        raise scale.error("holds a scale that is not finite")
    return values


def read_positive_scale(scale: FileTensor) -> Tensor:
    if ((values := read_scale(scale)) < 0).any():
        raise scale.error("holds a scale that is negative")
    return values.float()


def matrix_scales(
    scale: FileTensor, values: Tensor, shape: tuple[int, ...], transposed: bool, declared: Declared
) -> tuple[Tensor, tuple[int, int]]:
    """One for each row, or for each block with the sides that follow."""
    rows = shape[transposed]
    allowed: list[tuple[int, ...]] = []
    if "tensor" in declared.strategies:
        allowed += [(), (1,), (1, 1)]
    if "channel" in declared.strategies and not transposed:
        allowed += [(rows, 1), (rows,)]
    if values.shape in allowed:
        return values.flatten().expand(rows).contiguous(), (0, 0)
    if "block" in declared.strategies and len(shape) == 2 and not transposed:
        down, across = (-(-n // step) for n, step in zip(shape, declared.block, strict=True))
        if values.shape in ((down, across), (down, 1, across, 1)):  # The second is ModelOpt's.
            return values.view(down, across), declared.block
    blocks = " of {} x {}".format(*declared.block) if any(declared.block) else ""
    raise scale.error(
        f"has shape {list(scale.shape)}, which is not one scale for each"
        f" {' or '.join(declared.strategies)}{blocks} of a weight of shape {list(shape)}"
    )


def input_scheme(weight: FileTensor, declared: Declared, companions: Companions) -> Scheme:
    if declared.inputs is None:
        return Scheme(UNROUNDED)
    scale = None if declared.inputs == "dynamic" else companions.take(weight, *INPUT_SCALES)
    if scale is None:
        if declared.inputs == "static":
            raise weight.error("has static inputs, but its input_scale is missing")
        companions.take(weight, "input_scale_ub")  # fbgemm's cap on a row, which we do not clip
        return Scheme(DYNAMIC)
    value, zero_point = read_positive_scale(scale), companions.take(weight, "input_zero_point")
    if len(weight.shape) == 3 and value.numel() == weight.shape[0] > 1:  # Each expert has its own.
        return Scheme(DYNAMIC)
    if value.numel() != 1 or value == 0:
        raise scale.error("must be one positive number")
    if not declared.asymmetric_inputs:
        check_zero(zero_point)
        return Scheme(STATIC, float(value), SIGNED)
    if zero_point is None:
        raise weight.error("has asymmetric inputs, but its input_zero_point is missing")
    if zero_point.dtype != torch.int8 or (code := zero_point.read()).numel() != 1:
        raise zero_point.error("must be one int8 value")
    return Scheme(STATIC, float(value), int(code) + 128)


def check_zero(zero_point: FileTensor | None) -> None:
    if zero_point is not None and zero_point.read().float().any():
        raise zero_point.error("is not zero, although the scheme is symmetric")
