"""Finds the entry of a scale table that belongs to a call.

An operator sees tensors only. The Python stack tells which model is running and when its next
forward pass begins, and the weight tells the layer's name, in TorchScript too.
"""

import threading

import torch
from torch import Tensor, nn

from mixprec._ops.checks import PLAIN_TYPES
from mixprec._torch.call_stack import ForwardPass, outermost_forward_pass
from mixprec._torch.modules import path_without_compile
from mixprec.compat.ipex._folding import class_name
from mixprec.compat.ipex._toggles.table import ScaleEntry, ScaleTable

_RECURRENT_WEIGHTS = ("weight_ih", "weight_hh", "weight_hr")


class _Run:
    """One use of each entry: a model's forward pass, or those of its parts called in turn.

    ``first`` identifies the part that began it, whose next call begins the next run.
    """

    def __init__(self, table: ScaleTable, first: int, recording: bool) -> None:
        self.table, self.first, self.recording = table, first, recording
        self.unused = list(table.entries)
        self.calls = 0
        self.goes_by_order = not table.has_names()
        self.latest: ForwardPass | None = None
        # The layers that hold each weight of the latest model, by the weight's address.
        self.names: dict[int, list[str]] = {}
        self.recurrent: set[int] = set()


class _Thread(threading.local):
    run: _Run | None = None


_thread = _Thread()


def _modules_by_name(model: nn.Module) -> dict[str, nn.Module]:
    modules = model.named_modules(remove_duplicate=False)
    return {path_without_compile(name): module for name, module in modules}


def _note_weights(run: _Run, model: nn.Module | None) -> None:
    run.names, run.recurrent = {}, set()
    if model is None:
        return
    modules = _modules_by_name(model)
    for path, weight in model.named_parameters(remove_duplicate=False):
        layer, _, attribute = path_without_compile(path).rpartition(".")
        if type(weight) not in PLAIN_TYPES or weight.layout != torch.strided:
            continue
        # A head that is tied to an embedding must go by its own name.
        if attribute == "weight" and "Embedding" not in class_name(modules[layer]):
            run.names.setdefault(weight.data_ptr(), []).append(layer)
        elif attribute.startswith(_RECURRENT_WEIGHTS):
            run.recurrent.add(weight.data_ptr())


def _check_layers(table: ScaleTable, model: nn.Module) -> None:
    if next(model.parameters(), None) is None:  # A frozen TorchScript module has no layers left.
        return
    known = {None, *_modules_by_name(model)}
    for entry in table.entries:
        if entry.layer not in known:
            raise ValueError(
                f"{table.source}: {entry} is unused: {type(model).__name__} has no such layer"
            )


def forget_run() -> None:
    _thread.run = None


def end_run() -> None:
    """Unused entries are an error, unless names show that they belong to another branch."""
    run, _thread.run = _thread.run, None
    if run is not None and not run.recording and run.unused and run.goes_by_order:
        raise ValueError(
            f"{run.table.source}: {run.unused[0]} is unused: there are scales for"
            f" {len(run.table.entries)} calls of Linear and convolution, and the model made"
            f" {run.calls}"
        )


def _run_for(table: ScaleTable, weight: Tensor, recording: bool) -> _Run:
    call, run = outermost_forward_pass(), _thread.run
    model = None if call is None else call.model
    if run is not None and (run.table is not table or run.recording != recording):
        run = None
    if run is not None and run.latest is not None:
        if call is not None and call.frame is run.latest.frame:
            return run
        if run.latest.has_raised():
            run = None
    caller = weight.data_ptr() if model is None else id(model)
    if run is not None:
        # A TorchScript function or method shows no model, and runs on until the entries end.
        is_whole = table.has_names() and (call is not None or run.latest is not None)
        if caller == run.first or (not recording and (is_whole or not run.unused)):
            end_run()
            run = None
        elif recording:
            table.forget_names()  # They would be relative to different parts.
    if run is None:
        if model is not None:
            _check_layers(table, model)
        run = _thread.run = _Run(table, caller, recording)
    run.latest = call
    _note_weights(run, model)
    return run


def entry_for(table: ScaleTable, kind: str, weight: Tensor, recording: bool) -> ScaleEntry | None:
    """The next entry with the layer's name, or else in order. Recording adds a missing one.

    A recurrent layer has none, since the number of its calls depends on the input.
    """
    run = _run_for(table, weight, recording)
    if weight.data_ptr() in run.recurrent:
        return None
    names = run.names.get(weight.data_ptr(), [])
    run.calls += 1
    entry = next((e for e in run.unused if (e.layer in names if names else e.layer is None)), None)
    if entry is None and table.is_in_order:
        entry = next((e for e in run.unused if e.layer is None or not names), None)
        run.goes_by_order = True
    if entry is None and recording:
        return table.add(kind, weight, names)
    if entry is None or not entry.fits(kind, weight):
        _thread.run = None
        call = f"call {run.calls}, a {kind} with a weight of shape {tuple(weight.shape)}"
        call += f" in layer {names[0]!r}" if names else ""
        fault = "there is no scale for" if entry is None else f"{entry} does not match"
        raise ValueError(f"{table.source}: {fault} {call}")
    run.unused.remove(entry)
    entry.met = names
    return entry
