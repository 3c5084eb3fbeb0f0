"""``Calibration``: what is known of each layer's input, and its JSON file."""

import base64
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

from mixprec._core.atomic_files import write_atomically
from mixprec._quantization.ipex_format import CallScales, is_ipex_document, read_scales
from mixprec._quantization.json_files import read_json
from mixprec._quantization.ranges import LARGEST, Range, Step, covering, is_shape

FORMAT = "mixprec-calibration"
VERSION = 1


class Calibration:
    """The range of each layer's input, by the layer's name. None marks one that was not reached."""

    def __init__(
        self, layers: Mapping[str, Range | Step | None] | None = None, source: str | None = None
    ) -> None:
        self.layers = dict(layers or {})
        # Leading sizes of the weights, where known. They show when a file is of another model.
        self.shapes: dict[str, list[int]] = {}
        # For int4, the mean square of each input feature: see `MeanSquares`.
        self.mean_squares: dict[str, bytes] = {}
        self._source = source

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"mean_squares": {}} | state)  # Version 1 had none.

    @property
    def unvisited(self) -> list[str]:
        """The layers that got no input other than zero."""
        return [name for name, entry in self.layers.items() if entry is None]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write JSON with one line for each layer. A failure leaves an older file as it was."""
        lines = []
        for name, entry in self.layers.items():
            fields = None if entry is None else entry._asdict()
            if fields is not None and name in self.shapes:
                fields["weight_shape"] = self.shapes[name]
            lines.append(f"    {json.dumps(name)}: {json.dumps(fields, allow_nan=False)}")
        head = f'{{\n  "format": "{FORMAT}",\n  "version": {VERSION},\n  "layers": {{\n'
        text = head + ",\n".join(lines) + "\n  }"
        if squares := {k: base64.b64encode(x).decode() for k, x in self.mean_squares.items()}:
            text += ',\n  "mean_squares": ' + json.dumps(squares, indent=2).replace("\n", "\n  ")
        write_atomically(path, text + "\n}\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Calibration":
        """Read a file that ``save`` wrote, and that may have been edited since."""
        document, source = read_json(path), os.fspath(path)
        if is_ipex_document(document):
            return cls._from_ipex(document, source)
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise ValueError(f'{source} is not a calibration: it lacks "format": "{FORMAT}"')
        if (version := document.get("version")) != VERSION or isinstance(version, bool):
            raise ValueError(f"{source} has version {version!r}, but only {VERSION} can be read")
        if not isinstance(document.get("layers"), dict):
            raise ValueError(f'{source} must have "layers", an object keyed by layer name')
        result = cls(source=source)
        for name, fields in document["layers"].items():
            try:
                result._read_layer(name, fields)
            except ValueError as error:
                raise result.fault(name, str(error)) from None
        if not isinstance(squares := document.get("mean_squares", {}), dict):
            raise ValueError(f'{source}: "mean_squares" must be an object keyed by layer name')
        for name, text in squares.items():
            try:
                result.mean_squares[name] = base64.b64decode(text, validate=True)
            except (TypeError, ValueError):
                raise result.fault(name, "its mean squares are not a string in base64") from None
        return result

    @classmethod
    def _from_ipex(cls, document: Any, source: str) -> "Calibration":
        named = [(x.layer, x) for x in read_scales(document, source) if x.layer is not None]
        if not named:
            raise ValueError(
                f"{source} lists calls without the names of their layers; match them to a model"
                " with mixprec.compat.ipex.AmpConf(torch.int8, path).to_calibration(model, example)"
            )
        return cls._from_calls(named, source)

    @classmethod
    def _from_calls(cls, named: Iterable[tuple[str, CallScales]], source: str) -> "Calibration":
        """From IPEX's calls. A layer that is marked as not quantized gets no entry."""
        result = cls(source=source)
        calls: dict[str, list[CallScales]] = {}
        for name, entry in named:
            calls.setdefault(name, []).append(entry)
        for name, entries in calls.items():
            if all(entry.quantized for entry in entries):
                result.layers[name] = covering([e.input for e in entries if e.input is not None])
                if entries[0].weight_shape:
                    result.shapes[name] = entries[0].weight_shape
        return result

    def _read_layer(self, name: str, fields: Any) -> None:
        if fields is None:
            self.layers[name] = None
            return
        keys = fields.keys() - {"weight_shape"} if isinstance(fields, dict) else None
        if keys == {"min", "max"}:
            low, high = _number(fields, "min"), _number(fields, "max")
            if low > high:
                raise ValueError(f'"min" {low} is above "max" {high}')
            self.layers[name] = Range(low, high)
        elif keys in ({"scale"}, {"scale", "zero_point"}):
            scale, zero = _number(fields, "scale"), fields.get("zero_point")
            if scale <= 0:
                raise ValueError(f'"scale" must be positive, got {scale}')
            if zero is not None and (isinstance(zero, bool) or zero not in range(256)):
                raise ValueError(f'"zero_point" must be an integer from 0 to 255, got {zero!r}')
            self.layers[name] = Step(scale, None if zero is None else int(zero))
        else:
            raise ValueError(f'expected "min" and "max", or "scale", or null; got {fields!r:.200}')
        if (shape := fields.get("weight_shape")) is not None:
            if not is_shape(shape):
                raise ValueError(f'"weight_shape" must be a list of sizes, got {shape!r:.80}')
            self.shapes[name] = shape

    def fault(self, name: str, problem: str) -> ValueError:
        """An error that names the file and the layer."""
        return ValueError(f"{self._source or 'calibration'}: layer {name!r}: {problem}")

    def _check_shape(self, name: str, shape: list[int] | None) -> None:
        saved = self.shapes.get(name)
        if saved is not None and shape is not None and saved != shape[: len(saved)]:
            problem = f"it was calibrated with a weight of shape {saved}, but has {shape}"
            raise self.fault(name, problem)

    def __repr__(self) -> str:
        return f"Calibration({len(self.layers)} layers, unvisited: {self.unvisited})"


def as_calibration(given: Calibration | str | os.PathLike[str]) -> Calibration:
    if isinstance(given, str | os.PathLike):
        return Calibration.load(given)
    if not isinstance(given, Calibration):
        raise TypeError(f"calibration must be a Calibration or a path, got {type(given).__name__}")
    return given


def _number(fields: dict[str, Any], key: str) -> float:
    value = fields[key]
    if type(value) not in (int, float) or not abs(value) <= LARGEST:
        raise ValueError(f'"{key}" must be a finite float32 number, got {value!r}')
    return float(value)
