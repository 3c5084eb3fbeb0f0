"""Dynamo's settings and errors, and what its graphs know of each value. It imports Dynamo."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.fx import Node

from mixprec._torch.lookup import private, private_or

_FEATURE = "mixprec.compile"
_patch_dynamo = private("torch._dynamo.config:patch", _FEATURE)
_patch_shapes = private("torch.fx.experimental._config:patch", _FEATURE)
_Tracer = private("torch._dynamo.symbolic_convert:InstructionTranslator", _FEATURE)

# For a function that torch.compile has taken: its graphs where one fits, and otherwise itself.
without_capturing = private("torch._dynamo:run", _FEATURE)

TooManyGraphs = private("torch._dynamo.exc:FailOnRecompileLimitHit", _FEATURE)
_DynamoError = private("torch._dynamo.exc:TorchDynamoException", _FEATURE)
MAX_GRAPHS = 32  # of one model
# Without it, as in torch 2.9, a side effect in a checkpoint ends the graph.
_SKIPS = "skip_fwd_side_effects_in_bwd_under_checkpoint"
_LATER_SETTINGS = (
    {} if private_or(f"torch._dynamo.config:{_SKIPS}", None) is None else {_SKIPS: True}
)


def is_capture_error(error: Exception) -> bool:
    """Dynamo has no class of its own for a guard that it has built wrongly, as on a proxy."""
    if type(error) is AssertionError:
        return str(error).startswith("Guard failed on the same frame")
    return isinstance(error, _DynamoError)


def _patched() -> contextlib.ExitStack:
    """Floats are constants, sizes that happen to be equal may part, and new hooks are noticed."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            _patch_dynamo(
                specialize_float=True,
                automatic_dynamic_shapes=False,  # It would carry over from other models.
                skip_nnmodule_hook_guards=False,
                recompile_limit=MAX_GRAPHS,
                optimize_ddp=False,  # Autograd runs the backward pass, and so feeds DDP's buckets.
                suppress_errors=True,  # It does not apply where one graph is asked for.
                use_lamba_guard_for_object_aliasing=False,  # The other kind runs no Python.
                **_LATER_SETTINGS,
            )
        )
        stack.enter_context(_patch_shapes(use_duck_shape=False))
        return stack.pop_all()


_lock = threading.RLock()
_users: set[object] = set()  # of settings that all threads share
_shared = contextlib.ExitStack()


@functools.cache
def _settings_are_shared() -> bool:
    """In older versions of torch, threads that patch them at once would leave them changed."""
    with _patch_dynamo(recompile_limit=-1), ThreadPoolExecutor(1) as other:
        return bool(other.submit(lambda: torch._dynamo.config.recompile_limit).result() == -1)


@contextlib.contextmanager
def capture_settings() -> Iterator[None]:
    with _lock:
        are_shared = _settings_are_shared()
    if not are_shared:
        with _patched():
            yield
        return
    user = object()
    try:
        with _lock:
            if not _users:
                _shared.enter_context(_patched())
            _users.add(user)
        yield
    finally:
        with _lock:
            _users.discard(user)
            if not _users:
                _shared.close()


def may_have_other_parameters(module: torch.nn.Module) -> bool:
    """Whether the code traced so far could have swapped them. The real ones still stand."""
    effects = _Tracer.current_tx().output.side_effects
    is_changed = module in effects and effects.is_modified(effects[module])
    return is_changed or module._parameters in effects


def fake_beside(example: Any, tensor: torch.Tensor) -> torch.Tensor:
    """An example for ``tensor``, of fixed sizes, that belongs to the same capture."""
    with example.fake_mode:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")


def example_of(node: Node) -> Any:
    """A fake tensor, a symbolic number or a container of those. None if it is not known."""
    return node.meta.get("example_value")


def set_example(node: Node, value: Any) -> None:
    node.meta["example_value"] = value


def expression_of(number: int | torch.SymInt) -> Any:
    """An int or a SymPy expression. Unlike a SymInt, comparing it adds no guard."""
    if isinstance(number, int):
        return number
    expression = number.node.expr
    return int(expression) if expression.is_Integer else expression
