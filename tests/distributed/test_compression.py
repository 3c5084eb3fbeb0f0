"""Compressed gradients, on three ranks and on a group of two. Tests follow their scenarios."""

import copy
import math
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import mixprec
from mixprec.distributed import compress_gradients
from support.contract import relative_error
from support.process import python_output
from support.ranks import launch
from support.replicas import assert_identical, classifier, final_loss, message_of, sgd, train

FIXTURE = Path(__file__).parents[1] / "data" / "gradient_compression_v1.pt"
SIZES = (1, 5000, 33, 70001)


@pytest.fixture(scope="module")
def ranks():
    scenarios = [means, traffic, training, feedback, overflow, resuming, odd_gradients]
    return launch(scenarios, ranks=3, collective_timeout=30)


class Given(nn.Module):
    """Its inputs are its gradients."""

    def __init__(self, sizes, dtype):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(size, dtype=dtype) for size in sizes)

    def forward(self, gradients):
        parts = gradients.split([len(weight) for weight in self.weights])
        return sum((weight * part).sum() for weight, part in zip(self.weights, parts, strict=True))


def given(precision, sizes=SIZES, dtype=torch.float32, scaler=None, **options):
    # Such small buckets are rearranged after the first step.
    model = DistributedDataParallel(Given(sizes, dtype), bucket_cap_mb=0.01, **options)
    return model, precision and compress_gradients(model, precision, scaler=scaler)


def averaged(model, gradients):
    model.zero_grad()
    model(gradients).backward()
    return torch.cat([weight.grad for weight in model.parameters()])


def noise(rank, step=0):
    return torch.randn(sum(SIZES), generator=torch.Generator().manual_seed(10 * step + rank))


def true_mean(step=0):
    return sum(noise(rank, step).double() for rank in range(3)) / 3


def with_each_group(function):
    pair = dist.new_group([1, 2])
    return {3: function(None), 2: function(pair) if dist.get_rank() else None}


def means():
    results = {}
    for precision in ("bf16", "fp8"):
        for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
            model, _ = given(precision, dtype=dtype, gradient_as_bucket_view=True)
            results[precision, dtype] = [averaged(model, noise(dist.get_rank())) for _ in range(2)]
    # In bf16, 256 + 1 + 1 would stay 256.
    value = 256.0 if dist.get_rank() == 0 else 1.0
    results["sum"] = averaged(given("bf16", [96])[0], torch.full([96], value))
    return results


def test_every_rank_gets_the_same_mean(ranks):
    first, *others = ranks.results(means)
    assert_identical(first, *others)
    assert (first["sum"] == 86).all()
    for (precision, _), results in list(first.items())[:-1]:
        for result in results:
            assert relative_error(result, true_mean()) < (0.003 if precision == "bf16" else 0.055)


def bytes_written():
    """By this process, to anything. Here that is gloo's sockets alone."""
    return int(Path("/proc/self/io").read_text().split("wchar:")[1].split()[0])


def traffic():
    def shares(group):
        sent = {}
        for precision in (None, "bf16", "fp8"):
            model, _ = given(precision, [1 << 20], process_group=group)
            for _ in range(3):
                dist.barrier(group)
                before = bytes_written()
                averaged(model, torch.ones(1 << 20))
                dist.barrier(group)
                sent[precision] = bytes_written() - before
        return sent

    return with_each_group(shares)


@pytest.mark.parametrize("count", [2, 3])
def test_bytes_on_the_sockets(ranks, count):
    for result in ranks.results(traffic)[1:]:
        sent = result[count]
        assert sent[None] == pytest.approx(2 * (count - 1) / count * 4 * 2**20, rel=0.01)
        assert sent["bf16"] / sent[None] == pytest.approx(0.5, abs=0.002)
        assert sent["fp8"] / sent[None] == pytest.approx(0.258, abs=0.002)


def training():
    losses = {}
    for precision in ("bf16", "fp8"):
        model = DistributedDataParallel(classifier())
        compress_gradients(model, precision)
        train(model, sgd(model))
        losses[precision] = final_loss(copy.deepcopy(model).module)
    return losses


def test_the_final_loss_is_within_one_percent(ranks):
    model = classifier()
    train(model, sgd(model), alone=True)
    first, *others = ranks.results(training)
    assert_identical(first, *others)
    assert list(first.values()) == pytest.approx([final_loss(model)] * 2, rel=0.01)


def feedback():
    scaler = mixprec.GradScaler()
    scaler.scale(torch.ones(()))
    model, compression = given("fp8", scaler=scaler)
    total = 0
    for step, scale in enumerate([1024.0, 1.0, 3.0, 2.0**20, 0.5, 64.0]):
        scaler.update(scale)
        total += averaged(model, noise(dist.get_rank(), step) * scale).double() / scale
    return total, compression.state_dict()


def owed(states):
    names = [f"weights.{index}" for index in range(len(SIZES))]
    return sum(torch.cat([s["residuals"][name] for name in names]) for s in states) / len(states)


def test_nothing_is_lost_over_new_buckets_and_loss_scales(ranks):
    totals, states = zip(*ranks.results(feedback), strict=True)
    expected = sum(map(true_mean, range(6)))
    assert relative_error(totals[0], expected) < 0.02
    assert relative_error(totals[0] + owed(states), expected) < 1e-6


def overflow():
    results, rank = [], dist.get_rank()
    for precision in ("bf16", "fp8"):
        for bad, place in ((math.inf, 0), (math.nan, 40000), (-math.inf, -1)):
            model, clean = given(precision)[0], given(precision)[0]
            for step in range(2):
                averaged(model, noise(rank, step)), averaged(clean, noise(rank, step))
            spike = noise(rank) * 1e30
            if rank == 1:
                spike[place] = bad
            finite = averaged(model, spike).isfinite()
            visible = not finite[place] and finite.sum() == len(finite) - 1
            same = torch.equal(averaged(model, noise(rank)), averaged(clean, noise(rank)))
            results.append((bool(visible), same))
    return results


def test_an_overflow_is_visible_and_leaves_no_trace(ranks):
    assert ranks.results(overflow) == [[(True, True)] * 6] * 3


def resuming():
    rank = dist.get_rank()
    model, compression = given("fp8")
    for step in range(2):
        averaged(model, noise(rank, step))
    states = [None] * 3
    dist.all_gather_object(states, compression.state_dict())
    expected = averaged(model, noise(rank))

    def resume(group):
        model, compression = given("fp8", process_group=group)
        averaged(model, noise(rank))
        compression.load_state_dict(states)
        return compression.state_dict(), averaged(model, noise(rank))

    _, small = given("fp8", [3])
    small.load_state_dict(torch.load(FIXTURE))
    wrong = [states[0], {}, [states[0] | {"residuals": {}}] * 2, states[0] | {"ranks": 0}]
    messages = [message_of(small.load_state_dict, state) for state in wrong]
    messages += [message_of(compress_gradients, model, precision) for precision in ("int8", "bf16")]
    return states, expected, with_each_group(resume), small.state_dict(), messages


def test_resuming_on_any_number_of_ranks(ranks):
    results = ranks.results(resuming)
    states, expected, resumed, *_ = results[1]
    assert_identical(resumed[3], (states[1], expected))
    torch.testing.assert_close(owed([result[2][2][0] for result in results[1:]]), owed(states))


def test_the_stored_format_loads_and_bad_input_changes_nothing(ranks):
    *_, state, messages = ranks.results(resuming)[0]
    assert state["residuals"]["weights.0"].tolist() == [0.5, -1, 0]
    causes = ["weights.", "version 1", "different ranks", "rank 0 of 0", "'bf16' or", "already has"]
    for cause, message in zip(causes, messages, strict=True):
        assert cause in message


def odd_gradients():
    results = []
    for precision in (None, "bf16", "fp8"):
        torch.manual_seed(0)
        layers = nn.Embedding(5, 4, sparse=True), nn.Conv2d(2, 3, 2), nn.Flatten()
        model = nn.Sequential(*layers).to(memory_format=torch.channels_last)
        model.unused = nn.Parameter(torch.ones(3))
        wrapped = DistributedDataParallel(model, find_unused_parameters=True)
        if precision:
            compress_gradients(wrapped, precision)
        for _ in range(2):
            model.zero_grad()
            wrapped((torch.arange(6).view(1, 2, 3) + dist.get_rank()) % 5).square().sum().backward()
        assert model.unused.grad is None
        results.append((model[0].weight.grad.to_dense(), model[1].weight.grad))
    return results


def test_sparse_channels_last_and_unused_parameters(ranks):
    stock, *compressed = ranks.results(odd_gradients)[0]
    for sparse, dense in compressed:
        torch.testing.assert_close(sparse, stock[0])
        assert relative_error(dense, stock[1]) < 0.07


def test_import_works_without_torch_distributed():
    program = """
import torch, torch.distributed as dist
for name in list(vars(dist)):
    if not name.startswith("__"):
        delattr(dist, name)
dist.is_available = lambda: False
import mixprec
print(mixprec.distributed.compress_gradients.__name__)
"""
    assert python_output("-c", program).strip() == "compress_gradients"
