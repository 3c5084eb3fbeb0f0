"""Each wrapper's own training or eval mode, although wrappers share their model."""

import contextlib
import functools
import warnings
from collections.abc import Iterator

from torch.nn import Module

from mixprec._core.commits import afterwards

_Flags = dict[Module, bool]


class Mode:
    """PopTorch copies the model's own flag on wrapping, and reads its layers' at the first call."""

    def __init__(self, model: Module, trains: bool) -> None:
        self._model, self._trains = model, trains
        self._when_wrapped = _flags_of(model)
        self._fixed: _Flags = {}

    def is_fixed(self) -> bool:
        return bool(self._fixed)

    def fix(self) -> None:
        if self._fixed:
            return
        model, flags = self._model, _flags_of(self._model)
        if model.training != self._when_wrapped[model]:
            if model.training != self._trains:  # It was switched for another wrapper.
                flags |= self._when_wrapped
            else:
                flags[model] = not model.training
                warnings.warn(
                    f"as in PopTorch, the model's own forward still sees training={flags[model]}, "
                    f"and only its layers follow {'train' if model.training else 'eval'}(): call "
                    "that before wrapping the model",
                    stacklevel=5,
                )
        self._fixed = flags

    def release(self) -> None:
        self._fixed = {}

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        self.fix()
        wanted = {layer: flag for layer, flag in self._fixed.items() if layer.training != flag}
        with afterwards(functools.partial(_set, {layer: layer.training for layer in wanted})):
            _set(wanted)
            yield


def _flags_of(model: Module) -> _Flags:
    return {layer: layer.training for layer in model.modules()}


def _set(flags: _Flags) -> None:
    for layer, flag in flags.items():
        layer.training = flag
