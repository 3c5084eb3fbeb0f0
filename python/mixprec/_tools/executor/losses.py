"""Finding the loss of a forward pass."""

import abc
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.nn import Module

from mixprec._tools.executor.errors import ExecutorError
from mixprec._torch import pytree


class LossFinder(abc.ABC):
    @abc.abstractmethod
    def run(self, model: Module, args: Any, kwargs: Any) -> tuple[Any, Tensor]:
        """Calls the model, and returns its output and its loss."""


class ReturnedLoss(LossFinder):
    """The loss is what ``select`` takes from the outputs."""

    def __init__(self, select: Callable[[Any], Tensor] | None) -> None:
        self._select = select or _only_loss

    def run(self, model: Module, args: Any, kwargs: Any) -> tuple[Any, Tensor]:
        output = model(*args, **kwargs)
        loss = self._select(output)
        if not could_be_loss(loss):
            raise ExecutorError(
                f"the loss must be one number that requires a gradient, got {_describe(loss)}"
            )
        return output, loss


def _only_loss(output: Any) -> Any:
    if isinstance(output, Mapping) and "loss" in output:
        return output["loss"]
    if getattr(output, "loss", None) is not None:
        return output.loss
    leaves = leaves_of(output)
    candidates = list({id(leaf): leaf for leaf in leaves if could_be_loss(leaf)}.values())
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


def leaves_of(output: Any) -> list[Any]:
    """``tree_leaves``, with a shortcut for the usual outputs."""
    if isinstance(output, Tensor):
        return [output]
    if type(output) is tuple:
        return [leaf for item in output for leaf in leaves_of(item)]
    return pytree.tree_leaves(output)


def could_be_loss(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and value.numel() == 1


def _describe(value: object) -> str:
    if not isinstance(value, Tensor):
        return type(value).__name__
    return f"a tensor of shape {list(value.shape)}{'' if value.requires_grad else ' without one'}"
