"""``mm``, ``addmm``, ``bmm`` and their relatives, on the extension's product."""

from typing import Any

import torch
from torch import Tensor, get_num_threads

from mixprec._C import matmul
from mixprec._core.numerics import DTYPES
from mixprec._core.state import Kernel, thread
from mixprec._torch.tensors import is_lazy

_FORMATS = {dtype: index for index, dtype in enumerate(DTYPES)}
# float32 operands come here only to be rounded.
_FORMATS[torch.float32] = _FORMATS[torch.bfloat16]
_ORDINARY_FACTORS = (2.0**-60, 2.0**60)


def _readable(matrices: Tensor) -> Tensor:
    return matrices if 1 in matrices.stride()[-2:] else matrices.contiguous()


def _multiply(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, alpha: float = 1.0) -> Tensor:
    format = _FORMATS[a.dtype]
    left, right = (_readable(a), format, 1.0), (_readable(b), format, 1.0)
    exact = thread.state.exact_in_backward
    matmul(left, right, bias, out, alpha, exact, get_num_threads())
    return out


def _result_shape(a: Tensor, b: Tensor, dims: int) -> tuple[int, ...] | None:
    """None unless these are matrices, or batches of them, that we multiply."""
    left, right = a.shape, b.shape
    if b.dtype is not a.dtype or len(left) != dims or len(right) != dims or 0 in left or 0 in right:
        return None
    if left[-1] != right[-2] or (dims == 3 and left[0] != right[0]):
        return None
    return (left[0], right[1]) if dims == 2 else (left[0], left[1], right[2])


def _broadcasts(addend: Tensor, shape: tuple[int, ...]) -> bool:
    pairs = zip(reversed(addend.shape), reversed(shape), strict=False)
    return addend.dim() <= len(shape) and all(own in (1, full) for own, full in pairs)


def _is_ordinary(factor: Any) -> bool:
    return type(factor) in (int, float) and (
        _ORDINARY_FACTORS[0] < abs(factor) < _ORDINARY_FACTORS[1]
    )


def _product(dims: int) -> Kernel:
    def route(a: Tensor, b: Tensor, into: Tensor | None = None) -> Tensor | None:
        shape = _result_shape(a, b, dims)
        if shape is None:
            return None
        return _multiply(a, b, None, _room(a, shape, into))

    return route


def _sum_with_product(dims: int) -> Kernel:
    def route(
        addend: Tensor,
        a: Tensor,
        b: Tensor,
        beta: Any = 1,
        alpha: Any = 1,
        into: Tensor | None = None,
    ) -> Tensor | None:
        shape = _result_shape(a, b, dims)
        if shape is None or addend.dtype is not a.dtype or not _is_ordinary(alpha):
            return None
        if beta == 1 and addend.shape == shape[-1:]:
            return _multiply(a, b, addend.contiguous(), _room(a, shape, into), alpha)
        if not _broadcasts(addend, shape) or not (beta == 0 or _is_ordinary(beta)):
            return None
        if beta == 0:  # The addend is not read, so it may hold NaN.
            return _multiply(a, b, None, _room(a, shape, into), alpha)
        wide = _multiply(a, b, None, a.new_empty(shape, dtype=torch.float32), alpha)
        return wide.add_(addend, alpha=beta).to(a.dtype)

    return route


def _room(like: Tensor, shape: tuple[int, ...], offered: Tensor | None) -> Tensor:
    return offered if offered is not None and offered.shape == shape else like.new_empty(shape)


mm, bmm = _product(2), _product(3)
addmm, baddbmm = _sum_with_product(2), _sum_with_product(3)


def addbmm(addend: Tensor, a: Tensor, b: Tensor, **options: Any) -> Tensor | None:
    if _result_shape(a, b, 3) is None:
        return None
    return addmm(addend, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **options)


def addmv(addend: Tensor, matrix: Tensor, vector: Tensor, **options: Any) -> Tensor | None:
    if matrix.dim() != 2 or vector.dim() != 1 or addend.dim() > 1:
        return None
    row = addmm(addend, vector.unsqueeze(0), matrix.t(), **options)
    return None if row is None else row.squeeze_(0)


def dot(a: Tensor, b: Tensor) -> Tensor | None:
    # Forward-mode gradients bring zero tensors, which reach only this kernel without memory.
    if a.dim() != 1 or b.dim() != 1 or is_lazy(a) or is_lazy(b):
        return None
    result = mm(a.unsqueeze(0), b.unsqueeze(1))
    return None if result is None else result.resize_(())


def addmm_activation(*operands: Tensor, use_gelu: bool = False, **options: Any) -> Tensor | None:
    result = addmm(*operands, **options)
    if result is None:
        return None
    return torch.ops.aten.gelu_(result) if use_gelu else result.relu_()


def _may_overlap_itself(tensor: Tensor) -> bool:
    return not tensor.is_contiguous() and 0 in tensor.stride()


def _with_out(route: Kernel) -> Kernel:
    def out_route(*operands: Tensor, out: Tensor, **options: Any) -> Tensor | None:
        if out.dtype is not operands[0].dtype or _may_overlap_itself(out):
            return None
        storage = out.untyped_storage().data_ptr()
        if out.is_contiguous() and all(x.untyped_storage().data_ptr() != storage for x in operands):
            options["into"] = out
        result = route(*operands, **options)
        if result is None or result is out:
            return result
        if out.numel() == 0:
            out.resize_(result.shape)
        # Stock warns as it resizes a tensor that has elements.
        return out.copy_(result) if out.shape == result.shape else None

    return out_route


def _in_place(route: Kernel) -> Kernel:
    def in_place_route(addend: Tensor, *operands: Tensor, **options: Any) -> Tensor | None:
        result = None if _may_overlap_itself(addend) else route(addend, *operands, **options)
        return addend.copy_(result) if result is not None and result.shape == addend.shape else None

    return in_place_route


_SUMS: dict[str, Kernel] = {"addmm": addmm, "baddbmm": baddbmm}
_SUMS.update(addbmm=addbmm, addmv=addmv)
_WITH_OUT = {
    "mm": mm,
    "bmm": bmm,
    "_addmm_activation": addmm_activation,
    **_SUMS,
}

# Stock builds mv from addmv, and the out forms of dot and vdot from the plain ones.
KERNELS: dict[str, Kernel] = {
    "dot": dot,
    "vdot": dot,
    **_WITH_OUT,
    **{f"{name}.out": _with_out(route) for name, route in _WITH_OUT.items()},
    **{f"{name}_": _in_place(route) for name, route in _SUMS.items()},
}
