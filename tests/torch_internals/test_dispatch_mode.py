"""A ``TorchDispatchMode`` sees each operator once, and not those that its handler calls."""

import torch

from mixprec._torch.dispatch_mode import DispatchMode


def test_it_sees_operators_by_name():
    seen = []

    def handler(self, op, types, args=(), kwargs=None):
        seen.append((op.namespace, op.__name__, op.is_view))
        return op(*args, **(kwargs or {})).neg().neg()

    mode, x = type("Mode", (DispatchMode,), {"__torch_dispatch__": handler}), torch.ones(2, 2)
    with mode():
        (x @ x).t()
    assert seen == [("aten", "mm.default", False), ("aten", "t.default", True)]
