"""How each kind of object gives and takes its state."""

import functools
import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from mixprec._tools.checkpoints.values import Path
from mixprec._torch.modules import compiled_original, state_metadata, state_with_metadata
from mixprec.distributed import GradientCompression

VALUE = "value"


class Stateful:
    """Anything with state_dict() and load_state_dict()."""

    kind = "object"

    def __init__(self, target: Any) -> None:
        self.target = target

    def get(self) -> Any:
        return self.target.state_dict()

    def set(self, state: Any) -> None:
        self.target.load_state_dict(state)

    def check(self, state: Any) -> None:
        """Refuses what `set` would wrongly accept. The tensors in `state` are on meta."""

    def regroup(self, trees: list[Any], rank: int, count: int) -> Any:
        """This rank's encoded state, from those of another number of ranks. None if unknown."""

    def layout_at(self, path: Path, current: Any) -> Any:
        """The tensor whose sharding and strides the one at `path` gets. `current` is `get()`."""
        for key in path:
            try:
                current = current[key] if isinstance(current, (dict, list, tuple)) else None
            except (LookupError, TypeError):
                return None
        return current


class _Generator(Stateful):
    kind = "torch.Generator"

    def get(self) -> Any:
        return self.target.get_state()

    def set(self, state: Any) -> None:
        self.target.set_state(state)


class _Scheduler(Stateful):
    def __init__(self, target: Any) -> None:
        super().__init__(target)
        self.kind = f"{type(target).__name__} scheduler"  # Each would take any other's state.


class _Compression(Stateful):
    kind = "gradient compression"

    def regroup(self, trees: list[Any], rank: int, count: int) -> Any:
        # Each old rank's residuals are as large as the model, so one new rank reads each.
        own = trees[rank::count]
        return ["tuple", count if own else 0, *(own or trees[:1])]

    def set(self, state: Any) -> None:
        if type(state) is tuple:
            # Loading divides by the old number of ranks, and the next step will by the new one.
            # The weight makes up for the latter, which keeps the mean over ranks.
            weight, *state = state
            for part in state:
                for residual in part["residuals"].values():
                    residual.mul_(weight)
        self.target.load_state_dict(state)


class _Model(Stateful):
    kind = "model"

    def __init__(self, target: Any) -> None:
        # Without the wrappers' prefixes, the keys are the same however the model is run.
        while True:
            if isinstance(target, torch.nn.parallel.DistributedDataParallel):
                target = target.module
            elif (original := compiled_original(target)) is not None:
                target = original
            else:
                break
        super().__init__(target)

    def get(self) -> Any:
        state = self.target.state_dict()
        return {"state": dict(state), "metadata": state_metadata(state)}

    def set(self, state: Any) -> None:
        self.target.load_state_dict(state_with_metadata(state["state"], state["metadata"]))

    def check(self, state: Any) -> None:
        if any(t.is_meta for t in itertools.chain(self.target.parameters(), self.target.buffers())):
            raise ValueError("the model is on the meta device: call to_empty(device='cpu') first")


class _Optimizer(Stateful):
    def __init__(self, target: Any, names: dict[int, str]) -> None:
        super().__init__(target)
        self.kind = f"{type(target).__name__} optimizer"
        self._names = names

    @functools.cached_property
    def _parameters(self) -> list[Tensor]:
        return [p for group in self.target.param_groups for p in group["params"]]

    def get(self) -> Any:
        return {"state": self.target.state_dict(), "parameters": self._describe_parameters()}

    def set(self, state: Any) -> None:
        self.target.load_state_dict(state["state"])

    def check(self, state: Any) -> None:
        # torch pairs state with parameters by position, and looks no further.
        saved, own = state["parameters"], self._describe_parameters()
        if len(saved) != len(own):
            raise ValueError(f"it has {len(saved)} parameters in the file, but {len(own)} here")
        for index, (then, now) in enumerate(zip(saved, own, strict=True)):
            (old_name, old_shape), (name, shape) = then, now
            if old_shape != shape or (old_name and name and old_name != name):
                raise ValueError(
                    f"parameter {index} is {old_name or 'of shape'} {old_shape} in the file, "
                    f"but {name or 'of shape'} {shape} here"
                )

    def layout_at(self, path: Path, current: Any) -> Any:
        match path:
            case ("state", "state", int(index), *_) if 0 <= index < len(self._parameters):
                return self._parameters[index]
        return None

    def _describe_parameters(self) -> list[Any]:
        return [[self._names.get(id(p)), list(p.shape)] for p in self._parameters]


def stateful_entries(entries: Mapping[str, Any]) -> dict[str, Stateful]:
    """Those entries that are objects with state. The others are plain values."""
    if not isinstance(entries, Mapping) or not all(type(name) is str for name in entries):
        raise TypeError('expected a dict from names to objects, such as {"model": model}')
    result: dict[str, Stateful] = {}
    names: dict[int, str] = {}
    for name, entry in entries.items():
        if isinstance(entry, Module):
            result[name] = _Model(entry)
            names |= {id(p): key for key, p in result[name].target.named_parameters()}
        elif isinstance(entry, Optimizer):
            result[name] = _Optimizer(entry, names)
        elif isinstance(entry, LRScheduler):
            result[name] = _Scheduler(entry)
        elif isinstance(entry, GradientCompression):
            result[name] = _Compression(entry)
        elif isinstance(entry, torch.Generator):
            result[name] = _Generator(entry)
        elif hasattr(entry, "state_dict") and hasattr(entry, "load_state_dict"):
            result[name] = Stateful(entry)
    return result
