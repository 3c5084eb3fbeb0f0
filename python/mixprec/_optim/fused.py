"""SGD, Adagrad, Adam and AdamW in one pass over bf16 weights, with torch's own state."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mixprec import _C
from mixprec._core.commits import Action, commit
from mixprec._optim.masters import Master, SplitMaster, allocate_like, is_dense

Options = dict[str, Any]


class Factors(NamedTuple):
    """The numbers of mp_update_args."""

    sign: float
    decay: float
    shrink: float
    rate: float
    epsilon: float = 0.0
    mean_keep: float = 0.0
    mean_gain: float = 0.0
    square_keep: float = 0.0
    square_gain: float = 0.0
    root_scale: float = 1.0
    nesterov: float = 0.0


class Job(NamedTuple):
    master: Master
    group: Options
    noise: int


class Rule(NamedTuple):
    code: int  # mp_update_rule
    # The state's keys for the mean, the square and the peak.
    buffers: Callable[[Options], tuple[str | None, str | None, str | None]]
    # For a step's number. SGD counts only to tell its first step from the others.
    factors: Callable[[Options, float], Factors]
    counts_steps: bool


def _common(group: Options) -> tuple[float, float, float]:
    return -1.0 if group["maximize"] else 1.0, float(group["weight_decay"]), float(group["lr"])


def _sgd(group: Options, step: float) -> Factors:
    sign, decay, rate = _common(group)
    keep = float(group["momentum"])
    gain = 1.0 if step == 1 else 1.0 - float(group["dampening"])
    nesterov = float(group["nesterov"])
    return Factors(sign, decay, 1.0, rate, mean_keep=keep, mean_gain=gain, nesterov=nesterov)


def _adagrad(group: Options, step: float) -> Factors:
    sign, decay, rate = _common(group)
    rate /= 1 + (step - 1) * float(group["lr_decay"])
    return Factors(sign, decay, 1.0, rate, float(group["eps"]))


def _adam(group: Options, step: float) -> Factors:
    sign, decay, rate = _common(group)
    beta1, beta2 = map(float, group["betas"])
    decoupled = group["decoupled_weight_decay"]
    return Factors(
        sign,
        decay=0.0 if decoupled else decay,
        shrink=1.0 - rate * decay if decoupled else 1.0,
        rate=rate / (1 - beta1**step),
        epsilon=float(group["eps"]),
        mean_gain=1 - beta1,
        square_keep=beta2,
        square_gain=1 - beta2,
        root_scale=1 / math.sqrt(1 - beta2**step),
    )


_ADAM = Rule(
    2, lambda g: ("exp_avg", "exp_avg_sq", "max_exp_avg_sq" if g["amsgrad"] else None), _adam, True
)
# By exact class, since a subclass may change the step.
RULES: dict[type, Rule] = {
    torch.optim.SGD: Rule(
        0, lambda g: ("momentum_buffer" if g["momentum"] else None, None, None), _sgd, False
    ),
    torch.optim.Adagrad: Rule(1, lambda g: (None, "sum", None), _adagrad, True),
    torch.optim.Adam: _ADAM,
    torch.optim.AdamW: _ADAM,
}


def obstacle(parameter: Tensor, gradient: Tensor | None) -> str | None:
    """Why the kernel cannot update this parameter now."""
    if parameter.dtype != torch.bfloat16:
        return "fused updates are for bf16"
    if gradient is not None and gradient.layout != torch.strided:
        return "its gradient is sparse"
    if not parameter.numel():
        return "it is empty"
    return None if parameter.is_contiguous() or is_dense(parameter) else "its memory is not dense"


def prepare(optimizer: torch.optim.Optimizer, rule: Rule, jobs: Sequence[Job]) -> Action:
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
        buffers = []
        for key in keys:
            buffer = state.get(key)
            if key and (buffer is None or not _fits(buffer, shape, strides)):
                buffer = _new_buffer(optimizer, key, buffer, weight)
                pending.append(partial(state.update, {key: buffer}))
            buffers.append(buffer)
        if gradient.stride() != strides or gradient.shape != shape:
            gradient = _laid_out_like(weight, gradient, "the gradient")
        updates.append((weight, low, gradient, *buffers, noise, factors))
    pending.insert(0, partial(_C.update, rule.code, updates, torch.get_num_threads()))
    if counters:
        pending.append(partial(torch._foreach_add_, counters, torch.ones(()), alpha=1))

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
