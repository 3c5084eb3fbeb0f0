"""The classes of tensors that have a master, through which every copy sees the fp32 values."""

import functools
import itertools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Parameter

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
from mixprec._optim.masters import DATA, Master, plain_data
from mixprec._torch.dynamo import disable
from mixprec._torch.parameters import (
    GraphInput,
    compile_context_builtin,
    in_dispatch_mode,
    is_compiling_builtin,
)
from mixprec._torch.tensors import NO_HANDLER, handlers_off, without_handlers
from mixprec._torch.tracing import is_jit_tracing


class _Meta(type(Parameter)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        # torch.testing compares two tensors only if one is an instance of the other's class.
        return isinstance(instance, Tensor)


class MasterTensor(Tensor, GraphInput, metaclass=_Meta):
    """Behaves as a stock tensor, apart from the calls that ``arithmetic`` runs on fp32 values."""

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
                return NO_HANDLER(function, (), args)
            return _run(function, args, kwargs or {})
        if name in arithmetic.IN_PLACE:
            return _run_outside_the_graph(function, args, kwargs or {})
        with handlers_off():
            return function(*args, **kwargs or {})

    @property
    def data(self) -> Tensor:
        if is_compiling():
            return self.detach()
        # A compiled graph's first run also refuses a parameter whose data is a subclass.
        return plain_data(self) if in_dispatch_mode() else _linked(plain_data(self), link_of(self))

    @data.setter
    def data(self, value: Tensor) -> None:
        without_handlers(_set_data, self, value)

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        # Parameter(x) calls this on x.detach(), and demands that the result has x's class.
        if (kind := vars(self).pop("_mp_detached_from", None)) is not None:
            self.__class__ = kind
        if (link := link_of(self)) is not None and link.version is not None:
            del vars(self)["_mp_link"]  # Training it must not write to the model that it came from.
        return super().requires_grad_(requires_grad)

    def __format__(self, spec: str) -> str:
        return super().__format__(spec) if self.dim() else format(plain_data(self), spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if id(self) not in memo:
            memo[id(self)] = copy = self._mp_as_stock(plain_data(self).clone())
            if (master := master_of(self)) is not None:
                give_master(copy, master.read(), like=master)
                copy.__class__ = _class_for(type(copy), False)
        return memo[id(self)]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles as a stock tensor. A parameter's master is pickled with its module."""
        return self._mp_as_stock(plain_data(as_saved(self))).__reduce_ex__(protocol)

    def _mp_as_stock(self, data: Tensor) -> Tensor:
        if isinstance(self, Parameter):
            data = Parameter(data, self.requires_grad)
            data.__class__ = _stock_class(type(self))
        vars(data).update({k: x for k, x in vars(self).items() if not k.startswith("_mp_")})
        return data.requires_grad_(self.requires_grad)


def _handled_method(name: str) -> Any:
    """A method of Tensor that goes to ``arithmetic`` even while the tensor has no handler."""
    stock = getattr(Tensor, name)

    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        foreign = any(isinstance(x, Tensor) and type(x) not in PLAIN_TYPES for x in args)
        if foreign or is_compiling():
            return stock(self, *args, **kwargs)
        return _run(stock, (self, *args), kwargs)

    return method


def _handler_outside_forward() -> Any:
    """A ``__torch_function__`` that is absent in a forward pass, and MasterTensor's outside one.

    torch reads the attribute at each call, and drops any exception from that, even Ctrl-C. So the
    property is made of builtins, which run no Python code for Ctrl-C to land in. It amounts to
    ``NO_HANDLER if any(ask() for ask in questions) else MasterTensor.__torch_function__``.
    """
    questions = (
        torch.is_grad_enabled,
        functools.partial(torch.is_autocast_enabled, "cpu"),
        is_compiling_builtin,
        compile_context_builtin,
        is_jit_tracing,
    )
    answers = [iter(ask, object()) for ask in questions]  # They never end.
    is_forward = map(any, map(functools.partial(map, next), itertools.repeat(answers)))
    handlers = map((MasterTensor.__torch_function__, NO_HANDLER).__getitem__, is_forward)
    return property(functools.partial(next, handlers))


class _TrainedMeta(_Meta):
    __torch_function__ = _handler_outside_forward()  # torch's Python functions ask the class.


class _Trained:
    """A mixin for trained parameters, whose 16 bits a forward pass reads at stock's speed."""

    __torch_function__ = _handler_outside_forward()


# These see the fp32 values even with gradients or autocast on.
_ALWAYS = "clone detach copy_ add_ sub_ mul_ div_ lerp_ __iadd__ __isub__ __imul__"
# These are set on a state dict's entry, which has stock's class.
_BORROWED = ("copy_", "add_", "sub_", "mul_", "lerp_", "detach", "__deepcopy__", "__reduce_ex__")
for _name in _ALWAYS.split():
    setattr(_Trained, _name, _handled_method(_name))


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
    result = without_handlers(arithmetic.run, function, args, kwargs)
    for x in result if type(result) is tuple else (result,):
        if type(x) is Tensor and vars(x).keys() == {"_mp_link"}:
            x.__class__ = MasterTensor
    if function is Tensor.detach and type(args[0]) is not type(result) is MasterTensor:
        vars(result)["_mp_detached_from"] = type(args[0])
    return result


_run_outside_the_graph = disable(_run)


def _for_other_handlers(value: Any) -> Any:
    """Our tensors as plain ones, for a call that another subclass should handle."""
    if type(value) in (list, tuple):
        return type(value)(map(_for_other_handlers, value))
    return (
        without_handlers(Tensor.as_subclass, value, Tensor)
        if issubclass(type(value), MasterTensor)
        else value
    )


def _set_data(tensor: Tensor, data: Tensor) -> None:
    """``tensor.data = data``. It takes data's fp32 values, and aliases of the old keep theirs."""
    link, incoming = link_of(tensor), master_of(data)
    own = None if link is None else link.master()
    assign = functools.partial(DATA.__set__, tensor, data)
    if link is None or own is None or own.parameter is not tensor:
        commit(assign, functools.partial(vars(tensor).update, _mp_link=incoming and link_of(data)))
        return
    if incoming is own or not isinstance(data, Tensor):
        assign()
        return
    for_aliases = (
        give_master(plain_data(tensor), own.read(), like=own)
        if own.is_live()
        else Link(lambda: None)
    )
    value = None if incoming is None else incoming.read()

    def change() -> None:
        assign()
        link.master = for_aliases.master
        vars(tensor)["_mp_link"] = link_to(own)
        if value is not None and own.is_live():
            own.write(value, alias=plain_data(tensor))

    finish(change)
