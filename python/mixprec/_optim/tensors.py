"""The classes of tensors that have a master, through which every copy sees the fp32 values."""

import functools
import itertools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Parameter
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from mixprec._core.commits import commit, finish
from mixprec._ops.checks import PLAIN_TYPES
from mixprec._optim import arithmetic
from mixprec._optim.links import (
    Link,
    as_saved,
    give_master,
    link_of,
    link_to,
    master_of,
    version_of,
)
from mixprec._optim.masters import DATA, Master, stored, unhandled

_NO_HANDLER = Parameter.__torch_function__


class _Meta(type(Parameter)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        # torch.testing compares two tensors only if one is an instance of the other's class.
        return isinstance(instance, Tensor)


class _ParameterOnFirstRun:
    """A compiled graph first runs under a mode that refuses any subclass but a parameter's."""

    def __get__(self, tensor: Tensor, _: type) -> bool:
        # The graph turns handlers off, which tells it from a user's code under another mode.
        in_mode = is_in_torch_dispatch_mode(False) and not is_compiling()
        return in_mode and not torch.overrides.has_torch_function_unary(tensor)


class MasterTensor(Tensor, metaclass=_Meta):
    """Stock's tensor in every way, but for what ``arithmetic`` does. Its memory is ordinary."""

    _is_param = _ParameterOnFirstRun()

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if len(types) > 1 and not all(issubclass(kind, MasterTensor) for kind in types):
            options = {key: _for_other_handlers(x) for key, x in (kwargs or {}).items()}
            return function(*_for_other_handlers(args), **options)
        name = getattr(function, "__name__", "")
        if not is_compiling():
            if name == "__get__":  # Such as .shape or .grad.
                return _NO_HANDLER(function, (), args)
            return _run(function, args, kwargs or {})
        if name in arithmetic.IN_PLACE:
            return _run_outside_the_graph(function, args, kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    @property
    def data(self) -> Tensor:
        if is_compiling():
            return self.detach()
        # That mode also looks at the class of a parameter's data.
        return stored(self) if is_in_torch_dispatch_mode() else _linked(stored(self), link_of(self))

    @data.setter
    def data(self, value: Tensor) -> None:
        unhandled(_set_data, self, value)

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        # Parameter(x) calls this on x.detach(), and demands that the result has x's class.
        if (kind := vars(self).pop("_mp_detached_from", None)) is not None:
            self.__class__ = kind
        if (link := link_of(self)) is not None and link.version is not None:
            del vars(self)["_mp_link"]  # Training it must not write to the model that it came from.
        return super().requires_grad_(requires_grad)

    def __format__(self, spec: str) -> str:
        return super().__format__(spec) if self.dim() else format(stored(self), spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if id(self) not in memo:
            memo[id(self)] = copy = self._mp_as_stock(stored(self).clone())
            if (master := master_of(self)) is not None:
                give_master(copy, master.read(), like=master)
                copy.__class__ = _class_for(type(copy), False)
        return memo[id(self)]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A stock tensor. A model's pickle holds the masters of its parameters."""
        return self._mp_as_stock(stored(as_saved(self))).__reduce_ex__(protocol)

    def _mp_as_stock(self, data: Tensor) -> Tensor:
        if isinstance(self, Parameter):
            data = Parameter(data, self.requires_grad)
            data.__class__ = _stock_class(type(self))
        vars(data).update({k: x for k, x in vars(self).items() if not k.startswith("_mp_")})
        return data.requires_grad_(self.requires_grad)


def _method(name: str) -> Any:
    stock = getattr(Tensor, name)

    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        foreign = any(isinstance(x, Tensor) and type(x) not in PLAIN_TYPES for x in args)
        if foreign or is_compiling():
            return stock(self, *args, **kwargs)
        return _run(stock, (self, *args), kwargs)

    return method


def _handler_outside_forward() -> Any:
    """torch asks a tensor for its handler at each call, and is quick if there is none.

    It drops whatever the asking raises, so this runs no Python code, where Ctrl-C could land.
    """
    questions = (
        torch.is_grad_enabled,
        functools.partial(torch.is_autocast_enabled, "cpu"),
        functools.partial(getattr, torch.compiler, "_is_compiling_flag"),
        torch._C._is_tracing,
    )
    answers = [iter(ask, None) for ask in questions]
    is_forward = map(any, map(functools.partial(map, next), itertools.repeat(answers)))
    handlers = map((MasterTensor.__torch_function__, _NO_HANDLER).__getitem__, is_forward)
    return property(functools.partial(next, handlers))


class _TrainedMeta(_Meta):
    __torch_function__ = _handler_outside_forward()  # torch's Python functions ask the class.


class _Trained:
    """A forward pass reads its 16 bits at stock's speed. A few methods always know more."""

    __torch_function__ = _handler_outside_forward()


_ALWAYS = "clone detach copy_ add_ sub_ mul_ div_ lerp_ __iadd__ __isub__ __imul__"
_BORROWED = ("copy_", "add_", "sub_", "mul_", "lerp_", "detach", "__deepcopy__", "__reduce_ex__")
for _name in _ALWAYS.split():
    setattr(_Trained, _name, _method(_name))


@functools.cache
def _class_for(stock: type, trained: bool) -> Any:
    if stock is Tensor:
        return MasterTensor
    bases = (_Trained, _class_for(stock, False)) if trained else (MasterTensor, stock)
    meta = _TrainedMeta if trained else _Meta
    return meta(f"Master{stock.__name__}", bases, {"_mp_stock_class": stock})


def _stock_class(kind: type) -> Any:
    return Parameter if kind is MasterTensor else getattr(kind, "_mp_stock_class", kind)


PLAIN_TYPES += [MasterTensor, _class_for(Parameter, False), _class_for(Parameter, True)]


def connect(master: Master) -> None:
    """Lets the master's parameter find it. Safe to repeat."""
    parameter = master.parameter
    if master.started:
        link, new = link_of(parameter), link_to(master)
        if link is not None and link.master() is master:  # Its aliases stay connected.
            link.master = new.master
        else:
            vars(parameter)["_mp_link"] = new
        parameter.__class__ = _class_for(_stock_class(type(parameter)), master.trained)


def entry_for(master: Master) -> Tensor:
    """The fp32 value for a state dict. Writing to it changes the model, as in stock."""
    value, link = master.read(), Link(weakref.ref(master), version=version_of(master))
    entry = _linked(value.detach(), link)
    if not master.trained:
        return entry
    # A checkpoint's tensors are expected to have stock's class, so this one only borrows methods.
    vars(value).update({name: getattr(entry, name) for name in _BORROWED}, _mp_link=link)
    return value


def _linked(tensor: Tensor, link: Link | None) -> Tensor:
    if type(tensor) is Tensor:
        vars(tensor)["_mp_link"] = link
        tensor.__class__ = MasterTensor
    return tensor


def _run(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    result = unhandled(arithmetic.run, function, args, kwargs)
    for x in result if type(result) is tuple else (result,):
        if type(x) is Tensor and vars(x).keys() == {"_mp_link"}:
            x.__class__ = MasterTensor
    if function is Tensor.detach and type(args[0]) is not type(result) is MasterTensor:
        vars(result)["_mp_detached_from"] = type(args[0])
    return result


_run_outside_the_graph = torch._disable_dynamo(_run)


def _for_other_handlers(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_for_other_handlers, value))
    return (
        unhandled(Tensor.as_subclass, value, Tensor)
        if issubclass(type(value), MasterTensor)
        else value
    )


def _set_data(tensor: Tensor, data: Tensor) -> None:
    """The new data's fp32 values come along, and aliases of the old data keep theirs."""
    link, brought = link_of(tensor), master_of(data)
    own = None if link is None else link.master()
    point = functools.partial(DATA.__set__, tensor, data)
    if link is None or own is None or own.parameter is not tensor:
        commit(point, functools.partial(vars(tensor).update, _mp_link=brought and link_of(data)))
        return
    if brought is own or not isinstance(data, Tensor):
        point()
        return
    left = (
        give_master(stored(tensor), own.read(), like=own) if own.is_live() else Link(lambda: None)
    )
    value = None if brought is None else brought.read()

    def change() -> None:
        point()
        link.master = left.master
        vars(tensor)["_mp_link"] = link_to(own)
        if value is not None and own.is_live():
            own.write(value, alias=stored(tensor))

    finish(change)
