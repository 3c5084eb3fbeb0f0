"""SGD, Adagrad, Adam and AdamW in one pass over bf16 weights, with torch's own state."""

import math
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from operator import setitem
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mixprec import _C
from mixprec._core.commits import Action, commit
from mixprec._optim import moments
from mixprec._optim.masters import Master, SplitMaster, allocate_like, is_dense
from mixprec._torch.optim import add_to_each

Options = dict[str, Any]

# For each job of an optimizer's last step.
_checked: weakref.WeakKeyDictionary[Any, list[_C.CheckedUpdate]] = weakref.WeakKeyDictionary()


class Factors(NamedTuple):
    """The numbers of ``mp_update_args``, in the order in which the extension reads them."""

    sign: float  # -1 to maximize
    weight_decay: float  # Times the weight, it is added to the gradient.
    decoupled_decay: float  # The weight is multiplied by it.
    lr: float  # With Adam's first bias correction, or Adagrad's decay.
    eps: float = 0.0
    momentum: float = 0.0  # SGD's
    one_minus_beta1: float = 0.0  # For SGD, 1 - dampening.
    beta2: float = 0.0
    one_minus_beta2: float = 0.0
    rsqrt_bias_correction2: float = 1.0
    nesterov: float = 0.0


class Job(NamedTuple):
    """One parameter's part in a step."""

    master: Master
    group: Options
    noise: int  # The seed of its stochastic rounding, of weights or of moments.


class Rule(NamedTuple):
    """How the kernel stands in for one optimizer."""

    code: int  # mp_update_rule
    # The state's keys for the first moment, the second moment and its maximum, where it has them.
    buffers: Callable[[Options], tuple[str | None, str | None, str | None]]
    # From a group and the step's number. For SGD, that is 1 in the first step and then 2.
    factors: Callable[[Options, float], Factors]
    counts_steps: bool


_SGD_CODE, _ADAGRAD_CODE, _ADAM_CODE = range(3)


def _common(group: Options) -> tuple[float, float, float]:
    return -1.0 if group["maximize"] else 1.0, float(group["weight_decay"]), float(group["lr"])


def _sgd(group: Options, step: float) -> Factors:
    sign, weight_decay, lr = _common(group)
    return Factors(
        sign,
        weight_decay,
        decoupled_decay=1.0,
        lr=lr,
        momentum=float(group["momentum"]),
        one_minus_beta1=1.0 if step == 1 else 1.0 - float(group["dampening"]),
        nesterov=float(group["nesterov"]),
    )


def _adagrad(group: Options, step: float) -> Factors:
    sign, weight_decay, lr = _common(group)
    lr /= 1 + (step - 1) * float(group["lr_decay"])
    return Factors(sign, weight_decay, decoupled_decay=1.0, lr=lr, eps=float(group["eps"]))


def _adam(group: Options, step: float) -> Factors:
    sign, weight_decay, lr = _common(group)
    beta1, beta2 = map(float, group["betas"])
    decoupled = group["decoupled_weight_decay"]
    return Factors(
        sign,
        weight_decay=0.0 if decoupled else weight_decay,
        decoupled_decay=1.0 - lr * weight_decay if decoupled else 1.0,
        lr=lr / (1 - beta1**step),
        eps=float(group["eps"]),
        one_minus_beta1=1 - beta1,
        beta2=beta2,
        one_minus_beta2=1 - beta2,
        rsqrt_bias_correction2=1 / math.sqrt(1 - beta2**step),
    )


_ADAM = Rule(
    _ADAM_CODE,
    lambda g: ("exp_avg", "exp_avg_sq", "max_exp_avg_sq" if g["amsgrad"] else None),
    _adam,
    True,
)
# By exact class, since a subclass may change the step.
RULES: dict[type, Rule] = {
    torch.optim.SGD: Rule(
        _SGD_CODE, lambda g: ("momentum_buffer" if g["momentum"] else None, None, None), _sgd, False
    ),
    torch.optim.Adagrad: Rule(_ADAGRAD_CODE, lambda g: (None, "sum", None), _adagrad, True),
    torch.optim.Adam: _ADAM,
    torch.optim.AdamW: _ADAM,
}


def why_not(parameter: Tensor, gradient: Tensor | None) -> str | None:
    """Why the kernel cannot update this parameter now, or None if it can."""
    if parameter.dtype != torch.bfloat16:
        return "fused updates are for bf16"
    if gradient is not None and gradient.layout != torch.strided:
        return "its gradient is sparse"
    if not parameter.numel():
        return "it is empty"
    return None if parameter.is_contiguous() or is_dense(parameter) else "its memory is not dense"


def prepare(
    optimizer: torch.optim.Optimizer, rule: Rule, jobs: Sequence[Job], state_bits: int
) -> Action:
    """Changes nothing. The result takes the step, once however often it is called."""
    updates: list[Any] = []
    counters = []
    pending: list[Action] = []
    known_factors: dict[tuple[int, float], Factors] = {}
    known_keys = {id(group): rule.buffers(group) for group in optimizer.param_groups}
    split: list[SplitMaster] = []
    for master, group, noise in jobs:
        weight = master.parameter
        keys = known_keys[id(group)]
        state: Any = optimizer.state[weight] if any(keys) else {}
        codes = moments.codes_in(state)
        wants_codes = state_bits == 8 and moments.suits_codes(weight)
        if bool(codes) != wants_codes or (codes and not state.keys().isdisjoint(moments.KEYS)):
            state = moments.decoded(state, weight)
            state = moments.encoded(state, weight) if wants_codes else state
            pending.append(partial(setitem, optimizer.state, weight, state))
            codes = moments.codes_in(state)
        if rule.counts_steps:
            if (counter := state.get("step")) is None:
                counter = torch.zeros((), dtype=torch.float32)
                pending.append(partial(state.update, step=counter))
            counters.append(counter)
            number = counter.item() + 1
        else:
            number = 1 if state.get("momentum_buffer") is None else 2
        if (factors := known_factors.get((id(group), number))) is None:
            factors = known_factors[id(group), number] = rule.factors(group, number)
        gradient: Any = weight.grad
        low = None
        if isinstance(master, SplitMaster):
            low, weight = master.low_bits(), master.plain
            split.append(master)
        shape, strides = weight.shape, weight.stride()
        buffers: list[Any] = codes
        for key in keys[len(codes) :]:
            buffer = state.get(key)
            if key and (buffer is None or not _fits(buffer, shape, strides)):
                buffer = _new_buffer(optimizer, key, buffer, weight)
                pending.append(partial(state.update, {key: buffer}))
            buffers.append(buffer)
        if gradient.stride() != strides or gradient.shape != shape:
            gradient = _laid_out_like(weight, gradient, "the gradient")
        updates.append((weight, low, gradient, *buffers, noise, factors))
    checked = _checked.setdefault(optimizer, [])
    checked[len(jobs) :] = (_C.CheckedUpdate() for _ in range(len(checked), len(jobs)))
    pending.insert(0, partial(_C.update, rule.code, updates, torch.get_num_threads(), checked))
    if counters:
        pending.append(partial(add_to_each, counters, torch.ones(()), alpha=1))

    def step() -> None:
        commit(pending.clear, *pending)
        torch.autograd.graph.increment_version([job.master.parameter for job in jobs])
        for master in split:
            master.note_weights()

    return step


def _fits(tensor: Any, shape: torch.Size, strides: tuple[int, ...]) -> bool:
    return tensor.shape == shape and not tensor.is_sparse and tensor.stride() == strides


def _new_buffer(optimizer: torch.optim.Optimizer, key: str, old: Any, weight: Tensor) -> Tensor:
    if old is not None:
        return _laid_out_like(weight, old, key)
    start = optimizer.defaults["initial_accumulator_value"] if key == "sum" else 0.0
    return allocate_like(weight, torch.float32).fill_(start)


def _laid_out_like(weight: Tensor, tensor: Any, name: str) -> Tensor:
    if tensor.shape != weight.shape:
        raise RuntimeError(
            f"{name} has shape {list(tensor.shape)}, but its parameter has {list(weight.shape)}"
        )
    # SGD's momentum is sparse after a sparse gradient.
    return torch.empty_like(weight, dtype=tensor.dtype).copy_(tensor.detach().to_dense())
