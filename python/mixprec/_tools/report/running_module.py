"""Knowing which of a model's modules is running."""

import contextlib
import threading
import warnings
from collections.abc import Iterator

from torch.nn import Module
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from mixprec._core.commits import afterwards


class RunningModule:
    """It uses torch's global hooks, since a hook on a module would close its fused path."""

    def __init__(self, model: Module) -> None:
        self._names = {id(module): name for name, module in model.named_modules()}
        self._thread = threading.get_ident()
        self._called: list[Module] = []

    @property
    def name(self) -> str:
        """The qualified name of the innermost one."""
        return self._names[id(self._called[-1])] if self._called else ""

    @contextlib.contextmanager
    def tracking(self) -> Iterator[None]:
        stack = contextlib.ExitStack()
        with afterwards(stack.close):
            stack.enter_context(warnings.catch_warnings())
            # Its concern is that they fire for the wrapper too, which does no harm here.
            warnings.filterwarnings("ignore", "Using `torch.compile.* there are global hooks")
            stack.enter_context(register_module_forward_pre_hook(self._enter))
            stack.enter_context(register_module_forward_hook(self._leave, always_call=True))
            yield

    def _enter(self, module: Module, *_: object) -> None:
        if threading.get_ident() == self._thread and id(module) in self._names:
            self._called.append(module)

    def _leave(self, module: Module, *_: object) -> None:
        if threading.get_ident() == self._thread and self._called and self._called[-1] is module:
            self._called.pop()
