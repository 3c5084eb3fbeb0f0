"""Summing gradients in at least fp32: over micro-batches, and over ranks in one collective."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from mixprec._optim.masters import cast_gradient_to_fp32, is_dense
from mixprec._optim.optimizer import parameters_of, takes_fp32_gradient
from mixprec._tools.ranks import Ranks

_ALIGNMENT = 16  # Values, so that each fp32 gradient starts a cache line.


def trainable_parameters(optimizer: Optimizer, modules: Iterable[Module]) -> list[Tensor]:
    """The optimizer's and the model's: a step hook may clip the others, or update them itself."""
    found = {id(p): p for p in parameters_of(optimizer)}
    found |= {id(p): p for module in modules for p in module._parameters.values() if p is not None}
    return [parameter for parameter in found.values() if parameter.requires_grad]


def clear(parameters: list[Tensor], optimizer: Optimizer) -> None:
    optimizer.zero_grad(set_to_none=True)
    for parameter in parameters:
        parameter.grad = None


def upcast(parameters: list[Tensor]) -> None:
    for parameter in parameters:
        if parameter.grad is not None and not parameter.grad.is_sparse:
            cast_gradient_to_fp32(parameter)


def downcast(parameters: list[Tensor], optimizer: Optimizer) -> None:
    for parameter in parameters:
        if parameter.grad is not None and not takes_fp32_gradient(optimizer, parameter):
            parameter.grad.data = parameter.grad.data.to(parameter.dtype)


class GradientSum:
    """One reused buffer for all gradients, then a flag for each that exists, then the caller's."""

    def __init__(self) -> None:
        self._layout: object = None
        self._message = torch.empty(0)
        self._views: list[Tensor] = []

    def all_reduce(self, parameters: list[Tensor], flags: list[bool], ranks: Ranks) -> list[bool]:
        """Sums the ranks' gradients, and says which flags any rank has raised.

        A parameter that no rank has used keeps no gradient, so the optimizer skips it.
        """
        self._prepare(parameters, len(flags))
        gradients = [parameter.grad for parameter in parameters]
        sparse = [gradient is not None and gradient.is_sparse for gradient in gradients]
        dense = [gradient is not None and not gradient.is_sparse for gradient in gradients]
        for view, gradient, is_dense_here in zip(self._views, gradients, dense, strict=True):
            if gradient is not None and is_dense_here:
                view.copy_(gradient)
            else:
                view.zero_()
        marks = [*dense, any(sparse), *flags]
        tail = self._message[-len(marks) :]
        tail.copy_(torch.tensor(marks))
        ranks.all_reduce(self._message)
        marks = tail.bool().tolist()

        for parameter, view, used in zip(parameters, self._views, marks, strict=False):
            parameter.grad = None
            if used:
                _set_gradient(parameter, view)
        if marks[len(parameters)]:
            own = {
                i: _indices_and_values(g)
                for i, g in enumerate(gradients)
                if g is not None and sparse[i]
            }
            for share in ranks.all_gather(own):
                for index, parts in share.items():
                    _add_sparse(parameters[index], *parts)
        return marks[len(parameters) + 1 :]

    def _prepare(self, parameters: list[Tensor], flags: int) -> None:
        layout = [(p.shape, p.stride(), p.dtype) for p in parameters], flags
        if layout == self._layout:
            return
        wide = any(p.dtype in (torch.float64, torch.complex128) for p in parameters)
        sizes = [p.numel() * (1 + p.is_complex()) for p in parameters]
        padded = [size + -size % _ALIGNMENT for size in sizes]
        self._layout = layout
        self._message = torch.zeros(
            sum(padded) + len(parameters) + 1 + flags,
            dtype=torch.float64 if wide else torch.float32,
        )
        self._views, start = [], 0
        for parameter, size, room in zip(parameters, sizes, padded, strict=True):
            flat = self._message[start : start + size]
            if parameter.is_complex():
                flat = torch.view_as_complex(flat.view(-1, 2))
            if is_dense(parameter):  # Optimizers are fastest in the parameter's own layout.
                self._views.append(flat.as_strided(parameter.shape, parameter.stride()))
            else:
                self._views.append(flat.view(parameter.shape))
            start += room


def _set_gradient(parameter: Tensor, total: Tensor) -> None:
    dtype = torch.promote_types(parameter.dtype, torch.float32)
    # Assigning to .grad itself would demand the parameter's dtype.
    accepted = getattr(parameter, "grad_dtype", None) or parameter.dtype
    parameter.grad = torch.empty((), dtype=accepted).expand(parameter.shape)
    parameter.grad.data = total.to(dtype)


def _indices_and_values(gradient: Tensor) -> tuple[Tensor, Tensor]:
    gradient = gradient.coalesce()
    return gradient.indices(), gradient.values()


def _add_sparse(parameter: Tensor, indices: Tensor, values: Tensor) -> None:
    part = torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)
    if parameter.grad is None:
        parameter.grad = part
    else:
        parameter.grad.add_(part)
