"""Follows the name of one of Dynamo's guards, which is a Python expression, to its value."""

import ast
import collections
import contextlib
import inspect
import types
from typing import Any, Literal, NamedTuple

from torch.nn import Module


class Lookup(NamedTuple):
    """Of a name: in an object's ``__dict__``, in a dict, or on a class or a function."""

    kind: Literal["own", "entry", "code"]
    owner: Any
    name: str


class Path(NamedTuple):
    """While each lookup gives the same object, so does the whole name."""

    value: Any
    lookups: tuple[Lookup, ...] = ()

    def to(self, value: Any, *more: Lookup) -> "Path":
        return Path(value, (*self.lookups, *more))


def is_module(value: Any) -> bool:
    """A proxy would pass `isinstance`."""
    return issubclass(type(value), Module)


def _class_of(path: Path) -> Path:
    if not is_module(path.value):
        raise LookupError
    return path.to(type(path.value), Lookup("own", path.value, "__class__"))


def _attribute(path: Path, name: str) -> Path:
    owner = path.value
    if name == "__class__":
        return _class_of(path)
    if isinstance(owner, (type, types.MethodType, types.CellType)) or inspect.isfunction(owner):
        # A bound method, for one, is made anew each time.
        if (value := getattr(owner, name)) is not getattr(owner, name):
            raise LookupError
        return path.to(value, Lookup("code", owner, name))
    # Any other object may well be replaced by an equal one, or have lookups of its own.
    if not issubclass(type(owner), (Module, types.ModuleType)):
        raise LookupError
    if (value := vars(owner)[name]) is not inspect.getattr_static(owner, name):
        raise LookupError
    return path.to(_unless_local(value), Lookup("own", owner, name))


def _unless_local(value: Any) -> Any:
    """A lambda or an inner function may be made anew for each call, and Dynamo allows that."""
    if inspect.isfunction(value) and "<" in value.__qualname__:
        raise LookupError
    return value


def _item(path: Path, key: Any) -> Path:
    table = path.value
    if type(table) is tuple:
        return path.to(table[key])
    if type(table) not in (dict, collections.OrderedDict) or type(key) is not str:
        raise LookupError
    found = path.to(_unless_local(table[key]), Lookup("entry", table, key))
    last = path.lookups[-1] if path.lookups else None
    if last and last.name == "_modules" and is_module(last.owner):
        return found.to(found.value, last._replace(name=key))  # An attribute would hide the child.
    return found


def _follow(node: ast.expr, roots: dict[str, Any]) -> Path:
    match node:
        case ast.Subscript(ast.Name("G"), ast.Constant(str(name))) if name.startswith("__"):
            return Path(roots["G"][name])  # Dynamo's own names, which it may delete.
        case ast.Name(name):
            return Path(roots[name])
        case ast.Call(ast.Name("type"), [owner]):
            return _class_of(_follow(owner, roots))
        case ast.Subscript(
            ast.Call(ast.Name("dict"), [ast.Attribute(owner, "__dict__")]), ast.Constant(str(name))
        ):
            holder = _follow(owner, roots)
            if (found := _attribute(holder, name)).value is vars(holder.value)[name]:
                return found
        case ast.Subscript(owner, ast.Constant(key)):
            return _item(_follow(owner, roots), key)
        case ast.Attribute(owner, name):
            return _attribute(_follow(owner, roots), name)
    raise LookupError


def follow(name: str, roots: dict[str, Any]) -> Path | None:
    """None unless it starts at one of the roots, and takes only plain lookups."""
    with contextlib.suppress(LookupError, AttributeError, SyntaxError, TypeError, ValueError):
        return _follow(ast.parse(name, mode="eval").body, roots)
    return None
