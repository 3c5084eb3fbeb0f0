import copy
import pickle

import pytest
import torch

import mixprec
from layers.common import batch, rounded
from support.contract import relative_error
from support.same import assert_same

transformers = pytest.importorskip("transformers")
Conv1D = pytest.importorskip("transformers.pytorch_utils").Conv1D


def test_conv1d():
    torch.manual_seed(0)
    layer, x = mixprec.convert(Conv1D(7, 12), "fp8"), batch()
    assert relative_error(layer(x=x), rounded(x, "fp8") @ rounded(layer.weight, "fp8")) < 1e-3
    assert_same(pickle.loads(pickle.dumps(layer))(x), layer(x))
    assert "precision=fp8" in repr(layer)
    assert type(mixprec.revert(layer)) is Conv1D


def test_gpt2_trains_saves_and_reloads(tmp_path):
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        n_layer=1, n_head=2, n_embd=16, vocab_size=31, n_positions=8, bos_token_id=0, eos_token_id=0
    )
    stock = transformers.GPT2LMHeadModel(config).eval()
    model = mixprec.convert(copy.deepcopy(stock), "bf16")
    tokens = torch.randint(31, (2, 8))
    for each in (model, stock):
        each(tokens, labels=tokens).loss.backward()
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        assert 0 < relative_error(ours.grad, theirs.grad) < 3e-2
    assert [row.precision for row in mixprec.report(model, input_ids=tokens)] == ["bf16"] * 5

    model.save_pretrained(tmp_path)
    loaded = mixprec.convert(type(stock).from_pretrained(tmp_path), "bf16")
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert_same(loaded(tokens).logits, model(tokens).logits)
