"""Rolling the amax histories: after each optimizer step, or by hand."""

import functools
import weakref
from collections.abc import Iterable

import torch
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from mixprec._core.checks import check_model
from mixprec._core.commits import finish
from mixprec._ops.history import check_history, roll_history
from mixprec._torch.dynamo import disable
from mixprec._torch.fsdp import is_managed, is_shard
from mixprec.nn import _history

# Every converted layer, since a region may give any of them a history, even in compiled code.
_layers: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()


def update_scales(model: Module | torch.Tensor) -> None:
    """End a step of delayed scaling, in a loop that calls no ``torch.optim`` optimizer.

    In place of a model, it takes one amax history, as given to ``torch.ops.mp.fp8_linear``.
    """
    if isinstance(model, torch.Tensor):
        check_history(model)
        roll_history(model)
        return
    check_model(model)
    _roll([history for _, history in _histories(model.modules())])


def follow_optimizer_steps(layer: Module) -> None:
    _layers[id(layer)] = layer
    _install_step_hook()


@functools.cache
def _install_step_hook() -> None:
    register_optimizer_step_post_hook(disable(roll_histories_of))


def _histories(modules: Iterable[Module | None]) -> list[tuple[Module, torch.Tensor]]:
    return [
        (module, history)
        for module in modules
        if module is not None
        for history in _history.held_by(module).values()
    ]


def _roll(histories: list[torch.Tensor]) -> None:
    def roll() -> None:
        for history in histories:  # After an interrupt, rolling one again leaves it as it is.
            roll_history(history)

    finish(roll)


def roll_histories_of(optimizer: Optimizer, *_: object) -> None:
    # valuerefs() is a snapshot, so other threads may go on creating layers.
    histories = _histories(reference() for reference in _layers.valuerefs())
    if not histories:
        return
    stepped = {id(p) for group in optimizer.param_groups for p in group["params"]}
    due = []
    for layer, history in histories:
        parameters = list(layer.parameters())
        frozen = not any(p.requires_grad for p in parameters)
        # While fully_shard has gathered the parameters, the optimizer holds only their shards.
        gathered = is_managed(layer) and not any(map(is_shard, parameters))
        if frozen or gathered or any(id(p) in stepped for p in parameters):
            due.append(history)
    _roll(due)
