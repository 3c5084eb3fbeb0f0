"""What the ``quantization_config`` of a published checkpoint declares about each layer."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn import Embedding, Module

from mixprec._core.numerics import FP8_DTYPES
from mixprec._ops.frozen import INT4, int4
from mixprec.nn._conversion.kinds import is_mixture

_TYPES = {("float", 8): FP8_DTYPES, ("int", 8): (torch.int8,), ("int", 4): (INT4,)}
_ANY_SCALES = ("tensor", "channel", "block")
_USUAL_BLOCK, _MX_BLOCK = (128, 128), (1, 32)
# By ModelOpt's quant_algo.
_MODELOPT = {
    "FP8": (("tensor", "channel"), (0, 0), "either"),
    "FP8_PER_CHANNEL_PER_TOKEN": (("channel",), (0, 0), "dynamic"),
    "FP8_PB_WO": (("block",), _USUAL_BLOCK, None),
    "MXFP8": (("block",), _MX_BLOCK, "dynamic"),
}
# By auto-round's packing_format.
_AUTO_ROUND = {
    **dict.fromkeys(("auto_round:auto_gptq", "auto_round:gptq"), "gptq"),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), "awq"),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), "gptq_v2"),
}
# What users know these methods as.
_OUT_OF_SCOPE = {
    "bitsandbytes": "NF4, FP4 or LLM.int8",
    "gguf": "GGUF",
    "mxfp4": "FP4",
    "nvfp4": "FP4",
}
_FORMATS = (
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "pack-quantized",
    "mxfp8-quantized",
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
    asymmetric_weights: bool = False
    packing: str | None = None  # "gptq", "gptq_v2" or "awq"
    is_reordered: bool = False  # Each input's group is listed.


class Declarations:
    """Parses all of the section at once, so that an unsupported scheme fails before any reading."""

    def __init__(self, file: Path, section: Any) -> None:
        self.file = file
        self._everywhere: Declared | None = None
        self._targets: dict[str, Declared] = {}
        self._ignored: list[str] = []
        self.is_uncompressed = False  # Its weights are floats, with their scales beside them.
        try:
            self._parse(section or {})
            for pattern in [*self._targets, *self._ignored]:
                if pattern.startswith("re:"):
                    re.compile(pattern[3:])
        except (TypeError, LookupError, AttributeError, re.error) as error:
            raise ValueError(f"{file}: quantization_config is malformed ({error!r})") from None

    @property
    def packing(self) -> str | None:
        return self._everywhere.packing if self._everywhere else None

    def find(self, names: list[str], layer: Module) -> Declared | None:
        """A layer has a name in the file and one in the model, and a config may use either."""
        if (declared := self._everywhere) is not None:
            if isinstance(layer, Embedding):  # transformers gives a table one scale.
                return declared._replace(
                    strategies=tuple(dict.fromkeys(("tensor", *declared.strategies)))
                )
            return declared
        classes = [cls.__name__ for cls in type(layer).__mro__]
        classes += ["Linear"] if is_mixture(layer) else []  # as its experts were when it was saved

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
        is_modelopt = "quant_algo" in section or "quantization" in section
        method = "modelopt" if is_modelopt else section["quant_method"] if section else "fp8"
        if method == "compressed-tensors":
            self._parse_compressed_tensors(section)
        elif method == "fbgemm_fp8":
            self._everywhere = Declared(FP8_DTYPES, ("channel",), (0, 0), "dynamic")
        elif method in ("fp8", "mxfp8"):
            # transformers writes its default block into the section of an MXFP8 model too.
            own = {"weight_block_size": _MX_BLOCK} if method == "mxfp8" else {}
            self._everywhere = self._parse_fp8(section | own)
        elif method == "modelopt":
            algorithm = section.get("quantization", section)["quant_algo"]
            algorithm = str(algorithm).upper()
            self._require(algorithm in _MODELOPT, f"ModelOpt's quant_algo {algorithm!r}")
            self._everywhere = Declared(FP8_DTYPES, *_MODELOPT[algorithm])
        elif method in ("gptq", "awq", "auto-round"):
            self._everywhere = self._parse_4_bits(section, method)
        else:
            known = f" ({_OUT_OF_SCOPE[method]})" if method in _OUT_OF_SCOPE else ""
            self._require(False, f"quant_method {method!r}{known}")

    def _parse_fp8(self, section: dict[str, Any]) -> Declared:
        inputs, experts = (
            section.get("activation_scheme", "either").lower(),
            section.get("expert_dtype"),
        )
        self._require(inputs in ("dynamic", "static", "either"), f"activations {inputs!r}")
        self._require(experts in (None, "fp8"), f"expert_dtype {experts!r} (FP4)")
        if block := section.get("weight_block_size"):
            return Declared(FP8_DTYPES, ("block",), self._block(block), inputs)
        if "weight_block_size" in section:
            return Declared(FP8_DTYPES, ("tensor", "channel"), (0, 0), inputs)
        return Declared(FP8_DTYPES, _ANY_SCALES, _USUAL_BLOCK, inputs)

    def _parse_4_bits(self, section: dict[str, Any], method: str) -> Declared:
        bits = section.get("bits", section.get("w_bit", 4))
        self._require(bits == 4, f"{method} with bits {bits!r}")
        if method == "auto-round":
            setting, formats = "packing_format", _AUTO_ROUND
            self._require(
                section.get("data_type", "int") == "int", "a data_type other than int (FP4)"
            )
        elif method == "awq":
            setting, formats = "version", {"gemm": "awq"}
        else:
            setting, formats = "checkpoint_format", {"gptq": "gptq", "gptq_v2": "gptq_v2"}
        name = section.get(setting) or section.get("format") or next(iter(formats))
        self._require(name.lower() in formats, f"{method} with the {setting} {name!r}")
        size = section.get("group_size", section.get("q_group_size", 128))
        other = (section.get("format") or name).lower()
        self._require(
            other == name.lower() or other not in formats, f"the format {other!r} beside {name!r}"
        )
        for setting in ("rotation_config", "spinquant_config", "rotation"):
            self._require(not section.get(setting), setting)
        for setting in ("dynamic", "extra_config"):
            for pattern, own in (section.get(setting) or {}).items():
                same = own.get("bits", 4) == 4 and own.get("group_size", size) == size
                self._require(
                    same or own.get("bits", 4) >= 16, f"{setting} with {own} for {pattern!r}"
                )
        input_bits = section.get("act_bits") or 16
        self._require(input_bits >= 8, f"act_bits {input_bits!r}")
        return Declared(
            (INT4,),
            ("block",),
            self._group(size),
            None if input_bits > 8 else "dynamic",
            packing=formats[name.lower()],
            is_reordered=bool(section.get("desc_act"))
            and not section.get("static_groups")
            and size > 0,
        )

    def _parse_compressed_tensors(self, section: dict[str, Any]) -> None:
        self._require(not section.get("transform_config"), "transform_config")
        self.is_uncompressed = section.get("quantization_status") == "frozen"
        sparsity = (section.get("sparsity_config") or {}).get("format", "dense")
        self._require(sparsity == "dense", f"the sparse format {sparsity!r}")
        self._ignored = list(section.get("ignore") or [])
        for group in section["config_groups"].values():
            if not group["weights"] and "Linear" not in group["targets"]:
                continue  # It rounds attention's keys and values.
            declared = self._parse_group(group, group.get("format") or section.get("format"))
            self._targets |= dict.fromkeys(group["targets"], declared)

    def _parse_group(self, group: dict[str, Any], format: str | None) -> Declared:
        def require(condition: bool, what: str) -> None:
            self._require(condition, f"{what} for the layers {group['targets']}")

        weights, inputs = group["weights"], group.get("input_activations")
        require(bool(weights), "rounding without quantized weights")
        kind, bits = weights.get("type", "int"), weights.get("num_bits", 8)
        is_fp4 = (kind, bits) == ("float", 4)
        require(
            (kind, bits) in _TYPES, f"the {bits}-bit {kind} type of weights" + " (FP4)" * is_fp4
        )
        require(format is None or format in _FORMATS, f"the format {format!r}")
        is_symmetric = weights.get("symmetric", True)
        require(is_symmetric or bits == 4, "a zero point of 8-bit weights")
        require(not group.get("output_activations"), "output_activations")

        size, block = weights.get("group_size"), (0, 0)
        implied = "tensor" if size is None else "channel" if size == -1 else "group"
        strategy = weights.get("strategy") or implied
        if bits == 4:
            require(strategy in ("group", "channel"), f"the strategy {strategy!r} of 4-bit weights")
            require(
                not inputs or bool(inputs.get("dynamic")), "a static input beside 4-bit weights"
            )
            require(not inputs or inputs.get("num_bits", 8) == 8, "rounding inputs to under 8 bits")
            block = self._group(size if strategy == "group" else -1)
            declared = Declared((INT4,), ("block",), block, "dynamic" if inputs else None)
            is_reordered = weights.get("actorder") in ("group", "dynamic", True)
            return declared._replace(asymmetric_weights=not is_symmetric, is_reordered=is_reordered)
        if strategy == "group":
            strategy, block = "block", self._block([1, size])
        elif strategy == "block":
            block = self._block(weights["block_structure"])
        require(strategy in _ANY_SCALES, f"the weight strategy {strategy!r}")
        if not inputs:
            return Declared(_TYPES[kind, bits], (strategy,), block, None)

        input_kind, input_bits = inputs.get("type", "int"), inputs.get("num_bits", 8)
        require(
            (input_kind, input_bits) == (kind, 8),
            f"the {input_bits}-bit {input_kind} type of inputs beside {kind} weights",
        )
        if inputs.get("dynamic"):
            return Declared(_TYPES[kind, bits], (strategy,), block, "dynamic")
        span, asymmetric = inputs.get("strategy") or "tensor", not inputs.get("symmetric", True)
        require(span == "tensor", f"a static input scale for each {span}")
        require(kind == "int" or not asymmetric, "a zero point of fp8 inputs")
        return Declared(_TYPES[kind, bits], (strategy,), block, "static", asymmetric)

    def _group(self, size: object) -> tuple[int, int]:
        """-1 is a whole row."""
        is_valid = type(size) is int and 0 < size <= int4.MAX_DEPTH and size % int4.GROUP_UNIT == 0
        self._require(is_valid or size == -1, f"the group_size {size!r}, no multiple of 32,")
        return 1, max(size, 0)  # type: ignore[call-overload]

    def _block(self, sizes: Any) -> tuple[int, int]:
        if isinstance(sizes, str) and re.fullmatch(r"[0-9]{1,9}x[0-9]{1,9}", sizes):
            sizes = list(map(int, sizes.split("x")))
        is_valid = len(sizes) == 2 and all(type(size) is int and 0 < size < 2**31 for size in sizes)
        self._require(is_valid, f"the block size {sizes}")
        return sizes[0], sizes[1]

    def _require(self, condition: bool, what: str) -> None:
        if not condition:
            raise ValueError(f"{self.file}: {what} is not supported")
