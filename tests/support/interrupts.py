"""Raising an exception at each line of mixprec that a call runs, one line at a time."""

import itertools
import os
import sys

import torch

import mixprec

_PACKAGE = os.path.dirname(mixprec.__file__) + os.sep


def _is_interrupted(call, subject, line, error):
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(_PACKAGE):
            return None
        if event == "line" and next(lines) == line:
            raise error
        return trace

    # A trace function can raise between a `with` block and its exit, which a signal seldom does.
    outer, grad_enabled = sys.gettrace(), torch.is_grad_enabled()
    sys.settrace(trace)
    try:
        call(subject)
    except BaseException:
        if next(lines) <= line:
            raise
    finally:
        sys.settrace(outer)
        torch.set_grad_enabled(grad_enabled)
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
