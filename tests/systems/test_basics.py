"""What every wheel must do on its own system."""

import copy
import os
import time

import psutil
import pytest
import torch
from torch import nn

import mixprec
from mixprec._core.atomic_files import write_atomically
from mixprec._tools.compare import trials
from support.compiled import run_fused
from support.contract import relative_error


def small_model():
    return nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.LayerNorm(128), nn.Linear(128, 8))


def test_kernels_run_on_torchs_own_threads(set_threads):
    def cpu_seconds():
        return {x.id: x.user_time + x.system_time for x in psutil.Process().threads()}

    set_threads(3)
    torch.ones(1 << 22).exp_()  # torch starts its threads.
    time.sleep(0.5)  # They stop spinning.
    input, before = torch.randn(700, 700), cpu_seconds()
    deadline, busy = time.monotonic() + 60, []
    while len(busy) < 3 and time.monotonic() < deadline:
        torch.ops.mp.fp8_linear(input, input)
        now = cpu_seconds()
        assert now.keys() <= before.keys(), "a thread was started"
        busy = [thread for thread in now if now[thread] - before[thread] > 0.15]
    assert len(busy) == 3


def test_an_error_in_the_extension_is_raised():
    with pytest.raises(ValueError, match="abacus"):
        mixprec.set_backend("abacus")


def test_a_compiled_model_runs_as_a_program():
    stock = small_model().eval()
    model = mixprec.compile(mixprec.quantize(copy.deepcopy(stock), "int8"))
    for rows in (300, 7):
        input = torch.randn(rows, 64)
        output, fused, left = run_fused(model, input)
        assert fused and not left
        assert relative_error(output, stock(input).detach()) < 0.03


@pytest.mark.parametrize("precision", ["bf16", "fp8", "int8"])
def test_training_learns_and_resumes_from_a_file(precision, tmp_path):
    def start():
        model = mixprec.convert(small_model(), precision)
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 0.01)}

    def train(model, optimizer):
        for _ in range(20):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(input), input[:, :8].argmax(1))
            loss.backward()
            optimizer.step()
        return loss.item()

    input, first, second = torch.randn(128, 64), start(), start()
    path = tmp_path / "run \N{SNOWMAN}.ckpt"
    mixprec.save_checkpoint(path, first)
    assert train(**first) < 0.2  # from about 2.1
    mixprec.save_checkpoint(path, first)
    mixprec.load_checkpoint(path, second)
    assert train(**first) == train(**second)
    assert os.listdir(tmp_path) == [path.name]


def test_a_writer_clears_up_after_a_dead_one_but_not_a_live_one(tmp_path):
    path, seen = tmp_path / "file", []

    def chunks():
        yield bytes(100_000)
        seen.extend(tmp_path.iterdir())
        write_atomically(path, "meanwhile")
        yield b"end"

    write_atomically(path, chunks())
    assert path.stat().st_size == 100_003
    seen[0].write_text("left by a killed writer")
    os.utime(seen[0], (1e9, 1e9))
    write_atomically(path, "again")
    assert list(tmp_path.iterdir()) == [path]


def test_compare_runs(monkeypatch):
    monkeypatch.setattr(trials, "BUDGET_SECONDS", 0)
    input = torch.randn(64, 64)
    result = mixprec.compare(small_model(), lambda model: model(input))
    assert result["int8, compiled"].problem is None
    assert 0 < result["int8, compiled"].error < 0.03
