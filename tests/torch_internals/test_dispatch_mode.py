"""A ``TorchDispatchMode`` sees each operator once, and not those that its handler calls."""

import torch

from mixprec._torch.dispatch_mode import EagerDispatchMode


def test_it_sees_operators_by_name_and_its_handler_is_not_wrapped():
    seen = []

    def handler(self, op, types, args=(), kwargs=None):
        seen.append((op.namespace, op.__name__, op.is_view))
        return op(*args, **(kwargs or {})).neg().neg()

    mode, x = type("Mode", (EagerDispatchMode,), {"__torch_dispatch__": handler}), torch.ones(2, 2)
    with mode():
        (x @ x).t()
    assert seen == [("aten", "mm.default", False), ("aten", "t.default", True)]
    assert mode.__torch_dispatch__ is handler


def test_should_skip_dynamo_decides_whether_the_handler_is_wrapped():
    """`_should_skip_dynamo` is a hook of the base class in `torch.utils._python_dispatch`."""

    def handler(self, op, types, args=(), kwargs=None):
        return op(*args, **(kwargs or {}))

    members = {"__torch_dispatch__": handler, "_should_skip_dynamo": classmethod(lambda _: True)}
    skipping = type("Mode", (EagerDispatchMode,), members)
    # torch 2.9 has no such hook, and wraps no handler.
    has_hook = hasattr(torch.utils._python_dispatch.TorchDispatchMode, "_should_skip_dynamo")
    assert (skipping.__torch_dispatch__ is not handler) == has_hook
