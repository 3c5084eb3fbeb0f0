"""What ``mixprec.compile`` takes from Dynamo."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from mixprec._core.watch import Watch
from mixprec._torch.capture import (
    MAX_GRAPHS,
    TooManyGraphs,
    capture_settings,
    example_of,
    expression_of,
    fake_beside,
    is_capture_error,
    may_have_other_parameters,
    set_example,
    without_capturing,
)
from mixprec._torch.guards import hand_over, is_idle
from mixprec._torch.tracing import FakeTensor


def capture(function, graphs):
    def backend(module, inputs):
        graphs.append(module.graph)
        return module.forward

    return torch.compile(function, backend=backend, dynamic=True, fullgraph=True)


def test_nodes_know_their_sizes_and_equal_ones_are_not_tied():
    graphs, layer = [], torch.nn.Identity()
    function = capture(lambda x, scale: layer(x).flatten() * scale, graphs)
    with capture_settings():  # _patched calls _patch_dynamo and _patch_shapes.
        function(torch.ones(3, 3), 0.5), function(torch.ones(4, 5), 0.5)
        assert len(graphs) == 1
        layer.register_forward_hook(lambda *call: call[2] + 1)
        assert function(torch.ones(3, 3), 0.5).tolist() == [1] * 9
    (product,) = graphs[0].output_node().all_input_nodes
    assert product.args[1] == 0.5
    assert len(expression_of(example_of(product).shape[0]).free_symbols) == 2
    set_example(product, 7)
    assert expression_of(example_of(product)) == 7


@pytest.mark.parametrize(
    "swap",
    [
        lambda layer, x: layer._parameters.update(weight=x),
        lambda layer, x: setattr(layer, "bias", None),
        lambda layer, x: torch.func.functional_call(layer, {"weight": x[None]}, (x,)),
    ],
)
def test_parameters_that_a_capture_may_have_swapped_are_known(swap):
    """It asks the _Tracer."""
    layer, seen = torch.nn.Linear(3, 1), []

    @torch.compiler.assume_constant_result
    def look():
        seen.append(may_have_other_parameters(layer))

    def function(x):
        y = x + layer.in_features
        look()
        swap(layer, x)
        look()
        return y

    capture(function, graphs := [])(torch.ones(3))
    assert seen == [False, True]
    fake = fake_beside(example_of(graphs[0].output_node().all_input_nodes[0]), torch.ones(2, 3).t())
    assert isinstance(fake, FakeTensor) and fake.stride() == (1, 3)


@pytest.mark.parametrize("grad", [True, False])
def test_only_idle_guards_are_dropped(grad):
    layer, kept = torch.nn.Identity(), {}

    def choose(guards):
        choices = [not is_idle(x, grad) for x in guards]
        kept.update(zip((x.name.rpartition(".")[2] for x in guards), choices, strict=True))
        return choices

    function = torch.compile(
        lambda x: layer(x) + 1,
        backend=lambda module, *_, **__: module,
        options={"guard_filter_fn": choose},
    )
    with capture_settings(), torch.set_grad_enabled(grad):
        function(torch.ones(3))
    assert kept["_forward_hooks"] and kept["_forward_pre_hooks"] and kept["_backward_hooks"] == grad
    assert all("hooks" in name for name, is_kept in kept.items() if not is_kept)


def test_guards_on_modules_are_handed_over():
    model, watch, left = (
        torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Linear(2, 2)),
        Watch(),
        [],
    )

    def choose(guards):
        taken = hand_over(guards, "model", model, {}, watch)
        left.extend(x.name for x, y in zip(guards, taken, strict=True) if not y)
        return [True] * len(guards)

    options = {"backend": lambda module, *_, **__: module, "options": {"guard_filter_fn": choose}}
    with capture_settings():
        torch.compile(lambda model, x: model(x), **options)(model, torch.ones(2))
    watch.commit()
    assert not [name for name in left if name.startswith("model._modules['0']")]
    assert "model._modules['1']._parameters['weight']" in left and watch.holds()
    model[0].p = 0.25
    assert not watch.holds()


def test_a_thread_may_wait_for_another_that_needs_the_settings():
    def limit():
        with capture_settings():
            return torch._dynamo.config.recompile_limit

    with ThreadPoolExecutor(1) as pool, capture_settings():
        assert pool.submit(limit).result(timeout=30) == MAX_GRAPHS


def test_threads_leave_the_settings_as_they_were():
    """Whatever _settings_are_shared finds."""

    def work(seconds):
        with capture_settings():
            time.sleep(seconds)

    before = torch._dynamo.config.recompile_limit
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, [0.05, 0.1]))
    assert torch._dynamo.config.recompile_limit == before != MAX_GRAPHS


def test_known_graphs_run_without_capturing():
    def function(x):
        return x + (1 if torch.compiler.is_compiling() else 2)

    known = without_capturing(function)
    assert known(torch.zeros(3))[0] == 2
    capture(function, graphs := [])(torch.zeros(3))
    assert known(torch.zeros(5))[0] == 1 and known(torch.zeros(2, 2))[0, 0] == 2
    assert len(graphs) == 1


def test_capture_errors():
    """By `TorchDynamoException`."""
    with capture_settings(), pytest.raises(RuntimeError) as raised:
        capture(lambda x: x if x.sum() > 0 else -x, [])(torch.ones(3))
    assert is_capture_error(raised.value) and not is_capture_error(AssertionError("a model's"))
    function = capture(lambda x, word: x + len(word), graphs := [])
    with capture_settings(), pytest.raises(TooManyGraphs):
        for count in range(MAX_GRAPHS + 1):
            function(torch.ones(3), "a" * count)
    assert len(graphs) == MAX_GRAPHS
