"""What all converted layers share: choosing a call's numerics, and DelayedScaling's state."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .. import _history
from .._arguments import Precision, parse_numerics
from .._autocast.regions import Overrides, Setting, regions
from .._autocast.replay import NOT_IN_BACKWARD, may_involve_checkpoint, surroundings_for
from .._ops import Numerics, observe, roll_history, thread_state
from .._recipes import DelayedScaling, Recipe
from .._scale_updates import follow_optimizer_steps

PARAMETER_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

_STOCK = Setting(None)
# Checkpoint keys that make the history in memory out of date.
_REPLACES_HISTORY = ("weight", "parametrizations.weight", _history.KEY)


class ConvertedLayer(torch.nn.Module):
    """A mixin that goes before a stock layer's class. Its subclasses supply the product."""

    _own_setting = _STOCK
    # Not a buffer: .to(dtype) would cast a buffer, and DistributedDataParallel broadcast it.
    _amax_history: Tensor | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # The one step that construction, unpickling and every kind of copy have in common.
        layer = super().__new__(cls)
        follow_optimizer_steps(layer)
        return layer

    def __init__(
        self, *args: Any, precision: Precision = "bf16", recipe: Recipe | None = None, **kwargs: Any
    ) -> None:
        numerics = parse_numerics(precision, recipe)
        super().__init__(*args, **kwargs)
        self._configure(numerics)

    def _multiply(
        self, input: Tensor, numerics: Numerics, out_dtype: torch.dtype, history: Tensor | None
    ) -> Tensor:
        raise NotImplementedError

    def _multiply_in_fp32(self, input: Tensor) -> Tensor:
        """The stock result for float32 operands, which errors are measured against."""
        raise NotImplementedError

    def _configure(self, numerics: Numerics) -> None:
        history = None
        if isinstance(numerics.recipe, DelayedScaling):
            history = _history.resized(self._amax_history, numerics.recipe.amax_history_len)
        self._own_setting = Setting(numerics)
        self._amax_history = history
        follow_optimizer_steps(self)

    def _unconfigure(self) -> None:
        vars(self).pop("_own_setting", None)
        vars(self).pop("_amax_history", None)

    def _setting_under(self, overrides: Overrides) -> Setting:
        if torch.is_autocast_enabled("cpu"):
            setting = overrides.with_torch_autocast
        else:
            setting = overrides.without_torch_autocast
        return self._own_setting if setting is None else setting

    def _current_setting(self) -> Setting:
        region = regions.innermost
        return self._own_setting if region is None else self._setting_under(region.overrides)

    def _forward(self, input: Tensor) -> Tensor:
        if not isinstance(input, Tensor):
            return self._trace_as_leaf(input)
        if is_compiling() or not may_involve_checkpoint():
            return self._run(input, self._current_setting())
        overrides, exact = surroundings_for(self)
        exact_before, thread_state.exact = thread_state.exact, exact
        try:
            return self._run(input, self._setting_under(overrides))
        finally:
            thread_state.exact = exact_before

    def _run(self, input: Tensor, setting: Setting) -> Tensor:
        numerics = setting.numerics
        if numerics is None:
            return super().forward(input)
        history = None
        if isinstance(numerics.recipe, DelayedScaling):
            if setting.calibrating:
                return self._calibrate(input, numerics.recipe)
            if not input.is_meta:
                history = self._history_for(numerics.recipe, torch.is_grad_enabled())
        if torch.is_autocast_enabled("cpu") and input.is_cpu:
            return self._multiply(input, numerics, torch.get_autocast_dtype("cpu"), history)
        return self._multiply(input, numerics, input.dtype, history)

    def _calibrate(self, input: Tensor, recipe: DelayedScaling) -> Tensor:
        output = super().forward(input)
        if is_compiling() or torch._C._current_graph_task_id() == NOT_IN_BACKWARD:
            history = self._history_for(recipe, recording=True)
            assert history is not None
            observe(history, input.detach(), self.weight.detach())  # type: ignore[operator]
            roll_history(history)
        return output

    def _history_for(self, recipe: DelayedScaling, recording: bool) -> Tensor | None:
        """The history at the recipe's length. Only a call that records may change the layer."""
        history = self._amax_history
        if history is None and not recording:
            return None
        if history is None or _history.length_of(history) != recipe.amax_history_len:
            history = _history.resized(history, recipe.amax_history_len)
            if recording:
                self._amax_history = history
        return history

    def _trace_as_leaf(self, input: object) -> Any:
        """Stay one node in a torch.fx graph, as stock layers do, so regions still apply."""
        if not isinstance(input, torch.fx.Proxy):
            raise TypeError(f"input must be a Tensor, got {type(input).__name__}")
        tracer: Any = input.tracer
        path = tracer.path_of_module(self)
        if not path:
            raise RuntimeError(
                "torch.fx cannot trace a lone mixprec layer; wrap it in torch.nn.Sequential"
            )
        return tracer.create_proxy("call_module", path, (input,), {})

    def __prepare_scriptable__(self) -> None:
        raise RuntimeError(
            "torch.jit.script cannot compile mixprec layers; use torch.compile or torch.export, "
            "or call mixprec.revert first"
        )

    def _describe_setting(self) -> str:
        numerics = self._own_setting.numerics
        if numerics is None:
            return "precision=stock"
        recipe = "" if numerics.recipe is None else f", recipe={type(numerics.recipe).__name__}"
        return f"precision={numerics.precision}{recipe}"

    def extra_repr(self) -> str:
        return ", ".join(filter(None, (super().extra_repr(), self._describe_setting())))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._amax_history is not None:
            destination[prefix + _history.KEY] = self._amax_history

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
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        own_keys = [key for key in state_dict if key.startswith(prefix)]
        for key in own_keys:
            if key.startswith(prefix + _history.KEY_STEM):
                if key in unexpected_keys:
                    unexpected_keys.remove(key)
                fault = _history.checkpoint_fault(key[len(prefix) :], state_dict[key])
                if fault is not None:
                    error_msgs.append(f'cannot load "{key}": {fault}')
                    return
        # A partial load that has nothing for this layer must leave it alone.
        if any(key[len(prefix) :].startswith(_REPLACES_HISTORY) for key in own_keys):
            self._load_history(state_dict.get(prefix + _history.KEY))

    def _load_history(self, saved: Tensor | None) -> None:
        numerics = self._own_setting.numerics
        if numerics is not None and isinstance(numerics.recipe, DelayedScaling):
            self._amax_history = _history.resized(saved, numerics.recipe.amax_history_len)
        elif saved is not None:
            self._amax_history = _history.resized(saved, _history.length_of(saved))
        else:
            self._amax_history = None
