"""Which of Dynamo's guards a graph needs. Each costs a few cache misses in every call."""

import re
from collections.abc import Iterator
from typing import Any, Protocol

from torch.nn import Module

_CHILD = re.compile(r"\._modules\['([^'\\]*)'\]")
_CONSTANTS = (bool, int, float, str, type(None))
_OF_VALUES = ("CONSTANT_MATCH", "EQUALS_MATCH", "TYPE_MATCH", "ID_MATCH")
_NO_HOOKS = "EMPTY_NN_MODULE_HOOKS_DICT"


class Watcher(Protocol):
    def empty(self, table: dict[Any, Any]) -> None: ...
    def entry(self, table: dict[Any, Any], key: Any) -> None: ...
    def attributes(self, owner: Any, *names: str) -> None: ...


def is_idle(guard: Any, has_gradients: bool) -> bool:
    """The dictionaries that only mark hooks go with the ones that hold them."""
    idle: tuple[str, ...] = ("._forward_hooks_with_kwargs", "._forward_pre_hooks_with_kwargs")
    if not has_gradients:
        idle += ("._backward_hooks", "._backward_pre_hooks")
    return guard.guard_type == _NO_HOOKS and guard.name.endswith(idle)


def _watched_module(path: str, model: Module, watch: Watcher) -> Any:
    """The one that a path of children leads to, with each step watched."""
    module: Any = model
    for name in _CHILD.findall(path):
        watch.attributes(module, "_modules", name)  # An attribute would hide the child.
        watch.entry(module._modules, name)
        module = module._modules[name]
    return module


def _take(guard: Any, module: Module, attribute: str, watch: Watcher) -> bool:
    kind, own = guard.guard_type, vars(module)
    if not attribute and kind in ("TYPE_MATCH", "ID_MATCH"):
        watch.attributes(module)
        return True
    if not attribute and kind in ("NOT_PRESENT_IN_GENERIC_DICT", "HASATTR"):
        attribute = guard.orig_guard.create_fn.keywords["attr"]
        is_taken = (
            attribute not in own
            if kind != "HASATTR"
            else type(own.get(attribute, own)) in _CONSTANTS
        )
    elif attribute not in own or own[attribute] is not guard.value:
        is_taken = False
    elif is_taken := kind == _NO_HOOKS:
        watch.empty(guard.value)
    else:
        is_table = kind == "TYPE_MATCH" and attribute in ("_modules", "_parameters", "_buffers")
        is_taken = is_table or (kind in _OF_VALUES and type(guard.value) in _CONSTANTS)
    if is_taken:
        watch.attributes(module, attribute)
    return is_taken


def hand_over(guards: list[Any], root: str, model: Module, watch: Watcher) -> Iterator[bool]:
    """For each guard, whether ``watch`` now stands in for it. Guards call the model ``root``.

    It takes those on the classes, hooks and plain constants of the model's modules.
    """
    source = re.compile(rf"{re.escape(root)}(?P<path>(?:{_CHILD.pattern})*)(?:\.(?P<name>\w+))?")
    for guard in guards:
        found = source.fullmatch(guard.name)
        module = found and _watched_module(found["path"], model, watch)
        yield isinstance(module, Module) and _take(guard, module, found["name"] or "", watch)  # type: ignore[index]
