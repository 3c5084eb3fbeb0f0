"""What all quantized layers share: holding, casting, saving and loading frozen weights."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch._C import _len_torch_dispatch_stack, _len_torch_function_stack
from torch.compiler import is_compiling
from torch.jit import is_tracing

from .._ops.frozen import STATIC, Scheme
from . import _quantized_state as state
from ._frozen_weight import FrozenWeight, Stored, refuse_write
from ._layer import OwnLayer, unwatched, with_prefixes


class Frozen:
    """One weight of a layer, and how the layer rounds the input that it multiplies."""

    def __init__(self, stored: Stored, scheme: Scheme, trainable: bool, note: str | None) -> None:
        self.stored, self.scheme = stored, scheme
        self.was_trainable = trainable
        self.note = note  # why the scheme is not the one that was asked for


class QuantizedLayer(OwnLayer):
    """A mixin that goes before a stock layer's class. ``quantize`` makes its instances."""

    _mp_transposed = False  # whether the stock weight is [in, out]
    # By the parameter's name. Calls read these, as Module.__getattr__ is slow.
    _mp_frozen: dict[str, Frozen]

    # (*arguments of forward) -> its result
    _mp_run: Callable[..., Any]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(with_prefixes(state, {"_frozen": dict}))

    def _mp_forward(self, input: Tensor, *rest: Any) -> Any:
        if not isinstance(input, Tensor):
            return self._mp_trace_as_leaf(input, *rest)
        if not (is_compiling() or _len_torch_dispatch_stack()):  # Tracers put in stand-ins.
            self._mp_check_weights()
        if _len_torch_function_stack():
            return unwatched(self._mp_run, input, *rest)
        return self._mp_run(input, *rest)

    def _mp_check_weights(self) -> None:
        """``torch.func.functional_call`` swaps parameters behind the layer's back."""
        for name, frozen in self._mp_frozen.items():
            if getattr(self._parameters[name], "stored", None) is not frozen.stored:
                refuse_write()

    # torch.jit.save would read a frozen weight's storage, which is empty, and crash. A trace
    # leaves out these names, but only for a module that exports a method.
    __jit_ignored_attributes__ = (
        "_mp_frozen",
        "weight",
        *(f"{x}_proj_weight" for x in ("in", "q", "k", "v")),
    )

    @torch.jit.export
    def _mp_exported(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        """A trace of a parent that reads a weight holds the codes, for the same reason."""
        value = super().__getattr__(name)
        return value.dequantize() if is_tracing() and isinstance(value, FrozenWeight) else value

    def _mp_weights_only_reason(self) -> str | None:
        """Why the layer leaves its input unrounded, whatever its scheme."""
        return None

    def _mp_freeze(self, name: str, weight: Any, scheme: Scheme, note: str | None = None) -> None:
        trainable = self._parameters[name].requires_grad  # type: ignore[union-attr]
        scheme = scheme._replace(
            block_rows=weight.stored.block_rows, block_cols=weight.stored.block_cols
        )
        vars(self).setdefault("_mp_frozen", {})[name] = Frozen(
            weight.stored, scheme, trainable, note
        )
        self._parameters[name] = weight

    def __setattr__(self, name: str, value: Any) -> None:
        self._mp_check_assignment(name, value)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        self._mp_check_assignment(name, None)
        super().__delattr__(name)

    def _mp_check_assignment(self, name: str, value: object) -> None:
        frozen = vars(self).get("_mp_frozen", {}).get(name)
        if frozen and not (isinstance(value, FrozenWeight) and value.stored is frozen.stored):
            refuse_write()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """A cast changes only the dtype in which the weights present themselves."""
        weights: dict[str, Any] = {name: self._parameters[name] for name in self._mp_frozen}
        self._parameters.update(dict.fromkeys(weights))
        try:
            super()._apply(fn, recurse)
            for name, weight in weights.items():
                probe = fn(torch.empty(1, dtype=weight.dtype, device=weight.device))
                _follow(weight.stored, probe)
                weights[name] = weight.renewed(probe.dtype)
        finally:
            self._parameters.update(weights)
        return self

    def _mp_precision(self) -> str:
        codes = next(iter(self._mp_frozen.values())).stored.codes
        return "int8" if codes.dtype == torch.int8 else "fp8"

    def _mp_describe_setting(self) -> str:
        return f"quantized={self._mp_precision()}"

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, frozen in self._mp_frozen.items():
            entries = state.entries(frozen.stored, frozen.scheme, self._mp_transposed)
            destination.update({prefix + name + suffix: x for suffix, x in entries.items()})

    def _mp_read_state(
        self, state_dict: Mapping[str, Any], prefix: str
    ) -> dict[str, tuple[Scheme, Stored | None]]:
        """What a load would set, by weight. A tied weight's codes may be under another name."""
        result = {}
        for name, frozen in self._mp_frozen.items():
            if found := state.entries_in(state_dict, prefix + name):
                try:
                    result[name] = self._mp_read_weight(
                        found, frozen.stored, getattr(self, name).shape
                    )
                except ValueError as error:
                    raise ValueError(f'cannot load "{prefix}{name}": {error}') from None
        return result

    def _mp_read_weight(
        self, found: Mapping[str, Any], own: Stored, shape: tuple[int, ...]
    ) -> tuple[Scheme, Stored | None]:
        scheme = state.read_scheme(found)
        if state.SHARED.keys().isdisjoint(found):
            return scheme, None
        stored = state.read_stored(found, scheme, shape, self._mp_transposed)
        if stored.codes.dtype != own.codes.dtype:
            raise ValueError(f"it is {stored.codes.dtype}, but the layer holds {own.codes.dtype}")
        if stored.column_scales is not None and scheme.activations == STATIC:
            raise ValueError("a weight with column terms cannot have a static input")
        return scheme, stored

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
        ours = {prefix + name + suffix for name in self._mp_frozen for suffix in state.SUFFIXES}
        rest = {key: value for key, value in state_dict.items() if key not in ours}
        weights: dict[str, Any] = {name: self._parameters[name] for name in self._mp_frozen}
        self._parameters.update(dict.fromkeys(weights))
        try:
            super()._load_from_state_dict(
                rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
            )
        finally:
            self._parameters.update(weights)
        assign = local_metadata.get("assign_to_params_buffers", False)
        for name, frozen in self._mp_frozen.items():
            scheme, stored = loaded.get(name, (None, None))
            if scheme is None:
                missing_keys.append(prefix + name + state.FORMAT)
            elif scheme != frozen.scheme:
                frozen.scheme, frozen.note = scheme, None
            if stored is None:
                held = frozen.stored.tensors()
                missing_keys += [prefix + name + s for s, f in state.SHARED.items() if f in held]
            else:
                _overwrite(frozen.stored, stored, assign)
            self._parameters[name] = weights[name].renewed(weights[name].dtype)


def _follow(stored: Stored, probe: Tensor) -> None:
    """Go to the probe's device, and into shared memory if it is there."""
    for field, tensor in stored.tensors().items():
        if tensor.device != probe.device:
            empty = tensor.is_meta
            moved = (
                torch.empty_like(tensor, device=probe.device) if empty else tensor.to(probe.device)
            )
            setattr(stored, field, moved)
        elif probe.is_cpu and probe.is_shared():
            tensor.share_memory_()


def _overwrite(own: Stored, new: Stored, assign: bool) -> None:
    held = own.tensors()
    for field, tensor in new.tensors().items():
        old = held.get(field)
        if assign:
            continue
        if old is not None and old.shape == tensor.shape and not old.is_meta:
            setattr(new, field, old.copy_(tensor))
        else:
            setattr(new, field, tensor.clone())
    vars(own).update(vars(new))
