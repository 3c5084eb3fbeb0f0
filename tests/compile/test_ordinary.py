"""A compiled model is still an ordinary model."""

import copy
import functools
import gc
import inspect
import io
import signal
import sys
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import mixprec
from mixprec._compile.timing import timed_parts
from support.compiled import Wrapped, run_fused
from support.forwards import ODD_FORWARDS, Partial, Plain, Static


def small():
    return nn.Sequential(
        nn.Embedding(50, 64), nn.LayerNorm(64), nn.Linear(64, 64), nn.Dropout(0.5), nn.GELU()
    ).eval()


IDS = torch.arange(12).view(2, 6)


def pair(change=mixprec.quantize):
    eager = change(small())
    return mixprec.compile(copy.deepcopy(eager)), eager


@torch.no_grad()
def assert_agrees(model, eager, ids=IDS):
    result, fused, _ = run_fused(model, ids)
    assert fused
    torch.testing.assert_close(result, eager(ids), rtol=0, atol=0.02)


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_is_compiled_and_has_its_own_weights(duplicate):
    model, eager = pair()
    assert_agrees(model, eager)
    other = duplicate(model)
    model[2].bias.data += 1
    assert_agrees(other, eager)


def test_it_keeps_its_class_state_and_signature():
    model, eager = pair()
    assert mixprec.compile(model) is model and type(model) is nn.Sequential
    assert list(model.state_dict()) == list(eager.state_dict())
    assert inspect.signature(model.forward) == inspect.signature(eager.forward)


def test_revert_undoes_it():
    model = mixprec.revert(mixprec.compile(mixprec.compile(small())))
    assert "forward" not in vars(model)


@pytest.mark.filterwarnings("ignore:values that are written")
@pytest.mark.parametrize("change", [mixprec.quantize, mixprec.convert])
@torch.no_grad()
def test_new_weights_take_effect(change):
    model, eager = pair(change)
    state = change(small()).state_dict()
    for edit in (
        lambda each: None,
        lambda each: each[2].weight.mul_(-2),
        lambda each: each.load_state_dict(state),
        lambda each: setattr(each[1].weight, "data", torch.full((64,), 0.5)),
        lambda each: setattr(each[2], "bias", nn.Parameter(torch.ones(64))),
    ):
        edit(model), edit(eager)
        assert_agrees(model, eager)


def test_quantizing_may_come_second():
    eager = small()
    model = mixprec.compile(copy.deepcopy(eager))
    assert_agrees(model, eager)
    with torch.no_grad():
        torch.testing.assert_close(
            mixprec.quantize(model)(IDS), mixprec.quantize(eager)(IDS), rtol=0, atol=2e-3
        )


def test_hooks_are_called_from_when_they_are_added():
    model, eager = pair()
    assert_agrees(model, eager)
    handles = [each[2].register_forward_hook(lambda *call: call[2] + 3) for each in (model, eager)]
    assert_agrees(model, eager)
    handles[0].remove(), handles[1].remove()
    assert_agrees(model, eager)


def test_train_and_eval():
    model, eager = pair(mixprec.convert)
    assert_agrees(model, eager)
    dropped = []
    for grad in False, True:
        with torch.set_grad_enabled(grad):
            result = model.train()(IDS)
        assert result.requires_grad == grad
        dropped.append((result == 0).float().mean())
    assert all(0.4 < share < 0.6 for share in dropped)
    assert_agrees(model.eval(), eager.eval())


def test_inference_with_gradients_on_warns_once():
    model, eager = pair()
    with pytest.warns(UserWarning, match="no_grad") as warned:
        for _ in range(2):
            torch.testing.assert_close(model(IDS), eager(IDS), rtol=0, atol=0.02)
    assert len(warned) == 1


@pytest.mark.parametrize("change", [mixprec.quantize, mixprec.convert])
@pytest.mark.parametrize("ids", [IDS + 40, IDS - 1, IDS << 40, IDS.float(), "words"])
@torch.no_grad()
def test_a_wrong_input_raises_eagers_error(change, ids):
    model, eager = pair(change)
    with pytest.raises(Exception) as expected:
        eager(ids)
    with pytest.raises(expected.type) as raised:
        model(ids)
    assert str(raised.value) == str(expected.value)
    assert_agrees(model, eager)


@torch.no_grad()
def test_a_wrong_width_raises_eagers_error():
    model = mixprec.compile(mixprec.quantize(nn.Linear(64, 8)))
    with pytest.raises(RuntimeError, match=r"^input of shape .* does not match the weight"):
        model(torch.ones(3, 5))


@torch.no_grad()
def test_a_weight_without_storage_is_refused():
    model = mixprec.compile(nn.Linear(64, 8).eval())
    model(torch.ones(3, 64))
    model.weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage"):
        model(torch.ones(3, 64))


@torch.no_grad()
def test_what_cannot_be_captured_runs_eagerly_with_one_warning():
    layer, calls = nn.Linear(8, 8), []

    def function(x):
        calls.append(None)
        y = layer(x)
        return y.relu() if y.sum() > 0 else -y

    model, x = mixprec.compile(Wrapped(function, layer).eval()), torch.randn(3, 8)
    with pytest.warns(UserWarning, match="cannot be captured as one graph") as warned:
        results = [model(x) for _ in range(3)]
    assert len(warned) == 1 and len(calls) == 3
    torch.testing.assert_close(results, [function(x)] * 3)
    assert run_fused(model, x)[1][0] == "linear"


def test_outputs_are_never_overwritten_and_threads_share_a_model():
    model, eager = pair()
    inputs, results = [torch.randint(50, (20, 30 + at)) for at in range(4)], {}
    assert_agrees(model, eager)

    def work(at):
        with torch.no_grad():
            results[at] = [model(inputs[at]) for _ in range(20)]

    threads = [threading.Thread(target=work, args=(at,)) for at in range(4)]
    for action in threading.Thread.start, threading.Thread.join:
        for thread in threads:
            action(thread)
    for at, ids in enumerate(inputs):
        assert all(torch.equal(each, run_fused(model, ids)[0]) for each in results[at])


def test_threads_that_start_together_capture_once(captures):
    (model, eager), barrier = pair(), threading.Barrier(12)

    def work(_):
        barrier.wait()
        with torch.no_grad():
            return model(IDS)

    with ThreadPoolExecutor(barrier.parties) as pool:
        results = list(pool.map(work, range(barrier.parties)))
    assert len(captures) == 1 and all(torch.equal(each, results[0]) for each in results)
    assert_agrees(model, eager)


def test_threads_capture_no_graph_twice(captures):
    model, inputs = pair()[0], [IDS[:rows, :length].clone() for rows in (1, 2) for length in (1, 6)]

    def work(first):
        with torch.no_grad():
            for at in range(first, first + 400):
                model(inputs[at % 4])

    work(0)
    count, interval = len(captures), sys.getswitchinterval()
    try:
        sys.setswitchinterval(1e-5)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert len(captures) == count


@pytest.mark.parametrize("change", [mixprec.quantize, mixprec.convert])
def test_a_model_that_is_dropped_is_freed(change):
    model, eager = pair(change)
    assert_agrees(model, eager)
    parts = [weakref.ref(each) for each in (model, model[2], model[2].bias)]
    del model
    gc.collect()
    assert [each() for each in parts] == [None] * 3


@torch.no_grad()
def test_a_global_hook_is_called():
    model, eager = pair()
    assert_agrees(model, eager)
    with nn.modules.module.register_module_forward_hook(lambda *call: call[2] + 1):
        assert torch.equal(model(IDS), eager(IDS))


@torch.no_grad()
def test_a_backward_hook_is_called_where_the_model_turns_gradients_on():
    layer, x = nn.Linear(8, 8), torch.ones(3, 8, requires_grad=True)
    model = mixprec.compile(Wrapped(torch.enable_grad()(lambda x: layer(x)), layer).eval())
    model(x)
    layer.register_full_backward_hook(lambda _, given, __: (given[0] * 0,))
    with warnings.catch_warnings(), torch.enable_grad():
        warnings.simplefilter("ignore")
        with torch.no_grad():
            output = model(x)
        assert not torch.autograd.grad(output.sum(), x)[0].any()


def deep(count):
    """With enough weights that its threads stay together."""
    return nn.Sequential(*[mixprec.quantize(nn.Linear(512, 512)) for _ in range(count)]).eval()


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_a_team_of_any_size_gives_eagers_bits_and_passes_errors_on(threads, monkeypatch):
    layers, table = deep(6), nn.Embedding(5, 8)
    model = mixprec.compile(Wrapped(lambda x, at: (layers(x), table(at)), layers, table).eval())
    monkeypatch.setattr("mixprec._compile.programs.get_num_threads", lambda: threads)
    for rows in 2, 9, 100:
        x = torch.randn(rows, 512)
        with pytest.raises(IndexError):
            run_fused(model, x, torch.tensor([1, 5]))
        assert torch.equal(run_fused(model, x, torch.tensor([1, 4]))[0][0], layers(x))


@torch.no_grad()
def test_ctrl_c_ends_a_program_between_its_steps(request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job has none.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    layers = deep(2)
    model = mixprec.compile(nn.Sequential(*[layers] * 40).eval())
    expected = model(small := torch.randn(2, 512))
    timer = threading.Timer(0.2, signal.raise_signal, [signal.SIGINT])
    with timed_parts() as parts, pytest.raises(KeyboardInterrupt):
        timer.start()
        for _ in range(1000):
            parts.clear()
            model(torch.randn(20000, 512))
    timer.join()
    assert not parts and torch.equal(model(small), expected)


def test_sizes_are_parameters(captures):
    model, eager = pair()
    for batch in 3, 1, 2, 7, 64:
        for length in 3, *range(1, 130, 7):
            assert_agrees(model, eager, torch.randint(50, (batch, length)))
    assert len(captures) == 4


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "tool",
    [
        lambda model: torch.jit.trace(model, IDS),
        lambda model: torch.export.export(model, (IDS,)).module(),
        lambda model: torch.compile(model, backend="eager", fullgraph=True),
        lambda model: torch.vmap(model),
        lambda model: torch.inference_mode()(model),
    ],
    ids=["trace", "export", "compile", "vmap", "inference mode"],
)
@torch.no_grad()
def test_torchs_tools_take_it(tool):
    model, eager = pair()
    torch.testing.assert_close(tool(model)(IDS), eager(IDS), rtol=0, atol=0.02)


def test_the_report_says_what_was_fused_and_what_was_not():
    model = mixprec.compile(mixprec.quantize(small().append(nn.Softmax(-1))))
    result = mixprec.report(model, IDS)
    reasons = {share.name: share.reason for share in result.shares}
    assert reasons["linear + gelu"] is None and reasons["softmax"] == "it has no rule"
    assert sum(share.share for share in result.shares) == pytest.approx(1)
    assert (
        result["2"].error > 0
        and "linear + gelu" in str(result)
        and "in stock: it has no rule" in str(result)
    )


@torch.no_grad()
def test_a_slow_capture_says_what_it_is_doing(monkeypatch, caplog):
    threads = threading.active_count()
    pair()[0](IDS)
    caplog.clear()
    monkeypatch.setattr("mixprec._compile.captures.NOTICE_SECONDS", 0)
    model = pair()[0]
    model(IDS), model(IDS)
    (said,) = (x.message for x in caplog.records if x.name == "mixprec")
    assert "capturing a graph of Sequential" in said and threading.active_count() <= threads


@pytest.mark.filterwarnings("ignore:.*cannot be captured as one graph")
@pytest.mark.parametrize("kind", ODD_FORWARDS)
@torch.no_grad()
def test_a_forward_is_bound_as_python_binds_it(kind):
    model, x = kind().eval(), torch.randn(4, 64)
    expected = model(x)
    mixprec.compile(model)
    other = copy.deepcopy(model)
    torch.testing.assert_close(model(x), expected)
    nn.init.zeros_(model[0].weight)
    torch.testing.assert_close(other(x), expected)


def with_a_partial_forward():
    model = Plain()
    model.forward = functools.partial(Plain.forward, model)
    return model


@pytest.mark.parametrize("build", [Partial, Static, with_a_partial_forward])
def test_a_forward_that_is_no_plain_method_is_exported(build):
    model, x = build().eval(), torch.randn(4, 64)
    expected = model(x)
    program = torch.export.export(mixprec.compile(model), (x,))
    torch.testing.assert_close(program.module()(x), expected)


def test_a_forward_that_is_a_property_is_refused():
    class Odd(nn.Sequential):
        forward = property(lambda self: self[0].forward)

    with pytest.raises(TypeError, match=r"Odd\.forward is a property"):
        mixprec.compile(Odd(nn.Linear(8, 8)))


def test_only_a_module_is_taken():
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        mixprec.compile(lambda x: x)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("record", [lambda model, _: torch.jit.script(model), torch.jit.trace])
@torch.no_grad()
def test_torchscript_is_taken_only_as_a_part(record):
    x = torch.randn(3, 8)
    part = record(nn.Linear(8, 8), x)
    with pytest.raises(TypeError, match="cannot look into TorchScript"):
        mixprec.compile(part)
    model = nn.Sequential(part, nn.ReLU()).eval()
    with pytest.warns(UserWarning, match="parts of it run eagerly"):
        assert torch.equal(mixprec.compile(model)(x), part(x).relu())


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripting_needs_revert_first():
    model, x = mixprec.compile(nn.Linear(8, 8)), torch.randn(3, 8)
    with pytest.raises(AttributeError, match="revert it first"):
        torch.jit.script(model)
    assert torch.equal(torch.jit.script(mixprec.revert(model))(x), model(x))
