"""Reading IPEX's int8 calibration files. Only Linear and convolution calls are read.

- Version 1.x wrote a list of calls, with multipliers for scales.
- A development version of 2021 wrote a list of calls, with steps and zero points.
- Version 2.8 writes an object keyed by parent module, with steps and the layers' names.
"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from mixprec._quantization.ranges import Step, is_shape

LINEAR, CONVOLUTION = "Linear", "Convolution"
# As IPEX spells them.
MIN_MAX, MOVING_AVERAGE = "min_max", "moving_averager_min_max"

_KINDS = {
    LINEAR: re.compile(r"linear(fuse\w+|_\w+)?", re.IGNORECASE),
    CONVOLUTION: re.compile(r"(convolution|conv[123]d)(_sum|_relu)*", re.IGNORECASE),
}
# In the repr of a class or a function.
_OPERATOR_NAME = re.compile(r"<(?:class '[\w.]*\.|(?:built-in )?(?:function|method) '?)(\w+)")
_FLOAT32 = torch.finfo(torch.float32)


@dataclass(eq=False)
class CallScales:
    """The scales of one call. A step of None means that calibration saw only zeros."""

    kind: str
    label: str
    layer: str | None = None
    input: Step | None = None
    output: Step | None = None
    quantized: bool = True
    unsigned: bool = False
    algorithm: str = MIN_MAX
    # The leading sizes of the weight, as many as are known.
    weight_shape: list[int] = field(default_factory=list)

    def __str__(self) -> str:
        details = [self.kind]
        if self.layer is not None:
            details.append(f"layer {self.layer!r}")
        if self.weight_shape:
            details.append(f"weight sizes {self.weight_shape}")
        return f"{self.label} ({', '.join(details)})"


class _Fields:
    """A JSON object whose faults name the file and the operator."""

    def __init__(self, values: Any, place: str) -> None:
        self.values, self.place = values, place
        if not isinstance(values, dict):
            raise self.fault(f"expected an object, got {values!r:.80}")

    def fault(self, problem: str) -> ValueError:
        return ValueError(f"{self.place}: {problem}")

    def get(self, key: str, expected: str, is_valid: Callable[[Any], bool], *default: Any) -> Any:
        if key not in self.values and not default:
            raise self.fault(f'"{key}" is missing')
        value = self.values.get(key, *default)
        if key in self.values and not is_valid(value):
            raise self.fault(f'"{key}" must be {expected}, got {value!r:.80}')
        return value

    def of_type(self, key: str, kind: type, *default: Any) -> Any:
        return self.get(key, f"a {kind.__name__}", lambda value: type(value) is kind, *default)

    def single(self, key: str, expected: str, is_valid: Callable[[Any], bool], *rest: Any) -> Any:
        """A value that may stand in a list of one."""

        def bare(value: Any) -> Any:
            return value[0] if isinstance(value, list) and len(value) == 1 else value

        return bare(self.get(key, f"one {expected}", lambda value: is_valid(bare(value)), *rest))

    def flag(self, key: str, default: bool) -> bool:
        return self.single(key, "true or false", lambda value: type(value) is bool, default)

    def step(self, scale: str, zero_point: str, unsigned: bool) -> Step:
        low = 0 if unsigned else -128
        size = self.single(scale, "positive float32 number", _is_scale)
        zero = self.single(
            zero_point,
            f"integer from {low} to {low + 255}",
            lambda value: type(value) in (int, float) and value in range(low, low + 256),
        )
        return Step(size) if zero == 0 and not unsigned else Step(size, int(zero) - low)

    def step_of_multiplier(self, key: str, unsigned: bool) -> Step | None:
        """IPEX writes an infinite multiplier for a tensor of zeros."""
        value = self.single(key, "positive float32 number", lambda x: x == math.inf or _is_scale(x))
        return None if value == math.inf else Step(1 / value, 0 if unsigned else None)


def _is_scale(value: Any) -> bool:
    return type(value) in (int, float) and _FLOAT32.tiny <= value <= _FLOAT32.max


def _kind_of(name: str) -> str | None:
    return next((kind for kind, pattern in _KINDS.items() if pattern.fullmatch(name)), None)


def _channels(weight_scales: Any) -> list[int]:
    is_per_channel = isinstance(weight_scales, list) and len(weight_scales) > 1
    return [len(weight_scales)] if is_per_channel else []


def _read_multipliers(entry: CallScales, fields: _Fields) -> None:
    s = "" if "input_scale" in fields.values else "s"  # The first files had no lists.
    entry.quantized = fields.flag("quantized", True)
    entry.unsigned = fields.flag(f"input{s}_uint8_used", False)
    entry.input = fields.step_of_multiplier(f"input{s}_scale", entry.unsigned)
    if fields.values.get(f"output{s}_scale"):
        entry.output = fields.step_of_multiplier(f"output{s}_scale", False)
    entry.layer = fields.of_type("layer", str, None)
    entry.weight_shape = fields.get("weight_shape", "a list of sizes", is_shape, [])


def _read_steps(entry: CallScales, fields: _Fields) -> None:
    entry.quantized = fields.flag("inputs_quantized", True)
    dtype = fields.single(
        "input_quantized_dtypes", '"int8" or "uint8"', ("int8", "uint8").__contains__
    )
    entry.input = fields.step("input_scales", "input_zero_points", dtype == "uint8")
    entry.weight_shape = _channels(next(iter(fields.of_type("weight_scales", list, [])), None))


def _listed_entries(calls: list[Any], source: str) -> Iterator[CallScales]:
    last_id = -1
    for position, call in enumerate(calls):
        name = _Fields(call, f"{source}: entry {position}").of_type("name", str)
        layer = f", layer {call['layer']!r}" if "layer" in call else ""
        fields = _Fields(call, f"{source}: entry {position} ({name}{layer})")
        if (id := fields.of_type("id", int, last_id + 1)) <= last_id:
            raise fields.fault(f'its "id" {id} follows {last_id}, but calls are matched by order')
        last_id = id
        if kind := _kind_of(name):
            entry = CallScales(kind, f"entry {position}")
            known = [MIN_MAX, MOVING_AVERAGE]
            entry.algorithm = fields.get("algorithm", f"in {known}", known.__contains__, MIN_MAX)
            has_steps = "input_scales" in call or "input_zero_points" in call
            (_read_steps if has_steps else _read_multipliers)(entry, fields)
            yield entry


def _read_tensor_infos(entry: CallScales, fields: _Fields) -> None:
    infos = fields.get("input_tensor_infos", "a list of inputs", lambda x: x and type(x) is list)
    input = _Fields(infos[0], fields.place)
    if input.values.get("smooth_quant_scaling_factor") is not None:
        raise fields.fault("SmoothQuant's scaling of channels is not supported")
    dtypes = ["torch.quint8", "torch.qint8", "torch.float32"]
    key = "force_dtype" if "force_dtype" in input.values else "inf_dtype"
    dtype = input.get(key, f"in {dtypes}", dtypes.__contains__)
    entry.quantized = dtype != "torch.float32"
    if entry.quantized:
        entry.input = input.step("scale", "zero_point", dtype == "torch.quint8")
    for weight in fields.of_type("weight_tensor_infos", list, [])[:1]:
        entry.weight_shape = _channels(_Fields(weight, fields.place).values.get("scale"))


def _keyed_entries(parents: dict[str, Any], source: str) -> Iterator[CallScales]:
    with_functions = set()
    for parent in sorted(parents):
        calls = _Fields(parents[parent], f"{source}: {parent!r}").of_type("q_op_infos", dict)
        for number in sorted(calls, key=lambda number: (len(number), number)):
            label = f"operator {number}" + (f" of {parent!r}" if parent.strip() else "")
            fields = _Fields(calls[number], f"{source}: {label}")
            name = _OPERATOR_NAME.match(fields.of_type("op_type", str))
            if name is None or not (kind := _kind_of(name[1])):
                continue
            entry = CallScales(kind, label)
            if fields.of_type("op_type_is_module", bool):
                entry.layer = fields.of_type("fqn", str)
            else:
                with_functions.add(parent)
            fields.place = f"{source}: {entry}"
            if len(with_functions) > 1:
                raise fields.fault("the file gives no order to functional calls in several modules")
            _read_tensor_infos(entry, fields)
            yield entry


def is_ipex_document(document: Any) -> bool:
    if isinstance(document, dict):
        return any(isinstance(x, dict) and "q_op_infos" in x for x in document.values())
    return isinstance(document, list) and any(isinstance(x, dict) and "name" in x for x in document)


def read_scales(document: Any, source: str) -> list[CallScales]:
    """``document`` is a file's JSON, and ``source`` names it in errors."""
    if isinstance(document, list):
        calls = list(_listed_entries(document, source))
    elif isinstance(document, dict):
        calls = list(_keyed_entries(document, source))
    else:
        raise ValueError(f"{source}: expected a JSON list or object, got {document!r:.80}")
    if not calls:
        raise ValueError(f"{source}: there is no scale of a Linear or a convolution")
    return calls
