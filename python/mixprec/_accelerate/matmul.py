"""Replacements for the kernels of ``mm``, ``addmm``, ``bmm`` and their relatives."""

import functools
from typing import Any

import torch
from torch import Tensor, get_num_threads

from mixprec._C import matmul
from mixprec._core.numerics import BF16, DTYPES, FP16
from mixprec._core.state import Kernel, thread
from mixprec._ops.grouped import grouped_mm
from mixprec._ops.mm_family import MM_FAMILY, Signature, Terms, decode
from mixprec._ops.recycling import recycled
from mixprec._torch.dispatcher import ADDMM_ACTIVATION, GROUPED_MM
from mixprec._torch.tensors import is_lazy

_FORMATS = {dtype: index for index, dtype in enumerate(DTYPES)}
# float32 operands come here only to be rounded.
_FORMATS[torch.float32] = _FORMATS[torch.bfloat16]
# We apply alpha and beta in float32. These bounds are a judgement: about half of its exponent
# range, which is far from overflow and beyond what a model uses.
_SMALLEST_FACTOR, _LARGEST_FACTOR = 2.0**-60, 2.0**60


def _is_moderate(factor: Any) -> bool:
    return type(factor) in (int, float) and _SMALLEST_FACTOR < abs(factor) < _LARGEST_FACTOR


def _multiply(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, alpha: float) -> Tensor:
    # The kernels read a matrix whose rows or columns are contiguous.
    a = a if 1 in a.stride()[-2:] else a.contiguous()
    b = b if 1 in b.stride()[-2:] else b.contiguous()
    format, exact = _FORMATS[a.dtype], thread.state.exact_in_backward
    matmul(a, b, format, bias, out, alpha, exact, get_num_threads())
    return out


def _of_matrices(terms: Terms, into: Tensor | None, beta: float = 1, alpha: float = 1) -> Tensor:
    addend, a, b, shape, is_bias = terms
    if addend is None or beta == 0:  # The addend is then not read, so it may hold NaN.
        bias = None
    elif beta == 1 and is_bias:
        bias = addend.contiguous()
    else:
        product = _multiply(a, b, None, a.new_empty(shape, dtype=torch.float32), alpha)
        return product.add_(addend, alpha=beta).to(a.dtype)
    out = into if into is not None and into.shape == shape else recycled(a.new_empty(shape))
    return _multiply(a, b, bias, out, alpha)


def _with_vector(terms: Terms, **factors: float) -> Tensor | None:
    """Computed as one row times a matrix."""
    addend, a, b, shape, is_bias = terms
    # Forward-mode gradients bring zero tensors, which reach `dot` without memory.
    if is_lazy(a) or is_lazy(b):
        return None
    row, matrix = (a, b.unsqueeze(1)) if a.dim() == 1 else (b, a.t())
    as_matrices = Terms(addend, row.unsqueeze(0), matrix, (1, matrix.shape[1]), is_bias)
    return _of_matrices(as_matrices, None, **factors).resize_(shape)


def _compute(
    signature: Signature, *operands: Tensor, into: Tensor | None = None, **factors: Any
) -> Tensor | None:
    """``into`` offers memory for the result, which need not be used.

    ``factors`` has ``alpha`` and ``beta`` only where they differ from their default of 1.
    """
    dtype = operands[0].dtype
    if operands[1].dtype is not dtype or operands[-1].dtype is not dtype:
        return None
    for name, factor in factors.items():
        if not _is_moderate(factor) and (name, factor) != ("beta", 0):
            return None
    terms = decode(signature, operands)
    if terms is None or 0 in terms.shape or terms.a.numel() == 0:
        return None
    if signature.dims[1] == 1:
        return _with_vector(terms, **factors)
    return _of_matrices(terms, into, **factors)


def _addmm_activation(*operands: Tensor, use_gelu: bool = False, **options: Any) -> Tensor | None:
    result = _compute(MM_FAMILY["addmm"], *operands, **options)
    if result is None:
        return None
    return torch.ops.aten.gelu_(result) if use_gelu else result.relu_()


def _grouped_mm(a: Tensor, b: Tensor, offs: Any = None, *rest: Any) -> Tensor | None:
    """Its weight's gradient has another form, for which stock calls `mm` on each group."""
    if b.dtype is not a.dtype or any(x is not None for x in rest):
        return None
    return grouped_mm(a, b, offs, FP16 if a.dtype is torch.float16 else BF16, a.dtype)


def _may_overlap_itself(tensor: Tensor) -> bool:
    return not tensor.is_contiguous() and 0 in tensor.stride()


def _with_out(kernel: Kernel, *operands: Tensor, out: Tensor, **options: Any) -> Tensor | None:
    if out.dtype is not operands[0].dtype or _may_overlap_itself(out):
        return None
    storage = out.untyped_storage().data_ptr()
    if out.is_contiguous() and all(x.untyped_storage().data_ptr() != storage for x in operands):
        options["into"] = out
    result = kernel(*operands, **options)
    if result is None or result is out:
        return result
    if out.numel() == 0:
        out.resize_(result.shape)
    # Stock warns as it resizes a tensor that has elements.
    return out.copy_(result) if out.shape == result.shape else None


def _in_place(kernel: Kernel, addend: Tensor, *operands: Tensor, **options: Any) -> Tensor | None:
    result = None if _may_overlap_itself(addend) else kernel(addend, *operands, **options)
    return addend.copy_(result) if result is not None and result.shape == addend.shape else None


def _all_forms(name: str, kernel: Kernel, in_place: bool) -> dict[str, Kernel]:
    forms: dict[str, Kernel] = {name: kernel, f"{name}.out": functools.partial(_with_out, kernel)}
    if in_place:
        forms[f"{name}_"] = functools.partial(_in_place, kernel)
    return forms


def _kernels_for(*names: str) -> dict[str, Kernel]:
    kernels: dict[str, Kernel] = {}
    for name in names:
        signature = MM_FAMILY[name]
        kernels |= _all_forms(name, functools.partial(_compute, signature), signature.has_addend)
    return kernels


MATRIX_KERNELS = _kernels_for(*(name for name, each in MM_FAMILY.items() if 1 not in each.dims))
MATRIX_KERNELS |= _all_forms(ADDMM_ACTIVATION, _addmm_activation, in_place=False)
MATRIX_KERNELS[GROUPED_MM] = _grouped_mm
# Stock builds mv from addmv, and the out forms of dot and vdot from the plain ones.
VECTOR_KERNELS = _kernels_for("addmv")
VECTOR_KERNELS |= dict.fromkeys(("dot", "vdot"), functools.partial(_compute, MM_FAMILY["dot"]))
