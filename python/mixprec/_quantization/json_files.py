"""Reading JSON files that people edit."""

import json
import os
import re
from typing import Any

MAX_BYTES = 16 << 20

_OBJECT_KEY = re.compile(r'"([^"\n]*)"\s*:\s*(?:\{|null)')
_IPEX_OPERATOR = re.compile(r'"(?:fqn|layer|name)"\s*:\s*"([^"\n]+)(?<!Observer)"')


def read_json(path: str | os.PathLike[str]) -> Any:
    """In UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    name = os.fspath(path)
    with open(name, "rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"{name} is larger than {MAX_BYTES >> 20} MiB, the limit of a calibration")
    try:
        return json.loads(data, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        keys = _OBJECT_KEY.findall(error.doc[max(0, error.pos - 4096) : error.pos])
        keys = _IPEX_OPERATOR.findall(error.doc, 0, error.pos) or keys
        place = f" at or after {keys[-1]!r}" if keys else ""
        raise ValueError(f"{name} is truncated or not valid JSON{place}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} cannot be read as JSON: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"{key!r} appears twice")
        result[key] = value
    return result
