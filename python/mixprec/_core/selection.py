"""``include`` and ``exclude``: choosing layers by glob, type or predicate."""

import inspect
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase

from torch.nn import Module

Pattern = str | type[Module] | Callable[..., object]
Patterns = Pattern | Iterable[Pattern] | None


def select(
    model: Module, is_layer: Callable[[Module], bool], include: Patterns, exclude: Patterns
) -> list[Module]:
    """The layers that are included and not excluded, each once, under any of their names."""
    return list(filter(is_layer, scope(model, is_layer, include, exclude)))


def scope(
    model: Module, is_layer: Callable[[Module], bool], include: Patterns, exclude: Patterns
) -> list[Module]:
    """The same for modules of any kind. Predicates are asked about layers only."""
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = {name: module for name, module in modules.items() if is_layer(module)}
    chosen = {id(module): module for module in modules.values()}
    if include is not None:
        included = _matching_ids("include", include, modules, layers)
        chosen = {key: layer for key, layer in chosen.items() if key in included}
    excluded = set() if exclude is None else _matching_ids("exclude", exclude, modules, layers)
    return [layer for key, layer in chosen.items() if key not in excluded]


def _matching_ids(
    argument: str, patterns: Patterns, modules: dict[str, Module], layers: dict[str, Module]
) -> set[int]:
    several = isinstance(patterns, Iterable) and not isinstance(patterns, (str, Module))
    ids: set[int] = set()
    for pattern in patterns if several else [patterns]:  # type: ignore[union-attr]
        matches = _matches(argument, pattern, modules, layers)
        covered = {id(inner) for module in matches for inner in module.modules()}
        # Excluding a module that holds no layer is harmless, but including one does nothing.
        if not matches or (argument == "include" and covered.isdisjoint(map(id, layers.values()))):
            examples = ", ".join(map(repr, list(layers)[:5])) or "none"
            raise ValueError(
                f"{argument} pattern {pattern!r} matches no layer (the first layers: {examples})"
            )
        ids |= covered
    if argument == "include" and not ids:
        raise ValueError("include is empty, so it matches no layer; pass None for all layers")
    return ids


def _matches(
    argument: str, pattern: object, modules: dict[str, Module], layers: dict[str, Module]
) -> list[Module]:
    if isinstance(pattern, str):
        return [module for name, module in modules.items() if fnmatchcase(name, pattern)]
    if isinstance(pattern, type) and issubclass(pattern, Module):
        return [module for module in modules.values() if isinstance(module, pattern)]
    if not callable(pattern) or isinstance(pattern, (type, Module)):
        raise TypeError(f"{argument} takes globs, module types or predicates, got {pattern!r}")
    if _accepts(pattern, 1):
        return [layer for layer in layers.values() if pattern(layer)]
    if _accepts(pattern, 2):
        return [layer for name, layer in layers.items() if pattern(name, layer)]
    raise TypeError(f"a predicate in {argument} must take (module) or (name, module)")


def _accepts(function: Callable[..., object], count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count)
    except (TypeError, ValueError):
        return False
    return True
