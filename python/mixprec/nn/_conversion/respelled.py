"""Subclasses whose own code only casts or respells the stock product, so that ours may replace it.

Two checks must hold. The code can name nothing but its input, the layer's stock attributes and a
few functions, so it has no effect and depends on no other state. And on probes, it runs only those
functions and gives the stock result. Any call unlike the probes runs the subclass's own code.
"""

# ruff: noqa: SIM905

import dis
import itertools
from concurrent.futures import ThreadPoolExecutor
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mixprec.nn._layer import PARAMETER_DTYPES, OwnLayer

_METHODS = ("forward", "_conv_forward")
_GEOMETRY = """kernel_size stride padding dilation groups padding_mode output_padding transposed
    _reversed_padding_repeated_twice""".split()
_SIZES = "shape size dim ndim in_features out_features in_channels out_channels nf nx".split()
_FUNCTIONS = """to type type_as float half bfloat16 contiguous t transpose permute view reshape
    flatten unflatten unsqueeze size dim add add_ linear matmul mm addmm einsum pad conv1d conv2d
    conv3d conv_transpose1d conv_transpose2d conv_transpose3d""".split()
_OTHERS = """weight bias T mT dtype device float32 float16 nn functional jit is_scripting Linear
    Conv1d Conv2d Conv3d""".split()
_NAMES = {*_METHODS, *_GEOMETRY, *_SIZES, *_FUNCTIONS, *_OTHERS}
_OPERATORS = {"__get__", "__matmul__", "__add__", "__radd__", "__iadd__"}

# The dtypes of the input, of the weight and of autocast, and the input's number of dimensions.
_Kind = tuple[torch.dtype, torch.dtype, torch.dtype | None, int]


class Spelling(NamedTuple):
    """For a layer with these attributes, the result's dtype in each kind of call that is plain."""

    attributes: dict[str, Any]
    has_bias: bool
    dtypes: dict[_Kind, torch.dtype]


_known: dict[tuple[type, str], Spelling | None] = {}


class Respelled(OwnLayer):
    """A mixin that goes before ours, where the user's class has its own ``forward``."""

    _mp_spelling: Spelling

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs = (*args, *kwargs.values())
        if len(inputs) == 1 and isinstance(inputs[0], torch.fx.Proxy):
            return super().forward(*inputs)
        autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        dtype = self._mp_result_dtype(inputs[0], autocast) if len(inputs) == 1 else None
        if dtype is None:
            return self._mp_run_stock(*args, **kwargs)
        widens = dtype == torch.float32 and autocast is None
        return super().forward(inputs[0].float() if widens else inputs[0]).to(dtype)

    def _mp_result_dtype(self, input: object, autocast: torch.dtype | None) -> torch.dtype | None:
        attributes, has_bias, dtypes = self._mp_spelling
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


def _own_methods(cls: type, base: type) -> list[Any]:
    """The versions of the stock methods that ``cls`` adds to ``base``."""
    added = [each for each in cls.__mro__ if each not in base.__mro__]
    names = [name for name in _METHODS if hasattr(base, name)]
    return [vars(each)[name] for each in added for name in names if name in vars(each)]


def spelling_of(layer: nn.Module, base: type) -> Spelling | None:
    """None if the code of its class may do anything but the product of the stock class ``base``."""
    if isinstance(layer, nn.MultiheadAttention | nn.Embedding) or not list(layer.parameters()):
        return None
    cls = nn.utils.parametrize.type_before_parametrizations(layer)
    named = [_attributes_named(method, cls) for method in _own_methods(cls, base)]
    if any(names is None for names in named):
        return None
    names = set().union(*filter(None, named))
    dtypes = {k: v for k, v in vars(layer).items() if k in names and isinstance(v, torch.dtype)}
    # An optional part, such as an adapter, may be named for as long as the layer has none.
    attributes: dict[str, Any] = dict.fromkeys(sorted(names - _NAMES - dtypes.keys()))
    if any(vars(layer).get(name, layer._modules.get(name, 0)) is not None for name in attributes):
        return None
    attributes |= dtypes
    if any(hasattr(cls, name) and not hasattr(base, name) for name in names):
        return None
    if isinstance(layer, nn.modules.conv._ConvNd):
        attributes |= {name: getattr(layer, name) for name in _GEOMETRY}
    key = cls, repr((attributes, _has_bias(layer)))
    if key not in _known:
        # A new thread is outside the caller's regions, modes and transforms.
        with ThreadPoolExecutor(1) as pool:
            _known[key] = pool.submit(_probe, cls, base, attributes, _has_bias(layer)).result()
    return _known[key]


def _attributes_named(method: Any, cls: type) -> set[str] | None:
    """None if it has an effect, reads an outside value, or branches on a size."""
    if not isinstance(method, FunctionType):
        return None
    code, steps = method.__code__, list(dis.get_instructions(method))
    loaded = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    outside = [method.__globals__.get(name) for name in loaded - {"super"}]
    outside += [cell.cell_contents for cell in method.__closure__ or ()]
    allowed = [torch, nn, F, *cls.__mro__]
    allowed += [getattr(x, name) for x in (torch, F) for name in _FUNCTIONS if hasattr(x, name)]
    # All that is not a global, so that a new Python's instructions hide no name.
    names = {x.argval for x in steps if x.opcode in dis.hasname and x.opname != "LOAD_GLOBAL"}
    branches = any(
        step.opname.endswith(("_TRUE", "_FALSE", "_OR_POP")) and before.opname != "IS_OP"
        for before, step in itertools.pairwise(steps)
    )
    is_pure = (
        set(map(id, outside)) <= set(map(id, allowed))
        and not any(isinstance(constant, CodeType) for constant in code.co_consts)
        and not any(
            step.opname.startswith(("STORE", "DELETE", "IMPORT")) and "FAST" not in step.opname
            for step in steps
        )
        and not (branches and names.intersection(_SIZES))
    )
    return names if is_pure else None


class _Watcher(TorchFunctionMode):
    """Notes whether all calls were of the few functions, with no float and no other dtype."""

    is_plain = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        self.is_plain &= (
            (func.__name__ in _FUNCTIONS or func.__name__ in _OPERATORS)
            and not any(isinstance(x, float) for x in (*args, *kwargs.values()))
            and not (isinstance(result, Tensor) and result.dtype not in PARAMETER_DTYPES)
        )
        return result


def _probe(cls: type, base: type, attributes: dict[str, Any], has_bias: bool) -> Spelling | None:
    generator = torch.Generator().manual_seed(0)
    groups, kernel = attributes.get("groups") or 1, attributes.get("kernel_size") or ()
    inputs, outputs = 5 * groups, 3 * groups
    sizes = dict.fromkeys(("in_features", "in_channels", "nx"), inputs)
    sizes |= dict.fromkeys(("out_features", "out_channels", "nf"), outputs)
    is_transposed = attributes.get("transposed") or not (kernel or base is nn.Linear)
    weight_shape = (inputs, 3, *kernel) if is_transposed else (outputs, 5, *kernel)
    shapes = [(*(2, 4, 6, 7)[:rank], inputs) for rank in range(5)]
    if kernel:
        margin = 2 + max(attributes["_reversed_padding_repeated_twice"])
        reach = enumerate(zip(kernel, attributes["dilation"], strict=True))
        image = [size * gap + margin + axis for axis, (size, gap) in reach]
        shapes = [(inputs, *image), (2, inputs, *image)]

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32)

    weight, bias = random(*weight_shape), random(outputs)
    weight /= weight[0].norm()

    def run(kind: Any, input: Tensor, dtype: torch.dtype, watcher: _Watcher) -> Any:
        layer = object.__new__(kind)
        nn.Module.__init__(layer)
        vars(layer).update(sizes | attributes, weight=weight.to(dtype, copy=True))
        vars(layer)["bias"] = bias.to(dtype, copy=True) if has_bias else None
        with watcher:
            return layer.forward(input)

    dtypes: dict[_Kind, torch.dtype] = {}
    autocasts = None, torch.bfloat16, torch.float16
    for shape in shapes:
        expected = run(base, input := random(*shape), torch.float32, _Watcher())
        for ours, theirs, autocast in itertools.product(
            PARAMETER_DTYPES, PARAMETER_DTYPES, autocasts
        ):
            x, watcher = input.to(ours, copy=True), _Watcher()
            try:
                with torch.autocast("cpu", autocast, enabled=autocast is not None):
                    result = run(cls, x, theirs, watcher)
            except (RuntimeError, TypeError, AttributeError, ValueError, LookupError):
                continue  # Its own code will raise for such a call.
            is_alike = type(result) is Tensor and result.shape == expected.shape
            if not (watcher.is_plain and is_alike and x.equal(input.to(ours))):
                return None
            if not (result - expected).norm() <= 0.02 * expected.norm():
                return None
            dtypes[ours, theirs, autocast, len(shape)] = result.dtype
    return Spelling(attributes, has_bias, dtypes) if dtypes else None
