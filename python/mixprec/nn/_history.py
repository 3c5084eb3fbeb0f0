"""The amax histories that a layer holds, and their keys in its state dict."""

import torch
from torch import Tensor

from mixprec._ops.checks import holds_dense_data
from mixprec._ops.history import length_of, new_history, shape_fault, value_fault
from mixprec._torch.tracing import outside_func_transforms

NAME = "amax_history"
# A checkpoint key is a history's name, this mark and the version of the format.
VERSION_MARK = "_v"


def key_for(name: str) -> str:
    return f"{name}{VERSION_MARK}1"


def attribute_for(name: str) -> str:
    return "_mp_" + name


def names_for(module: torch.nn.Module) -> tuple[str, ...]:
    """The histories that a module can have."""
    return getattr(type(module), "_mp_history_names", ())


def held_by(module: torch.nn.Module) -> dict[str, Tensor]:
    """The histories that a module has now, by name."""
    return {
        name: history
        for name in names_for(module)
        if (history := vars(module).get(attribute_for(name))) is not None
    }


class KeyAttribute:
    """Shows a history under its checkpoint key, which ``torch.distributed.checkpoint`` looks up."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, module: torch.nn.Module | None, owner: type) -> object:
        return self if module is None else getattr(module, attribute_for(self._name))


def allocated(module: torch.nn.Module, name: str, length: int) -> Tensor:
    """The module's history. One that it lacks starts empty, with ``length`` steps."""
    if name not in held_by(module):
        vars(module)[attribute_for(name)] = resized(None, length)
    return held_by(module)[name]


def resized(history: Tensor | None, length: int) -> Tensor:
    """A new history of ``length`` steps that holds the newest steps of ``history``."""
    if torch.compiler.is_compiling():
        return _copy(history, length)
    # The result outlives this call, so it must not belong to the caller's mode or transform.
    with torch.inference_mode(False), outside_func_transforms():
        return _copy(history, length)


def _copy(history: Tensor | None, length: int) -> Tensor:
    result = new_history(length)
    if history is not None:
        columns = 1 + min(length, length_of(history))
        result[:, :columns] = history.detach()[:, :columns]
    return result


def checkpoint_fault(name: str, key: str, value: object) -> str | None:
    """Why a checkpoint's entry cannot be loaded as the history ``name``, or None if it can."""
    if key != key_for(name):
        return f"this version of mixprec reads only the format '{key_for(name)}'"
    if not isinstance(value, Tensor):
        return f"expected a tensor, got {type(value).__name__}"
    if value.dtype not in (torch.float32, torch.float64, torch.bfloat16, torch.float16):
        return f"expected a floating-point tensor, got {value.dtype}"
    if not holds_dense_data(value):
        return "expected a dense tensor that holds data"
    return shape_fault(value) or value_fault(value)
