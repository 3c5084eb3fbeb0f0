import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mixprec._torch import dispatcher


def operators_in(function):
    with torch.autograd.profiler.profile() as profile:
        function()
    return {event.name.removeprefix("aten::") for event in profile.function_events}


def test_convolutions_reach_one_operator():
    x = torch.ones(1, 1, 2)
    for function in (F.conv1d, F.conv_transpose1d):
        assert dispatcher.CONVOLUTION in operators_in(lambda f=function: f(x, x))


def test_fused_attention_and_its_arguments():
    x = torch.randn(1, 1, 2, 4, requires_grad=True)
    seen = operators_in(lambda: F.scaled_dot_product_attention(x, x, x).sum().backward())
    assert {dispatcher.FUSED_ATTENTION, dispatcher.FUSED_ATTENTION_BACKWARD} <= seen
    backward = getattr(torch.ops.aten, dispatcher.FUSED_ATTENTION_BACKWARD).default
    names = [each.name for each in backward._schema.arguments]
    assert names[:6] == ["grad_out", "query", "key", "value", "out", "logsumexp"]
    assert "attn_mask" in [each.name for each in backward._schema.arguments if each.kwarg_only]


def test_the_fused_layers_operators():
    layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True).eval().requires_grad_(False)
    seen = operators_in(lambda: layer(torch.ones(1, 2, 4)))
    assert {*dispatcher.FUSED_LAYERS, dispatcher.ADDMM_ACTIVATION} <= seen


def test_an_unregistered_kernel_no_longer_runs_but_lives_while_it_is_held():
    library = torch.library.Library("mixprec_dispatcher_test", "DEF")
    library.define("one(Tensor x) -> Tensor")
    operator, x = torch.ops.mixprec_dispatcher_test.one, torch.zeros(())
    kernels, kernel = torch.library.Library("mixprec_dispatcher_test", "IMPL"), lambda x: x + 1
    kernels.impl("one", kernel, "CPU")
    held, kernel = torch.library.get_kernel(operator.default, "CPU"), weakref.ref(kernel)
    assert operator(x) == 1
    dispatcher.unregister(kernels)
    with pytest.raises(NotImplementedError):
        operator(x)
    library.impl("one", torch.neg, "CPU")  # torch itself holds each operator's latest function.
    assert kernel() is not None
    del held
    assert kernel() is None


def test_a_missing_operator_is_named():
    assert dispatcher.current_kernel("mm.out", "CPU").call_boxed
    with pytest.raises(RuntimeError, match=r"accelerate.*no operator aten::absent"):
        dispatcher.current_kernel("absent", "CPU")


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last_3d])
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("transposed", [False, True])
def test_the_layout_of_stocks_convolution(memory_format, batch, transposed):
    """It rests on `_select_conv_backend` and `_conv_determine_backend_memory_format`."""
    x = torch.ones(batch, 2, 3, 3, 3).to(memory_format=memory_format)
    weight = torch.ones(2, 2, 2, 2, 2).to(memory_format=memory_format)
    options = ([1] * 3, [0] * 3, [1] * 3, transposed, [0] * 3, 1)
    expected = not torch.convolution(x, weight, None, *options).is_contiguous()
    assert dispatcher.conv_returns_channels_last(x, weight, options) == expected
