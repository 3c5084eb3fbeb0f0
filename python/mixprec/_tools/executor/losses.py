"""Finding the loss: among forward's outputs, or by the calls that computed it."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from mixprec._core.commits import afterwards
from mixprec._tools.executor.errors import ExecutorError
from mixprec._torch import pytree

_LOSS_FUNCTIONS = frozenset(
    function
    for name, function in vars(functional).items()
    if not name.startswith("_") and (name.endswith("_loss") or "cross_entropy" in name)
) | {functional.kl_div}


class ReturnedLoss:
    """The loss is what ``select`` takes from the outputs."""

    def __init__(self, select: Callable[[Any], Tensor] | None) -> None:
        self._select = select or _only_loss

    def run(self, model: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, Tensor]:
        output = model(*args, **kwargs)
        loss = self._select(output)
        if not _could_be_loss(loss):
            raise ExecutorError(
                f"the loss must be one number that requires a gradient, got {_describe(loss)}"
            )
        return output, loss


def _only_loss(output: Any) -> Any:
    if isinstance(output, Mapping) and "loss" in output:
        return output["loss"]
    if getattr(output, "loss", None) is not None:
        return output.loss
    leaves = _leaves_of(output)
    candidates = list({id(leaf): leaf for leaf in leaves if _could_be_loss(leaf)}.values())
    if len(candidates) > 1:  # With one sample to a micro-batch, a prediction has one value too.
        candidates = [leaf for leaf in candidates if leaf.dim() == 0] or candidates
    if len(candidates) > 1:
        raise ExecutorError(
            f"{len(candidates)} of forward's outputs could be the loss: choose one, as with "
            "loss=lambda output: output[0]"
        )
    if not candidates:
        raise ExecutorError(
            "the model has no loss: forward must return one number that requires a gradient, "
            f"but it returned {', '.join(map(_describe, leaves)) or 'nothing'}"
        )
    return candidates[0]


def _leaves_of(output: Any) -> list[Any]:
    if isinstance(output, Tensor):
        return [output]
    if type(output) is tuple:
        return [leaf for item in output for leaf in _leaves_of(item)]
    return pytree.tree_leaves(output)


def _could_be_loss(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and value.numel() == 1


def _describe(value: object) -> str:
    if not isinstance(value, Tensor):
        return type(value).__name__
    return f"a tensor of shape {list(value.shape)}{'' if value.requires_grad else ' without one'}"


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


class MarkedLoss:
    """The loss is the one result of torch's loss functions or ``mark_loss`` that feeds no other.

    Watching slows every torch call. So once the loss is seen among the outputs, later passes
    with the same kinds of argument take it from that place.
    """

    def __init__(self) -> None:
        self._places: dict[object, tuple[int, int]] = {}

    def run(self, model: torch.nn.Module, args: Any, kwargs: Any) -> tuple[Any, Tensor]:
        kinds = model.training, *map(_kind_of, args), *((k, _kind_of(v)) for k, v in kwargs.items())
        if kinds in self._places:
            output = model(*args, **kwargs)
            leaves, (place, count) = _leaves_of(output), self._places[kinds]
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
        loss, leaves = _last_of(marked), _leaves_of(output)
        places = [place for place, leaf in enumerate(leaves) if leaf is loss]
        if places:
            self._places[kinds] = places[0], len(leaves)
        elif any(_could_be_loss(x) and loss.grad_fn in _ancestors([x]) for x in leaves):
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


def _last_of(marked: list[Tensor]) -> Tensor:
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
