"""Which of Dynamo's guards a graph needs. Each costs a few cache misses in every call."""

import inspect
import re
from typing import Any, Protocol

from torch.nn import Module

from mixprec._torch.guard_paths import Lookup, Path, follow, is_module

_CONSTANTS = (bool, int, float, str, type(None))
_OF_VALUES = ("CONSTANT_MATCH", "EQUALS_MATCH", "TYPE_MATCH", "ID_MATCH", "SEQUENCE_LENGTH")
_OF_CODE = ("MODULE_MATCH", "CLASS_MATCH", "BUILTIN_MATCH", "CLOSURE_MATCH", "ID_MATCH")
_OF_ABSENCE = ("NOT_PRESENT_IN_GENERIC_DICT", "HASATTR")
_NO_HOOKS = "EMPTY_NN_MODULE_HOOKS_DICT"


class Watcher(Protocol):
    def empty(self, table: dict[Any, Any]) -> None: ...
    def entry(self, table: dict[Any, Any], key: Any) -> None: ...
    def attributes(self, owner: Any, *names: str) -> None: ...
    def lookup(self, owner: Any, name: str) -> None: ...


def is_idle(guard: Any, has_gradients: bool) -> bool:
    """The dictionaries that only mark hooks go with the ones that hold them."""
    idle: tuple[str, ...] = ("._forward_hooks_with_kwargs", "._forward_pre_hooks_with_kwargs")
    if not has_gradients:
        idle += ("._backward_hooks", "._backward_pre_hooks")
    return guard.guard_type == _NO_HOOKS and guard.name.endswith(idle)


def _is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_constant, value))
    return type(value) in _CONSTANTS or inspect.iscode(value)


def _is_lasting(guard: Any, path: Path) -> bool:
    """Whether the value is code, a module or a constant of either, and so is seldom replaced."""
    kind, value = guard.guard_type, path.value
    if kind == _NO_HOOKS or is_module(value):
        return True
    if kind in _OF_CODE and (callable(value) or kind == "MODULE_MATCH"):
        return True
    if not path.lookups:
        return False
    place, owner, name = path.lookups[-1]
    is_table = is_module(owner) and name in ("_modules", "_parameters", "_buffers")
    return is_table or (_is_constant(value) and (place == "code" or is_module(owner)))


def _more_lookups(guard: Any, value: Any) -> list[Lookup] | None:
    """What has to stay the same, beside the value itself. None if no lookups can tell."""
    kind = guard.guard_type
    if kind == "CLOSURE_MATCH" and inspect.isfunction(value):
        return [Lookup("code", value, "__code__")]
    if kind in _OF_CODE and not is_module(value):
        return []
    if kind == _NO_HOOKS or (kind in _OF_VALUES and _is_constant(value)):
        return []
    if kind == "TYPE_MATCH" and isinstance(value, dict):
        return []
    if kind in ("TYPE_MATCH", "ID_MATCH") and is_module(value):
        # Dynamo itself would miss a class's new forward.
        forward = [Lookup("code", type(value), "forward")]
        is_plain = inspect.isfunction(inspect.getattr_static(type(value), "forward"))
        return [Lookup("own", value, "__class__"), *(forward if is_plain else ())]
    if kind in _OF_ABSENCE and is_module(value):
        name, own = guard.orig_guard.create_fn.keywords["attr"], vars(value)
        is_plain = _is_constant(own.get(name, own)) if kind == "HASATTR" else name not in own
        return [Lookup("own", value, name)] if is_plain else None
    return None


def hand_over(
    guards: list[Any], root: str, model: Module, frame_globals: dict[str, Any], watch: Watcher
) -> list[bool]:
    """For each guard, whether ``watch`` now stands in for it. Guards call the model ``root``.

    It takes those on code, and on the classes, hooks and plain constants of modules.
    """
    roots = {"_root": model, "G": frame_globals}
    spelled = re.compile(rf"(?<![\w.'\"]){re.escape(root)}\b")
    paths = {x: follow(spelled.sub("_root", x), roots) for x in {guard.name for guard in guards}}
    watched: dict[tuple[int, str], Lookup] = {}
    taken = [False] * len(guards)
    # The second round takes those whose values are watched by then, lasting or not.
    for is_second in False, True:
        for at, guard in enumerate(guards):
            if taken[at] or (path := paths[guard.name]) is None or path.value is not guard.value:
                continue
            if (more := _more_lookups(guard, path.value)) is None:
                continue
            needed = {(id(x.owner), x.name): x for x in (*path.lookups, *more)}
            if needed.keys() <= watched.keys() if is_second else _is_lasting(guard, path):
                taken[at] = True
                watched |= needed
                if guard.guard_type == _NO_HOOKS:
                    watch.empty(path.value)
    adders: dict[str, Any] = {"own": watch.attributes, "entry": watch.entry, "code": watch.lookup}
    for kind, owner, name in watched.values():
        adders[kind](owner, name)
    return taken
