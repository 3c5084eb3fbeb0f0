"""What each PopTorch wrapper keeps for itself: its mode, its replicas' buffers and its moments."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from mixprec.compat import poptorch
from mixprec.compat.poptorch import Options, OutputMode, identity_loss


class Network(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))

    def forward(self, x):
        self.seen = modes_of(self)
        return functional.mse_loss(super().forward(x), x)


def modes_of(model):
    return [layer.training for layer in model.modules()]


X = torch.arange(32.0).view(8, 4).sin()
TRAIN, EVAL = [True] * 4, [False] * 4


def seen_by(wrapper):
    before = modes_of(wrapper.model)
    wrapper(X)
    assert modes_of(wrapper.model) == before
    return wrapper.seen


@pytest.mark.parametrize("order", [1, -1])
def test_two_wrappers_of_one_model_keep_their_modes(order):
    model = Network()
    kinds = [(poptorch.trainingModel, True), (poptorch.inferenceModel, False)][::order]
    train, validate = [wrap(model.train(mode)) for wrap, mode in kinds][::order]
    for step, mode in enumerate([model.training, True, False], 1):
        model.train(mode)
        assert (seen_by(train), seen_by(validate)) == (TRAIN, EVAL)
        assert model[1].num_batches_tracked == step
        assert_close(validate(X), copy.deepcopy(model).eval()(X))


def test_layers_may_be_switched_until_the_wrapper_is_compiled():
    model = Network()
    train = poptorch.trainingModel(model)
    model[1].eval()
    train.compile(X)
    model.train()
    assert seen_by(train) == [True, True, False, True]
    train.destroy()
    assert seen_by(train) == TRAIN


def test_eval_after_wrapping_reaches_only_the_layers_and_says_so():
    validate = poptorch.inferenceModel(Network())
    validate.eval()
    with pytest.warns(UserWarning, match="before wrapping") as caught:
        assert seen_by(validate) == [True, False, False, False]
    assert caught[0].filename == __file__


class Total(nn.Module):
    """It adds up its positive inputs."""

    def __init__(self, way="in place"):
        super().__init__()
        self.way, self.w = way, nn.Parameter(torch.zeros(()))
        self.register_buffer("total", torch.zeros(1), persistent=way != "not persistent")

    def forward(self, x):
        if x > 0 and self.way == "assigned":
            self.total = self.total + x
        elif x > 0:
            self.total.add_(x)
        return self.total.clone(), identity_loss(self.w * 0, "sum")


@pytest.mark.parametrize("way", ["in place", "assigned", "not persistent"])
@pytest.mark.parametrize("trains", [False, True])
def test_each_replica_keeps_its_own_buffers(way, trains):
    options = Options().replicationFactor(3).deviceIterations(2).broadcastBuffers(False)
    options.outputMode(OutputMode.All).Training.gradientAccumulation(1 + trains)
    run = (poptorch.trainingModel if trains else poptorch.inferenceModel)(Total(way), options)
    calls = torch.randint(-5, 5, (6, 6 + 6 * trains)).float()
    totals = torch.cat([run(x)[0] for x in calls])
    expected = calls.relu().view(-1, 3).cumsum(0)
    assert_close((totals, run.total), (expected.flatten(), expected[-1, :1]))


def test_broadcast_buffers_are_those_of_replica_0():
    run = poptorch.trainingModel(Total(), Options().replicationFactor(2))
    assert [run(torch.tensor([10.0, 1]))[0].tolist() for _ in range(2)] == [[10, 1], [20, 11]]


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda run: run.copyWeightsToHost(), [20, 2]),
        (lambda run: run.total.fill_(5), [15, 6]),
        (lambda run: run.copyWeightsToDevice(), [20, 11]),
        (lambda run: run.load_state_dict(run.state_dict()), [20, 11]),
        (lambda run: run.destroy(), [20, 11]),
    ],
)
def test_the_hosts_buffers_reach_every_replica(edit, expected):
    run = poptorch.inferenceModel(Total(), Options().replicationFactor(2).broadcastBuffers(False))
    run(x := torch.tensor([10.0, 1]))
    edit(run)
    assert run(x)[0].tolist() == expected


def test_a_new_optimizer_changes_the_rate_and_keeps_the_moments():
    model = Network().eval()
    twin = copy.deepcopy(model)
    train = poptorch.trainingModel(model, optimizer=torch.optim.AdamW(model.parameters()))
    optimizer = torch.optim.AdamW(twin.parameters())
    for rate in (0.1, 0.01, 0.2):
        train.setOptimizer(torch.optim.AdamW(model.parameters(), rate))
        train(X)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        twin(X).backward()
        optimizer.step()
    assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    ("kind", "option"), [("Adam", "amsgrad"), ("RMSprop", "momentum"), ("RMSprop", "centered")]
)
def test_a_new_optimizer_with_other_moments_starts_afresh(kind, option):
    model, kind = Network(), getattr(torch.optim, kind)
    train = poptorch.trainingModel(model, optimizer=kind(model.parameters()))
    train(X)
    train.setOptimizer(new := kind(model.parameters(), **{option: True}))
    train(X)
    assert [state["step"] for state in new.state.values()] == [1] * 4


def test_stochastic_rounding_keeps_the_small_updates_of_a_half_model():
    class Sum(nn.Module):
        def forward(self, x):
            return identity_loss(self.w.float(), "sum")

    model, options = Sum(), Options()
    model.w, model.other = nn.Parameter(torch.ones(4000).half()), nn.Linear(2, 2)
    with pytest.warns(UserWarning, match="only the updates"):
        options.Precision.enableStochasticRounding(True)
    train = poptorch.trainingModel(model, options)
    for _ in range(10):
        train.setOptimizer(torch.optim.SGD(model.parameters(), 1e-4))  # A fifth of a step of fp16.
        train(X)
    assert model.w.double().mean().item() == pytest.approx(0.999, abs=5e-5)
    assert model.w.min() > 0.9955  # The same noise in each step would move some ten times.
    assert (model.w.dtype, model.other.weight.dtype) == (torch.float16, torch.float32)


def test_half_partials_are_not_ignored_in_silence():
    with pytest.warns(UserWarning, match="fp32"):
        Options().Precision.setPartialsType(torch.half)
