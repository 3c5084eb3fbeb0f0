"""Sparse inputs, batched gradients and ONNX, which stock layers take."""

import copy

import onnxruntime
import pytest
import torch
from torch import nn

import mixprec
from support.contract import relative_error
from support.quantized import quantized_copy, tied_model, tokens

pytestmark = pytest.mark.filterwarnings("ignore")
CHANGES = {
    "bf16": mixprec.convert,
    "delayed": lambda model: mixprec.convert(model, "fp8", mixprec.DelayedScaling()),
    "int8": mixprec.quantize,
    "fp8": lambda model: mixprec.quantize(model, "fp8"),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_input(change, layout):
    layer, x = CHANGES[change](nn.Linear(12, 5)), torch.randn(7, 12).relu().to_sparse(layout=layout)
    stock, results = mixprec.revert(copy.deepcopy(layer)), []
    for each in layer, stock:
        output = each(x)
        trained = [each.bias, each.weight][: 1 + layer.weight.requires_grad]
        results.append([output, *torch.autograd.grad(output.square().sum(), trained)])
    torch.testing.assert_close(*results)
    with torch.inference_mode():
        torch.testing.assert_close(layer(x), results[1][0])
    assert "sparse" in mixprec.report(layer, x)[""].note


def test_calibrating_on_a_sparse_input():
    layer, x = nn.Linear(12, 5), torch.randn(7, 12).relu()
    dense, sparse = (quantized_copy(layer, "int8", "static", each) for each in (x, x.to_sparse()))
    assert torch.equal(sparse(x), dense(x))


def head():
    return tied_model()[::4]


@pytest.mark.parametrize("precision", ["int8", "fp8"])
@pytest.mark.parametrize(
    ("make", "call", "shape"),
    [
        (lambda: nn.Linear(6, 4), lambda m, x: m(x), (2, 6)),
        (head, lambda m, x: m[1](x), (32,)),
        (lambda: nn.Conv1d(2, 3, 2, 2, 1), lambda m, x: m(x), (2, 2, 5)),
        (lambda: nn.ConvTranspose2d(2, 3, 2), lambda m, x: m(x), (2, 2, 2)),
        (lambda: nn.MultiheadAttention(4, 2), lambda m, x: m(x, x, x)[0], (3, 4)),
    ],
)
def test_batched_gradients_through_quantized_layers(make, call, shape, precision):
    layer, x = mixprec.quantize(make(), precision, None), torch.randn(shape)
    stock, jacobian = mixprec.revert(copy.deepcopy(layer)), torch.autograd.functional.jacobian

    def of_biases(model):
        output, biases = call(model, x).flatten(), [p for p in model.parameters() if p.dim() == 1]
        rows = torch.eye(len(output))
        return biases and torch.autograd.grad(output, biases, rows, is_grads_batched=True)

    ways = [
        lambda model: jacobian(lambda x: call(model, x), x, vectorize=True),
        lambda model: torch.func.jacrev(lambda x: call(model, x))(x),
        lambda model: torch.vmap(torch.func.grad(lambda x: call(model, x).square().sum()))(
            torch.stack([x, 2 * x])
        ),
        lambda model: torch.autograd.functional.hessian(
            lambda x: call(model, x).square().sum(), x, vectorize=True
        ),
        of_biases,
    ]
    for way in ways:
        torch.testing.assert_close(way(layer), way(stock), rtol=1e-3, atol=1e-3)


class EveryKind(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.attention = tied_model(), nn.MultiheadAttention(50, 2)

    def forward(self, ids):
        x = self.layers(ids)
        return self.attention(x, x, x)[0]


class Wide(nn.Module):
    """Its int8 weights are large enough to be packed."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(62, 128), nn.Linear(128, 62)
        self.head.weight = self.embedding.weight
        self.conv, self.attention = nn.Conv1d(128, 128, 3, groups=2), nn.MultiheadAttention(128, 2)

    def forward(self, ids):
        x = self.conv(self.embedding(ids).transpose(1, 2)).transpose(1, 2)
        return self.head(self.attention(x, x, x)[0])


@pytest.mark.parametrize(
    ("make", "change", "dynamo"),
    [
        *((EveryKind, name, False) for name in CHANGES),
        (EveryKind, "delayed", True),
        (EveryKind, "fp8", True),
        (Wide, "int8", False),
        (Wide, "int8", True),
    ],
)
def test_onnx_holds_the_reverted_model(make, change, dynamo, tmp_path):
    model, path = CHANGES[change](make().eval()), str(tmp_path / "model.onnx")
    before = model(tokens())
    torch.onnx.export(model, (tokens(),), path, input_names=["ids"], dynamo=dynamo, verbose=False)
    assert torch.equal(model(tokens()), before)
    ids = tokens().flip(1)
    output = onnxruntime.InferenceSession(path).run(None, {"ids": ids.numpy()})[0]
    assert relative_error(torch.from_numpy(output), mixprec.revert(model)(ids)) < 1e-4
