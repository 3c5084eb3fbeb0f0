"""Large results reuse memory, and nothing that can still be reached is ever overwritten."""

import os
import subprocess
import sys
import weakref

import psutil
import pytest
import torch

from mixprec._core import system
from mixprec._ops import recycling
from mixprec._ops.recycling import Pool

COUNT = 1 << 16


def take(pool, count=COUNT):
    fresh = torch.empty(count)
    pool.recycle(fresh)
    return fresh


@pytest.fixture
def pool():
    pool = Pool(3 * 4 * COUNT)
    take(pool)
    return pool


def test_a_size_is_kept_once_it_comes_again(pool):
    assert pool.held_bytes() == 0
    address = take(pool).data_ptr()
    others = [torch.empty(COUNT) for _ in range(4)]
    assert address not in [x.data_ptr() for x in others]
    assert take(pool).data_ptr() == address and pool.held_bytes() == 4 * COUNT


def saved_for_backward(x):
    factor = torch.ones(COUNT, requires_grad=True)
    loss = (x * factor).sum()
    return lambda: torch.autograd.grad(loss, factor)[0]


def held(make, read=lambda x: x):
    def hold(x):
        kept = make(x)
        return lambda: read(kept)

    return hold


HOLDERS = {
    "view": held(lambda x: x[5:]),
    "detached": held(torch.Tensor.detach),
    "numpy": held(torch.Tensor.numpy),
    "dlpack": held(torch.utils.dlpack.to_dlpack, torch.from_dlpack),
    "storage": held(torch.Tensor.untyped_storage, torch.empty(0).set_),
    "saved": saved_for_backward,
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_what_is_in_use_is_left_alone(pool, holder):
    read = HOLDERS[holder](take(pool).fill_(7))
    for _ in range(3):
        take(pool).fill_(0)
    assert (read() == 7).all()


@pytest.mark.parametrize("change", [torch.Tensor.share_memory_, torch.Tensor.numpy])
def test_a_storage_that_was_changed_is_not_handed_out(pool, change):
    change(take(pool))
    storage = take(pool).untyped_storage()
    assert storage.resizable() and not storage.is_shared()


def test_a_storage_whose_end_is_awaited_ends(pool):
    reference = weakref.ref(take(pool).untyped_storage())
    take(pool)
    assert reference() is None


def test_the_limit_holds(pool):
    results = [take(pool) for _ in range(8)]
    assert len({x.data_ptr() for x in results}) == 8
    assert pool.held_bytes() == 3 * 4 * COUNT


def test_a_size_that_stops_coming_is_let_go(pool):
    take(pool)
    for _ in range(700):
        take(pool, 1)
    assert pool.held_bytes() == 4


def test_a_storage_that_grew_is_let_go(pool):
    take(pool).resize_(8 * COUNT)
    for _ in range(128):
        take(pool, 1)
    assert pool.held_bytes() == 4


def test_many_results_of_one_size_are_all_reused():
    pool = Pool(1 << 20)
    steps = [{x.data_ptr() for x in [take(pool, 16) for _ in range(100)]} for _ in range(4)]
    assert steps[2] == steps[3] and pool.held_bytes() == 100 * 64


def test_a_steps_results_are_ordinary_tensors():
    input, weight = torch.randn(512, 256, requires_grad=True), torch.randn(256, 256)
    outputs = []
    for factor in (1, 2, 4, 8):
        output = torch.ops.mp.bf16_linear(input * factor, weight)
        assert output._base is None and output.untyped_storage().nbytes() == output.nbytes
        output.relu_().sum().backward()
        outputs.append(output.detach() if factor > 2 else output.detach().clone())
    assert all(torch.equal(x, outputs[0] * 2**i) for i, x in enumerate(outputs))


@pytest.mark.parametrize(("value", "expected"), [("0", "0"), ("", "1048576"), ("1.5", "REUSE_MB")])
def test_the_environment_sets_the_limit(value, expected):
    program = (
        "import torch, mixprec; x = torch.ones(512, 512)\n"
        "for _ in range(3): torch.ops.mp.bf16_linear(x, x)\n"
        "print(mixprec._ops.recycling.pool.held_bytes())"
    )
    environment = os.environ | {"MIXPREC_REUSE_MB": value}
    result = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True
    )
    assert expected in result.stderr if result.returncode else expected == result.stdout.strip()


@pytest.mark.parametrize(("gibibytes", "mebibytes"), [(4, 512), (16, 1024), (64, 2048)])
def test_the_default_limit_follows_the_memory(gibibytes, mebibytes, monkeypatch):
    monkeypatch.delenv("MIXPREC_REUSE_MB", raising=False)
    monkeypatch.setattr(recycling, "physical_bytes", lambda: gibibytes << 30)
    assert recycling._limit_by_environment() == mebibytes << 20


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups are Linux's")
@pytest.mark.parametrize("limit", ["max", str(1 << 30), str(1 << 60)])
def test_a_container_has_only_its_share_of_the_memory(limit, tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text(f"{limit}\n")
    monkeypatch.setattr(system, "_CGROUP_LIMIT", tmp_path / "memory.max")
    expected = 1 << 30 if limit == str(1 << 30) else psutil.virtual_memory().total
    assert system.physical_bytes() == expected
