"""Reaching a class's method behind a wrapper that an instance holds under its name."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.jit import ScriptModule
from torch.nn import Module


class BoundDescriptor(partial[Any]):
    """It follows its owner into a deep copy or a pickle."""

    source: tuple[object, str]

    def __reduce__(self) -> tuple[Any, ...]:
        return bind_descriptor, self.source


def is_plain_method(owner: object, name: str) -> bool:
    return inspect.isfunction(inspect.getattr_static(type(owner), name, None))


def bind_descriptor(owner: object, name: str) -> BoundDescriptor | None:
    """A method that cannot be called with ``self`` in front, such as a static or dispatching one.

    None for a plain method. Call it outside Dynamo, which binds these wrongly on torch 2.9.
    Pickles name this function.
    """
    if is_plain_method(owner, name):
        return None
    method: Any = inspect.getattr_static(type(owner), name)
    if inspect.isdatadescriptor(method):  # Python would pass the wrapper by.
        raise TypeError(f"{type(owner).__name__}.{name} is a property; make it a method")
    if hasattr(type(method), "__get__"):
        method = method.__get__(owner, type(owner))
    bound = BoundDescriptor(method)
    bound.source = owner, name
    return bound


def function_behind(method: Any) -> Any:
    """torch's tools read a forward's ``__code__``, which a partial lacks."""
    while isinstance(method, partial):
        method = method.func
    return method


def _method(module: Module, name: str, own: Callable[..., Any] | None) -> Callable[..., Any]:
    return partial(getattr(type(module), name), module) if own is None else own


def _call_in_autocast(
    autocast: Callable[[], Any], module: Module, name: str, own: Any, /, *args: Any, **kwargs: Any
) -> Any:
    with autocast():
        return _method(module, name, own)(*args, **kwargs)


class MethodInAutocast(partial[Any]):
    """A partial follows its module into a deep copy or a pickle, and torch can capture it.

    Pickles name this class and `_call_in_autocast`.
    """

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Libraries choose their arguments by its signature."""
        return _method(*self.args[1:])

    @property
    def __code__(self) -> Any:
        return function_behind(self.__wrapped__).__code__

    @property
    def __globals__(self) -> None:
        raise AttributeError("torch.jit.script cannot compile a model with autocast applied")


def wrap_in_autocast(module: Module, name: str, autocast: Callable[[], Any]) -> None:
    own = getattr(module, name)
    if name not in vars(module) and not isinstance(module, ScriptModule):
        own = bind_descriptor(module, name)  # Or a copy would run this module.
    setattr(module, name, MethodInAutocast(_call_in_autocast, autocast, module, name, own))
