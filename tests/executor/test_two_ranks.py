"""Two ranks against one process. One launch runs every scenario."""

import contextlib
import copy
import os
import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import mixprec
from mixprec import Executor
from mixprec.compat import poptorch
from support.ranks import launch

DELAYED = mixprec.DelayedScaling(amax_history_len=4)
PRECISIONS = ["bf16", "fp8", "delayed", "fp8 region", "bf16 masters", "fp16 masters"]


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


class Network(nn.Module):
    """With all that could depend on the rank: dropout, buffers, and layers that some rows skip."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(16, 32, bias=False)
        self.middle = nn.Sequential(nn.BatchNorm1d(32), nn.Tanh(), nn.Dropout(0.1))
        self.rare, self.unused, self.last = nn.Linear(32, 32), nn.Linear(2, 2), nn.Linear(32, 4)
        self.register_buffer("shift", torch.randn(16) / 10, persistent=False)

    def forward(self, x, target=None):
        hidden = self.middle(self.first(x + self.shift))
        if x[0, 0] > 1:
            hidden = hidden + self.rare(hidden) / 10
        logits = self.last(hidden)
        return logits if target is None else (logits, functional.cross_entropy(logits, target))


def samples(rows, seed=0):
    x = torch.randn(rows, 16, generator=torch.Generator().manual_seed(seed))
    return x, x[:, :4].argmax(1)


def seeded_by_rank(make=Network):
    torch.manual_seed(rank())
    return make()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5, weight_decay=0.01)


def train(precision):
    model, region, scaler = seeded_by_rank(), contextlib.nullcontext(), None
    optimizer = sgd(model)
    if precision in ("bf16", "fp8"):
        mixprec.convert(model, precision)
    elif precision == "delayed":
        mixprec.convert(model, "fp8", DELAYED)
    elif precision == "fp8 region":
        mixprec.convert(model, "bf16")
        region = mixprec.autocast("fp8", recipe=DELAYED)
    elif precision != "fp32":
        mixprec.master_weights(model, optimizer, precision[:4])
        region = mixprec.autocast(precision[:4])
        if precision == "fp16 masters":  # The first steps overflow.
            scaler = mixprec.GradScaler(init_scale=2.0**23)
    executor = Executor(model, optimizer, iterations=25, replicas=4, outputs="all", scaler=scaler)
    with region:
        outputs = [executor(*samples(25 * 4 * 16, seed)) for seed in range(2)][-1]
    scale = scaler.get_scale() if scaler else 1
    return {
        "model": model.state_dict(),
        "outputs": outputs,
        "scale": scale,
        **executor.state_dict(),
    }


def train_all():
    return {precision: train(precision) for precision in ["fp32", *PRECISIONS]}


def output_modes():
    results = []
    for mode, period in (("final", 1), ("sum", 1), ("every_n", 2)):
        model = seeded_by_rank()
        options = {"iterations": 4, "accumulation": 2, "outputs": mode, "period": period}
        results.append(Executor(model, sgd(model), replicas=2, **options)(*samples(16 * 8)))
    return results


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 3, sparse=True)
        self.conv = nn.Conv2d(3, 2, 2).to(memory_format=torch.channels_last)
        self.phase = nn.Parameter(torch.randn(3, dtype=torch.complex64))
        self.wide = nn.Parameter(torch.randn((), dtype=torch.float64))

    def forward(self, tokens):
        image = (self.table(tokens) * self.phase).abs().permute(0, 3, 1, 2)
        return {"loss": (self.conv(image).square().mean() * self.wide**2), "odd": tokens % 2 == 1}


def unusual_parameters():
    model = seeded_by_rank(Unusual)
    executor = Executor(model, torch.optim.SGD(model.parameters(), 0.1), iterations=2, replicas=2)
    output = executor(torch.arange(32).view(8, 2, 2) % 9)
    assert model.table.weight.grad.is_sparse
    return output, {name: value.to(torch.complex64) for name, value in model.state_dict().items()}


def gradients_outside_the_optimizer():
    model = seeded_by_rank()
    executor = Executor(model, sgd(model.last), iterations=3, replicas=2)
    second = sgd(model.first)
    executor.optimizer.register_step_post_hook(lambda *_: second.step())
    executor(*samples(48))
    return model.state_dict(), model.first.weight.grad


def resumable_run(seed):
    torch.manual_seed(seed)
    model = mixprec.convert(Network(), "fp8", DELAYED)
    model.shift.zero_()  # It is not persistent, so no checkpoint holds it.
    _, optimizer = mixprec.master_weights(model, sgd(model), "fp16")
    scaler = mixprec.GradScaler(init_scale=2.0**19, growth_interval=2)
    executor = Executor(model, optimizer, iterations=6, replicas=2, scaler=scaler)
    return {"model": model, "optimizer": optimizer, "scaler": scaler, "executor": executor}


def continued(run):
    run["executor"](*samples(96, run["executor"].step))
    return copy.deepcopy(run["model"].state_dict()), run["scaler"].state_dict()


def resuming(folder):
    run, resumed = resumable_run(rank()), resumable_run(9)
    continued(run)
    mixprec.save_checkpoint(folder / "run.ckpt", run)
    straight = continued(run)
    mixprec.load_checkpoint(folder / "run.ckpt", resumed)
    assert_close(continued(resumed), straight, rtol=0, atol=0)
    return straight


def inference():
    results = []
    for replicas in (2, 3, 5):
        model = seeded_by_rank()  # In training mode, it changes buffers and draws random numbers.
        executor = Executor(model, iterations=2, replicas=replicas)
        results += [executor(samples(8 * replicas)[0]), copy.deepcopy(model.state_dict())]
        for precision in ("int8", "fp8"):
            frozen = mixprec.quantize(seeded_by_rank().eval(), precision)
            results.append(Executor(frozen, replicas=replicas)(samples(4 * replicas)[0]))
    if rank() == 0:  # One replica needs no other rank.
        Executor(model, iterations=2)(samples(8)[0])
    return results


def separate_buffers():
    class Total(nn.Linear):
        def forward(self, x):
            return self.total.add_(x).clone(), self.bias.sum()

    totals = []
    for trains in (True, False):
        model = Total(1, 1)
        model.register_buffer("total", torch.zeros(1))
        run = Executor(model, sgd(model) if trains else None, replicas=4, broadcast_buffers=False)
        totals.append([run(torch.arange(1.0, 5))[0] for _ in range(3)][-1])
        assert (totals[-1].tolist(), model.total.item()) == ([3, 6, 9, 12], 3)
    return totals


def collectives():
    model = seeded_by_rank(lambda: nn.Sequential(nn.Linear(16, 4), nn.Linear(4, 1)))
    executor = Executor(model, sgd(model), iterations=5, accumulation=3, replicas=4, loss=torch.sum)
    with (
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as sums,
        mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gathers,
    ):
        executor(samples(60)[0])
    return sums.call_count, gathers.call_count


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, index):
        return index + torch.rand(()) / 2


def shuffling():
    torch.manual_seed(rank())
    own = poptorch.DataLoader(poptorch.Options().replicationFactor(2), Noisy(), 4, shuffle=True)
    epochs = [torch.cat(list(own)) for _ in range(2)]
    model = Network()
    Executor(model, sgd(model), replicas=2)
    return [*epochs, torch.cat(list(torch.utils.data.DataLoader(Noisy(), 8, shuffle=True)))]


def message_of(call, *args, **kwargs):
    try:
        call(*args, **kwargs)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


def fail_on_rank_1(*_):
    if rank() == 1:
        raise KeyError("broken")


def errors():
    model = mixprec.convert(seeded_by_rank(), "fp8", DELAYED)
    executor = Executor(model, sgd(model), iterations=2, replicas=2)
    executor(*samples(16))
    before = copy.deepcopy(model.state_dict())
    found = {
        "replicas": message_of(Executor, model, sgd(model), replicas=3),
        "one replica": message_of(Executor, model, sgd(model)),
        "settings": message_of(Executor, model, replicas=2 + rank()),
        "batch": message_of(executor, *samples(15)),
        "batch on one rank": message_of(executor, *samples(16 + rank())),
        "shapes": message_of(executor, *samples(16 + 4 * rank())),
        "no loss": message_of(executor, samples(16)[0]),
    }
    with model.last.register_forward_hook(fail_on_rank_1):
        found["forward"] = message_of(executor, *samples(16))
        found["inference"] = message_of(Executor(model, replicas=2), samples(16)[0])
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        executor(*samples(16))
        assert not caught
        executor(*samples(16, seed=rank()))
    found["samples"] = str(caught[0].message)
    with executor.optimizer.register_step_pre_hook(fail_on_rank_1):
        found["update"] = message_of(executor, *samples(16))
    found["afterwards"] = message_of(executor, *samples(16))
    return found


def absent_peer():
    model = seeded_by_rank()
    dist.barrier()
    executor = Executor(model, sgd(model), replicas=2, timeout=2)
    message = message_of(executor, *samples(8)) if rank() == 0 else None
    dist.barrier()
    return message


def dead_peer():
    """It ends rank 1, so it comes last."""
    model = seeded_by_rank()
    executor = Executor(model, sgd(model), replicas=2)
    if rank() == 1:  # With another status, the launch would end rank 0 before it could answer.
        model.register_forward_hook(lambda *_: os._exit(0))
    start = time.monotonic()
    return message_of(executor, *samples(8)), time.monotonic() - start


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def ranks(folder):
    scenarios = [train_all, output_modes, unusual_parameters, inference, collectives, shuffling]
    scenarios += [gradients_outside_the_optimizer, separate_buffers, resuming]
    scenarios += [errors, absent_peer, dead_peer]
    return launch(scenarios, arguments={"folder": folder})


@pytest.fixture(autouse=True)
def _one_thread(set_threads):
    set_threads(1)


def agreed(ranks, scenario):
    first, second = ranks.results(scenario)
    assert_close(first, second, rtol=0, atol=0)
    return first


def test_fp32_matches_one_process_over_50_steps(ranks):
    alone, together = train("fp32"), agreed(ranks, train_all)["fp32"]
    assert_close(together, alone, rtol=1e-5, atol=5e-6)
    assert together["step"] == 50
    assert together["model"]["unused.weight"].equal(seeded_by_rank().unused.weight)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_low_precision_stays_within_1_percent_of_one_process(ranks, precision):
    alone, together = train(precision), agreed(ranks, train_all)[precision]
    losses = [result["outputs"][1].float() for result in (together, alone)]
    assert losses[0][-4:].mean().item() == pytest.approx(losses[1][-4:].mean().item(), rel=0.01)
    assert losses[0][-20:].mean() < 0.8
    assert together["scale"] == alone["scale"] < 2**23
    assert together["model"].keys() == alone["model"].keys()
    histories = [name for name in alone["model"] if "amax" in name]
    assert bool(histories) == (precision in ("delayed", "fp8 region"))
    for name in histories:
        assert_close(together["model"][name], alone["model"][name], rtol=0.05, atol=0)


@pytest.mark.parametrize(
    "scenario",
    [
        output_modes,
        unusual_parameters,
        gradients_outside_the_optimizer,
        inference,
        shuffling,
        separate_buffers,
    ],
)
def test_every_rank_gets_what_one_process_gets(ranks, scenario):
    assert_close(agreed(ranks, scenario), scenario())


def test_masters_scaler_and_histories_resume_together_in_one_process(ranks, folder):
    expected, run = agreed(ranks, resuming), resumable_run(9)
    mixprec.load_checkpoint(folder / "run.ckpt", run)
    assert run["model"].state_dict()["last.amax_history_v1"].any()
    assert_close(continued(run), expected)


def test_one_collective_for_each_step_and_two_for_the_call(ranks):
    assert agreed(ranks, collectives) == (5, 2)


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("replicas", "3 replicas cannot be trained on 2 ranks"),
        ("one replica", "1 replicas cannot be trained on 2 ranks"),
        ("settings", "same executor settings"),
        ("batch", "batch size 15 is not a positive multiple of 4"),
        ("shapes", "rank 0 has [[16, 16], [16]] and rank 1 has [[20, 16], [20]]"),
        ("no loss", "the model has no loss"),
        ("samples", "the ranks passed different batches"),
        ("afterwards", "same step and seed"),
    ],
)
def test_all_ranks_raise_alike(ranks, case, expected):
    first, second = ranks.results(errors)
    assert first[case] == second[case] and expected in first[case]


@pytest.mark.parametrize("case", ["batch on one rank", "forward", "inference", "update"])
def test_an_error_on_one_rank_reaches_the_other(ranks, case):
    first, second = ranks.results(errors)
    assert first[case] == f"RuntimeError: rank 1 of 2 failed with {second[case]}"


def test_a_rank_that_does_not_call_is_waited_for_until_the_timeout(ranks):
    assert "did not make the same call within 2 s" in ranks.results(absent_peer)[0]


def test_a_dead_rank_is_noticed_at_once(ranks):
    (message, seconds), _ = ranks.by_name["dead_peer"][0]
    assert "lost contact with another of the 2 ranks" in message and seconds < 60
