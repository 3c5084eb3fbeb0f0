import copy
import gc
import io
import weakref

import peft
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import mixprec
from support.contract import relative_error
from support.quantized import (
    TOLERANCE,
    mlp,
    quantized_copy,
    snapshot,
    tied_model,
    tiny_gpt2,
    tokens,
)


def precisions(model):
    return {row.name: row.precision for row in mixprec.report(model)}


def test_it_works_in_place_and_keeps_names_shapes_and_ties():
    model = tied_model()
    before = [(name, p.shape, p.dtype) for name, p in model.named_parameters()]
    assert mixprec.quantize(model) is model
    assert [(name, p.shape, p.dtype) for name, p in model.named_parameters()] == before
    assert model[0].weight is model[4].weight


@pytest.mark.parametrize("precision", TOLERANCE)
def test_float_weights_are_released(precision):
    model = nn.Sequential(nn.Embedding(400, 128), nn.Linear(128, 128), nn.Linear(128, 400))
    model[2].weight = model[0].weight
    size = sum(p.nbytes for p in model.parameters())
    originals = [weakref.ref(layer.weight.untyped_storage()) for layer in model]
    mixprec.quantize(model, precision)(tokens())
    gc.collect()
    assert [original() for original in originals] == [None] * 3
    held = {x.data_ptr(): x.nbytes for x in model.state_dict().values()}
    assert sum(held.values()) < 0.3 * size


def test_filters_and_a_second_precision():
    model = mixprec.quantize(tied_model(), exclude=[nn.Conv1d, "3"])
    assert precisions(model) == {"0": "int8", "1": "stock", "3": "stock", "4": "int8"}
    mixprec.quantize(model, "fp8", include="3")
    assert precisions(model) == {"0": "int8", "1": "stock", "3": "fp8", "4": "int8"}
    with pytest.warns(UserWarning, match="quantized already"):
        mixprec.quantize(model, "fp8", include="0")


def test_nothing_is_untied():
    model = mixprec.quantize(tied_model(), exclude="4")
    assert type(model[0]) is nn.Embedding and model[0].weight is model[4].weight
    assert "tied" in mixprec.report(model)["0"].skipped


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * nn.functional.linear(x, self.weight, self.bias)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Doubled(4, 4), "overrides forward"),
        (lambda: nn.Linear(4, 4).double(), "float64"),
        (lambda: nn.LazyLinear(4), "lazy"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), "computed"),
        (lambda: nn.Embedding(4, 4, max_norm=1.0), "max_norm"),
        (lambda: nn.LSTM(4, 4), "not supported"),
    ],
)
@pytest.mark.filterwarnings("ignore:mixprec left")
def test_a_skipped_layer_is_left_alone_and_explained(make, reason):
    model = nn.ModuleList([make(), nn.Linear(4, 4)])
    kind = type(model[0])
    mixprec.quantize(model)
    assert type(model[0]) is kind
    assert reason in mixprec.report(model)["0"].skipped


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"precision": "bf16"}, "precision"),
        ({"precision": torch.uint8}, "precision"),
        ({"activations": True}, "activations"),
        ({"activations": "static"}, "needs a calibration"),
        ({"calibration": mixprec.Calibration()}, "needs activations='static'"),
        ({"exclude": "head"}, "matches no layer"),
    ],
)
def test_a_bad_argument_changes_nothing(arguments, message):
    model = mlp()
    before = snapshot(model)
    with pytest.raises(ValueError, match=message):
        mixprec.quantize(model, **arguments)
    assert snapshot(model) == before


def test_a_region_points_to_quantize():
    with pytest.raises(ValueError, match=r"mixprec\.quantize"):
        mixprec.autocast("int8")


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_weight_reads_as_a_float_tensor(mode):
    stock = tiny_gpt2().transformer.h[0].mlp.c_fc
    weight = quantized_copy(stock).weight
    assert isinstance(weight, nn.Parameter) and not weight.requires_grad
    uses = [
        lambda w: torch.ones(3, 32) @ w,
        lambda w: w.t()[3:5],
        lambda w: w.data.view(-1),
        lambda w: w.detach().clone().mul_(2),
        lambda w: w.bfloat16().float() + 0,
        lambda w: torch.cat([w, w]),
        lambda w: torch.tensor(w.detach().numpy()),
        lambda w: torch.tensor(w.tolist()),
    ]
    with mode():
        for use in uses:
            assert relative_error(use(weight), use(stock.weight)) < 0.02


def test_unfreezing_warns():
    layer = mixprec.quantize(nn.Linear(4, 3))
    with pytest.warns(UserWarning, match="no gradient"):
        layer.requires_grad_()
    with pytest.warns(UserWarning, match="no gradient"):
        layer.weight.requires_grad = True
    assert not layer.weight.requires_grad


def test_revert_gives_stock_layers_with_the_decoded_weights():
    stock = tied_model()
    stock[1].weight.requires_grad_(False)
    model = quantized_copy(stock, "int8", None)
    expected = model(tokens())
    mixprec.revert(model)
    assert snapshot(model)[0] == snapshot(stock)[0]
    assert relative_error(model(tokens()), expected) < 1e-5
    assert model[0].weight is model[4].weight
    assert [p.requires_grad for p in model.parameters()] == [True, False, True, True, True]
    assert not model._load_state_dict_pre_hooks
    model.load_state_dict(stock.state_dict())


def test_a_model_quantized_in_inference_mode_still_passes_gradients():
    model, x = mlp(), torch.randn(2, 33, requires_grad=True)
    with torch.inference_mode():
        mixprec.quantize(model)
    model(x).sum().backward()
    assert x.grad.any()


def test_master_weights_leave_frozen_weights_alone():
    model = mixprec.quantize(mlp(), include="0")
    codes = model[0].state_dict()["weight"].clone()
    model, optimizer = mixprec.master_weights(model, torch.optim.AdamW(model.parameters()))
    model(torch.randn(4, 33).bfloat16()).sum().backward()
    optimizer.step()
    assert torch.equal(model[0].state_dict()["weight"], codes)


@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_lora_trains_on_a_frozen_base(precision):
    config = peft.LoraConfig(target_modules=["c_attn", "c_fc"], fan_in_fan_out=True)
    model = peft.get_peft_model(mixprec.quantize(tiny_gpt2(), precision), config).eval()
    base = model.base_model.model.transformer.h[0].attn.c_attn.base_layer
    before, ids, losses = snapshot(base), tokens(), []
    optimizer = torch.optim.AdamW(model.parameters(), 2e-2)
    for _ in range(12):
        optimizer.zero_grad()
        losses.append(model(ids, labels=ids).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] - 0.2
    assert snapshot(base) == before

    merged = mixprec.revert(copy.deepcopy(model)).merge_and_unload()
    assert relative_error(merged(ids).logits, model(ids).logits) < 2 * TOLERANCE[precision]


def test_adapters_that_are_already_there_stay_trainable():
    config = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True)
    model = peft.get_peft_model(tiny_gpt2(), config)
    before = [name for name, x in model.named_parameters() if x.requires_grad]
    mixprec.quantize(model, "int8")
    assert before == [name for name, x in model.named_parameters() if x.requires_grad]
    layer = model.base_model.model.transformer.h[0].attn.c_attn
    assert layer.base_layer.state_dict()["weight"].dtype == torch.int8
    assert "peft adapter" in str(mixprec.report(model))


class ReadsWeight(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = tied_model()
        self.attention = nn.MultiheadAttention(50, 2)

    def forward(self, ids):
        x = self.layers(ids).to(self.layers[3].weight.dtype)
        return self.attention(x, x, x)[0] + self.layers[3].weight.sum()


@pytest.mark.parametrize(
    ("make", "precision", "activations", "inputs"),
    [
        (ReadsWeight, "int8", "static", [tokens()]),
        (mlp, "fp8", "dynamic", [torch.ones(2, 33), torch.eye(33)]),
    ],
)
def test_it_compiles_as_one_graph(make, precision, activations, inputs):
    torch._dynamo.reset()
    model = quantized_copy(make(), precision, activations, inputs[0])
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    first_bias = next(p for p in model.parameters() if p.requires_grad)
    for input in inputs:
        outputs = compiled(input), model(input)
        assert relative_error(*outputs) < 1e-5
        gradients = [torch.autograd.grad(y.sum(), first_bias)[0] for y in outputs]
        assert relative_error(*gradients) < 1e-4


@pytest.mark.parametrize(
    "record",
    [
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.jit.trace(model, x),
        lambda model, x: torch.fx.symbolic_trace(model),
    ],
    ids=["export", "jit.trace", "fx"],
)
@pytest.mark.filterwarnings("ignore")
def test_recorded_graphs(record):
    model = mixprec.quantize(tied_model())
    assert torch.equal(record(model, tokens())(tokens()), model(tokens()))


class MultipliesByWeight(nn.Sequential):
    def forward(self, x):
        return x @ self[0].weight.t()


@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize(
    ("make", "x"),
    [
        (lambda: MultipliesByWeight(nn.Linear(8, 4)), torch.eye(8)),
        (tied_model, tokens()),
        (lambda: nn.Linear(8, 4), torch.eye(8)),
        (lambda: nn.TransformerEncoderLayer(8, 2, 16).eval(), torch.eye(8).view(4, 2, 8)),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_a_trace_is_saved_and_loaded(make, x, precision):
    model, file = mixprec.quantize(make(), precision), io.BytesIO()
    torch.jit.save(torch.jit.trace(model, x), file)
    assert torch.equal(torch.jit.load(io.BytesIO(file.getvalue()))(x), model(x))


@pytest.mark.parametrize(("make", "x"), [(tied_model, tokens()), (mlp, torch.eye(33))])
def test_a_functional_call_takes_other_weights(make, x):
    model = mixprec.quantize(make())
    own = {name: value.detach() for name, value in model.named_parameters()}
    assert torch.equal(torch.func.functional_call(model, own, x), model(x))
    expected, stock, quantized = model(x), make(), mixprec.quantize(make())
    output = torch.func.functional_call(model, dict(quantized.named_parameters()), x)
    assert torch.equal(output, quantized(x))
    with pytest.warns(UserWarning, match="as a stock one"):
        output = torch.func.functional_call(model, dict(stock.named_parameters()), x)
    assert torch.equal(output, stock(x)) and torch.equal(model(x), expected)


@pytest.mark.filterwarnings("ignore")
def test_forward_mode_does_not_lose_a_tangent_silently():
    model, x = mixprec.quantize(mlp()).requires_grad_(False), torch.eye(33)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward mode"):
        model(forward_ad.make_dual(x, x))


class ScaledEmbedding(nn.Embedding):
    def forward(self, ids, offset=0):
        return super().forward(ids + offset) * 3


def test_an_embedding_that_wraps_the_stock_lookup_keeps_its_forward():
    stock = nn.Sequential(ScaledEmbedding(40, 64), nn.Linear(64, 40, bias=False))
    stock[1].weight = stock[0].weight
    model, ids = mixprec.quantize(copy.deepcopy(stock)), torch.arange(30)
    assert [row.precision for row in mixprec.report(model, ids)] == ["int8", "int8"]
    assert all(row.error < 0.02 for row in mixprec.report(model, ids))
    assert relative_error(copy.deepcopy(model)[0](ids, 2), stock[0](ids, 2)) < 0.02
    assert type(mixprec.revert(model)[0]) is ScaledEmbedding
