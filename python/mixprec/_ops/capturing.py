"""Tells the layers that `mixprec.compile` is capturing them, and will fuse what they call."""

import threading
from typing import Any

from torch.compiler import is_dynamo_compiling

from mixprec._torch.dynamo import constant_when_compiled


class _Thread(threading.local):
    leaves: Any = None  # of the compiled model that is being called as one graph


current = _Thread()


@constant_when_compiled
def _is_in_compiled_model() -> bool:
    return current.leaves is not None


def is_captured_for_fusion() -> bool:
    """A product then stays one node, which passes can match, and hides its autograd function."""
    return is_dynamo_compiling() and _is_in_compiled_model()
