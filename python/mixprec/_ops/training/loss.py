"""Cross-entropy, on given logits or on those of a head that is run a few rows at a time."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mixprec import _C
from mixprec._ops.formulas import Function, evaluate
from mixprec._ops.training.tensors import dense, new_tensor
from mixprec._ops.training.wrappers import first_order, unlisted

_CHUNK_VALUES = 1 << 24
_LEAST_CHUNK_ROWS = 256  # Each chunk rounds the head's weight again.


class Target(NamedTuple):
    labels: Tensor
    ignore_index: int
    smoothing: float

    def run(
        self, logits: Tensor, weights: Tensor | None = None, gradient: Tensor | None = None
    ) -> Tensor:
        """Each row's loss."""
        losses = new_tensor(self.labels.shape, torch.float32)
        rows, labels = dense(logits).view(-1, logits.shape[-1]), dense(self.labels)
        _C.cross_entropy(
            rows,
            labels,
            self.ignore_index,
            self.smoothing,
            losses,
            weights,
            gradient,
            torch.get_num_threads(),
        )
        return losses

    def mean(self, total: Tensor) -> Tensor:
        """As in stock, it is NaN if every row is ignored, and its gradients are then 0."""
        count = (self.labels != self.ignore_index).sum()
        return torch.where(count > 0, total / count.clamp(min=1), torch.nan)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Target) -> Tensor:
        ctx.options = target[1:]
        ctx.save_for_backward(logits, target.labels)
        return target.run(logits)

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> Any:
        logits, labels = ctx.saved_tensors
        result = new_tensor(logits.shape, logits.dtype)
        Target(labels, *ctx.options).run(logits, dense(gradient), result)
        return result, None


@unlisted
def cross_entropy(
    logits: Tensor, target: tuple[Any, ...], reduction: str, *, dtype: torch.dtype
) -> Tensor:
    """The classes are the last dimension of the logits, and there is a label for each row."""
    own = Target(*target)
    losses = _CrossEntropy.apply(logits, own)
    total = losses if reduction == "none" else losses.sum()
    return (own.mean(total) if reduction == "mean" else total).to(dtype)


class Head(NamedTuple):
    logits_of: Callable[..., Tensor]  # (rows, *operands)
    classes: int
    keeps_logits: bool  # for its backward pass


class _HeadLoss(torch.autograd.Function):
    """The gradients of a sum are known up to a factor, so it takes them as it goes."""

    @staticmethod
    def forward(
        ctx: Any, head: Head, target: Target, trains: bool, input: Tensor, *operands: Any
    ) -> Tensor:
        wanted = [at for at, x in enumerate(ctx.needs_input_grad[3:]) if x and trains]
        rows = input.reshape(-1, input.shape[-1])
        count = -(-len(rows) // max(_LEAST_CHUNK_ROWS, _CHUNK_VALUES // head.classes))
        losses, found = [], {at: [] for at in wanted}  # type: ignore[var-annotated]
        for chunk, labels in zip(
            rows.tensor_split(count), target.labels.tensor_split(count), strict=True
        ):
            loss, gradients = _run_chunk(
                head, target._replace(labels=labels), [chunk, *operands], wanted
            )
            losses.append(loss)
            for at, parts in found.items():
                if at and parts:
                    parts[0] = parts[0].float().add_(gradients.pop(0))
                else:
                    parts.append(gradients.pop(0))
        if 0 in found:
            found[0] = [torch.cat(found[0]).view(input.shape)]
        ctx.save_for_backward(*(parts[0] for parts in found.values()))
        ctx.wanted, ctx.dtypes = wanted, [(input, *operands)[at].dtype for at in wanted]
        return torch.cat(losses).sum()

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> Any:
        found: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        for at, unit, dtype in zip(ctx.wanted, ctx.saved_tensors, ctx.dtypes, strict=True):
            found[3 + at] = evaluate(
                torch.empty_like(unit, dtype=dtype), unit, gradient, Function.MULTIPLY
            )
        return tuple(found)


def _run_chunk(
    head: Head, target: Target, operands: list[Any], wanted: list[int]
) -> tuple[Tensor, list[Tensor]]:
    if not wanted:
        return target.run(head.logits_of(*operands)), []
    # The user's hooks must not see this inner graph, neither those on tensors nor on saved ones.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
        operands[0] = operands[0].detach().requires_grad_(0 in wanted)
        own = [x.view_as(x) if at in wanted else x for at, x in enumerate(operands)]
        logits = head.logits_of(*own)
    values = logits.detach().contiguous()
    gradient = torch.empty_like(values) if head.keeps_logits else values
    losses = target.run(values, None, gradient)
    return losses, list(torch.autograd.grad(logits, [own[at] for at in wanted], gradient))


@unlisted
def head_loss(
    input: Tensor,
    operands: tuple[Any, ...],
    target: tuple[Any, ...],
    reduction: str,
    head: Head,
    dtype: torch.dtype,
    shifts: Sequence[Tensor] = (),
) -> Tensor:
    """Each of ``shifts`` has a number for each row of logits, which changes no loss."""
    own = Target(*target)
    total = _HeadLoss.apply(head, own, torch.is_grad_enabled(), input, *operands)
    for shift in shifts:  # So that it gets a gradient, and a NaN in it shows.
        total = total + (0 * shift.flatten().where(own.labels != own.ignore_index, 0)).sum()
    return (own.mean(total) if reduction == "mean" else total).to(dtype)
