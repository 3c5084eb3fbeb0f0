"""The error feedback of rank 0, whose only peer is a mirror, when a call is cut short."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from mixprec.distributed import GradientCompression
from support.interrupts import fingerprint, interrupted_per_line

MODEL = torch.nn.ParameterList([torch.zeros(40), torch.zeros(24)])
GRADIENTS = torch.arange(64.0).sin()


@pytest.fixture(autouse=True)
def _mirror(monkeypatch):
    def all_gather(parts, own, *_, **__):
        done = torch.futures.Future()
        done.set_result([part.copy_(own) for part in parts])
        return SimpleNamespace(get_future=lambda: done)

    monkeypatch.setattr(dist, "get_rank", lambda _: 0)
    monkeypatch.setattr(dist, "all_to_all_single", lambda incoming, own, *_: incoming.copy_(own))
    monkeypatch.setattr(dist, "all_gather", all_gather)


def send(compression):
    bucket = SimpleNamespace(buffer=GRADIENTS.clone, parameters=lambda: list(MODEL))
    compression._average(bucket)


def after(passes):
    group = SimpleNamespace(rank=lambda: 0, size=lambda: 2)
    wrapper = SimpleNamespace(process_group=group, module=MODEL)
    compression = GradientCompression(wrapper, True, None)
    for _ in range(passes):
        send(compression)
    return compression


@pytest.mark.parametrize("call", ["send", "load", "save"])
def test_the_errors_are_the_old_ones_or_the_new_ones(call):
    old, new = after(1).state_dict(), after(2).state_dict()
    calls = {
        "send": send,
        "load": lambda compression: compression.load_state_dict(new),
        "save": GradientCompression.state_dict,
    }
    for compression in interrupted_per_line(lambda: after(1), calls[call], MemoryError):
        assert fingerprint(compression.state_dict()) in fingerprint([old, new])
