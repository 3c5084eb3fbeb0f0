"""Raising an exception at each line of mixprec that a call runs, one line at a time."""

import glob
import itertools
import linecache
import os
import sys

import torch

import mixprec

_PACKAGE = os.path.dirname(mixprec.__file__) + os.sep


def _is_interrupted(call, subject, line, error):
    lines, visited, exits = itertools.count(), set(), []

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(_PACKAGE):
            return None
        if event == "line":
            place = id(frame), frame.f_code.co_filename, frame.f_lineno
            if next(lines) == line:
                if place in visited and linecache.getline(*place[1:]).lstrip().startswith("with "):
                    exits.append(place)
                raise error
            visited.add(place)
        return trace

    # A trace function can raise between a `with` block and its exit, which a signal seldom does.
    outer, grad_enabled = sys.gettrace(), torch.is_grad_enabled()
    modes = torch._C._len_torch_function_stack()
    sys.settrace(trace)
    try:
        call(subject)
    except BaseException:
        if next(lines) <= line:
            raise
    finally:
        sys.settrace(outer)
        torch.set_grad_enabled(grad_enabled)
    while exits and torch._C._len_torch_function_stack() > modes:
        torch._C._pop_torch_function_stack()
    return next(lines) > line


def interrupted(make, call, error=KeyboardInterrupt):
    """Yields a new `make()` for each line, after `call` on it has met `error` at that line."""
    call(make())  # So that first uses, which run more lines, are over.
    for line in itertools.count():
        subject = make()
        if not _is_interrupted(call, subject, line, error):
            assert line > 0, "the call ran no line of mixprec"
            return
        yield subject


def interrupted_per_line(make, call, error=KeyboardInterrupt, within=("",)):
    """As `interrupted`, for long calls: only at the first and the last visit of each source line.

    It keeps to the files whose paths in mixprec start as in `within`. It spares the exits of
    `with` blocks, since torch's modes would stay on for all later tests.
    """
    for start in [within] if isinstance(within, str) else within:
        assert glob.glob(f"{_PACKAGE}{start}*"), f"mixprec has no {start}"
    visits, lines, entered = {}, itertools.count(), set()

    def note(frame, event, _):
        file = frame.f_code.co_filename
        if not file.startswith(_PACKAGE):
            return None
        if event == "line":
            index, place = next(lines), (file, frame.f_lineno)
            leaves = (frame, place) in entered
            if linecache.getline(*place).lstrip().startswith("with "):
                entered.add((frame, place))
            if not leaves and file.removeprefix(_PACKAGE).replace(os.sep, "/").startswith(within):
                visits.setdefault(place, []).append(index)
        return note

    call(make())
    subject, outer = make(), sys.gettrace()
    sys.settrace(note)
    try:
        call(subject)
    finally:
        sys.settrace(outer)
        entered.clear()
    assert visits, "the call ran none of those lines"
    for line in sorted({indices[end] for indices in visits.values() for end in (0, -1)}):
        subject = make()
        _is_interrupted(call, subject, line, error)
        yield subject


def fingerprint(state):
    """Plain values that are equal if the tensors are, and quick to compare."""
    if isinstance(state, dict):
        return {key: fingerprint(value) for key, value in state.items()}
    if isinstance(state, (list, tuple)):
        return list(map(fingerprint, state))
    return (state.dtype, state.tolist()) if isinstance(state, torch.Tensor) else state
