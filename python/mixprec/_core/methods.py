"""Reaching a class's method behind a wrapper that an instance holds under its name."""

import inspect
from functools import partial
from typing import Any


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
