"""Our spelling of ``F.multi_head_attention_forward``, against stock's."""

import random

import pytest
import torch
import torch.nn.functional as F

import mixprec
from mixprec._autocast.attention_layer import attention_layer
from mixprec._ops import recording

SIZE, HEADS = 6, 2


def random_call(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)

    def maybe(make, chance=0.5):
        return make() if draw.random() < chance else None

    def tensor(*shape):
        return torch.randn(shape, dtype=torch.float64, requires_grad=True)

    def mask(*shape):
        if not boolean:
            return tensor(*shape)
        return (torch.rand(shape) < 0.3).index_fill(-1, torch.tensor(0), False)

    batch, boolean = draw.choice([(), (1,), (3,)]), draw.random() < 0.5
    all_heads = HEADS * (batch[0] if batch else 1)
    shared = draw.choice(["all", "keys", "none", "separate"])
    query = key = value = tensor(4, *batch, SIZE)
    if shared != "all":
        key = value = tensor(5, *batch, 7 if shared == "separate" else SIZE)
    if shared in ("none", "separate"):
        value = tensor(*key.shape)
    call = {"query": query, "key": key, "value": value, "embed_dim_to_check": SIZE}
    call.update(num_heads=HEADS, in_proj_weight=tensor(3 * SIZE, SIZE), bias_k=None, bias_v=None)
    if shared == "separate":
        call.update(use_separate_proj_weight=True, q_proj_weight=tensor(SIZE, SIZE))
        call.update(in_proj_weight=None, k_proj_weight=tensor(SIZE, 7))
        call.update(v_proj_weight=tensor(SIZE, 7))
    extra = draw.choice(["", "", "bias", "static"])
    for name in "kv" if extra else ():
        shape = (1, 1, SIZE) if extra == "bias" else (all_heads, len(key), SIZE // HEADS)
        call[f"{extra}_{name}"] = tensor(*shape)
    call["attn_mask"] = maybe(lambda: mask(*draw.choice([(), (all_heads,)]), 4, len(key)))
    call["key_padding_mask"] = maybe(lambda: mask(*batch, len(key)))
    call["is_causal"] = call["attn_mask"] is not None and draw.random() < 0.5
    for flag in ("add_zero_attn", "training", "need_weights", "average_attn_weights"):
        call[flag] = draw.random() < 0.5
    call.update(dropout_p=draw.choice([0.0, 0.3]), in_proj_bias=maybe(lambda: tensor(3 * SIZE)))
    call.update(out_proj_weight=tensor(SIZE, SIZE), out_proj_bias=maybe(lambda: tensor(SIZE)))
    return call


def outcome(function, call):
    torch.manual_seed(0)
    results = [x for x in function(**call) if x is not None]
    leaves = [x for x in call.values() if getattr(x, "requires_grad", False)]
    gradients = torch.autograd.grad(sum(x.sin().sum() for x in results), leaves, allow_unused=True)
    return results, gradients, [x.is_contiguous() for x in results]


def test_results_gradients_and_layouts_are_stocks():
    for seed in range(300):
        call = random_call(seed)
        expected = outcome(F.multi_head_attention_forward, call)
        torch.testing.assert_close(outcome(attention_layer, call), expected, rtol=1e-9, atol=1e-9)


def error_of(call):
    try:
        F.multi_head_attention_forward(**call)
    except Exception as error:
        return type(error)
    return None


DAMAGE = [lambda x: x[1:], lambda x: x[..., 1:], lambda x: x[None], lambda x: x[0], lambda _: None]


@pytest.mark.filterwarnings("ignore:Support for mismatched")
def test_a_region_refuses_what_stock_refuses():
    for seed in range(400):
        draw = random.Random(seed)
        call = random_call(seed)
        tensors = [name for name, x in call.items() if isinstance(x, torch.Tensor)]
        call |= {name: call[name].float() for name in tensors if call[name].is_floating_point()}
        name = draw.choice(tensors)
        call[name] = draw.choice(DAMAGE)(call[name])
        expected = error_of(call)
        with mixprec.autocast("fp8"):
            assert error_of(call) is expected, (seed, name)


def test_a_mask_must_fit_the_key_that_static_keys_replace():
    x, static = torch.randn(4, 1, SIZE), torch.randn(HEADS, 5, SIZE // HEADS)
    inputs = (x, x, x, SIZE, HEADS, torch.randn(3 * SIZE, SIZE), None, None, None, False, 0.0)
    options = {"static_k": static, "static_v": static, "attn_mask": torch.zeros(4, 5)}
    with mixprec.autocast("fp8"), pytest.raises(RuntimeError, match="shape of the 2D attn_mask"):
        F.multi_head_attention_forward(*inputs, torch.eye(SIZE), None, **options)


@pytest.mark.parametrize("need_weights", [True, False])
def test_a_region_runs_all_four_products(need_weights):
    layer, x = torch.nn.MultiheadAttention(SIZE, 1), torch.randn(4, 1, SIZE)
    with mixprec.autocast("fp8"), recording() as products:
        layer(x, x, x, need_weights=need_weights)
    assert len(products) == (4 if need_weights else 3)  # Fused attention counts as one.


@pytest.mark.parametrize("need_weights", [True, False])
def test_masks_and_appended_keys_compile_in_a_region(need_weights):
    layer = torch.nn.MultiheadAttention(SIZE, HEADS, add_bias_kv=True, add_zero_attn=True)
    query, key = torch.randn(4, 3, SIZE), torch.randn(5, 3, SIZE)
    masks = {"attn_mask": torch.rand(4, 5) < 0.3, "key_padding_mask": torch.rand(3, 5) < 0.3}

    def function(query, key):
        return layer(query, key, key, need_weights=need_weights, **masks)

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="eager", dynamic=need_weights)
    with mixprec.autocast("fp8"), torch.no_grad():
        torch.testing.assert_close(compiled(query, key), function(query, key))
