"""Subclasses whose own ``forward`` is equivalent to the stock one, so that ours may replace it.

Whisper's layers only add casts, and Falcon's write ``x @ weight.T + bias``. Two checks must hold.
The code names nothing but its input, the layer's stock attributes and a few functions, so it has no
side effect and depends on no other state. And on trial inputs it calls only those functions and
gives the stock result. Any call that is unlike the trials runs the subclass's own code.
"""

# ruff: noqa: SIM905

import dis
import inspect
import itertools
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mixprec._core.numerics import FLOAT_DTYPES
from mixprec._torch.modules import PAD_WIDTHS, AnyConvolution
from mixprec.nn._conversion.kinds import is_mixture, kind_of, overrides, replaced_methods
from mixprec.nn._layer import OwnLayer

_GEOMETRY = "kernel_size stride padding dilation groups padding_mode".split()
_GEOMETRY += ["output_padding", "transposed", PAD_WIDTHS]
_SIZES = "shape size dim ndim in_features out_features in_channels out_channels nf nx".split()
_FUNCTIONS = """to type type_as float half bfloat16 contiguous t transpose permute view reshape
    flatten unflatten unsqueeze size dim add add_ linear matmul mm addmm einsum pad conv1d conv2d
    conv3d conv_transpose1d conv_transpose2d conv_transpose3d""".split()
_OTHERS = """weight bias T mT dtype device float32 float16 nn functional jit is_scripting Linear
    Conv1d Conv2d Conv3d""".split()
_NAMES = {*_GEOMETRY, *_SIZES, *_FUNCTIONS, *_OTHERS}
_OPERATORS = {"__get__", "__matmul__", "__add__", "__radd__", "__iadd__"}

# The endings of jump instructions that no size can steer. Any other counts as a branch.
_PLAIN_JUMPS = ("_NONE", "FORWARD", "BACKWARD", "ABSOLUTE", "FOR_ITER")
# The largest relative error of a trial. It is five times bfloat16's worst for one rounding.
_TOLERANCE = 0.02


class Equivalence(NamedTuple):
    """Under which conditions a subclass's code is equivalent to the stock product."""

    # The values that the layer's attributes must still have.
    attributes: dict[str, Any]
    has_bias: bool
    # The result's dtype, by the dtypes of input, weight and autocast, and the input's rank.
    dtypes: dict[tuple[torch.dtype, torch.dtype, torch.dtype | None, int], torch.dtype]


_known: dict[tuple[type, str], Equivalence | None] = {}


class EquivalentForward(OwnLayer):
    """A mixin that goes before ours, where the user's class has its own ``forward``."""

    _mp_equivalence = Equivalence({}, False, {})  # No call matches it.

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs = (*args, *kwargs.values())
        if len(inputs) == 1 and isinstance(inputs[0], torch.fx.Proxy):
            return super().forward(*inputs)
        autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        dtype = self._mp_result_dtype(inputs[0], autocast) if len(inputs) == 1 else None
        if dtype is None:
            return self._mp_run_stock(*args, **kwargs)
        needs_fp32 = dtype == torch.float32 and autocast is None
        return super().forward(inputs[0].float() if needs_fp32 else inputs[0]).to(dtype)

    def _mp_result_dtype(self, input: object, autocast: torch.dtype | None) -> torch.dtype | None:
        attributes, has_bias, dtypes = self._mp_equivalence
        for name, value in attributes.items():
            present = getattr(self, name)
            if present is not value and (value is None or present != value):
                return None
        if not isinstance(input, Tensor) or has_bias != _has_bias(self):
            return None
        return dtypes.get((input.dtype, _weight_dtype(self), autocast, input.dim()))


def _has_bias(layer: nn.Module) -> bool:
    return layer._parameters.get("bias", True) is not None


def _weight_dtype(layer: nn.Module) -> torch.dtype:
    # Reading a parametrized weight would run the parametrization.
    weight = layer._parameters.get("weight")
    return (next(layer.parameters()) if weight is None else weight).dtype


def find_equivalence(layer: nn.Module) -> Equivalence | None:
    """None if the code of the layer's class may do anything but the stock product."""
    is_other_kind = isinstance(layer, nn.MultiheadAttention | nn.Embedding) or is_mixture(layer)
    if is_other_kind or not list(layer.parameters()):
        return None
    cls = nn.utils.parametrize.type_before_parametrizations(layer)
    base = kind_of(cls).stock
    named = [_attributes_named(method, cls) for method in overrides(cls, hidden=True)]
    if any(names is None for names in named):
        return None
    names = set().union(*filter(None, named))
    dtypes = {k: v for k, v in vars(layer).items() if k in names and isinstance(v, torch.dtype)}
    # An optional part, such as an adapter, may be named for as long as the layer has none.
    optional = names - _NAMES - {*replaced_methods(cls), *dtypes}
    if any(vars(layer).get(name, layer._modules.get(name, 0)) is not None for name in optional):
        return None
    attributes: dict[str, Any] = dict.fromkeys(sorted(optional)) | dtypes
    if any(hasattr(cls, name) and not hasattr(base, name) for name in names):
        return None
    if isinstance(layer, AnyConvolution):
        attributes |= {name: getattr(layer, name) for name in _GEOMETRY}
    key = cls, repr((attributes, _has_bias(layer)))
    if key not in _known:
        # A new thread is outside the caller's regions, modes and transforms.
        with ThreadPoolExecutor(1) as pool:
            _known[key] = pool.submit(_run_trials, cls, base, attributes, _has_bias(layer)).result()
    return _known[key]


def _attributes_named(method: Any, cls: type) -> set[str] | None:
    """None if the method has a side effect, reads an outside value, or branches on a size."""
    if not inspect.isfunction(method):
        return None
    code, steps = method.__code__, list(dis.get_instructions(method))
    loaded = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    outside = [method.__globals__.get(name) for name in loaded - {"super"}]
    outside += [cell.cell_contents for cell in method.__closure__ or ()]
    allowed = [torch, nn, F, *cls.__mro__]
    allowed += [getattr(x, name) for x in (torch, F) for name in _FUNCTIONS if hasattr(x, name)]
    # Any name but a global's counts, so that the instructions of a new Python hide none.
    names = {x.argval for x in steps if x.opcode in dis.hasname and x.opname != "LOAD_GLOBAL"}
    branches = any(
        step.opcode in dis.hasjrel + dis.hasjabs
        and not step.opname.endswith(_PLAIN_JUMPS)
        and before.opname != "IS_OP"
        for before, step in itertools.pairwise(steps)
    )
    is_pure = (
        set(map(id, outside)) <= set(map(id, allowed))
        and not any(map(inspect.iscode, code.co_consts))
        and not any(
            step.opname.startswith(("STORE", "DELETE", "IMPORT")) and "FAST" not in step.opname
            for step in steps
        )
        and not (branches and names.intersection(_SIZES))
    )
    return names if is_pure else None


class _CallChecker(TorchFunctionMode):
    """Notes whether each call was of a listed function, took no float and kept a float dtype."""

    is_plain = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        self.is_plain &= (
            (func.__name__ in _FUNCTIONS or func.__name__ in _OPERATORS)
            and not any(isinstance(x, float) for x in (*args, *kwargs.values()))
            and not (isinstance(result, Tensor) and result.dtype not in FLOAT_DTYPES)
        )
        return result


def _run_trials(
    cls: type, base: type, attributes: dict[str, Any], has_bias: bool
) -> Equivalence | None:
    """Compares small layers of both classes. They are not square, so a mix-up of axes shows."""
    generator = torch.Generator().manual_seed(0)
    groups, kernel = attributes.get("groups") or 1, attributes.get("kernel_size") or ()
    inputs, outputs = 5 * groups, 3 * groups
    sizes = dict.fromkeys(("in_features", "in_channels", "nx"), inputs)
    sizes |= dict.fromkeys(("out_features", "out_channels", "nf"), outputs)
    is_transposed = attributes.get("transposed") or not (kernel or base is nn.Linear)
    weight_shape = (inputs, 3, *kernel) if is_transposed else (outputs, 5, *kernel)
    shapes = [(*(2, 4, 6, 7)[:rank], inputs) for rank in range(5)]
    if kernel:
        margin = 2 + max(attributes[PAD_WIDTHS])
        reach = enumerate(zip(kernel, attributes["dilation"], strict=True))
        image = [size * gap + margin + axis for axis, (size, gap) in reach]
        shapes = [(inputs, *image), (2, inputs, *image)]

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32)

    weight, bias = random(*weight_shape), random(outputs)
    weight /= weight[0].norm()

    def run(kind: Any, input: Tensor, dtype: torch.dtype, checker: _CallChecker) -> Any:
        layer = object.__new__(kind)
        nn.Module.__init__(layer)
        vars(layer).update(sizes | attributes, weight=weight.to(dtype, copy=True))
        vars(layer)["bias"] = bias.to(dtype, copy=True) if has_bias else None
        with checker:
            return layer.forward(input)

    dtypes = {}
    autocasts = None, torch.bfloat16, torch.float16
    calls = list(itertools.product(FLOAT_DTYPES, FLOAT_DTYPES, autocasts))
    for shape in shapes:
        expected = run(base, input := random(*shape), torch.float32, _CallChecker())
        for input_dtype, weight_dtype, autocast in calls:
            x, checker = input.to(input_dtype, copy=True), _CallChecker()
            try:
                with torch.autocast("cpu", autocast, enabled=autocast is not None):
                    result = run(cls, x, weight_dtype, checker)
            except (RuntimeError, TypeError, AttributeError, ValueError, LookupError):
                continue  # Its own code will raise for such a call.
            is_alike = type(result) is Tensor and result.shape == expected.shape
            if not (checker.is_plain and is_alike and x.equal(input.to(input_dtype))):
                return None
            if not (result - expected).norm() <= _TOLERANCE * expected.norm():
                return None
            dtypes[input_dtype, weight_dtype, autocast, len(shape)] = result.dtype
    return Equivalence(attributes, has_bias, dtypes) if dtypes else None
