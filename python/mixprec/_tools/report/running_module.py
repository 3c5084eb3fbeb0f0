"""Knowing which of a model's modules is running."""

import contextlib
import re
import threading
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch.nn import Module
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from mixprec._core.commits import afterwards, ctrl_c_postponed

# torch warns that global hooks fire for a compiled model's wrapper too, which does no harm here.
_FILTER = "ignore", re.compile("Using `torch.compile.* there are global hooks"), Warning, None, 0


class RunningModule:
    """It uses torch's global hooks, since a hook on a module would close its fused path."""

    def __init__(self, model: Module) -> None:
        self._names = {id(module): name for name, module in model.named_modules()}
        self._stacks: dict[int, list[str]] = defaultdict(list)  # By thread.

    @property
    def name(self) -> str:
        """The qualified name of this thread's innermost one."""
        return next(reversed(self._stacks[threading.get_ident()]), "")

    @contextlib.contextmanager
    def tracking(self) -> Iterator[None]:
        # `catch_warnings` would also drop the filters that the model or other threads add.
        filters: Any = warnings.filters
        hooks: list[RemovableHandle] = []

        def remove() -> None:
            for hook in hooks:
                hook.remove()
            if _FILTER in filters:
                filters.remove(_FILTER)

        with afterwards(remove):
            filters.insert(0, _FILTER)
            with ctrl_c_postponed():
                hooks.append(register_module_forward_pre_hook(self._enter))
                hooks.append(register_module_forward_hook(self._leave, always_call=True))
            yield

    def _enter(self, module: Module, *_: object) -> None:
        if id(module) in self._names:
            self._stacks[threading.get_ident()].append(self._names[id(module)])

    def _leave(self, module: Module, *_: object) -> None:
        if (name := self._names.get(id(module))) is not None:
            running = self._stacks[threading.get_ident()]
            while name in running:  # torch skips this hook in inner ones that Ctrl-C has ended.
                if running.pop() == name:
                    break
