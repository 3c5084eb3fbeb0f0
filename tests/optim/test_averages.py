"""Moving averages, as people write them, against the same code on an fp32 model."""

import copy
import io
import pickle
import weakref

import pytest
import torch
from torch import nn, optim
from torch.optim import swa_utils
from torch.utils.flop_counter import FlopCounterMode

import mixprec
from mixprec._ops import recording
from mixprec._optim import arithmetic
from optim.common import loss_of, mlp, setup, train
from support.same import assert_same, cloned_state

D = 0.99


def averaged_model(**options):
    def start(model):
        average = swa_utils.AveragedModel(model, **options)
        return lambda: average.update_parameters(model), lambda: list(average.module.parameters())

    return start


def diffusers_ema(foreach):
    def start(model):
        from diffusers.training_utils import EMAModel

        ema = EMAModel(model.parameters(), decay=D, min_decay=D, foreach=foreach)
        return lambda: ema.step(model.parameters()), lambda: ema.shadow_params

    return start


def by_hand(make, update):
    def start(model):
        kept = make(model)
        tensors = list(kept.parameters()) if isinstance(kept, nn.Module) else kept

        @torch.no_grad()
        def step():
            update(tensors, list(model.parameters()))

        return step, lambda: (kept, tensors)[1]

    return start


def by_state_dict(update):
    def start(model):
        twin = copy.deepcopy(model)

        def step():
            update(list(twin.state_dict().values()), list(model.state_dict().values()))

        return step, lambda: list(twin.parameters())

    return start


def each(update):
    return lambda averages, weights: list(map(update, averages, weights))


def set_data(average, weight):
    average.data = D * average.data + (1 - D) * weight.data


def rebind(averages, weights):
    averages[:] = [(D * a + (1 - D) * w).clone() for a, w in zip(averages, weights, strict=True)]


def operators(average, weight):
    average *= D
    average += (1 - D) * weight.detach()


def foreach_mul_add(averages, weights):
    torch._foreach_mul_(averages, D)
    torch._foreach_add_(averages, weights, alpha=1 - D)


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "deepcopy of a list": lambda model: copy.deepcopy(list(model.parameters())),
    "data of a lost copy": lambda model: [p.data for p in copy.deepcopy(model).parameters()],
    "detach clone": lambda model: [p.detach().cpu().clone() for p in model.parameters()],
    "clone detach": lambda model: [p.clone().detach() for p in model.parameters()],
    "data clone": lambda model: [p.data.clone() for p in model.parameters()],
    "to": lambda model: [p.detach().to("cpu", copy=True) for p in model.parameters()],
    "function": torch.no_grad()(lambda model: list(map(torch.clone, model.parameters()))),
    "new Parameter": lambda model: [nn.Parameter(p.data.clone()) for p in model.parameters()],
}
UPDATES = {
    "lerp_": each(lambda a, w: a.lerp_(w, 1 - D)),
    "mul_ add_": each(lambda a, w: a.mul_(D).add_(w, alpha=1 - D)),
    "data": each(lambda a, w: a.data.mul_(D).add_(w.data, alpha=1 - D)),
    "sub_": each(lambda a, w: a.sub_((1 - D) * (a - w))),
    "copy_": each(lambda a, w: a.copy_(D * a + (1 - D) * w)),
    "out": each(lambda a, w: torch.lerp(a, w, 1 - D, out=a)),
    "operators": each(operators),
    "set data": each(set_data),
    "foreach lerp": lambda a, w: torch._foreach_lerp_(a, w, 1 - D),
    "foreach mul add": foreach_mul_add,
}
TOOLS = {
    "SWA": averaged_model(),
    "EMA": averaged_model(multi_avg_fn=swa_utils.get_ema_multi_avg_fn(D), use_buffers=True),
    "multi SWA": averaged_model(multi_avg_fn=swa_utils.get_swa_multi_avg_fn()),
    "avg_fn": averaged_model(avg_fn=swa_utils.get_ema_avg_fn(D)),
    "diffusers": diffusers_ema(foreach=False),
    "rebinding": by_hand(COPIES["data clone"], rebind),
    "fp32 zeros": by_hand(
        lambda model: [torch.zeros(p.shape) for p in model.parameters()], UPDATES["mul_ add_"]
    ),
    **{
        f"rebinding zeros, {name}": by_hand(
            lambda model: list(map(torch.zeros_like, model.parameters())),
            lambda a, w, mix=mix: a.__setitem__(slice(None), map(mix, a, w)),
        )
        for name, mix in [
            ("operators", lambda a, w: D * a + (1 - D) * w),
            ("function", lambda a, w: torch.add(D * a, w, alpha=1 - D)),
        ]
    },
    "in fp32": by_hand(
        lambda model: [p.detach().float().clone() for p in model.parameters()],
        each(lambda a, w: a.lerp_(w.float(), 1 - D)),
    ),
    **{
        f"state dict, {name}": by_state_dict(UPDATES[name]) for name in UPDATES if "set" not in name
    },
}


def groups_mixed_dtypes():
    """Whether stock can update an fp32 average of a bf16 model in one call. torch 2.9 cannot."""
    average = swa_utils.AveragedModel(nn.Linear(1, 1))
    try:
        for _ in range(2):
            average.update_parameters(nn.Linear(1, 1).bfloat16())
    except RuntimeError as error:
        return "must be on the same device and the same dtype" not in str(error)
    return True


def small():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8, bias=False))


def check_follows(start, early=False, **options):
    """The weights move by less than bf16 resolves, and the average by a hundredth of that."""
    stock, model = small(), small()
    optimizer = optim.SGD(model.parameters(), 1e-4)
    ours = start(model) if early else None
    mixprec.master_weights(model, optimizer, **options)
    stock.load_state_dict(model.state_dict())
    ours, theirs = ours or start(model), start(stock)
    for _ in range(4):
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        optimizer.step()
        stock.load_state_dict(model.state_dict())
        ours[0]()
        theirs[0]()
    expected = [tensor.detach() for tensor in theirs[1]()]
    assert not expected[0].equal(small()[0].weight)
    assert_same([tensor.detach().float() for tensor in ours[1]()], expected)
    return model, ours[1](), expected


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("make", COPIES)
def test_averages_by_hand(make, update):
    check_follows(by_hand(COPIES[make], UPDATES[update]))


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize("name", TOOLS)
def test_tools(name, early):
    if early and name in ("SWA", "EMA", "multi SWA") and not groups_mixed_dtypes():
        with pytest.raises(RuntimeError, match="same dtype"):
            check_follows(TOOLS[name], early)
    else:
        check_follows(TOOLS[name], early)


def test_a_compiled_update():
    check_follows(by_hand(copy.deepcopy, torch.compile(UPDATES["lerp_"], backend="eager")))


def test_diffusers_foreach():
    check_follows(diffusers_ema(foreach=True))


@pytest.mark.parametrize("options", [{"dtype": "fp16"}, {"stochastic_rounding": True}], ids=str)
@pytest.mark.parametrize("name", ["EMA", "rebinding", "state dict, copy_"])
def test_other_storages(name, options):
    check_follows(TOOLS[name], **options)


def through_state_dict(model, averages):
    for entry, average in zip(model.state_dict().values(), averages, strict=True):
        entry.copy_(average)


def on_parameters(write):
    return lambda model, averages: each(write)(model.parameters(), averages)


WAYS_BACK = {
    "copy_": on_parameters(lambda p, a: p.copy_(a)),
    "data": on_parameters(lambda p, a: p.data.copy_(a.data)),
    "set data": on_parameters(lambda p, a: setattr(p, "data", a.data.clone())),
    "foreach": lambda model, a: torch._foreach_copy_([p.data for p in model.parameters()], a),
    "state dict": through_state_dict,
    "load": lambda model, a: model.load_state_dict(dict(zip(model.state_dict(), a, strict=True))),
}


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize("way", WAYS_BACK)
def test_an_average_goes_into_the_model_and_out_again(way, early):
    tool = "avg_fn" if early and not groups_mixed_dtypes() else "EMA"
    model, averages, expected = check_follows(TOOLS[tool], early)
    before, backup = cloned_state(model), COPIES["data clone"](model)
    with torch.no_grad():
        WAYS_BACK[way](model, averages)
        assert_same(list(model.state_dict().values()), expected)
        WAYS_BACK[way](model, backup)
    assert_same(cloned_state(model), before)
    assert model[0].weight.dtype == torch.bfloat16


def test_data_that_was_set_aside_comes_back_whole():
    (model, optimizer), reference = setup(), setup()
    aside, model[0].weight.data = model[0].weight.data, mlp(1)[0].weight.data
    assert_same(cloned_state(model)["0.weight"], mlp(1)[0].weight)
    model[0].weight.data = aside
    train(model, optimizer, range(2))
    train(*reference, range(2))
    assert_same(cloned_state(model), cloned_state(reference[0]))


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_float_brings_the_fp32_values_back(dtype):
    assert_same(dict(setup(dtype=dtype)[0].float().named_parameters()), cloned_state(mlp()))


def test_a_saved_shadow_keeps_its_fp32_values():
    model, file = setup()[0], io.BytesIO()
    torch.save([model[0].weight.data.clone(), model.state_dict()["0.weight"]], file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert_same(loaded, [mlp()[0].weight.data] * 2)
    assert {type(tensor) for tensor in loaded} == {torch.Tensor}


@pytest.mark.parametrize("name", ["EMA", "avg_fn", "diffusers"])
def test_an_average_in_plain_bf16_raises(name):
    model = small().bfloat16()
    update, _ = TOOLS[name](model)
    _, optimizer = mixprec.master_weights(model, optim.SGD(model.parameters(), 0.01))
    with pytest.raises(RuntimeError, match="would stall"):
        for _ in range(2):
            model[0].weight.grad = torch.ones_like(model[0].weight)
            optimizer.step()
            update()


@pytest.mark.parametrize("make", [torch.clone, torch.zeros_like])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "update",
    [
        *UPDATES.values(),
        each(lambda a, w: a.__setitem__(..., (1 - D) * w + D * a)),
        each(lambda a, w: a.mul_(0.9).add_(w, alpha=0.1)),
        each(lambda a, w: a.add_(w)),
    ],
)
def test_a_plain_tensor_that_averages_the_parameter_itself_raises(make, mode, update):
    model = small()
    _, optimizer = mixprec.master_weights(model, optim.SGD(model.parameters(), 1e-4))
    weight = model[0].weight
    weight.grad, average = torch.ones_like(weight), make(weight).detach()
    with pytest.raises(RuntimeError, match="would stall"):
        for _ in range(100):
            optimizer.step()
            with mode():
                update([average], [weight])


@torch.no_grad()
def test_adding_a_small_parameter_to_activations_is_no_average():
    weight = setup()[0][0].weight
    x = 100 * torch.randn_like(weight)
    expected = x + weight[:]
    x += weight
    assert_same(x, expected)


@torch.no_grad()
def test_a_cache_of_scaled_weights_is_no_average():
    weight = setup()[0][0].weight
    cache = weight[:].clone()
    assert not cache.copy_(1.01 * weight).equal(weight)


@pytest.mark.parametrize("gradients", [False, True])
def test_our_layers_call_no_handler(monkeypatch, gradients):
    model = nn.Linear(8, 8)
    mixprec.convert(mixprec.master_weights(model, optim.SGD(model.parameters()))[0], "bf16")
    seen, run = [], arithmetic.run
    monkeypatch.setattr(arithmetic, "run", lambda *args: seen.append(args[0]) or run(*args))
    with torch.set_grad_enabled(gradients):
        loss = model(torch.randn(2, 8, requires_grad=True)).sum()
    if gradients:
        loss.backward()
    assert not seen
    with torch.no_grad():
        torch.neg(model.weight)
    assert seen == [torch.neg]


def test_a_scalar_parameter_can_be_logged():
    model = nn.ParameterList([torch.tensor(2.5)])
    mixprec.master_weights(model, optim.SGD(model.parameters()))
    assert f"{model[0].detach():.2f} {2 * model[0].data}" == "2.50 5.0"


def test_transforms_and_compilers_take_a_detached_parameter():
    weight = setup()[0][0].weight.detach()
    x, plain = torch.randn(2, *weight.shape).bfloat16(), weight[:]
    assert_same(torch.vmap(lambda row: row * weight)(x), x * plain)
    compiled = torch.compile(lambda w: x[0].T @ w, backend="aot_eager", fullgraph=True)
    assert_same(compiled(weight), x[0].T @ plain)
    with FlopCounterMode(display=False):
        assert not isinstance(weight, nn.Parameter)


def test_weight_decay_by_hand_is_no_average():
    model = setup()[0]
    weight = model[0].weight
    weight.grad = torch.ones_like(weight)
    weight.grad.add_(weight.data, alpha=0.01)
    weight.grad.data += 0.01 * weight.data
    assert weight.grad.dtype == torch.bfloat16


def test_an_earlier_state_dict_is_a_snapshot_and_says_so():
    model, optimizer = setup()
    entry = model.state_dict()["0.weight"]
    train(model, optimizer, range(1))
    before = cloned_state(model)
    assert_same(entry, mlp()[0].weight)
    assert type(entry) is torch.Tensor
    average = model[0].weight.data.clone()
    for use in (lambda: average.lerp_(entry, 0.1), lambda: entry.mul_(0)):
        with pytest.warns(UserWarning, match="earlier state_dict"):
            use()
    assert_same(cloned_state(model), before)


def test_a_clamp_that_is_copied_in_costs_the_other_weights_nothing():
    model = setup()[0]
    weight, before = model[0].weight, cloned_state(model)["0.weight"]
    is_inside = weight.abs() <= 0.25
    weight.data.copy_(weight.data.clamp(-0.25, 0.25))
    assert_same(cloned_state(model)["0.weight"], torch.where(is_inside, before, before.sign() / 4))


def test_parameters_still_act_as_parameters():
    class Marked(nn.Parameter):
        pass

    model = mlp()
    model[3].bias = Marked(model[3].bias.data)
    mixprec.master_weights(model, optim.SGD(model.parameters()))
    weight = model[0].weight
    assert isinstance(copy.deepcopy(model)[3].bias, Marked)
    for data in (weight, weight.data, weight.detach(), weight.clone(), weight.data * 1):
        again = nn.Parameter(data)
        assert isinstance(again, nn.Parameter)
        assert not isinstance(again.data, nn.Parameter)
        assert_same(again, weight)
    with pytest.raises(RuntimeError, match="leaf Variable"):
        weight.mul_(2)
    loss = loss_of(model)
    weight.data.mul_(1)  # As in stock, autograd does not notice this.
    loss.backward()
    with torch.no_grad():
        assert_same(loss_of(model), loss)
        assert_same(loss_of(copy.deepcopy(model)), loss)


def test_a_model_is_freed_at_once():
    model = setup()[0]
    twin = copy.deepcopy(model)
    references = [weakref.ref(x[0].weight) for x in (model, twin)]
    del model, twin
    assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize("clone", [lambda model: model, copy.deepcopy])
def test_a_region_multiplies_them_on_our_kernels(clone):
    model = clone(setup()[0])
    with recording() as products, mixprec.autocast("bf16"):
        model(torch.randn(4, 9))
    assert len(products) == 2


@pytest.mark.parametrize("clone", [lambda model: model, copy.deepcopy])
def test_compilers_take_them(clone):
    class Scaled(nn.Linear):
        def forward(self, x):
            extra = 2 * self.bias.float() + self.bias.detach()
            return super().forward(x) * self.bias.to(x.dtype) + extra

    model, x = Scaled(4, 4), torch.randn(2, 4).bfloat16()
    model = clone(mixprec.master_weights(model, optim.SGD(model.parameters()))[0])
    expected = model(x)
    assert_same(torch.compile(model, backend="aot_eager", fullgraph=True)(x), expected)
    assert_same(torch.export.export(model, (x,)).module()(x), expected)


def test_compilers_and_python_functions_take_them_without_gradients():
    model, x = nn.Linear(4, 4), torch.randn(2, 4).bfloat16()
    mixprec.master_weights(model, optim.SGD(model.parameters()))
    assert_same(torch.jit.trace(model, x)(x), model(x))  # It checks itself without gradients.
    with torch.no_grad():
        assert_same(torch.compile(model, backend="aot_eager", fullgraph=True)(x), model(x))
        assert len(model.share_memory().weight) == 4
        assert_same(model.weight.norm(), model.weight[:].norm())
