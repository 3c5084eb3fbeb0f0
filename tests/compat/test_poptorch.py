"""PopTorch's interface: its defaults, layouts and errors."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.data import BatchSampler, TensorDataset, WeightedRandomSampler

import mixprec
from mixprec.compat import poptorch
from mixprec.compat.poptorch import Options, OutputMode, identity_loss


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head, self.loss = nn.Conv2d(1, 2, 3), nn.Linear(8, 3), nn.NLLLoss()

    def forward(self, images, labels=None):
        scores = self.head(self.conv(images).view(-1, 8)).log_softmax(1)
        return scores if labels is None else (scores, self.loss(scores, labels))


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.w = function, nn.Parameter(torch.ones(2))

    def forward(self, x):
        return self.function(self.w * x)


def samples(rows):
    return torch.randn(rows, 1, 4, 4), torch.randint(3, (rows,))


def options_of(iterations, accumulation, replicas):
    options = Options().deviceIterations(iterations).replicationFactor(replicas)
    options.Training.gradientAccumulation(accumulation)
    return options


def test_a_whole_program_with_the_defaults():
    options, dataset = options_of(3, 1, 4).randomSeed(42), TensorDataset(*samples(130))
    batches = poptorch.DataLoader(options, dataset, batch_size=5, shuffle=True)
    checks = poptorch.DataLoader(Options(), dataset, batch_size=50, shuffle=True, drop_last=True)
    model = Network()
    twin = copy.deepcopy(model)
    train = poptorch.trainingModel(model, batches.options)
    predict = poptorch.inferenceModel(model, checks.options)
    assert batches.options is options and options.anchor_mode == poptorch.AnchorMode.Final
    assert (len(batches), batches.combinedBatchSize) == (2, 60)

    optimizer = torch.optim.SGD(twin.parameters(), lr=0.01)
    for images, labels in batches:
        scores, losses = train(images, labels)
        for step in zip(images.chunk(3), labels.chunk(3), strict=True):
            optimizer.zero_grad()
            expected, loss = twin(*step)
            loss.backward()
            optimizer.step()
        assert_close((scores, losses.mean()), (expected, loss))
        assert losses.shape == (4,)
    with torch.no_grad():
        for images, _ in checks:
            assert_close(predict(images), twin(images))


@pytest.mark.parametrize(
    ("mode", "count"),
    [("Default", 3), ("Final", 3), ("Sum", 3), ("All", 24), ("EveryN", 12)],
)
def test_output_shapes(mode, count):
    options = options_of(4, 2, 3).anchorMode(poptorch.AnchorMode[mode], 2)
    scores, losses = poptorch.trainingModel(Network(), options)(*samples(24 * 5))
    assert (scores.shape, losses.shape) == ((count * 5, 3), (count,))


def test_shared_options_give_each_model_its_own_default():
    model, options = Network(), options_of(2, 1, 2)
    train = poptorch.trainingModel(model, options)
    predict = poptorch.inferenceModel(train, options)
    modes = [each.output_mode for each in (options, train.options, predict.options)]
    assert modes == [OutputMode.Default, OutputMode.Final, OutputMode.All]
    assert predict(samples(8)[0]).shape == (8, 3)


def test_options_freeze_and_clones_do_not():
    options = options_of(2, 3, 1)
    poptorch.trainingModel(Network(), options)
    for change in (lambda: options.randomSeed(1), lambda: options.Training.gradientAccumulation(1)):
        with pytest.raises(AttributeError, match="frozen"):
            change()
    clone = options.clone().deviceIterations(5)
    assert clone.Training.gradientAccumulation(4).gradient_accumulation == 4
    assert (options.device_iterations, options.Training.gradient_accumulation) == (2, 3)
    with pytest.raises(AttributeError, match="setters"):
        clone.device_iterations = 3


def test_random_seed_seeds_torch_at_once():
    assert not hasattr(Options(), "random_seed")
    assert Options().randomSeed(7).random_seed == torch.initial_seed() == 7


ZERO = torch.zeros(2)


@pytest.mark.parametrize(
    ("function", "gradient"),
    [
        (lambda y: (y.sum() * 7, functional.mse_loss(y, ZERO)), 1),
        (lambda y: (nn.L1Loss()(y, ZERO), y), 0.5),
        (lambda y: {"a": y.sum(), "b": identity_loss(3 * y, "mean")}, 1.5),
        (lambda y: identity_loss(3 * y, "sum"), 3),
        (lambda y: identity_loss(3 * y, reduction="none"), 3),
        (lambda y: identity_loss(nn.L1Loss()(y, ZERO) + nn.MSELoss()(y, ZERO), "none"), 1.5),
        (lambda y: (nn.L1Loss()(y.detach(), ZERO), identity_loss(y, "sum").detach()), 1),
    ],
)
def test_the_loss_is_found_by_what_computed_it(function, gradient):
    model = Calling(function)
    poptorch.trainingModel(model, options_of(1, 3, 1))(torch.ones(3))
    assert_close(model.w, torch.full([2], 1 - 0.01 * gradient))


def test_arithmetic_after_the_loss_is_not_trained_and_gets_a_warning():
    model = Calling(lambda y: 5 * identity_loss(y, "sum"))
    with pytest.warns(UserWarning, match="wrap it in identity_loss"):
        assert poptorch.trainingModel(model)(torch.ones(1)) == 10
    assert model.w.grad.tolist() == [1, 1]


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_converted_and_compiled_models_train_alike(precision):
    model, batch = mixprec.convert(Network(), precision), samples(16)
    twin = copy.deepcopy(model)
    poptorch.trainingModel(torch.compile(model, backend="eager"), options_of(2, 1, 2))(*batch)
    optimizer = torch.optim.SGD(twin.parameters(), lr=0.01)
    mixprec.Executor(twin, optimizer, iterations=2, replicas=2)(*batch)
    assert_close(model.state_dict(), twin.state_dict())


def test_summed_gradients_loss_scaling_and_a_new_optimizer():
    model, options = Calling(lambda y: identity_loss(y, "sum")), options_of(1, 2, 3)
    options.Training.accumulationAndReplicationReductionType(poptorch.ReductionType.Sum)
    options.Training.setAutomaticLossScaling(True)
    train = poptorch.trainingModel(model, options)
    train.setOptimizer(torch.optim.SGD(model.parameters(), lr=0.5))
    train(torch.ones(6))
    assert model.w.tolist() == [-2, -2] and train.scaler.state_dict()["_growth_tracker"] == 1


def test_weight_copies_and_destroy_keep_the_weights():
    model = Calling(lambda y: identity_loss(y, "sum"))
    train = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), lr=1))
    train.compile(torch.ones(1))
    train.load_state_dict({"w": torch.full([2], 5.0)})
    train.copyWeightsToDevice()
    assert train(torch.ones(1)) == 10 and train.isCompiled()
    train.copyWeightsToHost()
    train.destroy()
    assert train.w is model.w and model.w.grad is None and not train.isCompiled()
    assert train(torch.ones(1)) == 8


def test_the_loader_repeats_with_a_seed_and_differs_between_epochs():
    def epochs(**arguments):
        options = options_of(2, 1, 2).randomSeed(1)
        loader = poptorch.DataLoader(options, range(30), 3, **arguments)
        torch.seed()
        return [torch.cat(list(loader)).tolist() for _ in range(2)]

    first, second = epochs(shuffle=True)
    assert first != second and len(set(first)) == 24 and [first, second] == epochs(shuffle=True)
    sampler = WeightedRandomSampler([1.0] * 30, 24)
    assert epochs(sampler=sampler) == epochs(sampler=sampler)
    assert epochs(drop_last=False)[1] == list(range(30))
    assert len(epochs(shuffle=True, num_workers=1)[1]) == 24


def test_a_batch_sampler_gives_micro_batches():
    sampler = BatchSampler(range(10), 2, drop_last=True)
    loader = poptorch.DataLoader(options_of(1, 1, 2), range(10), batch_sampler=sampler)
    assert [batch.tolist() for batch in loader] == [[0, 1, 2, 3], [4, 5, 6, 7]] and len(loader) == 2


def train_once(function, rows=1, options=None):
    return poptorch.trainingModel(Calling(function), options)(torch.ones(rows))


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: train_once(torch.sum), poptorch.Error, "no loss.*identity_loss"),
        (
            lambda: train_once(lambda y: identity_loss(y, "sum") + identity_loss(y, "mean")),
            poptorch.Error,
            "2 independent losses",
        ),
        (lambda: train_once(sum, 7, options_of(2, 3, 4)), AssertionError, "7 .* 24 = 2 .* 3 .* 4"),
        (lambda: train_once(sum, 7, options_of(2, 3, 4)), poptorch.Error, "batch size 7"),
        (
            lambda: train_once(sum, 3, options_of(3, 1, 1).outputMode(OutputMode.EveryN, 2)),
            poptorch.Error,
            "must divide",
        ),
        (lambda: poptorch.inferenceModel(Network(), options_of(1, 2, 1)), poptorch.Error, "=2"),
        (lambda: poptorch.inferenceModel(Network()).setOptimizer(1), poptorch.Error, "inference"),
        (lambda: poptorch.trainingModel(sum), TypeError, "Module"),
        (lambda: poptorch.DataLoader(range(3), 1), TypeError, "Options"),
        (lambda: Options().deviceIterations(1.5), AssertionError, "deviceIterations"),
        (lambda: Options().outputMode(OutputMode.EveryN), AssertionError, "period"),
        (lambda: Options().Precision.setPartialsType(torch.int8), ValueError, "dtype"),
        (lambda: identity_loss(ZERO, "max"), AssertionError, "reduction"),
    ],
)
def test_errors(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


def test_an_option_without_effect_says_so():
    with pytest.warns(UserWarning, match="stochastic_rounding=True"):
        Options().Precision.enableStochasticRounding(True)
