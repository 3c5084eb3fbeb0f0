"""Finding the loss as PopTorch does: by the calls that computed it."""

import contextlib
import threading
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from mixprec._core.commits import afterwards
from mixprec._tools.executor.errors import ExecutorError
from mixprec._tools.executor.losses import LossFinder, could_be_loss, leaves_of

_LOSS_FUNCTIONS = frozenset(
    function
    for name, function in vars(functional).items()
    if not name.startswith("_") and (name.endswith("_loss") or "cross_entropy" in name)
) | {functional.kl_div}


class _Marks(threading.local):
    def __init__(self) -> None:
        self.losses: list[Tensor] | None = None


_marks = _Marks()


def mark_loss(loss: Tensor) -> Tensor:
    """Names a loss to the ``MarkedLoss`` that is watching this thread, if there is one."""
    if not torch.compiler.is_compiling() and _marks.losses is not None and loss.requires_grad:
        _marks.losses.append(loss)
    return loss


class _MarkStockLosses(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return mark_loss(result) if func in _LOSS_FUNCTIONS else result


class MarkedLoss(LossFinder):
    """The loss is the one result of torch's loss functions or ``mark_loss`` that feeds no other.

    Watching slows every torch call. So once the loss is seen among the outputs, later passes
    with the same kinds of argument take it from that place.
    """

    def __init__(self) -> None:
        # For each kind of call, the loss's index among the outputs, and the number of those.
        self._places: dict[object, tuple[int, int]] = {}

    def run(self, model: torch.nn.Module, args: Any, kwargs: Any) -> tuple[Any, Tensor]:
        kinds = model.training, *map(_kind_of, args), *((k, _kind_of(v)) for k, v in kwargs.items())
        if kinds in self._places:
            output = model(*args, **kwargs)
            leaves, (place, count) = leaves_of(output), self._places[kinds]
            if len(leaves) != count or not getattr(leaves[place], "requires_grad", False):
                del self._places[kinds]
                raise ExecutorError(f"the model has no loss at output {place}, where it had one")
            return output, _as_number(leaves[place])

        marked: list[Tensor] = []
        watching = contextlib.ExitStack()
        with afterwards(watching.close):
            watching.callback(setattr, _marks, "losses", _marks.losses)
            _marks.losses = marked
            watching.enter_context(_MarkStockLosses())
            watching.enter_context(torch.compiler.set_stance("force_eager"))
            output = model(*args, **kwargs)
        loss, leaves = _final_loss(marked), leaves_of(output)
        places = [place for place, leaf in enumerate(leaves) if leaf is loss]
        if places:
            self._places[kinds] = places[0], len(leaves)
        elif any(could_be_loss(x) and loss.grad_fn in _ancestors([x]) for x in leaves):
            warnings.warn(
                "forward returns a value computed from its loss, but only the loss itself is "
                "trained: to train that value, wrap it in identity_loss",
                stacklevel=2,
            )
        return output, _as_number(loss)


def _kind_of(argument: object) -> object:
    return argument if isinstance(argument, (bool, str)) else type(argument)


def _as_number(loss: Tensor) -> Tensor:
    return loss.sum() if loss.dim() else loss


def _final_loss(marked: list[Tensor]) -> Tensor:
    marked = list({id(loss): loss for loss in marked}.values())
    if len(marked) > 1:
        inner = _ancestors(marked)
        marked = [loss for loss in marked if loss.grad_fn not in inner]
    if not marked:
        raise ExecutorError(
            "the model has no loss: forward must call one of torch's losses or identity_loss, "
            "on values that require a gradient"
        )
    if len(marked) > 1:
        raise ExecutorError(
            f"the model has {len(marked)} independent losses: wrap their sum in identity_loss"
        )
    return marked[0]


def _ancestors(tensors: list[Tensor]) -> set[object]:
    """The autograd nodes that the tensors' own nodes depend on."""
    seen: set[object] = set()
    pending = [tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None]
    while pending:
        for node, _ in pending.pop().next_functions:
            if node is not None and node not in seen:
                seen.add(node)
                pending.append(node)
    return seen
