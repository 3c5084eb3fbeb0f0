"""Shapes, strides, dtypes and arguments of the operators and the layers, against float64."""

import copy
import functools

import torch
import torch.nn.functional as F
from torch import nn

import mixprec
from fuzz import bindings, mutations
from mixprec._ops.formulas import Function
from mixprec._ops.training.activation import activate
from mixprec._ops.training.attention import attention
from mixprec._ops.training.dropout import dropout
from mixprec._ops.training.loss import cross_entropy
from mixprec._ops.training.norm import normalize
from support import rounding
from support.bilinear import FORMATS, check_passes
from support.mixtures import experts, routed
from support.quantized import quantized_copy
from support.rounding import FLOAT_DTYPES

REFUSALS = (RuntimeError, TypeError, ValueError, IndexError)
ops = torch.ops.mp


def size(rng, most=300):
    edges = [0, 1, 1, 2, 3, 4, 5, 7, 8, 12, 13, 16, 17, 31, 32, 33, 64, 65, 129, 257, 513, 1025]
    return rng.choice([edge for edge in edges if edge <= most] + [rng.randint(1, most)] * 8)


def strided(rng, values):
    """The same shape and dtype, with permuted, gapped, overlapping or zero strides."""
    if rng.random() < 0.4 or not values.numel():
        return values
    order, strides, span = rng.sample(range(values.dim()), values.dim()), [0] * values.dim(), 1
    for dim in order:
        strides[dim] = span * rng.choice([1, 1, 1, 2]) + rng.choice([0, 0, 0, 1])
        span = strides[dim] * values.shape[dim]
    offset = rng.randrange(4)
    storage = torch.full((offset + span,), torch.nan if values.is_floating_point() else 99)
    result = storage.to(values.dtype).as_strided(values.shape, strides, offset).copy_(values)
    if order and rng.random() < 0.2:
        return result.narrow(order[0], 0, 1).expand(values.shape)
    if order and rng.random() < 0.1:
        return values.as_strided(values.shape, [1] * values.dim())
    return result._neg_view() if values.itemsize > 1 and rng.random() < 0.1 else result


def draw(rng, shape, dtype=None):
    return strided(rng, torch.randn(shape).to(dtype or rng.choice(FLOAT_DTYPES)))


def spoiled(rng, value):
    if not isinstance(value, torch.Tensor):
        return rng.choice([-1, 0, 2, 3, 2**31, 2**62, [], [1], [1, 2, 3], [1, -1], "full", None])
    if rng.random() < 0.3:
        return mutations.unusual_tensor(rng, value)
    if rng.random() < 0.3:
        return value.to(rng.choice(mutations.DTYPES[5:]))
    return draw(rng, mutations.mutated_shape(rng, value.shape), value.dtype)


def is_refused(function, *arguments):
    try:
        function(*arguments)
    except REFUSALS as error:
        assert str(error)
        return True
    return False


def is_refused_as_empty(function, expected, *arguments):
    """Stock lets some transposed convolutions shrink an image to nothing."""
    return 0 in expected.shape[1:] and is_refused(function, *arguments)


def check_product(rng, ours, stock, precision, input, weight, may_refuse):
    """Both take an input and a weight."""
    if may_refuse and is_refused(ours, input, weight):
        return False
    if input.is_meta:
        return True
    if is_refused(stock, input.double(), weight.double()):
        # Stock refuses some empty tensors that have a meaning.
        assert is_refused(ours, input, weight) or 0 in (input.numel(), weight.numel())
        return False
    if is_refused_as_empty(ours, stock(input.double(), weight.double()), input, weight):
        return False

    def gradient(output):
        return draw(rng, output.shape, input.dtype)

    check_passes(lambda x, w, _: ours(x, w), stock, precision, input, weight, gradient)
    return True


def like(tensor, other):
    return None if tensor is None else tensor.to(other.dtype)


def convolution_options(rng, axes):
    def each(*choices):
        return tuple(rng.choices(choices, k=axes))

    options = {"stride": each(1, 1, 2, 3, 7), "dilation": each(1, 1, 1, 2, 3)}
    options |= {"padding": each(0, 1, 2, 5), "groups": rng.choice([1, 1, 2, 3, 17])}
    channels = [options["groups"] * max(1, size(rng, 40 // options["groups"])) for _ in range(2)]
    shape = [*rng.choice([[], [0], [1], [2], [3]]), channels[0]]
    shape += [max(1, size(rng, (70, 17, 7)[axes - 1])) for _ in range(axes)]
    return options, shape, channels, each(1, 1, 2, 3, 3, 4)


def operator(rng, folder):
    precision, kind = rng.choice(list(FORMATS)), rng.choice(["linear", "matmul", "conv2d"])
    batch, options = [size(rng, 3) for _ in range(rng.randrange(3))], {}
    m, n, k = size(rng, 130), size(rng, 130), size(rng, 1100)
    if kind == "conv2d":
        options, shape, (inputs, n), kernel = convolution_options(rng, 2)
        shapes = shape, (n, inputs // options["groups"], *kernel)
        if rng.random() < 0.2:
            options |= {"padding": rng.choice(["same", "valid"]), "stride": 1}
    elif kind == "linear":
        shapes = rng.choice([(*batch, m, k), (*batch, k)]), (n, k)
    else:
        shapes = [
            [rng.choice([1, count, count]) for count in batch[rng.randrange(3) :]] + matrix
            if rng.random() < 0.85
            else [k]
            for matrix in ([m, k], [k, n])
        ]
    arguments = {"input": draw(rng, shapes[0]), "weight": draw(rng, shapes[1])} | options
    if kind != "matmul" and rng.random() < 0.5:
        arguments["bias"] = draw(rng, [n]).abs()
    if spoils := rng.random() < 0.3:
        name = rng.choice(list(arguments))
        arguments[name] = spoiled(rng, arguments[name])
    input, weight = arguments.pop("input"), arguments.pop("weight")
    ours = functools.partial(getattr(ops, f"{precision}_{kind}"), **arguments)

    def stock(x, w):
        bias = {"bias": like(arguments["bias"], x)} if "bias" in arguments else {}
        return getattr(F, kind, torch.matmul)(x, w, **arguments | bias)

    if spoils and "bias" in arguments and not is_refused(ours, input, weight):
        arguments["bias"] = None if arguments["bias"] is None else arguments["bias"].abs()
        ours = functools.partial(ours, **arguments)
    return check_product(rng, ours, stock, precision, input, weight, spoils)


def layer_and_input(rng):
    bias, axes = rng.random() < 0.5, rng.randrange(4)
    if axes == 0:
        layer = nn.Linear(max(1, size(rng, 1100)), max(1, size(rng)), bias)
        shape = [*(size(rng, 13) for _ in range(rng.randrange(3))), layer.in_features]
    else:
        options, shape, channels, kernel = convolution_options(rng, axes)
        if transposed := rng.random() < 0.4:
            options["output_padding"] = tuple(map(rng.randrange, options["stride"]))
        else:
            options["padding_mode"] = rng.choice(["zeros"] * 5 + ["reflect", "circular"])
        cls = getattr(nn, f"Conv{'Transpose' * transposed}{axes}d")
        layer = cls(*channels, kernel, bias=bias, **options)
    if bias:
        layer.bias.data.abs_()
    if rng.random() < 0.15:
        shape = mutations.mutated_shape(rng, shape)
    # Other paddings add up the input's gradient in the input's own dtype.
    dtype = None if getattr(layer, "padding_mode", "zeros") == "zeros" else torch.float32
    return layer, draw(rng, shape, dtype)


def with_weight(layer, input, weight, bias):
    return torch.func.functional_call(layer, {"weight": weight, "bias": bias}, (input,))


def converted_layer(rng, folder):
    (stock, input), precision = layer_and_input(rng), rng.choice(list(FORMATS))
    layer = mixprec.convert(copy.deepcopy(stock), precision)
    return check_product(
        rng,
        lambda x, w: with_weight(layer, x, w, layer.bias),
        lambda x, w: with_weight(stock, x, w, like(stock.bias, x)),
        precision,
        input,
        draw(rng, stock.weight.shape),
        may_refuse=False,
    )


def quantized_layer(rng, folder):
    (stock, input), precision = layer_and_input(rng), rng.choice(["int8", "fp8"])
    activations = rng.choice(["dynamic", "per_row", "static", None])
    if is_refused(stock, input.float()):
        assert is_refused(quantized_copy(stock, precision), input) or not input.numel()
        return False
    if is_refused_as_empty(quantized_copy(stock, precision), stock(input.float()), input):
        return False
    activations = activations if input.numel() else None
    layer = quantized_copy(stock, precision, activations, input.float())
    output, x = layer(input), input.double()
    decoded = mixprec.revert(copy.deepcopy(layer)).double()
    expected = decoded(x)
    assert (output.shape, output.dtype) == (expected.shape, input.dtype)
    # How far each value of the input may move, by rounding and by sums in fp32.
    slack = x.abs() * 1e-4
    if activations is not None:
        slack += x.abs().max() / 100 if precision == "int8" else x.abs() / 16 + x.abs().max() / 4e5
    allowed = with_weight(decoded, slack, decoded.weight.abs(), None)
    allowed = allowed + torch.finfo(output.dtype).eps * expected.abs() + 1e-6
    assert ((output.double() - expected).abs() <= allowed).all()
    return True


def cast(rng, folder):
    input = draw(rng, [size(rng, 33) for _ in range(rng.randrange(4))])
    if rng.random() < 0.5:
        input = input.masked_fill(input > 1, 1) * torch.tensor(rng.choice(mutations.FLOATS))
    arguments = [input, rng.choice(rounding.FORMATS), torch.tensor(2 ** rng.uniform(-20, 20))]
    if rng.random() < 0.3:
        at = rng.choice([0, 2])
        arguments[at] = spoiled(rng, arguments[at])
        if is_refused(ops.encode, *arguments) or arguments[0].is_meta:
            return False
    (stored, amax), (input, dtype, scale) = ops.encode(*arguments), arguments
    factor = 1.0 if scale is None else scale.float().item()
    rounding.assert_same_bits(stored, rounding.encode(input, dtype, factor))
    assert amax == ops.amax(input) == float(rounding.finite_amax(input))
    stored = strided(rng, stored)
    rounding.assert_same_bits(ops.decode(stored, torch.float32, scale), stored.float() * factor)
    return True


def integer_product(rng, folder):
    m, k, n = size(rng, 70), size(rng, 1100), size(rng, 70)
    pair = [strided(rng, torch.randint(-128, 128, s, dtype=torch.int8)) for s in [(m, k), (k, n)]]
    if rng.random() < 0.3:
        pair[at] = spoiled(rng, pair[at := rng.randrange(2)])
        if is_refused(ops.int8_matmul, *pair):
            return False
    assert torch.equal(ops.int8_matmul(*pair).double(), pair[0].double() @ pair[1].double())
    return True


def training_step(rng, folder):
    """Only a source of calls for `binding`: those of recipes with state, and of optimizers."""
    model = nn.Linear(64, 32)
    optimizer = rng.choice([torch.optim.SGD, torch.optim.AdamW])(model.parameters(), lr=0.1)
    mixprec.master_weights(model, optimizer, torch.bfloat16)
    mixprec.convert(model, "fp8", rng.choice([mixprec.DelayedScaling, mixprec.BlockScaling])())
    model(torch.randn(size(rng, 70), 64, dtype=torch.bfloat16)).sum().backward()
    optimizer.step()


def fused_step(rng, folder):
    input = torch.randn(2, rng.choice([1, 2]), rng.choice([1, 40]), 64, requires_grad=True)
    layer = mixprec.nn.Linear(64, 70, precision="int8")
    optimizer = torch.optim.Adam(layer.parameters())
    mixprec.master_weights(layer, optimizer, state_bits=8)
    order, dtype = (0, 1, 2, 3), rng.choice([torch.float32, torch.bfloat16])
    formats = {"kept": rng.choice([torch.bfloat16, torch.float8_e4m3fn]), "dtype": dtype}
    x = normalize(input, torch.ones(64), torch.ones(64), 1e-5, True, **formats)
    x = attention(x, x, x, None, 0.1, (None, True, torch.bfloat16), order, dtype=dtype)
    x = layer(dropout(activate(x, x, Function.GELU, order, **formats), 0.1, input))
    labels = torch.randint(70, (x.numel() // 70,))
    cross_entropy(x, (labels, -100, 0.1), "mean", dtype=dtype).backward()
    optimizer.step()
    optimizer.state_dict()


def mixture_step(rng, folder):
    layer = experts(
        rng.choice(["gated", "interleaved-transposed-biased"]), inner=rng.choice([40, 64])
    )
    layer = nn.ModuleList([layer, nn.Linear(64, 50)])
    if rng.random() < 0.4:
        mixprec.convert(layer, rng.choice(["bf16", "fp8", "int8"]))
    else:
        mixprec.quantize(
            layer, rng.choice(["int8", "int4", "int4", "fp8"]), rng.choice(["dynamic", None])
        )
    input, *routing = routed(rng.choice([1, 30]))
    layer[1](layer[0](input.requires_grad_(), *routing)).sum().backward()
    mixprec.revert(layer)


def binding(rng, folder):
    with bindings.recorded_calls() as calls:
        rng.choice([*VALID_CALLERS, training_step, *[fused_step, mixture_step] * 2])(rng, folder)
    return calls and sum(bindings.accepts_damaged(rng, *rng.choice(calls)) for _ in range(8))


def on_any_backend(case):
    @functools.wraps(case)
    def run(rng, folder):
        mixprec.set_backend(rng.choice(mixprec.backends()))
        torch.set_num_threads(rng.choice([1, 1, 2, 3]))
        return case(rng, folder)

    return run


VALID_CALLERS = [*[operator, converted_layer, quantized_layer] * 3, cast, integer_product]
CASES = [on_any_backend(case) for case in [*VALID_CALLERS, *[binding] * 6]]
