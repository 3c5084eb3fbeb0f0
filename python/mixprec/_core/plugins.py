"""Finds and loads the shared libraries that ``MIXPREC_PLUGIN_PATH`` lists."""

import os
import stat
from dataclasses import dataclass, field

from mixprec import _C
from mixprec._core.system import LIBRARY_SUFFIXES


@dataclass
class Plugins:
    files: dict[str, str] = field(default_factory=dict)  # by backend name
    problems: list[str] = field(default_factory=list)


def load_plugins(search_path: str) -> Plugins:
    """Loads what it can. Whatever it cannot is a problem that names the file."""
    plugins = Plugins()
    seen = set()

    def refuse(path: str, error: Exception) -> None:
        why = error.strerror if isinstance(error, OSError) else error
        plugins.problems.append(f"plug-in {path!r} was not loaded: {why}")

    for place in filter(None, search_path.split(os.pathsep)):
        try:
            files = _libraries(os.path.abspath(place))
        except (OSError, ValueError) as error:
            refuse(place, error)
            continue
        for file in files:
            if (real := os.path.realpath(file)) in seen:
                continue
            seen.add(real)
            try:
                plugins.files[_load(file)] = file
            except (OSError, ValueError) as error:
                refuse(file, error)
    return plugins


def _libraries(place: str) -> list[str]:
    if not os.path.isdir(place):
        return [place]
    names = sorted(name for name in os.listdir(place) if name.endswith(LIBRARY_SUFFIXES))
    if not names:
        raise ValueError(f"the folder holds no {' or '.join(LIBRARY_SUFFIXES)} file")
    return [os.path.join(place, name) for name in names]


def _load(file: str) -> str:
    if not stat.S_ISREG(os.stat(file).st_mode):
        raise ValueError("it is not a regular file")
    return _C.load_plugin(os.fsencode(file), False)
