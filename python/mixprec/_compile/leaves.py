"""Quantized layers as leaves of a captured graph, whose weights Dynamo never sees.

Tracing and guarding a frozen weight would take half of a capture, and a third of a decoding step.
"""

import contextlib
import itertools
import operator
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from mixprec._core.watch import Watch
from mixprec._ops.capturing import current
from mixprec._ops.frozen import FrozenCall, Scheme, run_frozen, unfilled_result
from mixprec._ops.library import define_kernel
from mixprec._torch.dynamo import constant_when_compiled
from mixprec._torch.tracing import in_forward_ad, in_func_transform

TENSORS = 3  # at the start of a leaf's operands


def _form(operands: tuple[Any, ...]) -> tuple[Any, ...]:
    """All that a graph depends on."""
    return tuple(
        (type(x), x.shape, x.stride(), x.dtype, x.device) if isinstance(x, Tensor) else x
        for x in operands
    )


_operands_of = operator.methodcaller("_mp_operands")
_dtype_of = operator.attrgetter("dtype")


class Leaves:
    """Those of one model's graphs. A leaf's key is its place in ``operands``.

    A layer's ``_mp_operands`` gives its codes, scales, bias, what is known of the bias, its
    scheme and its `plain_shape`, or else nothing. Its ``_mp_watch`` names the objects that
    those come from.
    """

    def __init__(self, model: Module, watches: bool) -> None:
        self.operands: list[tuple[Any, ...]] = []
        self._model = model
        self._layers: dict[int, Any] = {}  # weak proxies by id, in the order of their keys
        self._modules: dict[int, Module] = {}  # by id, during a capture
        self._tensors: dict[int, tuple[Any, tuple[Tensor, ...]]] = {}  # by the id of the places
        self._watches = watches
        self._watch: Watch | None = None
        self._biases: list[Tensor] = []
        self._forms: list[Any] = []  # of those
        self._lock = threading.Lock()

    def add(self, identity: int) -> tuple[int, tuple[int, ...]] | None:
        from mixprec._torch.capture import may_have_other_parameters

        if identity not in self._modules:
            self._modules = {id(each): each for each in self._model.modules()}
        layer = self._modules.get(identity)
        if layer is None or may_have_other_parameters(layer):
            return None
        found = _operands_of(layer)
        tensors = [x for x in found[:TENSORS] if x is not None]
        if not found or not all(type(x) in (Tensor, Parameter) and x.is_cpu for x in tensors):
            return None
        with self._lock:
            self._layers.setdefault(identity, weakref.proxy(layer))
            if (key := list(self._layers).index(identity)) == len(self.operands):
                self.operands, self._watch = [*self.operands, found], None
            return key, tuple(found[-1] or found[0].shape)

    def follow_weights(self) -> bool:
        """Takes each layer's tensors of now. False if the graphs do not suit them."""
        with self._lock:
            self._modules = {}
            if (
                self._watch is not None
                and self._watch.holds()
                and self._bias_forms() == self._forms
            ):
                return True
            watch, self._watch = Watch(), None
            try:
                # First, so that it cannot vouch for a newer tensor than the one that is taken.
                for layer in self._layers.values() if self._watches else ():
                    layer._mp_watch(watch)
                old, new = self.operands, list(map(_operands_of, self._layers.values()))
            except (AttributeError, KeyError, ReferenceError):  # A layer was reverted, or is gone.
                return False
            flat = itertools.chain.from_iterable
            if not (all(new) and all(map(operator.is_, flat(old), flat(new)))):
                if list(map(_form, old)) != list(map(_form, new)):
                    return False
                self.operands, self._tensors = new, {}
            if self._watches:
                watch.commit()
                self._biases = [x[2] for x in new if x[2] is not None]
                self._forms, self._watch = self._bias_forms(), watch
            return True

    def _bias_forms(self) -> list[Any]:
        return [*map(_dtype_of, self._biases), *map(Tensor.is_contiguous, self._biases)]

    def tensors(self, places: list[tuple[int, int]]) -> tuple[Tensor, ...]:
        """For each leaf's key and each place in its operands."""
        with self._lock:
            if id(places) not in self._tensors:
                self._tensors[id(places)] = (
                    places,
                    tuple(self.operands[key][at] for key, at in places),
                )
            return self._tensors[id(places)][1]

    def call(
        self, input: Any, key: int, _sizes: Any, options: Sequence[int], dtype: torch.dtype
    ) -> FrozenCall:
        """What the operator's arguments stand for."""
        codes, scales, bias, *_, scheme, shape = self.operands[key]
        return FrozenCall(input, codes, scales, bias, scheme, tuple(options), dtype, shape)


@contextlib.contextmanager
def using(leaves: Leaves | None) -> Iterator[None]:
    outer, current.leaves = current.leaves, leaves
    try:
        yield
    finally:
        current.leaves = outer


@constant_when_compiled
def takes_leaves() -> bool:
    """Ask it first: taking a layer's ``id`` keeps equal layers from sharing a graph."""
    is_plain = not (torch.is_grad_enabled() or in_forward_ad() or in_func_transform())
    return is_plain and current.leaves is not None


@constant_when_compiled
def leaf_for(identity: int) -> tuple[int, tuple[int, ...]] | None:
    """The key and the weight's shape of the layer with that ``id``, if it can be a leaf here."""
    return current.leaves.add(identity)


def _unfilled(
    input: Tensor, _: int, shape: Sequence[int], options: Sequence[int], dtype: Any
) -> Tensor:
    codes, scales = input.new_empty(0, dtype=torch.int8), input.new_empty(0, dtype=torch.float32)
    return unfilled_result(FrozenCall(input, codes, scales, None, Scheme(0), options, dtype, shape))


call_leaf = define_kernel(
    "_leaf(Tensor input, int key, int[] shape, int[] options, ScalarType dtype) -> Tensor",
    lambda *arguments: run_frozen(current.leaves.call(*arguments)),
    _unfilled,
)
