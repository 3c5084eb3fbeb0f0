"""Failed saves keep the old file, and failed loads keep the old state."""

import errno
import fcntl
import json
import os
import random
import resource

import pytest
import torch

import mixprec
from checkpoints.runs import assert_same, draw, new_model, new_run, seed_all, state_of, train
from mixprec._core.atomic_files import write_atomically
from mixprec._tools.checkpoints import container


@pytest.fixture
def path(tmp_path):
    run = new_run(0)
    train(run, 2)
    mixprec.save_checkpoint(tmp_path / "run.ckpt", run | {"step": 2})
    return tmp_path / "run.ckpt"


def assert_refused(path, run, cause):
    before = state_of(run)
    seed_all(7)
    expected = draw()
    seed_all(7)
    with pytest.raises(ValueError, match=rf"(?s)run\.ckpt: .*({cause})"):
        mixprec.load_checkpoint(path, run)
    assert_same(state_of(run), before)
    assert draw() == expected


def split(path):
    with open(path, "rb") as file:
        return container.read_index(file), file.read()


def test_damage_anywhere_is_found(path):
    whole, run = path.read_bytes(), new_run(1)
    places = [*range(0, 70, 3), *range(70, len(whole), 499), len(whole) - 1]
    for place in places:
        path.write_bytes(whole[:place])
        assert_refused(path, run, "truncated")
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :])
        assert_refused(path, run, "corrupt|truncated|version|not written by|over the limit")
    path.write_bytes(whole + b"\0")
    assert_refused(path, run, "follow its end")


def test_other_files(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(container, "VERSION", 2)
        mixprec.save_checkpoint(path, {})
    assert_refused(path, {}, "version 2.*upgrade")
    torch.save(new_model(), path)
    assert_refused(path, {}, "not written by")
    path.unlink()
    os.mkfifo(path)
    assert_refused(path, {}, "not a regular file")
    with pytest.raises(OSError, match="Not a regular file"):
        mixprec.save_checkpoint(path, {})


def test_a_wrong_index_with_a_right_checksum_loads_or_is_refused(path):
    index, blobs = split(path)
    chooser, run, refusals = random.Random(0), new_run(1), 0
    junk = [None, -1, 2**62, 2**70, 0.5, "", "tensor", [], {}, [[]], ["dict"], [2**40, 2**40]]

    def slots(node):
        if isinstance(node, (dict, list)):
            for key in node if isinstance(node, dict) else range(len(node)):
                yield node, key
                yield from slots(node[key])

    for _ in range(120):
        changed = json.loads(json.dumps(index))
        node, key = chooser.choice(list(slots(changed)))
        node[key] = chooser.choice(junk)
        path.write_bytes(container.head_of(changed) + blobs)
        before = state_of(run)
        try:
            mixprec.load_checkpoint(path, run)
        except ValueError as error:
            assert "run.ckpt" in str(error)
            assert_same(state_of(run), before)
            refusals += 1
        else:
            run = new_run(1)
    assert refusals > 60


def test_mismatched_objects(path):
    wider = new_run(1, width=14)
    assert_refused(path, wider, r"0\.weight \[13, 7\] in the file, but 0\.weight \[14, 7\]")
    assert_refused(path, {"model": wider["model"]}, "size mismatch for 0.weight")
    run = new_run(1)
    parameters = list(run["model"].parameters())
    assert_refused(path, run | {"optimizer": torch.optim.SGD(parameters)}, "AdamW.*SGD")
    assert_refused(path, run | {"optimizer": torch.optim.AdamW(parameters[:2])}, "4 parameters")
    assert_refused(path, run | {"average": new_model()}, "no entry 'average'")
    assert_refused(path, {"model": new_model().append(torch.nn.PReLU())}, "Missing.*4.weight")
    with pytest.raises(ValueError, match="meta device"):
        mixprec.load_checkpoint(path, {"model": new_model().to("meta")})
    with pytest.raises(TypeError, match="plain values are returned"):
        mixprec.load_checkpoint(path, {"step": 0})


@pytest.mark.parametrize("mode", ["fp8", "bf16"])
def test_a_late_failure_undoes_the_earlier_objects(path, mode):
    saved, run = new_run(0, mode), new_run(1, mode)
    train(saved, 2)
    mixprec.save_checkpoint(path, saved | {"last": torch.nn.Linear(2, 2)})
    assert_refused(path, run | {"last": torch.nn.Linear(2, 3)}, "'last' does not match")


def test_what_cannot_be_stored(path):
    whole, loop = path.read_bytes(), []
    loop.append(loop)
    with pytest.raises(
        TypeError, match=r"run\.ckpt: extra\['a'\]\[1\]: the type Sequential cannot"
    ):
        mixprec.save_checkpoint(path, {"extra": {"a": [1, new_model()]}})
    with pytest.raises(ValueError, match="holds itself"):
        mixprec.save_checkpoint(path, {"loop": loop})
    with pytest.raises(TypeError, match="must hold data"):
        mixprec.save_checkpoint(path, {"model": new_model().to("meta")})
    with pytest.raises(TypeError, match="dict from names"):
        mixprec.save_checkpoint(path, new_model())
    assert path.read_bytes() == whole


def test_a_write_that_runs_out_of_room_keeps_the_old_file(path):
    whole, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"run\.ckpt") as caught:
            mixprec.save_checkpoint(path, {"large": torch.randn(100_000)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert path.read_bytes() == whole
    assert list(path.parent.iterdir()) == [path]


def test_a_tensor_that_changes_during_the_save_keeps_the_old_file(path, monkeypatch):
    whole, tensor = path.read_bytes(), torch.zeros(4)
    monkeypatch.setattr(fcntl, "flock", lambda *_: tensor.add_(1))
    with pytest.raises(RuntimeError, match="changed while"):
        mixprec.save_checkpoint(path, {"tensor": tensor})
    assert path.read_bytes() == whole


def test_a_live_writer_keeps_its_temporary_file(path):
    def chunks():
        yield bytes(100_000)
        write_atomically(path, "meanwhile")
        yield b"end"

    write_atomically(path, chunks())
    assert path.stat().st_size == 100_003
