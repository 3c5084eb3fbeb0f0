"""What all converted layers share: choosing a call's numerics, and DelayedScaling's state."""

import itertools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from mixprec._autocast import call_unintercepted, output_dtype
from mixprec._autocast.replay import replay_in_backward
from mixprec._core.numerics import FLOAT_DTYPES, Numerics, Precision, parse_numerics
from mixprec._core.precedence import STOCK, Setting, resolve
from mixprec._core.recipes import AnyRecipe, DelayedScaling
from mixprec._core.state import thread
from mixprec._ops.history import note_amax, roll_history
from mixprec._torch.autograd import in_backward
from mixprec._torch.tracing import is_recorded
from mixprec.nn import _history
from mixprec.nn._scale_updates import follow_optimizer_steps


def check_parameter_dtype(dtype: torch.dtype | None) -> None:
    if dtype is not None and dtype not in FLOAT_DTYPES:
        raise TypeError(f"dtype must be float32, bfloat16 or float16, got {dtype}")


def note_calibration(history: Tensor, input: Tensor, weight: Tensor) -> None:
    """Add one step to a history, unless activation checkpointing is repeating the call."""
    if is_compiling() or not in_backward():
        note_amax(history, input.detach(), weight.detach())
        roll_history(history)


def needs_stock(input: Tensor) -> bool:
    """We have no kernels for a sparse input, and ONNX has no operators for ours."""
    if input.layout is not torch.strided:
        return input.layout is not torch.jagged
    return "torch.onnx" in sys.modules and is_recorded() and torch.onnx.is_in_onnx_export()


def float_or_none(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.float()


def with_prefixes(state: dict[str, Any], kinds: Mapping[str, type]) -> dict[str, Any]:
    """A pickled layer's attributes. Those of version 1, given with their types, had no prefix."""
    if any(name.startswith("_mp_") for name in state):
        return state
    return {"_mp" + k if isinstance(v, kinds.get(k, ())) else k: v for k, v in state.items()}


class OwnLayer(torch.nn.Module):
    """A converted or a quantized layer.

    It is mixed into users' subclasses, so every name that it adds starts with ``_mp_``.
    """

    # Stock methods that no longer run, so that a subclass's own would be lost.
    _mp_replaced_methods: tuple[str, ...] = ("forward",)
    # What the stock forward calls, the layer's own name first. A region may deny any of them.
    _mp_operators: tuple[str, ...]
    _mp_describe_setting: Callable[..., str]

    def _mp_run_stock(self, *args: Any, **kwargs: Any) -> Any:
        return super().forward(*args, **kwargs)

    def _mp_trace_as_leaf(self, input: object, *rest: Any) -> Any:
        """Stay one node in a torch.fx graph, as stock layers do, so regions still apply."""
        if not isinstance(input, torch.fx.Proxy):
            raise TypeError(f"input must be a Tensor, got {type(input).__name__}")
        tracer: Any = input.tracer
        path = tracer.path_of_module(self)
        if not path:
            raise RuntimeError(
                "torch.fx cannot trace a lone mixprec layer; wrap it in torch.nn.Sequential"
            )
        if not type(self).forward.__module__.startswith(f"{__package__}."):
            # A subclass's forward is being traced, and must not run twice.
            return tracer.create_proxy("call_method", "_mp_forward", (self, input, *rest), {})
        return tracer.create_proxy("call_module", path, (input, *rest), {})

    def __prepare_scriptable__(self) -> None:
        raise RuntimeError(
            "torch.jit.script cannot compile mixprec layers; use torch.compile or torch.export, "
            "or call mixprec.revert first"
        )

    def extra_repr(self) -> str:
        return ", ".join(filter(None, (super().extra_repr(), self._mp_describe_setting())))


class ConvertedLayer(OwnLayer):
    """A mixin that goes before a stock layer's class. Its subclasses supply the product.

    Methods that take ``*rest`` get the stock forward's further arguments, by position.
    """

    # Loading one of these makes the histories in memory out of date.
    _mp_weight_names: tuple[str, ...] = ("weight",)
    _mp_history_names: tuple[str, ...] = (_history.NAME,)

    # (input, numerics, output dtype, history, *rest) -> output
    _mp_multiply: Callable[..., Tensor]
    # (input, *rest) -> the stock result for float32 operands, which errors are measured against
    _mp_multiply_in_fp32: Callable[..., Tensor]

    _mp_own_setting = STOCK

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in cls._mp_history_names:
            setattr(cls, _history.key_for(name), _history.KeyAttribute(name))

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # The one step that construction, unpickling and every kind of copy have in common.
        layer = super().__new__(cls)
        follow_optimizer_steps(layer)
        replay_in_backward()
        return layer

    def __init__(
        self,
        *args: Any,
        precision: Precision = "bf16",
        recipe: AnyRecipe | None = None,
        **kwargs: Any,
    ) -> None:
        numerics = parse_numerics(precision, recipe)
        super().__init__(*args, **kwargs)
        self._mp_configure(numerics)

    def __setstate__(self, state: dict[str, Any]) -> None:
        kinds = {"_own_setting": Setting} | {"_" + name: Tensor for name in self._mp_history_names}
        super().__setstate__(with_prefixes(state, kinds))

    def _mp_remark(self, numerics: Numerics, *arguments: Any) -> str | None:
        """What ``report`` must add to the precision, given a call's arguments if it has any."""
        return None

    def _mp_runs_in(self, numerics: Numerics) -> Numerics:
        return numerics

    def _mp_rounded_inputs(self, numerics: Numerics, input: Tensor, *rest: Any) -> list[Tensor]:
        """The inputs of which a call keeps a rounded copy for its backward pass."""
        return [input]

    def _mp_configure(self, numerics: Numerics) -> None:
        self._mp_own_setting = Setting(numerics)
        delayed = isinstance(numerics.recipe, DelayedScaling)
        self._mp_set_histories(_history.held_by(self) if delayed else {})
        follow_optimizer_steps(self)
        replay_in_backward()

    def _mp_unconfigure(self) -> None:
        vars(self).pop("_mp_own_setting", None)
        self._mp_set_histories({})

    def _mp_set_histories(self, sources: dict[str, Tensor]) -> None:
        """Hold copies of ``sources``, at the length of the layer's own recipe if it has one."""
        numerics = self._mp_own_setting.numerics
        recipe = None if numerics is None else numerics.recipe
        # Not buffers: .to(dtype) would cast those, and DistributedDataParallel broadcast them.
        for name in self._mp_history_names:
            source, attribute = sources.get(name), _history.attribute_for(name)
            if isinstance(recipe, DelayedScaling):
                vars(self)[attribute] = _history.resized(source, recipe.amax_history_len)
            elif source is not None:
                vars(self)[attribute] = _history.resized(source, _history.length_of(source))
            else:
                vars(self).pop(attribute, None)

    def _mp_current_setting(self) -> Setting:
        return resolve(layer=self._mp_own_setting, operators=self._mp_operators)

    def _mp_forward(self, input: Tensor, *rest: Any) -> Any:
        if not isinstance(input, Tensor):
            return self._mp_trace_as_leaf(input, *rest)
        if thread.state.region is None:  # What `resolve` would say, without its Python frames.
            return self._mp_run(self._mp_own_setting, input, *rest)
        setting = self._mp_current_setting()
        if setting.numerics is None:
            return self._mp_run(setting, input, *rest)
        return call_unintercepted(self._mp_run, setting, input, *rest)

    def _mp_run(self, setting: Setting, input: Tensor, *rest: Any) -> Any:
        numerics = setting.numerics
        if numerics is None or needs_stock(input):
            return self._mp_run_stock(input, *rest)
        history = None
        if isinstance(numerics.recipe, DelayedScaling) and not input.is_meta:
            history = self._mp_history_for(numerics.recipe, setting.calibrating)
        if not setting.calibrating:
            return self._mp_multiply(input, numerics, output_dtype(input), history, *rest)
        output = self._mp_run_stock(input, *rest)
        if history is not None:
            note_calibration(history, input, self.weight)  # type: ignore[arg-type]
        return output

    def _mp_history_for(
        self, recipe: DelayedScaling, calibrating: bool, name: str = _history.NAME
    ) -> Tensor | None:
        """The history at the recipe's length. Only a call that records may change the layer."""
        recording = calibrating or torch.is_grad_enabled()
        history = getattr(self, _history.attribute_for(name), None)
        if history is None and not recording:
            return None
        if history is None or _history.length_of(history) != recipe.amax_history_len:
            history = _history.resized(history, recipe.amax_history_len)
            if recording:
                setattr(self, _history.attribute_for(name), history)
        return history

    def _mp_describe_setting(self) -> str:
        numerics = self._mp_own_setting.numerics
        if numerics is None:
            return "precision=stock outside regions"
        recipe = "" if numerics.recipe is None else f", recipe={type(numerics.recipe).__name__}"
        return f"precision={numerics.precision}{recipe}"

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, history in _history.held_by(self).items():
            destination[prefix + _history.key_for(name)] = history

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
        own_keys = [key[len(prefix) :] for key in state_dict if key.startswith(prefix)]
        saved: dict[str, Tensor] = {}
        faults, ours = [], set()
        for name, key in itertools.product(self._mp_history_names, own_keys):
            if key.startswith(name + _history.VERSION_MARK):
                ours.add(prefix + key)
                saved[name] = state_dict[prefix + key]
                if fault := _history.checkpoint_fault(name, key, saved[name]):
                    faults.append(f'cannot load "{prefix}{key}": {fault}')
        if faults:
            error_msgs.extend(faults)
            return
        names = self._mp_weight_names
        has_weight = any(k.removeprefix("parametrizations.").startswith(names) for k in own_keys)
        if has_weight:  # Should the load be cut short, an empty history suits any weight.
            self._mp_set_histories({})
        rest = {key: value for key, value in state_dict.items() if key not in ours}
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        if saved:  # A partial load must leave alone what it has nothing for.
            self._mp_set_histories(_history.held_by(self) | saved)
