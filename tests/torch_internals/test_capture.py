"""What ``mixprec.compile`` takes from Dynamo."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from mixprec._torch.capture import (
    CAPTURE_ERRORS,
    MAX_GRAPHS,
    capture_settings,
    example_of,
    expression_of,
    set_example,
)


def capture(function, graphs):
    def backend(module, inputs):
        graphs.append(module.graph)
        return module.forward

    return torch.compile(function, backend=backend, dynamic=True, fullgraph=True)


def test_nodes_know_their_sizes_and_equal_ones_are_not_tied():
    graphs, layer = [], torch.nn.Identity()
    function = capture(lambda x, scale: layer(x).flatten() * scale, graphs)
    with capture_settings(suppress_errors=False):  # It calls _patch_dynamo and _patch_shapes.
        function(torch.ones(3, 3), 0.5), function(torch.ones(4, 5), 0.5)
        assert len(graphs) == 1
        layer.register_forward_hook(lambda *call: call[2] + 1)
        assert function(torch.ones(3, 3), 0.5).tolist() == [1] * 9
    (product,) = graphs[0].output_node().all_input_nodes
    assert product.args[1] == 0.5
    assert len(expression_of(example_of(product).shape[0]).free_symbols) == 2
    set_example(product, 7)
    assert expression_of(example_of(product)) == 7


def test_threads_leave_the_settings_as_they_were():
    """Whatever _settings_are_shared finds."""

    def work(seconds):
        with capture_settings(suppress_errors=False):
            time.sleep(seconds)

    before = torch._dynamo.config.recompile_limit
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, [0.05, 0.1]))
    assert torch._dynamo.config.recompile_limit == before != MAX_GRAPHS


def test_capture_errors():
    with pytest.raises(CAPTURE_ERRORS):
        capture(lambda x: x if x.sum() > 0 else -x, [])(torch.ones(3))
    function = capture(lambda x, word: x + len(word), graphs := [])
    with capture_settings(suppress_errors=False), pytest.raises(CAPTURE_ERRORS):
        for count in range(MAX_GRAPHS + 1):
            function(torch.ones(3), "a" * count)
    assert len(graphs) == MAX_GRAPHS
