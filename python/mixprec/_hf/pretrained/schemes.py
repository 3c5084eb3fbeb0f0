"""What the ``quantization_config`` of a published checkpoint declares about each layer."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn import Module

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_TYPES = {"float": _FP8, "int": (torch.int8,)}
_FORMATS = (
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "pack-quantized",
    "mixed-precision",
    "dense",
)


class Declared(NamedTuple):
    dtypes: tuple[torch.dtype, ...]
    # Scales are for each "tensor", "channel" or "block"; the shape tells which of these it is.
    strategies: tuple[str, ...]
    block: tuple[int, int]
    # "dynamic", "static" or None, or "either" if only the presence of an input scale tells.
    inputs: str | None
    asymmetric_inputs: bool = False


class Declarations:
    """Parses all of the section at once, so that an unsupported scheme fails before any reading."""

    def __init__(self, file: Path, section: Any) -> None:
        self.file = file
        self._everywhere: Declared | None = None
        self._targets: dict[str, Declared] = {}
        self._ignored: list[str] = []
        try:
            self._parse(section or {})
            for pattern in [*self._targets, *self._ignored]:
                if pattern.startswith("re:"):
                    re.compile(pattern[3:])
        except (TypeError, LookupError, AttributeError, re.error) as error:
            raise ValueError(f"{file}: quantization_config is malformed ({error!r})") from None

    def find(self, names: list[str], layer: Module) -> Declared | None:
        """A layer has a name in the file and one in the model, and a config may use either."""
        if self._everywhere is not None:
            return self._everywhere
        classes = [cls.__name__ for cls in type(layer).__mro__]

        def closeness(pattern: str) -> int:
            """A name beats a regular expression, which beats a class. Zero is no match."""
            if pattern.startswith("re:"):
                return 2 * any(re.match(pattern[3:], name) for name in names)
            return 3 if pattern in names else int(pattern in classes)

        if any(map(closeness, self._ignored)):
            return None
        best = max(sorted(self._targets), key=closeness, default=None)
        return self._targets[best] if best is not None and closeness(best) else None

    def _parse(self, section: dict[str, Any]) -> None:
        method = section["quant_method"] if section else "fp8"
        if method == "compressed-tensors":
            self._parse_compressed_tensors(section)
        elif method == "fbgemm_fp8":
            self._everywhere = Declared(_FP8, ("channel",), (0, 0), "dynamic")
        elif method == "fp8":
            inputs = section.get("activation_scheme", "either")
            self._require(inputs in ("dynamic", "static", "either"), f"activations {inputs!r}")
            if block := section.get("weight_block_size"):
                self._everywhere = Declared(_FP8, ("block",), self._block(block), inputs)
            else:
                self._everywhere = Declared(_FP8, ("tensor", "channel"), (0, 0), inputs)
        else:
            self._require(False, f"quant_method {method!r}")

    def _parse_compressed_tensors(self, section: dict[str, Any]) -> None:
        for feature in ("kv_cache_scheme", "transform_config"):
            self._require(not section.get(feature), feature)
        sparsity = (section.get("sparsity_config") or {}).get("format", "dense")
        self._require(sparsity == "dense", f"the sparse format {sparsity!r}")
        self._ignored = list(section.get("ignore") or [])
        for group in section["config_groups"].values():
            declared = self._parse_group(group, group.get("format") or section.get("format"))
            self._targets |= dict.fromkeys(group["targets"], declared)

    def _parse_group(self, group: dict[str, Any], format: str | None) -> Declared:
        def require(condition: bool, what: str) -> None:
            self._require(condition, f"{what} for the layers {group['targets']}")

        weights, inputs = group["weights"], group.get("input_activations")
        require(bool(weights), "rounding without 8-bit weights")
        kind, bits = weights.get("type", "int"), weights.get("num_bits", 8)
        require(kind in _TYPES and bits == 8, f"the {bits}-bit {kind} type of weights")
        require(format is None or format in _FORMATS, f"the format {format!r}")
        require(weights.get("symmetric", True), "a zero point of weights")
        require(not group.get("output_activations"), "output_activations")

        strategy, block = weights.get("strategy") or "tensor", (0, 0)
        if strategy == "group":
            strategy, block = "block", self._block([1, weights["group_size"]])
        elif strategy == "block":
            block = self._block(weights["block_structure"])
        require(strategy in ("tensor", "channel", "block"), f"the weight strategy {strategy!r}")
        if not inputs:
            return Declared(_TYPES[kind], (strategy,), block, None)

        input_kind, input_bits = inputs.get("type", "int"), inputs.get("num_bits", 8)
        require(
            (input_kind, input_bits) == (kind, 8),
            f"the {input_bits}-bit {input_kind} type of inputs beside {kind} weights",
        )
        if inputs.get("dynamic"):
            return Declared(_TYPES[kind], (strategy,), block, "dynamic")
        span, asymmetric = inputs.get("strategy") or "tensor", not inputs.get("symmetric", True)
        require(span == "tensor", f"a static input scale for each {span}")
        require(kind == "int" or not asymmetric, "a zero point of fp8 inputs")
        return Declared(_TYPES[kind], (strategy,), block, "static", asymmetric)

    def _block(self, sizes: list[int]) -> tuple[int, int]:
        is_valid = len(sizes) == 2 and all(type(size) is int and 0 < size < 2**31 for size in sizes)
        self._require(is_valid, f"the block size {sizes}")
        return sizes[0], sizes[1]

    def _require(self, condition: bool, what: str) -> None:
        if not condition:
            raise ValueError(f"{self.file}: {what} is not supported")
