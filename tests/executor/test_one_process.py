"""The executor in one process, against loops written out by hand."""

import collections
import copy
import json
from pathlib import Path

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import mixprec
from mixprec import Executor


class Classifier(nn.Module):
    def __init__(self, *middle):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), *middle, nn.Tanh(), nn.Linear(16, 3))

    def forward(self, x, target=None):
        logits = self.layers(x)
        return logits if target is None else (logits, functional.cross_entropy(logits, target))


class Calling(nn.Linear):
    def __init__(self, function):
        super().__init__(1, 1)
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def samples(rows):
    return torch.randn(rows, 8), torch.randint(3, (rows,))


def sgd(model, lr=0.1):
    return torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)


def trainer(model, **options):
    return Executor(model, sgd(model), **options)


def assert_same(first, second):
    assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("mode", ["all", "final", "sum", "every_n"])
def test_steps_and_outputs_are_those_of_large_batches(mode, reduction):
    model, (x, target) = Classifier(), samples(4 * 2 * 3 * 5)
    twin, seen = copy.deepcopy(model).double(), []
    optimizer = sgd(twin, lr=0.1 if reduction == "mean" else 0.6)
    for rows, labels in zip(x.double().chunk(4), target.chunk(4), strict=True):
        optimizer.zero_grad()
        logits, loss = twin(rows, labels)
        loss.backward()
        optimizer.step()
        seen.append(logits.detach())
    logits = torch.cat(seen)
    losses = functional.cross_entropy(logits, target, reduction="none").view(4, 2, 3, 5).mean(-1)
    pick = {
        "all": lambda t: t,
        "final": lambda t: t[-1, -1],
        "sum": lambda t: t.sum((0, 1)),
        "every_n": lambda t: t[1::2],
    }[mode]

    counts = {"iterations": 4, "accumulation": 2, "replicas": 3}
    period = 2 if mode == "every_n" else 1
    executor = trainer(model, **counts, outputs=mode, period=period, reduction=reduction)
    result = executor(x, target=target)
    expected = pick(logits.view(4, 2, 3, 5, 3)).reshape(-1, 3), pick(losses).flatten()
    assert_close(result, tuple(t.float() for t in expected))
    assert_close(model.state_dict(), twin.float().state_dict())
    assert executor.step == 4 and not result[0].requires_grad


def test_inference_follows_training_and_takes_any_batch_size():
    model = Classifier()
    infer = Executor(model, iterations=2, replicas=3)
    _, loss = trainer(model)(*samples(4))
    assert loss.shape == ()
    for rows in (6, 18):
        x, _ = samples(rows)
        assert_close(infer(x), model(x))


def test_structures_constants_and_numbers():
    Pair = collections.namedtuple("Pair", "first second")

    def forward(_, inputs, *, factor):
        x = inputs["x"][0] * factor
        return {"pair": Pair(x, [x.sum()]), "none": None, "text": "same", "rows": len(x)}

    x = torch.arange(6.0)
    result = Executor(Calling(forward), replicas=3)({"x": [x]}, factor=2)
    assert result.pop("text") == "same" and type(result["pair"]) is Pair
    pair = Pair(2 * x, [torch.tensor([2.0, 10, 18])])
    assert_close(result, {"pair": pair, "none": None, "rows": torch.tensor([2, 2, 2])})


def test_sums_are_wide():
    model = Calling(lambda _, x: (x, x > 0))
    total, count = Executor(model, iterations=512, outputs="sum")(torch.ones(512).bfloat16())
    assert (total.dtype, total.item(), count.item()) == (torch.bfloat16, 512, 512)


@pytest.mark.parametrize("iterations", [1, 2])
def test_an_output_that_views_a_weight_keeps_its_value(iterations):
    model = Calling(lambda m, x: (m.bias.detach(), m.bias.sum()))
    before = model.bias.item()
    biases, _ = trainer(model, iterations=iterations, outputs="all")(torch.ones(2))
    assert biases.tolist() == pytest.approx([before, before - 0.1][:iterations])


def test_the_model_keeps_the_buffers_of_replica_0():
    model, (x, target) = Classifier(nn.BatchNorm1d(16)), samples(2 * 3 * 4)
    twin, mean = copy.deepcopy(model), model.layers[1].running_mean
    for rows in x.view(2, 3, 4, 8)[:, 0]:
        twin(rows)
    trainer(model, accumulation=2, replicas=3)(x, target)
    assert_close(dict(model.named_buffers()), dict(twin.named_buffers()), rtol=0, atol=0)
    assert model.layers[1].running_mean is mean


def test_each_replica_starts_from_the_same_reassigned_buffer():
    def forward(module, x):
        module.seen = torch.cat([module.seen, x])
        return module.seen.sum()

    model = Calling(forward)
    model.register_buffer("seen", torch.zeros(0))
    sums = Executor(model, iterations=2, replicas=2)(torch.tensor([1.0, 2, 4, 8]))
    assert (sums.tolist(), model.seen.tolist()) == ([1, 2, 5, 10], [1, 4])


def test_each_micro_batch_has_its_own_random_numbers_and_the_callers_stay():
    model = Calling(lambda m, x: (torch.rand(1), m.bias.sum()))
    executor = trainer(model, iterations=2, accumulation=2, replicas=2, outputs="all")
    state = torch.get_rng_state()
    drawn = torch.cat([executor(torch.ones(8))[0] for _ in range(2)])
    assert len(drawn.unique()) == 16 and torch.get_rng_state().equal(state)


def test_resuming_gives_the_same_bits():
    model, batch = Classifier(nn.Dropout(0.5)), samples(16)
    straight = trainer(model, iterations=2, replicas=2)
    straight(*batch)
    resumed = trainer(copy.deepcopy(model), iterations=2, replicas=2)
    resumed.optimizer.load_state_dict(copy.deepcopy(straight.optimizer.state_dict()))
    resumed.load_state_dict(straight.state_dict())
    assert_close(resumed(*batch), straight(*batch), rtol=0, atol=0)
    assert_same(resumed.model, model)


def test_stored_state_gives_the_same_random_numbers():
    stored = json.loads((Path(__file__).parents[1] / "data/executor_state_v1.json").read_text())
    executor = Executor(Calling(lambda *_: torch.randint(1000, (2,))), replicas=2)
    executor.load_state_dict(stored["state"])
    assert executor.state_dict() == stored["state"]
    assert executor().tolist() == stored["next_draws"]
    for change in ({"version": 2}, {"step": -1}, {"seed": "1"}, {"other": 1}):
        with pytest.raises(ValueError, match="state_dict"):
            executor.load_state_dict(stored["state"] | change)


REGIONS = {
    "torch": lambda: torch.autocast("cpu"),
    "bf16": lambda: mixprec.autocast("bf16"),
    "fp16": lambda: mixprec.autocast("fp16"),
    "fp8": lambda: mixprec.autocast("fp8"),
    "delayed": lambda: mixprec.autocast("fp8", recipe=mixprec.DelayedScaling()),
}


class Recomputed(Classifier):
    def forward(self, x, target):
        return checkpoint(super().forward, x, target, use_reentrant=False)


@pytest.mark.parametrize("kind", [Classifier, Recomputed])
@pytest.mark.parametrize("name", REGIONS)
def test_a_region_around_the_call_covers_forward_alone(name, kind):
    model, (x, target) = kind(), samples(24)
    if name == "delayed":
        mixprec.convert(model, "bf16")
    twin = copy.deepcopy(model)
    optimizer, scaler = sgd(twin), mixprec.GradScaler(init_scale=64, enabled=name == "fp16")
    own_scaler = copy.deepcopy(scaler)
    for rows, labels in zip(x.chunk(3), target.chunk(3), strict=True):
        optimizer.zero_grad()
        with REGIONS[name]():
            _, loss = twin(rows, labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    with REGIONS[name](), torch.no_grad():
        trainer(model, iterations=3, scaler=own_scaler)(x, target)
    assert_same(model, twin)


@pytest.mark.parametrize("masters", [False, True])
def test_16_bit_gradients_add_up_in_fp32(masters):
    model = Calling(lambda m, x: (m.bias * x).sum())
    nn.init.zeros_(model.bias)
    optimizer = sgd(model, lr=1)
    mixprec.master_weights(model, optimizer) if masters else model.bfloat16()
    Executor(model, optimizer, accumulation=257, replicas=2, reduction="sum")(torch.ones(514))
    assert model.state_dict()["bias"].item() == (-514 if masters else -512)


def test_gradients_outside_the_optimizer_do_not_pile_up():
    model, batch = Classifier(), samples(4)
    executor = Executor(model, sgd(model.layers[-1], lr=0))
    executor(*batch)
    first = model.layers[0].weight.grad.clone()
    executor(*batch)
    assert_close(model.layers[0].weight.grad, first)


@pytest.mark.parametrize("kind", [mixprec.GradScaler, torch.amp.GradScaler])
def test_gradients_are_unscaled_after_a_step_that_raised(kind):
    model, batch = Classifier(), samples(4)
    expected = copy.deepcopy(model)
    executor = trainer(model, scaler=kind("cpu"))
    with (
        executor.optimizer.register_step_pre_hook(lambda *_: 1 / 0),
        pytest.raises(ZeroDivisionError),
    ):
        executor(*batch)
    executor(*batch)
    trainer(expected)(*batch)
    assert_close(model.state_dict(), expected.state_dict())


def test_a_new_optimizer_must_take_over_the_master_weights():
    model = Classifier()
    executor, new = Executor(*mixprec.master_weights(model, sgd(model))), sgd(model)
    with pytest.raises(ValueError, match="call master_weights with it"):
        executor.optimizer = new
    mixprec.master_weights(model, new)
    executor.optimizer = new


def test_step_hooks_clip_and_schedule_every_step():
    model = Calling(lambda m, x: 100 * m.bias.sum())
    optimizer, before = torch.optim.SGD(model.parameters(), lr=1), model.bias.item()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_value_(model.parameters(), 1))
    optimizer.register_step_post_hook(lambda *_: scheduler.step())
    Executor(model, optimizer, iterations=3)(torch.ones(3))
    assert model.bias.item() == pytest.approx(before - 1.75)


@pytest.mark.parametrize(
    ("forward", "options"),
    [
        (lambda m, x: {"other": m.weight.sum(), "loss": m.bias.sum()}, {}),
        (lambda m, x: (m.weight * x, m.bias.sum(), x.sum()), {}),
        (lambda m, x: (m.weight.sum(), m.bias.sum()), {"loss": lambda output: output[1]}),
    ],
)
def test_which_output_is_the_loss(forward, options):
    model = Calling(forward)
    trainer(model, **options)(torch.ones(1))
    assert model.weight.grad is None and model.bias.grad == 1


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (samples(13), r"args\[0\].* 13 .* 12 = 2 iterations x 3 accumulation steps x 2 replicas"),
        ((samples(24)[0], torch.tensor(1)), r"args\[1\] has shape \[\]"),
        (samples(0), "batch size 0"),
        (samples(24)[:1], r"no loss.*shape \[2, 3\]"),
        ((numpy.ones((24, 8)),), "ndarray"),
        ((collections.UserDict(x=torch.ones(24)),), "UserDict"),
    ],
)
@pytest.mark.parametrize("used", [False, True])
def test_a_refused_call_changes_nothing(inputs, message, used):
    model = mixprec.convert(Classifier(nn.BatchNorm1d(16)), "fp8", mixprec.DelayedScaling())
    executor = trainer(model, iterations=2, accumulation=3, replicas=2)
    if used:
        executor(*samples(24))
    twin, state = copy.deepcopy(model), executor.state_dict()
    with pytest.raises(ValueError, match=message):
        executor(*inputs)
    assert_same(model, twin)
    assert executor.state_dict() == state


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda m, x: (m.weight.sum(), m.bias.sum()), "2 of forward's outputs"),
        (lambda m, x: {"loss": m.bias.sum().detach()}, "requires a gradient"),
        (lambda m, x: (m.bias.sum(), object()), "returned a object"),
    ],
)
def test_bad_outputs_are_refused_before_the_first_step(forward, message):
    executor = trainer(Calling(forward), iterations=2)
    with pytest.raises(ValueError, match=message):
        executor(torch.ones(2))
    assert executor.step == 0


@pytest.mark.parametrize("mode", ["all", "sum"])
@pytest.mark.parametrize(
    "forward", [lambda _, x: torch.ones(1, int(x)), lambda _, x: [x] * int(x), lambda _, x: str(x)]
)
def test_outputs_that_cannot_be_joined(forward, mode):
    with pytest.raises(ValueError, match="for one micro-batch, then"):
        Executor(Calling(forward), iterations=2, outputs=mode)(torch.tensor([1, 2]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"replicas": 0}, "replicas"),
        ({"iterations": 2.0}, "iterations"),
        ({"outputs": "last"}, "outputs"),
        ({"period": 2}, "only to outputs='every_n'"),
        ({"outputs": "every_n", "iterations": 3, "period": 2}, "2 must divide the 3"),
        ({"reduction": "max"}, "reduction"),
        ({"seed": 1.5}, "seed"),
        ({"timeout": 0}, "timeout"),
        ({"loss": 1}, "loss"),
        ({"scaler": 1}, "scaler"),
        ({"accumulation": 2}, "inference"),
        ({"loss": sum}, "only to training"),
        ({"optimizer": sgd(nn.Linear(1, 1))}, "none of the model's parameters"),
        ({"optimizer": torch.optim.LBFGS(nn.Linear(1, 1).parameters())}, "closure"),
        ({"model": nn.LazyLinear(1)}, "not initialised"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Executor(**{"model": Classifier()} | options)
