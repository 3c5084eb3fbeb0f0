"""Ctrl-C or a failed allocation at each line of a load or a save."""

import pytest
import torch
from torch import nn

import mixprec
from support.interrupts import fingerprint, interrupted_per_line


def new_run(kind, seed):
    torch.default_generator.manual_seed(seed)
    model = nn.Linear(4, 2, bias=False)
    if kind == "quantized":
        return {"model": mixprec.quantize(model, "int8")}
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    if kind == "masters":
        mixprec.master_weights(model, optimizer)
    else:
        mixprec.convert(model, "fp8", mixprec.DelayedScaling(amax_history_len=2))
    if seed:
        model(torch.ones(1, 4, dtype=model.weight.dtype)).sum().backward()
        optimizer.step()
    return {"model": model, "optimizer": optimizer}


def state_of(run):
    return fingerprint({name: part.state_dict() for name, part in run.items()})


@pytest.mark.parametrize(
    ("kind", "error", "within"),
    [
        ("delayed", MemoryError, ("_tools/checkpoints/load", "_tools/checkpoints/objects", "nn")),
        ("quantized", KeyboardInterrupt, ("nn/_frozen/base", "nn/_conversion/loading")),
        ("masters", KeyboardInterrupt, ("_optim",)),
    ],
)
def test_a_load_changes_every_object_or_none(tmp_path, kind, error, within):
    old, new = state_of(new_run(kind, 0)), state_of(new_run(kind, 1))
    mixprec.save_checkpoint(tmp_path / "run", new_run(kind, 1))

    def load(run):
        try:
            mixprec.load_checkpoint(tmp_path / "run", run, random_state=False)
        except ValueError as failure:  # It would blame the file.
            errors.append(failure)

    errors = []
    for run in interrupted_per_line(lambda: new_run(kind, 0), load, error, within):
        assert state_of(run) in (old, new)
        load(run)
        assert state_of(run) == new
    assert not errors


def test_a_save_leaves_the_old_file_or_the_new_one(tmp_path):
    path = tmp_path / "run"
    mixprec.save_checkpoint(path, {"step": 1})
    old = path.read_bytes()
    mixprec.save_checkpoint(path, {"step": 2})
    new = path.read_bytes()

    def save(_):
        mixprec.save_checkpoint(path, {"step": 2})

    for _ in interrupted_per_line(
        lambda: path.write_bytes(old), save, within=("_core/atomic_files",)
    ):
        assert path.read_bytes() in (old, new)
        assert list(tmp_path.iterdir()) == [path]
