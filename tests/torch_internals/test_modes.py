import torch
from torch.overrides import TorchFunctionMode

from mixprec._torch import modes
from support.process import python_output


class Logging(TorchFunctionMode):
    def __init__(self):
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.calls.append((function, modes.function_mode_count()))
        return function(*args, **(kwargs or {}))


def test_a_mode_sees_calls_from_its_push_to_its_pop_and_is_off_the_stack_in_each():
    mode, x = Logging(), torch.ones(1)
    modes.push_function_mode(mode)
    torch.sin(x)
    assert modes.pop_function_mode() is mode
    torch.cos(x)
    assert mode.calls == [(torch.sin, 0)]


def test_the_stack_lists_the_outermost_mode_first():
    with Logging() as outer, Logging() as inner:
        stack = [modes.function_mode_at(index) for index in range(modes.function_mode_count())]
    assert stack == [outer, inner]
    assert modes.function_mode_count() == 0


def test_built_in_functions_are_the_operators_that_torch_exports():
    assert modes.BUILT_IN_FUNCTIONS.mm is torch.mm
    assert "lstm" in dir(modes.BUILT_IN_FUNCTIONS)
    assert "save" not in dir(modes.BUILT_IN_FUNCTIONS)


def test_only_regions_need_the_stack():
    script = """
import torch
del torch._C._len_torch_function_stack
import mixprec

class Double(torch.autograd.Function):
    forward = backward = staticmethod(lambda ctx, x: 2 * x)

x = torch.ones(2, 8, requires_grad=True)
with mixprec.exact():
    y = Double.apply(mixprec.convert(torch.nn.Sequential(torch.nn.Linear(8, 8)), "bf16")(x))
y.sum().backward()
mixprec.quantize(torch.nn.Sequential(torch.nn.Linear(8, 8)), "int8")(x.detach())
try:
    mixprec.autocast().__enter__()
except RuntimeError as error:
    print(error, torch.is_autocast_enabled("cpu"))
"""
    output = python_output("-c", script)
    assert "autocast regions" in output and "no torch._C._len_torch_function_stack" in output
    assert output.split()[-1] == "False"
