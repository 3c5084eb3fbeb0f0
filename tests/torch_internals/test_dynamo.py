import pytest
import torch
from torch.compiler import is_dynamo_compiling

from mixprec._torch import dynamo


def compiled(function, **options):
    return torch.compile(function, backend="eager", **options)


def test_a_disabled_function_runs_eagerly():
    probe = dynamo.disable(lambda x: x + is_dynamo_compiling())
    assert compiled(lambda x: probe(x) * 2)(torch.zeros(())) == 0


@pytest.mark.parametrize("mark", [dynamo.constant_when_compiled, dynamo.cached_constant])
def test_a_constant_is_computed_once_and_not_traced(mark):
    calls = []

    @mark
    def constant():
        calls.append(is_dynamo_compiling())
        return 3

    function = compiled(lambda x: x + constant(), fullgraph=True)
    assert [function(torch.zeros(())), function(torch.zeros(()))] == [3, 3]
    assert calls == [False]


def test_never_compiled_alone_is_inlined_but_runs_eagerly_between_graphs():
    def inner(x):
        return x + is_dynamo_compiling()

    @dynamo.never_compiled_alone
    def marked(x):
        return inner(x) + is_dynamo_compiling()

    between_graphs = torch.compiler.disable(lambda x: marked(x), recursive=False)
    assert compiled(lambda x: marked(x), fullgraph=True)(torch.zeros(())) == 2
    assert compiled(lambda x: between_graphs(x))(torch.zeros(())) == 0


def test_a_registered_backend_is_found_by_its_name():
    dynamo.register_backend("always_seven", lambda graph, inputs: lambda x: [x + 7])
    assert torch.compile(lambda x: x + 1, backend="always_seven")(torch.zeros(())) == 7
