"""The ways to run a model that are worth trying."""

from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import NamedTuple

import torch
from torch.nn import Conv2d, Module

from mixprec._compile import compile
from mixprec._core import integration
from mixprec._core.methods import is_plain_method, wrap_in_autocast
from mixprec._quantization.quantize import quantize
from mixprec.nn._conversion.convert import convert
from mixprec.nn._conversion.kinds import has_quantized_form


class Step(NamedTuple):
    code: str  # with {} for the model
    change: Callable[[Module], object]  # in place


class Way(NamedTuple):
    name: str
    steps: tuple[Step, ...]
    is_autocast: bool = False

    @property
    def code(self) -> str:
        code = "model"
        for step in self.steps:
            code = step.code.format(code)
        return code

    def apply(self, model: Module) -> None:
        for step in self.steps:
            step.change(model)

    def after(self, *steps: Step) -> "Way":
        return self._replace(steps=(*steps, *self.steps))


def _open_autocast_in(names: set[str], model: Module) -> None:
    """The nearest that a model can come to having a block around its callers."""
    autocast = partial(torch.autocast, "cpu", torch.bfloat16)
    for name, part in model.named_modules():
        if name in names:
            wrap_in_autocast(part, "forward", autocast)
        # Between the steps of `generate`, autocast would drop the weights that it has cast.
        generates = is_plain_method(part, "generate")
        if generates and any(inner in names for inner, _ in part.named_modules(prefix=name)):
            wrap_in_autocast(part, "generate", autocast)


def _verb(function: Callable[..., Module], precision: str) -> Step:
    code = f'mixprec.{function.__name__}({{}}, "{precision}")'
    return Step(code, partial(function, precision=precision))


TO_FP32 = Step("{}.float()", methodcaller("float"))
TO_CHANNELS_LAST = Step(
    "{}.to(memory_format=torch.channels_last)",
    methodcaller("to", memory_format=torch.channels_last),
)
COMPILE = Step("mixprec.compile({})", compile)
TO_BF16 = Step("{}.bfloat16()", methodcaller("bfloat16"))
_AUTOCAST = 'with torch.autocast("cpu", torch.bfloat16): run({})'
CHANNELS_LAST = Way("stock fp32, channels last", (TO_CHANNELS_LAST,))


def _compiled(name: str, *steps: Step) -> Way:
    return Way(f"{name}, compiled", (*steps, COMPILE))


def _plain_and_compiled(name: str, step: Step) -> list[Way]:
    return [Way(name, (step,)), _compiled(name, step)]


def _is_mostly_frozen(model: Module) -> bool:
    weights = [
        x for layer in filter(has_quantized_form, model.modules()) for x in layer.parameters()
    ]
    return 2 * sum(x.numel() for x in weights if not x.requires_grad) > sum(
        map(torch.numel, weights)
    )


def ways_for(model: Module, training: bool, called: set[str]) -> list[Way]:
    """All but stock fp32. fp8 and fp16 are left out, since bf16 or int8 is as fast."""
    ways = [CHANNELS_LAST] if any(isinstance(x, Conv2d) for x in model.modules()) else []
    if not training:
        ways.append(Way("stock bf16", (TO_BF16,)))
    autocast = Step(_AUTOCAST, partial(_open_autocast_in, called))
    ways.append(Way("stock bf16, autocast", (autocast,), is_autocast=True))
    ways += _plain_and_compiled("bf16", _verb(convert, "bf16"))
    if training:
        ways += _plain_and_compiled("int8", _verb(convert, "int8"))
        if _is_mostly_frozen(model):
            ways += _plain_and_compiled("frozen int8", _verb(quantize, "int8"))
        return ways
    ways += _plain_and_compiled("int8", _verb(quantize, "int8"))
    # Generating is bound by the weights' bytes. Other models would need a calibration for int4.
    if integration.active.language_models(model) and hasattr(model, "generate"):
        ways.append(_compiled("bf16 weights", TO_BF16, _verb(convert, "bf16")))
        ways.append(_compiled("int4", _verb(quantize, "int4")))
    return ways
