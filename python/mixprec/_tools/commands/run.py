"""``python -m mixprec run script.py``: runs a script under ``accelerate()``."""

import argparse
import builtins
import os
import pkgutil
import runpy
import sys
import types
from importlib.machinery import SourceFileLoader
from typing import Any

from mixprec._accelerate import accelerate


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("run", help="run a Python script under mixprec.accelerate()")
    parser.add_argument("--force", action="store_true", help="also replace stock's native kernels")
    # One list, because argparse would drop a "--" that follows a positional argument.
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGUMENT ...]")
    parser.set_defaults(run=run, usage_error=parser.error)


def run(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        arguments.usage_error("the script to run is missing")
    script = command[0]
    if not os.path.exists(script):
        arguments.usage_error(f"can't open file {script!r}: no such file")
    accelerate(force=arguments.force)
    sys.argv[:] = command
    adds_path = not (sys.flags.isolated or getattr(sys.flags, "safe_path", False))
    if adds_path:
        del sys.path[0]  # The working directory, which -m put there.
    if pkgutil.get_importer(script) is not None:  # A directory or zip file with a __main__.py.
        runpy.run_path(script, run_name="__main__")
        return 0
    if adds_path:
        sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    return _run_as_main(os.path.abspath(script))


def _run_as_main(path: str) -> int:
    # Unlike runpy's, this module outlives the script's last line, as threads and atexit expect.
    main, loader = types.ModuleType("__main__"), SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins)
    sys.modules["__main__"] = main
    try:
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))
    except Exception as error:
        assert error.__traceback__ is not None
        own_frames = error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(own_frames), own_frames)
        return 1
    return 0
