"""The amax history, which is all the state of delayed scaling.

It is a float32 tensor of shape [3, 1 + length], with a row each for the input, the weight and the
gradient. Column 0 holds the largest amax of the step in progress, and the others hold past steps,
newest first. A product reads only past steps. It writes only column 0, and only to raise it, so
the writes of one step may be repeated or reordered.
"""

import torch
from torch import Tensor

from mixprec import _C
from mixprec._core.numerics import FP8_DTYPES
from mixprec._core.recipes import MAX_HISTORY_LENGTH
from mixprec._ops.checks import check_tensor
from mixprec._ops.library import define_kernel
from mixprec._torch.tensors import is_lazy
from mixprec._torch.tracing import is_functionalizing, is_recorded, needs_dispatcher

ROWS = range(3)
# What the public operators take for delayed scaling.
DELAYED_ARGUMENTS = (
    '*, Tensor(a!) amax_history, int margin=0, str amax_compute_algo="max", str fp8_format="hybrid"'
)


def new_history(length: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.zeros(len(ROWS), 1 + length, dtype=torch.float32, device="cpu")


def length_of(history: Tensor) -> int:
    return history.shape[1] - 1


def roll_history(history: Tensor) -> None:
    """Ends a step. A row in which the step noted nothing stays as it is."""
    _C.roll_history(history)


def shape_fault(history: Tensor) -> str | None:
    is_matrix = history.dim() == 2 and history.shape[0] == len(ROWS)
    if is_matrix and 1 <= length_of(history) <= MAX_HISTORY_LENGTH:
        return None
    return f"expected shape [3, 1 + amax_history_len], got {list(history.shape)}"


def value_fault(history: Tensor) -> str | None:
    least, largest = map(float, history.detach().float().aminmax())
    is_valid = 0 <= least <= largest < torch.inf
    return None if is_valid else "amax values must be finite and not negative"


def check_history(history: Tensor) -> None:
    """For one that the user made. A tracer cannot read values, so it skips their check."""
    check_tensor("amax_history", history, (torch.float32,))
    fault = shape_fault(history)
    if history.requires_grad or not history.is_contiguous():
        fault = fault or "it is updated in place, so it must be contiguous and not require grad"
    if history.is_cpu and not needs_dispatcher():
        fault = fault or value_fault(history)
    if fault:
        raise ValueError(f"invalid amax_history: {fault}")


def adds_to_history() -> bool:
    """Whether a call with a history adds to it. A recorded graph decides that when it runs."""
    return torch.is_grad_enabled() and not is_recorded()


def note_amax(
    history: Tensor, input: Tensor | None, weight: Tensor | None, gradient: Tensor | None = None
) -> None:
    """Notes the amax of each tensor, as a product's kernel does, but without the product."""
    if input is not None and input.numel() == 0:
        return
    for row, tensor in zip(ROWS, (input, weight, gradient), strict=True):
        if tensor is not None and tensor.numel() > 0 and tensor.dtype not in FP8_DTYPES:
            # In the order of its memory, so that a transposed or channels-last one is not copied.
            order = sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)
            values = tensor.detach().permute(order).contiguous()
            _C.note_amax(history, row, values, torch.get_num_threads())


def _note_and_copy(history: Tensor, *tensors: Tensor | None) -> Tensor:
    note_amax(history, *tensors)
    return history.clone()


_TENSORS = "Tensor? input, Tensor? weight, Tensor? gradient"
_note = define_kernel(
    f"_note_amax(Tensor(a!) history, {_TENSORS}) -> ()", note_amax, lambda *_: None
)

# The same write, undeclared, for compilers. AOTAutograd turns a declared write into a new tensor
# that it copies over the whole history, so a backward pass would undo what other calls have noted
# since its forward pass. torch 2.13 does not get that far: its partitioner fails on such a graph,
# or else the saved history fails its version check. The product reads the copy that this returns,
# so no compiler pass can drop the write and keep the product.
_note_undeclared = define_kernel(
    f"_note_amax_undeclared(Tensor history, {_TENSORS}) -> Tensor",
    _note_and_copy,
    lambda history, *_: torch.empty_like(history),
    pt2_compliant=False,
)


def dispatch_note_amax(
    history: Tensor, input: Tensor | None, weight: Tensor | None, gradient: Tensor | None
) -> Tensor:
    """`note_amax` through the dispatcher. Returns the history that the product must read."""
    tensors = (input, weight, gradient)
    # The vmap behind `is_grads_batched` refuses every operator that declares a write.
    if is_functionalizing() or any(is_lazy(x) for x in tensors if x is not None):
        return _note_undeclared(history, *tensors)
    _note(history, *tensors)
    return history
