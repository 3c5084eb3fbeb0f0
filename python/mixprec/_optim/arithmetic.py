"""Copies and elementwise arithmetic on fp32 values, which is all that a moving average does.

Results have the dtypes that stock gives them. A 16-bit one gets a master of its own.
"""

import warnings
from typing import Any

import torch
from torch import Tensor

from mixprec._optim.links import Link, give_master, in_fp32, link_of, master_of, version_of
from mixprec._optim.masters import Master
from mixprec._torch.optim import FOREACH_PREFIX
from mixprec._torch.parameters import surely_in_func_transform

Arguments = tuple[Any, ...]
Options = dict[str, Any]

_COPIES = {"clone", "contiguous", "double", "float", "to", "type", "type_as"}
_ELEMENTWISE = {"add", "addcdiv", "addcmul", "div", "lerp", "mul", "neg", "sub", "true_divide"}
_FOREACH = {"add", "copy", "div", "lerp", "mul", "neg", "sub"}
_OPERATORS = {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div"}
IN_PLACE = {f"{name}_": name for name in (*_ELEMENTWISE, "copy")}
IN_PLACE |= {f"__i{operator}__": name for operator, name in _OPERATORS.items()}
_OUT_OF_PLACE = _ELEMENTWISE | {f"__{r}{operator}__" for operator in _OPERATORS for r in ("", "r")}
_KEEP_VALUES = {"detach_", "requires_grad_", "share_memory_"}
_NARROW = (torch.bfloat16, torch.float16)
# These tell an average from other sums. They are judgements, and only decide whether to raise.
# Neighbouring bf16 values are up to 2^-7 of themselves apart, so rounding takes much of a change
# below this share of a tensor.
_SMALL_CHANGE = 2**-6
# The limit for a tensor that is nearly parallel to the weights, as an average of them is.
_SMALL_ALIGNED_CHANGE = 1 / 4
_ALIGNED_COSINE = 0.9
_ALIGNED_BY_CHANCE = 16  # Up to this many values, two tensors may be parallel by chance.


def run(function: Any, args: Arguments, kwargs: Options) -> Any:
    """Calls the function, on fp32 values if it is one of those above.

    Subclasses' handlers must be off. A result that has a master gets its ``_mp_link``.
    """
    name = getattr(function, "__name__", "")
    if not args or torch.jit.is_tracing() or surely_in_func_transform():
        return function(*args, **kwargs)
    if name.startswith(FOREACH_PREFIX):
        return _foreach(name.removeprefix(FOREACH_PREFIX), function, args, kwargs)
    if name == "detach":
        result = function(*args, **kwargs)
        vars(result)["_mp_link"] = link_of(args[0])
        return result
    if name in _COPIES:
        return _copy(function, args, kwargs)
    if name in _OUT_OF_PLACE:
        return _out_of_place(function, args, kwargs)
    if name in IN_PLACE:
        result = _in_place(IN_PLACE[name], function, args, kwargs)
    else:
        result = function(*args, **kwargs)
    writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    if name in IN_PLACE or (writes and name not in _KEEP_VALUES):
        _write_through(args[0])
    return result


def _foreach(name: str, function: Any, args: Arguments, kwargs: Options) -> Any:
    """A foreach call runs on one tensor at a time, so that few fp32 values exist at once."""
    lengths = {len(x) for x in args if isinstance(x, (list, tuple))}
    if name.removesuffix("_") not in _FOREACH or len(lengths) != 1:
        return function(*args, **kwargs)
    rows = [[x[i] if isinstance(x, (list, tuple)) else x for x in args] for i in range(*lengths)]
    results = tuple(run(getattr(Tensor, name), tuple(row), kwargs) for row in rows)
    return args[0] if name.endswith("_") else results


def _copy(function: Any, args: Arguments, kwargs: Options) -> Any:
    result, master = function(*args, **kwargs), master_of(args[0])
    if master is None or result is args[0] or type(result) is not Tensor or not result.is_cpu:
        return result
    if result.dtype == args[0].dtype:
        give_master(result, master.read(), like=master)
    elif result.dtype in (torch.float32, torch.float64) and not result.requires_grad:
        result.copy_(master.read())
    return result


def _out_of_place(function: Any, args: Arguments, kwargs: Options) -> Any:
    options = {key: value for key, value in kwargs.items() if key != "out"}
    tensors = [x for x in (*args, *options.values()) if isinstance(x, Tensor)]
    shapes, out = {x.shape for x in tensors if x.dim()}, kwargs.get("out")
    # A forward pass broadcasts its parameters or needs their gradients, and sees their 16 bits.
    if len(shapes) > 1 or _is_recorded(tensors) or not any(map(master_of, tensors)):
        result = function(*args, **kwargs)
    elif out is not None and out.shape == max(shapes, default=()):
        return run(Tensor.copy_, (out, _out_of_place(function, args, options)), {})
    else:
        result = function(*args, **kwargs)
        if result.dtype in _NARROW and result.layout == torch.strided:
            # Check now: assigning the result to a plain tensor's .data or slice runs no handler.
            _refuse_stall(function, args, options, tensors)
            give_master(result, _call_in_fp32(function, args, options)).source = _trained_source(
                tensors
            )
        elif result.is_floating_point():
            result = _call_in_fp32(function, args, options).to(result.dtype)
    if out is not None:
        _write_through(out)
    elif len(tensors) == 1 or function.__name__ == "lerp":  # As an average weights a term.
        _warn_of_outdated(tensors)
    return result


def _in_place(name: str, function: Any, args: Arguments, kwargs: Options) -> Any:
    target, *others = tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    master = master_of(target)
    if name in ("add", "lerp"):
        _warn_of_outdated(others)
    if (
        not any(map(master_of, tensors))
        or not target.is_floating_point()
        or not all(x.is_cpu and x.layout == torch.strided and not x.is_complex() for x in tensors)
        or (name == "copy" and master is not None and master in map(master_of, others))
    ):
        return function(*args, **kwargs)
    if master is None:
        if target.dtype in _NARROW:
            _refuse_stall(function, args, kwargs, tensors)
        elif not _is_recorded(tensors):
            return _call_in_fp32(function, args, kwargs)
        return function(*args, **kwargs)
    with torch.no_grad():
        if name == "copy":
            value = _value_to_copy(master, others[0] if others else torch.as_tensor(args[1]))
        else:
            value = _call_in_fp32(function, args, kwargs)
    if _is_recorded(tensors):
        function(*args, **kwargs)  # For the graph, or for torch's error about a leaf.
    master.write(value, alias=target)
    return target


def _value_to_copy(master: Master, source: Tensor) -> Tensor:
    weight = master.parameter
    value = torch.empty_like(weight, dtype=torch.float32).copy_(in_fp32(source))
    if master_of(source) is None:
        # A source that mostly equals the 16-bit weights is an edit of them, such as a clamp.
        # The weights that it leaves alone keep their fp32 values.
        same = value == weight
        if 2 * (same & (value != 0)).count_nonzero() > value.count_nonzero():
            return torch.where(same, master.read(), value)
    return value


def _call_in_fp32(function: Any, args: Arguments, kwargs: Options) -> Any:
    return function(*map(in_fp32, args), **{key: in_fp32(x) for key, x in kwargs.items()})


def _is_recorded(tensors: list[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def _trained_source(tensors: list[Tensor]) -> Tensor | None:
    """The trained parameter that one of the tensors is, or was computed from."""
    for tensor in tensors:
        if (master := master_of(tensor)) is not None:
            if master.trained:
                return master.parameter
            if (source := vars(tensor)["_mp_link"].source) is not None:
                return source
    return None


def _refuse_stall(function: Any, args: Arguments, kwargs: Options, tensors: list[Tensor]) -> None:
    """Raises if this adds weights to a 16-bit average that has no master, to little effect."""
    name, source = function.__name__, _trained_source(tensors)
    target = next((x for x in tensors if x.dtype in _NARROW and not master_of(x)), None)
    if source is None or target is None or source.shape != target.shape:
        return
    if not name.rstrip("_").endswith(("add", "lerp", "sub")):
        return
    if source.grad is not None and not source.grad.is_sparse and source.grad.is_set_to(target):
        return  # Weight decay, added to the gradient by hand.
    with torch.no_grad():
        value, limit = target.float(), _SMALL_CHANGE
        if "add" in name and _is_aligned(value, source.float()):
            limit = _SMALL_ALIGNED_CHANGE  # An average after its `mul_(decay)`, or a running sum.
        elif len(args) == 2 and not kwargs and any(map(source.is_set_to, tensors)):
            return  # Such as a forward pass's `x += position_embedding`.
        if 0 < _call_in_fp32(function, args, kwargs).sub_(value).norm() < limit * value.norm():
            raise RuntimeError(
                f"an average of master weights would stall in this {target.dtype} tensor, which "
                "has no fp32 values: keep the average in float32, or start it from "
                "parameter.detach().clone() or a deepcopy after master_weights has been called"
            )


def _is_aligned(a: Tensor, b: Tensor) -> bool:
    is_long = a.numel() > _ALIGNED_BY_CHANCE
    return is_long and bool((a * b).sum() > _ALIGNED_COSINE * a.norm() * b.norm())


def _entry_of(tensor: Any) -> tuple[Link, Master] | None:
    """The link and the master of a tensor from ``state_dict()``."""
    link = link_of(tensor)
    master = None if link is None or link.version is None else link.master()
    return None if link is None or master is None or not master.is_live() else (link, master)


def _write_through(tensor: Any) -> None:
    """A write to a state dict's entry reaches the model, as in stock."""
    if (entry := _entry_of(tensor)) is None or _warn_of_outdated([tensor]):
        return
    link, master = entry
    if tensor.shape == master.parameter.shape:
        master.write(tensor.detach())
        link.version = version_of(master)


def _warn_of_outdated(tensors: list[Tensor]) -> bool:
    entries = filter(None, map(_entry_of, tensors))
    if outdated := any(link.version != version_of(master) for link, master in entries):
        warnings.warn(
            "this tensor comes from an earlier state_dict() of a model with master weights, and "
            "neither follows that model nor changes it any more: call state_dict() again, or "
            "clone() the tensor to keep it as a snapshot",
            stacklevel=2,
        )
    return outdated
