"""``poptorch.optim``, against torch where PopTorch follows it, or else PopART's formulas."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import mixprec
from mixprec.compat import poptorch
from mixprec.compat.poptorch import optim

HALF = torch.float16
KINDS = [optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop, optim.LAMB]
START = torch.linspace(-1, 2, 6, dtype=torch.float64)
GRADIENTS = torch.arange(24.0, dtype=torch.float64).view(4, 6).cos()
RATES = [0.1, 0.05, 0.025, 0.0125]


class Slopes(nn.Module):
    """Its gradients are its input, times ``factor``. It has two parameters."""

    def __init__(self, dtype=torch.float32, factor=1):
        super().__init__()
        self.a, self.b = (nn.Parameter(x.to(dtype)) for x in START.clone().split(3))
        self.factor = factor

    def weights(self):
        return torch.cat([self.a, self.b])

    def forward(self, x):
        loss = (self.weights() * x.to(self.a.dtype)).float().sum() * self.factor
        return poptorch.identity_loss(loss, "none")


def trained(kind, **options):
    """The weights after four steps at RATES."""
    model = Slopes(torch.float32 if issubclass(kind, tuple(KINDS)) else torch.float64)
    optimizer = kind(model.parameters(), lr=0.1, **options)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    train = poptorch.trainingModel(model, optimizer=optimizer)
    for gradient in GRADIENTS:
        train(gradient[None])
        scheduler.step()
        train.setOptimizer(optimizer)
    return model.weights().detach().double()


def assert_near(actual, expected):
    assert_close(actual, expected, atol=2e-6, rtol=0)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1, "nesterov": True}),
        ("Adam", {}),
        ("Adam", {"betas": (0.5, 0.8), "eps": 0.1, "weight_decay": 0.3}),
        ("AdamW", {}),
        ("AdamW", {"betas": (0.5, 0.8), "eps": 0.1, "weight_decay": 0.3}),
        ("RMSprop", {}),
        ("RMSprop", {"alpha": 0.8, "eps": 0.1, "weight_decay": 0.3, "momentum": 0.5}),
        ("RMSprop", {"alpha": 0.8, "centered": True}),
    ],
)
def test_the_options_that_torch_has(name, options):
    expected = trained(getattr(torch.optim, name), **options)
    assert_near(trained(getattr(optim, name), loss_scaling=100, **options), expected)


@pytest.mark.parametrize("options", [{}, {"use_combined_accum": True, "velocity_scaling": 64}])
@pytest.mark.parametrize("momentum", [0, 0.9])
def test_sgd_dampens_every_step(momentum, options):
    w, v = START, 0
    for g, lr in zip(GRADIENTS, RATES, strict=True):
        v = momentum * v + 0.7 * (g + 0.1 * w)
        w = w - lr * v
    assert_near(
        trained(optim.SGD, momentum=momentum, dampening=0.3, weight_decay=0.1, **options), w
    )


def adam_formula(decay, corrected=True, max_weight_norm=None, max_grad_norm=1e9):
    w, m, v = START.view(2, 3), 0, 0
    for t, (g, lr) in enumerate(zip(GRADIENTS.view(4, 2, 3), RATES, strict=True), 1):
        g = g * min(1, max_grad_norm / g.norm())
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        c1, c2 = (1 - 0.9**t, 1 - 0.999**t) if corrected else (1, 1)
        x = m / c1 / ((v / c2).sqrt() + 0.01) + decay * w
        if max_weight_norm:
            x = x * (w.norm(dim=1).clamp(max=max_weight_norm) / x.norm(dim=1))[:, None]
        w = w - lr * x
    return w.flatten()


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        (optim.AdamW, {"bias_correction": False}, adam_formula(0.01, False)),
        (
            optim.AdamW,
            {"max_grad_norm": 0.1, "loss_scaling": 8},
            adam_formula(0.01, True, None, 0.1),
        ),
        (optim.Adam, {"max_grad_norm": 0.1}, adam_formula(0, max_grad_norm=0.1)),
        (optim.Adam, {"max_grad_norm": 10}, adam_formula(0)),
        (optim.LAMB, {"max_weight_norm": None}, adam_formula(0.01, True, 65500)),
        (optim.LAMB, {"max_weight_norm": 1.5, "weight_decay": 0.2}, adam_formula(0.2, True, 1.5)),
        (optim.LAMB, {"max_weight_norm": 0}, adam_formula(0.01)),
        (optim.LAMB, {"bias_correction": False}, adam_formula(0.01, False, 65500)),
    ],
)
def test_adam_and_its_relatives(kind, options, expected):
    assert_near(trained(kind, eps=0.01, **options), expected)


def test_sgd_clips_by_the_norm_of_all_gradients():
    steps = torch.tensor(RATES).double()[:, None] * 0.5 * nn.functional.normalize(GRADIENTS)
    assert_near(trained(optim.SGD, max_grad_norm=0.5, loss_scaling=16), START - steps.sum(0))


def test_max_weight_norm_can_be_assigned():
    model = Slopes()
    optimizer = optim.LAMB(model.parameters(), lr=0.1)
    optimizer.max_weight_norm = 0.5
    model(GRADIENTS[0]).backward()
    optimizer.step()
    lengths = (model.weights().detach() - START).view(2, 3).norm(dim=1)
    assert lengths.tolist() == pytest.approx([0.05, 0.05], rel=1e-4)
    assert optimizer.max_weight_norm == 0.5


def test_a_group_may_turn_off_the_trust_ratio():
    model = Slopes()
    groups = [{"params": [model.a], "max_weight_norm": 0}, {"params": [model.b]}]
    optimizer = optim.LAMB(groups, lr=0.1, weight_decay=0)
    model(GRADIENTS[0]).backward()
    optimizer.step()
    lengths = (model.weights().detach() - START).view(2, 3).norm(dim=1)
    assert lengths.tolist() == pytest.approx([0.1 * 3**0.5, 0.1 * 6.6**0.5], rel=1e-5)


@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("momentum", [0, 0.5])
def test_tensorflows_rmsprop(momentum, centered):
    w, squares, mean, v = START, 1, 0, 0
    for g, lr in zip(GRADIENTS, RATES, strict=True):
        g = g + 0.3 * w
        squares, mean = 0.8 * squares + 0.2 * g * g, 0.8 * mean + 0.2 * g
        v = momentum * v + lr * g / (squares - centered * mean**2 + 0.1).sqrt()
        w = w - v
    options = {"momentum": momentum, "centered": centered, "use_tf_variant": True}
    assert_near(trained(optim.RMSprop, alpha=0.8, eps=0.1, weight_decay=0.3, **options), w)


@pytest.mark.parametrize("accumulation", [1, 64])
def test_loss_scaling_saves_the_small_gradients_of_a_half_model(accumulation):
    options = poptorch.Options()
    options.Training.gradientAccumulation(accumulation)
    model, x = Slopes(HALF, 2**-30), torch.ones(accumulation, 6)
    optimizer = optim.SGD(model.parameters(), lr=2**29)
    train, start = poptorch.trainingModel(model, options, optimizer), model.weights().detach()
    train(x)
    assert torch.equal(model.weights(), start)
    optimizer.loss_scaling = 2**6  # The smallest that makes a gradient of fp16's smallest number.
    train.setOptimizer(optimizer)
    train(x)
    assert torch.equal(model.weights(), start - 0.5)


def test_a_sum_beyond_fp16_is_no_overflow_but_a_gradient_is():
    options = poptorch.Options()
    options.Training.gradientAccumulation(4)
    model = Slopes(HALF)
    optimizer = optim.SGD(model.parameters(), lr=0.5, loss_scaling=2**15)
    train, expected = poptorch.trainingModel(model, options, optimizer), model.weights() - 0.5
    train(torch.ones(4, 6))
    with pytest.warns(RuntimeWarning, match="lower loss_scaling"):
        train(torch.ones(4, 6) * 2)
    assert torch.equal(model.weights(), expected)


def test_an_fp32_model_gets_no_scaler_unless_it_asks():
    options, model = poptorch.Options(), Slopes()
    options.Training.gradientAccumulation(4)
    train = poptorch.trainingModel(model, options, optim.SGD(model.parameters(), 1))
    train(GRADIENTS * torch.nan)
    assert train.scaler is None and model.weights().isnan().all()


def test_automatic_scaling_starts_from_the_optimizers():
    options, model = poptorch.Options(), Slopes()
    options.Training.setAutomaticLossScaling(True)
    train = poptorch.trainingModel(model, options, optim.SGD(model.parameters(), 1, loss_scaling=8))
    train(GRADIENTS[:1] / 0)
    train(GRADIENTS[:1])
    assert train.scaler.get_scale() == 4
    assert_near(model.weights().double(), START - GRADIENTS[0])


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (optim.Adam, {"accum_type": HALF}),
        (optim.AdamW, {"first_order_momentum_accum_type": HALF}),
        (optim.LAMB, {"second_order_momentum_accum_type": HALF}),
        (optim.RMSprop, {"first_order_momentum_accum_type": HALF}),
        (optim.SGD, {"momentum": 0.9, "velocity_accum_type": HALF}),
        (optim.SGD, {"momentum": 0.9, "use_combined_accum": True}),
    ],
)
def test_the_moments_of_a_half_model_stay_in_fp32_through_a_state_dict(kind, options):
    def step(model, optimizer, gradient):
        poptorch.trainingModel(model, optimizer=optimizer)(gradient[None])

    model = Slopes(HALF)
    step(model, optimizer := kind(model.parameters(), 0.1, loss_scaling=8, **options), GRADIENTS[0])
    twin = copy.deepcopy(model)
    resumed = kind(twin.parameters(), 0.5, loss_scaling=8, **options)
    resumed.load_state_dict(optimizer.state_dict())
    assert_close(resumed.state_dict()["state"], optimizer.state_dict()["state"], atol=0, rtol=0)
    step(model, optimizer, GRADIENTS[1])
    step(twin, resumed, GRADIENTS[1])
    assert torch.equal(twin.weights(), model.weights())
    assert {x.dtype for x in resumed.state[twin.a].values()} == {torch.float32}


@pytest.mark.parametrize(
    ("name", "shared", "own", "gradient"),
    [
        ("SGD", {"momentum": 0.9}, {"loss_scaling": 2**14, "velocity_accum_type": HALF}, 1.0),
        ("Adam", {}, {"second_order_momentum_accum_type": HALF}, 1e-3),
    ],
)
def test_moments_beyond_the_range_of_fp16(name, shared, own, gradient):
    ours, theirs = torch.ones(1), torch.ones(1)
    optimizers = (
        getattr(optim, name)([ours], 1e-3, **shared, **own),
        getattr(torch.optim, name)([theirs], 1e-3, **shared),
    )
    ours.grad = theirs.grad = torch.full((1,), gradient)
    for optimizer in optimizers * 8:
        optimizer.step()
    assert_near(ours, theirs)


@pytest.mark.parametrize(
    "options",
    [
        {"velocity_accum_type": HALF, "loss_scaling": 2**20},
        {"use_combined_accum": True, "velocity_scaling": 2**20, "loss_scaling": 2**10},
    ],
)
def test_a_small_velocity_survives(options):
    model = Slopes(HALF, 2**-30)
    optimizer = optim.SGD(model.parameters(), 2**29, momentum=0.5, **options)
    train, start = poptorch.trainingModel(model, optimizer=optimizer), model.weights().detach()
    train(torch.ones(1, 6))
    train(torch.zeros(1, 6))
    assert torch.equal(model.weights(), start - 0.5 - 0.25)


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_optimizer_a_pickle_and_master_weights_all_go_on_alike(kind):
    options = {"momentum": 0.9} if kind in (optim.SGD, optim.RMSprop) else {}
    model = Slopes()
    optimizer = kind(model.parameters(), RATES[0], **options)
    mixprec.master_weights(model, optimizer, HALF)
    train = poptorch.trainingModel(model, optimizer=optimizer)
    for gradient, lr in zip(GRADIENTS, RATES, strict=True):
        optimizer = kind(train.model.parameters(), lr, loss_scaling=4, **options)
        train.setOptimizer(mixprec.master_weights(train.model, optimizer, HALF)[1])
        train = pickle.loads(pickle.dumps(train))
        train(gradient[None])
    assert train.executor.optimizer.loss_scaling == 4
    result = torch.cat(list(train.state_dict().values())).double()
    assert_close(result, trained(kind, **options), atol=2e-3, rtol=0)


def test_variable_attributes():
    attributes = optim.LAMB(Slopes().parameters(), lr=0.1, max_weight_norm=1).variable_attrs
    names = "lr", "eps", "max_weight_norm", "loss_scaling"
    assert list(map(attributes.isConstant, names)) == [False, True, False, True]
    attributes.markAsConstant("max_weight_norm")
    attributes.markAsVariable("loss_scaling")
    assert list(map(attributes.isConstant, names)) == [False, True, True, False]
    with pytest.raises(AssertionError, match="momentum"):
        attributes.markAsVariable("momentum")


@pytest.mark.parametrize(
    ("kind", "options", "error"),
    [
        (optim.Adam, {"amsgrad": True}, ValueError),
        (optim.SGD, {"maximize": True}, ValueError),
        (optim.SGD, {"velocity_scaling": 0}, ValueError),
        (optim.SGD, {"accum_type": torch.bfloat16}, AssertionError),
        (optim.AdamW, {"loss_scaling": 0}, ValueError),
        (optim.AdamW, {"max_grad_norm": float("nan")}, ValueError),
        (optim.LAMB, {"max_weight_norm": -1}, ValueError),
        (optim.LAMB, {"weight_decay": -1}, ValueError),
        (optim.LAMB, {"max_grad_norm": 1}, TypeError),
    ],
)
def test_bad_options(kind, options, error):
    with pytest.raises(error, match=next(iter(options))):
        kind(Slopes().parameters(), lr=0.1, **options)


def test_states_that_cannot_be_continued():
    model = Slopes()
    optimizer, stock = (
        optim.Adam(model.parameters()),
        torch.optim.Adam(model.parameters(), amsgrad=True),
    )
    with pytest.raises(NotImplementedError, match="from an IPU"):
        optimizer.load_state_dict(optimizer.state_dict() | {"ipu_state": {"Accl1": START}})
    optimizer.load_state_dict(stock.state_dict())
    with pytest.raises(ValueError, match="amsgrad"):
        optimizer.step()
