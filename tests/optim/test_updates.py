"""Each path against the stock optimizer on fp32 weights, given the same gradients."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn, optim

import mixprec
from mixprec import _C
from support.same import assert_same, cloned_state

FUSED = [
    (optim.SGD, {}),
    (optim.SGD, {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    (optim.SGD, {"momentum": 0.9, "nesterov": True, "maximize": True}),
    (optim.Adagrad, {}),
    (optim.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.1, "weight_decay": 0.1}),
    (optim.Adam, {"weight_decay": 0.1, "maximize": True}),
    (optim.Adam, {"amsgrad": True, "betas": (0.3, 0.5), "eps": 0.1}),
    (optim.AdamW, {"fused": True}),
    (optim.AdamW, {"weight_decay": 0.3, "amsgrad": True, "lr": torch.tensor(0.003)}),
]
OTHERS = sorted(
    {name for name, kind in vars(optim).items() if isinstance(kind, type)}
    - {"Optimizer", "LBFGS", "SparseAdam"}
)


def pair(kind, settings, shapes=((37, 5), (1, 1), (130, 259)), **options):
    stock = nn.ParameterList(torch.randn(shape) for shape in shapes)
    model = copy.deepcopy(stock)
    settings = {"lr": 0.01} | settings
    ours = mixprec.master_weights(model, kind(model.parameters(), **settings), **options)
    return ours, (stock, kind(stock.parameters(), **settings))


def run(ours, theirs, steps):
    for _ in range(steps):
        for narrow, wide in zip(ours[0].parameters(), theirs[0].parameters(), strict=True):
            narrow.grad = torch.randn(narrow.shape).to(narrow.dtype)
            wide.grad = torch.empty_like(wide).copy_(narrow.grad)
        ours[1].step()
        theirs[1].step()


def assert_agree(ours, theirs):
    close = {"rtol": 2e-6, "atol": 2e-6}
    torch.testing.assert_close(cloned_state(ours[0]), cloned_state(theirs[0]), **close)
    states = [optimizer.state_dict()["state"] for _, optimizer in (ours, theirs)]
    torch.testing.assert_close(*states, **close)


@pytest.mark.parametrize(("kind", "settings"), FUSED)
def test_fused_updates_follow_torch_for_100_steps(kind, settings):
    ours, theirs = pair(kind, settings)
    run(ours, theirs, 100)
    assert set(ours[1].update_paths().values()) == {"fused"}
    assert_agree(ours, theirs)
    for parameter, value in zip(ours[0], cloned_state(ours[0]).values(), strict=True):
        assert_same((parameter - value).abs(), (value.bfloat16() - value).abs())


def test_every_backend(backend):
    ours, theirs = pair(optim.AdamW, {})
    run(ours, theirs, 5)
    assert_agree(ours, theirs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", OTHERS)
def test_the_general_path_is_the_stock_optimizer_bit_for_bit(name, dtype):
    ours, theirs = pair(getattr(optim, name), {}, [(7, 5), (3, 3)], dtype=dtype, fused=False)
    run(ours, theirs, 5)
    assert {p.dtype for p in ours[0]} == {dtype}
    assert_same(cloned_state(ours[0]), cloned_state(theirs[0]))
    assert_same(ours[1].state_dict()["state"], theirs[1].state_dict()["state"])


@pytest.mark.parametrize("fused", [True, False])
@given(bits=st.lists(st.integers(-(2**31), 2**31 - 1), min_size=1, max_size=70))
def test_any_fp32_value_survives_a_step_of_nothing(fused, bits):
    edges = [0x3F808000, 0x3F818000, 0x7F7FFFFF, 0x7F800000, 0x7FFFFFFF, 0x7F800001, 0x8000, -1]
    original = torch.tensor(bits + edges, dtype=torch.int32).view(torch.float32)
    model = nn.ParameterList([original.clone()])
    _, optimizer = mixprec.master_weights(model, optim.SGD(model.parameters(), 0), fused=fused)
    model[0].grad = torch.zeros_like(model[0])
    optimizer.step()
    expected = torch.where(original.abs() < 2.0**-134, 0, original)
    torch.testing.assert_close(cloned_state(model)["0"], expected, rtol=0, atol=0, equal_nan=True)
    assert_same(model[0].isnan(), original.isnan())


@pytest.mark.parametrize("options", [{}, {"stochastic_rounding": True}])
def test_the_thread_count_changes_no_bit(set_threads, options):
    results = []
    for threads in (1, 3):
        set_threads(threads)
        torch.manual_seed(0)
        ours, theirs = pair(optim.Adam, {}, [(700, 301)], **options)
        run(ours, theirs, 2)
        results.append(cloned_state(ours[0]))
    assert_same(*results)


def test_layouts_may_differ_and_change():
    ours, theirs = pair(optim.Adam, {}, [(4, 5, 3, 3)])
    for layout in (torch.contiguous_format, torch.channels_last, torch.contiguous_format):
        ours[0].to(memory_format=layout)
        run(ours, theirs, 3)
        assert ours[0][0].is_contiguous(memory_format=layout)
    assert_agree(ours, theirs)


@pytest.mark.parametrize("kind", [optim.SGD, optim.Adagrad, optim.SparseAdam])
def test_sparse_gradients(kind):
    stock = nn.Embedding(9, 4, sparse=True)
    model = copy.deepcopy(stock)
    _, optimizer = mixprec.master_weights(model, kind(model.parameters(), lr=0.1))
    for layer, stepper in ((model, optimizer), (stock, kind(stock.parameters(), lr=0.1))):
        layer(torch.tensor([1, 4, 4])).sum().backward()
        stepper.step()
    assert optimizer.update_paths()["weight"].startswith("general: ")
    assert_same(cloned_state(model), cloned_state(stock))


@pytest.mark.parametrize("search", [None, "strong_wolfe"])
def test_lbfgs_evaluates_the_model_at_each_of_its_points(search):
    model, target = nn.ParameterList([torch.zeros(20)]), torch.randn(20)
    optimizer = optim.LBFGS(model.parameters(), line_search_fn=search)
    mixprec.master_weights(model, optimizer)

    def closure():
        optimizer.zero_grad()
        loss = ((model[0] - target).square() * torch.linspace(1, 3, 20)).sum()
        loss.backward()
        return loss

    assert optimizer.step(closure) > 10
    torch.testing.assert_close(cloned_state(model)["0"], target, rtol=0.01, atol=0.01)


@pytest.mark.parametrize(
    "options", [{}, {"fused": False}, {"dtype": torch.float16}], ids=["fused", "general", "fp16"]
)
def test_stochastic_rounding_is_unbiased_and_follows_its_seed(options):
    def result(seed):
        model = nn.ParameterList([torch.ones(20000), -torch.ones(20000)])
        optimizer = optim.SGD(model.parameters(), lr=1e-4)
        mixprec.master_weights(model, optimizer, stochastic_rounding=True, seed=seed, **options)
        for _ in range(50):
            for parameter in model:
                parameter.grad = torch.ones_like(parameter)
            optimizer.step()
        assert_same(cloned_state(model)["0"], model[0].float())
        return torch.stack(list(cloned_state(model).values()))

    first = result(0)
    assert first.mean(1).tolist() == pytest.approx([0.995, -1.005], abs=2e-4)
    assert first[0].std() < 0.006  # Noise that repeated in each step would spread them further.
    assert_same(first, result(0))
    assert not torch.equal(first, result(1))


@pytest.mark.parametrize("has_grad_dtype", {False, hasattr(torch.Tensor, "grad_dtype")})
def test_fp32_gradients_keep_small_terms(monkeypatch, has_grad_dtype):
    monkeypatch.setattr("mixprec._optim.masters.HAS_GRAD_DTYPE", has_grad_dtype)
    model = nn.ParameterList([torch.zeros(5)])
    made = mixprec.master_weights(model, optim.SGD(model.parameters(), 1), fp32_gradients=True)
    for model, optimizer in (copy.deepcopy(made), made):
        for term in [1.0] + [2.0**-10] * 3:
            (model[0] * term).sum().backward()
        optimizer.step()
        assert_same(cloned_state(model)["0"], torch.full((5,), -1 - 3 * 2.0**-10))


def test_state_of_the_wrong_shape_is_an_error_that_changes_nothing():
    ours, theirs = pair(optim.Adam, {})
    run(ours, theirs, 1)
    before = cloned_state(ours[0])
    ours[1].state[ours[0][2]]["exp_avg"] = torch.zeros(3)
    with pytest.raises(RuntimeError, match="exp_avg has shape"):
        ours[1].step()
    assert_same(cloned_state(ours[0]), before)
    assert ours[1].state[ours[0][0]]["step"] == 1


def test_the_extension_checks_what_it_is_given():
    weight = torch.ones(8, dtype=torch.bfloat16)
    for mean, error in ((None, TypeError), (torch.ones(7), RuntimeError)):
        with pytest.raises(error, match="optimizer state"):
            _C.update(2, [(weight, None, weight, mean, mean, None, 0, [1.0] * 11)], 1)
