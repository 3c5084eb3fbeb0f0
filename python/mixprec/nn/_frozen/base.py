"""What all quantized layers share: holding, casting, saving and loading frozen weights."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.jit import is_tracing
from torch.utils.weak import WeakTensorKeyDictionary

from mixprec._autocast import call_unintercepted
from mixprec._compile.leaves import leaf_for, takes_leaves
from mixprec._core.commits import finish
from mixprec._core.watch import Watch
from mixprec._ops.frozen import DYNAMIC, INT4, STATIC, Scheme, multiplies_integers
from mixprec._torch.modes import function_mode_count
from mixprec.nn._frozen import state_dict as state
from mixprec.nn._frozen.stored import Stored
from mixprec.nn._frozen.weight import FrozenWeight, frozen_parameter
from mixprec.nn._layer import OwnLayer, needs_stock, with_prefixes

REPLACED = "multiplies as a stock one, since a float tensor has taken the place of its weight"
_HEAD_IS_DYNAMIC = "a tied head scales its input by column, so no calibrated range applies"
# A float parameter that was assigned -> the frozen one that took its place.
_assigned = WeakTensorKeyDictionary()


class Frozen:
    """How a layer rounds the input that it multiplies by one of its weights."""

    def __init__(self, scheme: Scheme, trainable: bool, note: str | None) -> None:
        self.scheme, self.was_trainable = scheme, trainable
        self.note = note  # why the scheme is not the one that was asked for

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Version 1 held the codes here too.
        vars(self).update({key: value for key, value in state.items() if key != "stored"})


def stored_of(weight: Any) -> Stored:
    stored = weight.stored
    if is_compiling():  # Tracers follow the tensors that the weight itself names.
        tensors = weight.held, weight.scales, weight.column_scales, weight.column_means
        return type(stored)(
            *tensors,
            stored.block_rows,
            stored.block_cols,
            plain_shape=stored.plain_shape,
            experts=stored.experts,
            order=weight.order,
        )
    return stored


class QuantizedLayer(OwnLayer):
    """A mixin that goes before a stock layer's class. ``quantize`` makes its instances.

    Only its parameters hold the codes, since tools swap parameters without telling the layer.
    """

    _mp_transposed = False  # whether the stock weight is [in, out]
    _mp_may_be_int4 = False
    # By the parameter's name.
    _mp_frozen: dict[str, Frozen]

    # (*arguments of forward) -> its result
    _mp_compute: Callable[..., Any]
    # (input, the leaf's key, the weight's shape) -> the same result, if it can be a leaf
    _mp_call_leaf: Any = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(with_prefixes(state, {"_frozen": dict}))
        self._mp_hold_weights()

    def _mp_forward(self, input: Tensor, *rest: Any) -> Any:
        if not isinstance(input, Tensor):
            return self._mp_trace_as_leaf(input, *rest)
        if function_mode_count():
            return call_unintercepted(self._mp_run, input, *rest)
        # Python calls a method more quickly without a `*`, which shows in a small Linear.
        return self._mp_run(input, *rest) if rest else self._mp_run(input)

    def _mp_run(self, input: Tensor, *rest: Any) -> Any:
        may_be_leaf = is_dynamo_compiling() and takes_leaves() and not input.is_nested
        if may_be_leaf and (leaf := leaf_for(id(self))):
            return self._mp_call_leaf(input, *leaf)
        for name in self._mp_frozen:
            if not isinstance(self._parameters.get(name), FrozenWeight):
                if not is_compiling():
                    warnings.warn(f"a quantized layer {REPLACED}", stacklevel=1)
                return self._mp_run_stock(input, *rest)
        if needs_stock(input):
            return self._mp_run_stock(input, *rest)
        return self._mp_compute(input, *rest) if rest else self._mp_compute(input)

    def _mp_operands(self) -> tuple[Any, ...]:
        """For `Leaves`, which asks again when anything in `_mp_watch` has changed."""
        own = self._parameters
        weight, bias = own.get("weight"), own.get("bias")
        if self._mp_call_leaf is None or not isinstance(weight, FrozenWeight) or "bias" not in own:
            return ()
        stored, scheme = weight.stored, self._mp_frozen["weight"].scheme
        if stored.column_scales is not None or stored.order is not None:
            return ()
        # Assigning its `data` keeps a parameter's identity.
        dtype, is_dense = (None, True) if bias is None else (bias.dtype, bias.is_contiguous())
        return stored.held, stored.scales, bias, dtype, is_dense, scheme, stored.plain_shape

    def _mp_watch(self, watch: Watch) -> None:
        own: Any = self._parameters
        watch.attributes(self, "_parameters", "_mp_frozen")
        watch.entry(own, "weight")
        watch.entry(own, "bias")
        watch.attributes(own["weight"], "stored")
        watch.attributes(own["weight"].stored, "held", "scales", "column_scales", "plain_shape")

    def _mp_weights(self) -> dict[str, FrozenWeight]:
        """Its frozen weights, but for any that pruning or ``functional_call`` has replaced."""
        weights: dict[str, Any] = {name: self._parameters.get(name) for name in self._mp_frozen}
        return {name: x for name, x in weights.items() if isinstance(x, FrozenWeight)}

    def _mp_stored(self, name: str = "weight") -> Stored:
        return stored_of(self._parameters[name])

    # torch.jit.save would read a frozen weight's storage, which is empty, and crash. A trace
    # leaves out these names, but only for a module that exports a method.
    __jit_ignored_attributes__ = (
        "_mp_frozen",
        *("weight", "gate_up_proj", "up_proj", "down_proj"),
        *(f"{x}_proj_weight" for x in ("in", "q", "k", "v")),
    )

    @torch.jit.export
    def _mp_exported(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        """A traced parent that reads a weight gets its values, so the trace holds the codes."""
        value = super().__getattr__(name)
        return value.dequantize() if is_tracing() and isinstance(value, FrozenWeight) else value

    def _mp_weights_only_reason(self) -> str | None:
        """Why the layer leaves its input unrounded, whatever its scheme."""
        return None

    def _mp_hold_weights(self) -> None:
        """Puts each weight in the layout of the kernel that multiplies by it."""
        for name, weight in self._mp_weights().items():
            stored, scheme = weight.stored, self._mp_frozen[name].scheme
            is_integer = (
                multiplies_integers(stored.held, scheme) and not self._mp_weights_only_reason()
            )
            stored.hold_for(stored.experts or vars(self).get("groups", 1) if is_integer else None)

    def _mp_freeze(self, name: str, weight: Any, scheme: Scheme, note: str | None = None) -> None:
        held, stored = vars(self).get("_mp_frozen", {}), weight.stored
        old: Any = self._parameters.get(name)
        trainable = held[name].was_trainable if name in held else old.requires_grad
        if stored.column_scales is not None and scheme.activations == STATIC:
            scheme, note = Scheme(DYNAMIC), _HEAD_IS_DYNAMIC
        scheme = scheme._replace(block_rows=stored.block_rows, block_cols=stored.block_cols)
        held = held | {name: Frozen(scheme, trainable, note)}
        finish(
            lambda: (vars(self).update(_mp_frozen=held), self._parameters.update({name: weight}))
        )
        self._mp_hold_weights()

    def register_parameter(self, name: str, param: Any) -> None:
        """Assigning a parameter ends here. As in a stock layer, it replaces this layer's only."""
        frozen = vars(self).get("_mp_frozen", {}).get(name)
        if frozen is None or not isinstance(param, torch.nn.Parameter):
            return super().register_parameter(name, param)
        old, scheme, note = self._mp_weights().get(name), frozen.scheme, frozen.note
        if not (isinstance(param, FrozenWeight) and param.transposed == self._mp_transposed):
            if old is None:
                return super().register_parameter(name, param)
            param = _frozen_like(old, param)
        elif (
            old is not None
            and old.stored.precision != param.stored.precision
            and scheme.activations == STATIC
        ):
            scheme, note = Scheme(DYNAMIC), "dynamic, since its weight has another precision now"
        self._mp_freeze(name, param, scheme, note)

    def _mp_without_weights(self, stock_step: Callable[[], object]) -> None:
        """Hides the frozen weights from a stock method that treats each parameter as float."""
        weights: dict[str, Any] = self._mp_weights()
        try:
            self._parameters.update(dict.fromkeys(weights))
            stock_step()
            self._parameters.update(weights)
        except BaseException:  # Unlike `finally`, this also covers an interrupt in the last line.
            self._parameters.update(weights)
            raise

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """A cast changes only the dtype in which the weights present themselves."""
        stock_apply = super()._apply
        self._mp_without_weights(lambda: stock_apply(fn, recurse))
        for weight in self._mp_weights().values():
            probe = fn(torch.empty(1, dtype=weight.dtype, device=weight.device))
            stored = _placed_like(weight.stored, probe)
            if stored is not weight.stored or probe.dtype != weight.dtype:
                weight.become(stored, probe.dtype)
        if not all(weight.stored.layouts_chosen for weight in self._mp_weights().values()):
            self._mp_hold_weights()  # They have moved.
        return self

    def _mp_precision(self) -> str:
        for weight in self._mp_weights().values():
            return {INT4: "int4", torch.int8: "int8"}.get(weight.stored.precision, "fp8")
        return "stock"

    def _mp_describe_setting(self) -> str:
        return f"quantized={self._mp_precision()}"

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, weight in self._mp_weights().items():
            scheme = self._mp_frozen[name].scheme
            entries = state.entries(
                weight.stored, scheme, weight.transposed, prefix + name, destination
            )
            destination.update({prefix + name + suffix: x for suffix, x in entries.items()})

    def _mp_read_state(
        self, state_dict: Mapping[str, Any], prefix: str
    ) -> dict[str, tuple[Scheme, Stored | None]]:
        """What a load would set, by weight. A tied weight's codes may be under another name."""
        result = {}
        for name, weight in self._mp_weights().items():
            if found := state.entries_in(state_dict, prefix + name):
                try:
                    result[name] = _read_weight(found, weight, self._mp_may_be_int4)
                except ValueError as error:
                    raise ValueError(f'cannot load "{prefix}{name}": {error}') from None
        return result

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        try:
            loaded = self._mp_read_state(state_dict, prefix)
        except ValueError as error:
            error_msgs.append(str(error))
            return
        weights, stock_load = self._mp_weights(), super()._load_from_state_dict
        ours = {prefix + name + suffix for name in weights for suffix in state.SUFFIXES}
        rest = {key: value for key, value in state_dict.items() if key not in ours}
        lists = missing_keys, unexpected_keys, error_msgs
        self._mp_without_weights(lambda: stock_load(rest, prefix, local_metadata, strict, *lists))
        assign = local_metadata.get("assign_to_params_buffers", False)
        for name, weight in weights.items():
            scheme, stored = loaded.get(name, (None, None))
            if scheme is None:
                missing_keys.append(prefix + name + state.format_of(weight.stored))
            else:
                self._mp_load_weight(name, scheme, stored, assign)
            if stored is None:
                held = weight.stored.tensors()
                missing_keys += [prefix + name + s for s, f in state.SHARED.items() if f in held]

    def _mp_load_weight(self, name: str, scheme: Scheme, new: Stored | None, assign: bool) -> None:
        frozen, weight = self._mp_frozen[name], self._mp_weights()[name]
        own = weight.stored
        in_place = new is not None and not (assign or weight.is_meta) and new.form() == own.form()
        if new is not None and not in_place:
            with torch.inference_mode(False):
                new = replace(new if assign else new.mapped(torch.clone), warned=own.warned)

        def load() -> None:
            if new is not None:
                own.overwrite(new) if in_place else weight.become(new, weight.dtype)
            if scheme != frozen.scheme:
                frozen.scheme, frozen.note = scheme, None

        finish(load)
        self._mp_hold_weights()


def _frozen_like(old: FrozenWeight, value: Tensor) -> FrozenWeight:
    """Layers of one model that are given the same parameter are tied by it."""
    tie = _assigned.get(value)
    if (
        tie is not None
        and tie.stored.warned is old.stored.warned
        and tie.transposed == old.transposed
    ):
        tie.data = value
        return tie
    _assigned[value] = frozen_parameter(old.stored_for(value), value.dtype, old.transposed)
    return _assigned[value]


def _read_weight(
    found: Mapping[str, Any], own: FrozenWeight, may_be_int4: bool
) -> tuple[Scheme, Stored | None]:
    scheme = state.read_scheme(found)
    if state.SHARED.keys().isdisjoint(found):
        return scheme, None
    stored = state.read_stored(found, scheme, own.size(), own.transposed, bool(own.stored.experts))
    # Which layers of an int4 model are int8 depends on their values.
    if stored.held.dtype != own.held.dtype or (stored.precision is INT4 and not may_be_int4):
        raise ValueError(f"it is {stored.precision}, but the layer holds {own.stored.precision}")
    if stored.column_scales is not None and scheme.activations == STATIC:
        raise ValueError("a weight with column terms cannot have a static input")
    return scheme, stored


def _placed_like(stored: Stored, probe: Tensor) -> Stored:
    """On the probe's device, and in shared memory if it is there."""
    if stored.held.device != probe.device:
        move: Any = torch.empty_like if stored.held.is_meta else Tensor.to
        with torch.inference_mode(False):
            return stored.mapped(lambda tensor: move(tensor, device=probe.device))
    if probe.is_cpu and probe.is_shared():
        stored.mapped(Tensor.share_memory_)
    return stored
