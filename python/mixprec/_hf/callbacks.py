"""``master_weights`` for transformers' and Lightning's trainers, which make the optimizer."""

import functools
import importlib
import warnings
from typing import Any, Literal

import torch
from torch.nn import Module

from mixprec._accelerate import accelerate
from mixprec._core.selection import Patterns
from mixprec._optim.attach import check_options, master_weights
from mixprec._optim.optimizer import MasterOptimizer

Library = Literal["transformers", "lightning", "pytorch_lightning"]


def master_weights_callback(
    library: Library,
    *,
    fp32_gradients: bool = False,
    stochastic_rounding: bool = False,
    seed: int = 0,
    fused: bool = True,
    exclude: Patterns = None,
    state_bits: int = 32,
) -> Any:
    """A callback for that library's ``Trainer``, which must be set to bf16 mixed precision.

    When training starts, it calls ``master_weights`` with these arguments, and ``accelerate``.
    """
    if library not in _CALLBACKS:
        raise ValueError(f"library must be one of {list(_CALLBACKS)}, got {library!r}")
    flags = {"fp32_gradients": fp32_gradients, "stochastic_rounding": stochastic_rounding}
    check_options(fp32_gradients, stochastic_rounding, seed, fused, state_bits)
    return _new(
        library,
        {**flags, "seed": seed, "fused": fused, "exclude": exclude, "state_bits": state_bits},
    )


class _Callback:
    def __init__(self, library: str, options: dict[str, Any]) -> None:
        self._library, self._options = library, options

    def __reduce__(self) -> tuple[Any, ...]:
        return _new, (self._library, self._options)

    def _prepare(self, model: Module) -> None:
        """A checkpoint is loaded next, and 16-bit parameters would round it and its state."""
        for parameter in _trainable_16_bit(model):
            parameter.data = parameter.data.float()
            parameter.grad = None

    def _start(self, model: Module, optimizers: list[Any]) -> None:
        for optimizer in optimizers:
            master_weights(model, optimizer, **self._options)
        accelerate()  # The trainer's autocast calls stock's kernels, which may be slower than fp32.


class _ForTransformers(_Callback):
    def on_init_end(self, args: Any, *_: Any, model: Module, **__: Any) -> None:
        _require(args.bf16, "TrainingArguments(bf16=True)")
        self._prepare(model)

    def on_train_begin(
        self, args: Any, state: Any, *_: Any, model: Module, optimizer: Any, **__: Any
    ) -> None:
        _require(args.bf16, "TrainingArguments(bf16=True)")
        while "param_groups" not in vars(optimizer) and hasattr(optimizer, "optimizer"):
            optimizer = optimizer.optimizer  # accelerate wraps it.
        resumed = state.global_step and not isinstance(optimizer, MasterOptimizer)
        if resumed and _trainable_16_bit(model):
            warnings.warn(
                "the checkpoint was rounded to 16 bits before master weights started: give the "
                "callback and the model to Trainer's constructor, or make the model float32",
                stacklevel=2,
            )
        self._start(model, [optimizer])


class _ForLightning(_Callback):
    def setup(self, trainer: Any, pl_module: Module, stage: str) -> None:
        if stage == "fit":
            _require(trainer.precision == "bf16-mixed", 'Trainer(precision="bf16-mixed")')
            self._prepare(pl_module)

    def on_fit_start(self, trainer: Any, pl_module: Module) -> None:
        self._start(pl_module, trainer.optimizers)


_CALLBACKS = {
    "transformers": (_ForTransformers, "transformers", "TrainerCallback"),
    "lightning": (_ForLightning, "lightning.pytorch", "Callback"),
    "pytorch_lightning": (_ForLightning, "pytorch_lightning", "Callback"),
}


def _new(library: str, options: dict[str, Any]) -> Any:
    return _class_for(library)(library, options)


@functools.cache
def _class_for(library: str) -> type:
    ours, module, base = _CALLBACKS[library]
    return type("MasterWeights", (ours, getattr(importlib.import_module(module), base)), {})


def _trainable_16_bit(model: Module) -> list[torch.nn.Parameter]:
    return [p for p in model.parameters() if p.requires_grad and p.itemsize == 2]


def _require(is_mixed: bool, setting: str) -> None:
    if not is_mixed:
        raise ValueError(f"master weights need a forward pass under autocast: use {setting}")
