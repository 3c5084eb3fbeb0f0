"""Delayed scaling without a layer, and what the operators declare about the amax history."""

import functools
import io
import math

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import aot_function, nop
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import mixprec
from support.bilinear import passes
from support.contract import relative_error
from support.rounding import E4M3, E5M2, rounded

mp = torch.ops.mp
pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"
)

# Our operator, stock's function, a stock layer, and the shape of an input.
KINDS = {
    "linear": (mp.fp8_linear, F.linear, lambda: nn.Linear(9, 5, bias=False), (4, 9)),
    "conv2d": (mp.fp8_conv2d, F.conv2d, lambda: nn.Conv2d(3, 4, 2, bias=False), (2, 3, 4, 5)),
}
every_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def operands(kind, size=1.0):
    _, stock, make, shape = KINDS[kind]
    input, weight = torch.randn(shape) * size, make().weight.detach() * size
    return input, weight, torch.randn_like(stock(input, weight)) * size


def amaxes(*tensors):
    return [tensor.abs().max().item() for tensor in tensors]


def compiled(function):
    # The backend with Inductor's partitioner.
    return torch.compile(function, fullgraph=True, backend="aot_eager_decomp_partition")


@every_kind
@pytest.mark.parametrize(
    ("wrap", "margin", "algorithm"),
    [(None, 0, "max"), (None, 2, "most_recent"), (compiled, 1, "max")],
)
def test_steps_agree_with_float64_and_with_a_layer(kind, wrap, margin, algorithm):
    ours, stock, make, _ = KINDS[kind]
    options = {"margin": margin, "amax_compute_algo": algorithm}
    layer = mixprec.convert(make(), "fp8", mixprec.DelayedScaling(amax_history_len=2, **options))
    history, past = torch.zeros(3, 3), []

    def function(x, w):
        return ours(x, w, amax_history=history, **options)

    def with_layer(x, w):
        return torch.func.functional_call(layer, {"weight": w}, x)

    run = wrap(function) if wrap else function
    for size in (1.0, 30.0, 0.1, 0.5, 2.0):  # The rises saturate, and 30 leaves the history.
        tensors = operands(kind, size)
        results = passes(run, *tensors)
        assert all(map(torch.equal, results, passes(with_layer, *tensors)))
        counted = past[: 2 if algorithm == "max" else 1] or [amaxes(*tensors)]
        scales = [
            torch.tensor(max(values) * 2**margin / torch.finfo(dtype).max).item()
            for values, dtype in zip(zip(*counted, strict=True), (E4M3, E4M3, E5M2), strict=True)
        ]
        expected = passes(stock, *map(rounded, tensors, (E4M3, E4M3, E5M2), scales))
        assert max(map(relative_error, results, expected)) < 1e-6
        mixprec.update_scales(history)
        mixprec.update_scales(layer)
        past.insert(0, amaxes(*tensors))
        assert history.T.tolist() == [[0, 0, 0], *past, [0, 0, 0]][:3]
        assert torch.equal(history, layer.state_dict()["amax_history_v1"])


class Product(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.operator = KINDS[kind][0]
        self.register_buffer("history", torch.zeros(3, 3))

    def forward(self, x, w):
        return self.operator(x, w, amax_history=self.history)


class DeclaredWrites(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace != "mp":
            return operator(*args, **kwargs or {})
        given = zip(operator._schema.arguments, args, strict=True)
        constant = [x for about, x in given if torch.is_tensor(x) and not about.is_write]
        before = [x.float().clone() for x in constant]
        result = operator(*args)
        assert all(torch.equal(x.float(), old) for x, old in zip(constant, before, strict=True))
        return result


WRAPPERS = {
    "eager": lambda model, _: model,
    "compiled": lambda model, _: compiled(model),
    "without dynamo": lambda model, _: functools.partial(
        aot_function(lambda h, x, w: model.operator(x, w, amax_history=h), nop), model.history
    ),
    "traced": lambda model, example: torch.jit.trace(model, example),
    "exported": lambda model, example: torch.export.export(model, example).module(),
    "recomputed": lambda model, _: functools.partial(checkpoint, model, use_reentrant=False),
    "recomputed and compiled": lambda model, _: compiled(
        lambda x, w: checkpoint(model, x, w, use_reentrant=False)
    ),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_no_backward_pass_undoes_the_notes_of_a_later_call(wrapper):
    model = Product("linear")
    calls = [operands("linear", size) for size in (1.0, 50.0)]
    function = WRAPPERS[wrapper](model, calls[0][:2])
    model.history.zero_()
    outputs = [function(x.requires_grad_(), w.requires_grad_()) for x, w, _ in calls]
    for output, (_, _, gradient) in zip(outputs[::-1], calls[::-1], strict=True):
        output.backward(gradient)
    assert model.history[:, 0].tolist() == amaxes(*calls[1])


@every_kind
def test_every_write_is_declared_in_eager_mode(kind):
    model, tensors = Product(kind), operands(kind)
    with DeclaredWrites():
        passes(model, *tensors)
    assert model.history[:, 0].tolist() == amaxes(*tensors)


@every_kind
def test_opcheck(kind):
    input, weight, gradient = operands(kind)
    history = torch.ones(3, 3)
    history[:, 0] = 0
    torch.library.opcheck(mp._note_amax.default, (history, input, weight, gradient))
    leaves = input.requires_grad_(), weight.requires_grad_()
    torch.library.opcheck(KINDS[kind][0].delayed, leaves, {"amax_history": history})


def test_what_hides_a_write_does_not_claim_to_be_compliant():
    for operator in (mp._note_amax_undeclared.default, mp.fp8_linear.delayed):
        assert torch.Tag.pt2_compliant_tag not in operator.tags


@every_kind
def test_per_sample_gradients_note_the_largest_sample(kind):
    model, (input, weight, gradient) = Product(kind), operands(kind)

    def loss(w, x, g):
        return (model(x, w) * g).sum()

    torch.vmap(torch.func.grad(loss), (None, 0, 0))(weight, input, gradient)
    assert model.history[:, 0].tolist() == amaxes(input, weight, gradient)


def test_batched_gradients_are_noted():
    model, (input, weight, gradient) = Product("linear"), operands("linear")
    gradients = torch.stack([gradient, gradient * 4])
    torch.autograd.grad(
        model(input.requires_grad_(), weight), input, gradients, is_grads_batched=True
    )
    assert model.history[:, 0].tolist() == amaxes(input, weight, gradients)


@every_kind
@pytest.mark.parametrize("mode", [torch.enable_grad, DeclaredWrites])
def test_what_notes_nothing(kind, mode):
    model, (input, weight, _) = Product(kind), operands(kind)
    with mode():
        with torch.no_grad():
            model(input, weight)
        model(input[:0], weight.requires_grad_()).sum().backward()
        model(input.to(E4M3), weight.detach().to(E4M3))
    assert not model.history.view(torch.int32).any()


def test_a_convolution_takes_its_options_and_a_word_for_padding():
    input, weight = torch.randn(2, 4, 6, 6), torch.randn(4, 2, 3, 3)
    for steps in ((2, 1, 1, 2), (1, "same", 2, 2)):
        arguments = input, weight, torch.ones(4), *steps
        delayed = mp.fp8_conv2d(*arguments, amax_history=torch.zeros(3, 2), fp8_format="e5m2")
        assert torch.equal(delayed, mp.fp8_conv2d(*arguments, fp8_format="e5m2"))


@every_kind
@pytest.mark.parametrize("record", ["traced", "exported"])
def test_a_recorded_layer_keeps_adding_to_its_history(kind, record):
    recipe = mixprec.DelayedScaling(amax_history_len=2)
    model = mixprec.convert(nn.Sequential(KINDS[kind][2]()), "fp8", recipe)
    input, _, gradient = operands(kind)
    recorded = WRAPPERS[record](model, (input / 2,))
    output = recorded(input)
    output.backward(gradient)
    history = model.state_dict()["0.amax_history_v1"]
    assert history[:, 0].tolist() == amaxes(input, model[0].weight, gradient)

    mixprec.update_scales(model)
    file = io.BytesIO()
    if record == "traced":
        torch.jit.save(recorded, file)
        loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    else:
        torch.export.save(torch.export.export(model, (input,)).run_decompositions({}), file)
        loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert torch.equal(loaded(input * 3), model(input * 3))


BAD_HISTORIES = {
    "dtype": torch.zeros(3, 4, dtype=torch.bfloat16),
    "rows": torch.zeros(4, 3),
    "no past step": torch.zeros(3, 1),
    "vector": torch.zeros(3),
    "strided": torch.zeros(4, 3).T,
    "sparse": torch.zeros(3, 4).to_sparse(),
    "trainable": torch.zeros(3, 4, requires_grad=True),
    "negative": -torch.ones(3, 4),
    "nan": torch.full((3, 4), math.nan),
    "infinite": torch.full((3, 4), math.inf),
    "meta": torch.zeros(3, 4, device="meta"),
}


@pytest.mark.parametrize("history", BAD_HISTORIES.values(), ids=BAD_HISTORIES)
def test_a_bad_history_is_named(history):
    for kind, (operator, *_) in KINDS.items():
        with pytest.raises((TypeError, ValueError, RuntimeError), match="amax_history"):
            operator(*operands(kind)[:2], amax_history=history)
    with pytest.raises((TypeError, ValueError, RuntimeError), match="history"):
        mixprec.update_scales(history)


@pytest.mark.parametrize(
    "option",
    [{"margin": -1}, {"amax_compute_algo": "mean"}, {"fp8_format": "e3m4"}, {"amax_history": None}],
    ids=str,
)
def test_a_bad_option_is_named(option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        mp.fp8_linear(*operands("linear")[:2], **{"amax_history": torch.zeros(3, 2)} | option)
