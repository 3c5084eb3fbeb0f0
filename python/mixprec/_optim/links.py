"""How a tensor finds its master: a parameter, an alias or copy of one, or a state dict's entry."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mixprec._optim.masters import Master, Storage, plain_data
from mixprec._torch.tensors import version


@dataclass(eq=False)
class Link:
    """A tensor's ``_mp_link``, which its aliases share."""

    master: Callable[[], Master | None]
    source: Tensor | None = None  # The trained parameter that the values were computed from.
    version: int | None = None  # The parameter's, when a state dict's entry last agreed with it.


def link_to(master: Master) -> Link:
    """A parameter's link. It is weak, since a cycle would delay freeing the model.

    The parameter or its ``.data`` may outlive the model and its master, and then finds the twin.
    """
    reference, twin = weakref.ref(master), master.weak_twin()
    return Link(lambda: reference() or twin)


def link_of(value: Any) -> Link | None:
    return vars(value).get("_mp_link") if isinstance(value, Tensor) else None


def master_of(value: Any) -> Master | None:
    """The master whose rounded values this tensor holds now."""
    master = None if (link := link_of(value)) is None else link.master()
    if master is None or not master.is_live():
        return None
    weight = master.parameter
    holds = weight is value or (weight.dtype == value.dtype and weight.is_set_to(value))
    return master if holds else None


def version_of(master: Master) -> int:
    return 0 if master.parameter.is_inference() else version(master.parameter)


def give_master(tensor: Tensor, value: Tensor, like: Master | None = None) -> Link:
    """Fills a new 16-bit tensor and keeps the fp32 value. It rounds as ``like`` does."""
    kind = Master if like is None else type(like)
    master = kind(plain_data(tensor), Storage(tensor.dtype, False, False))
    master.write(value)
    master.started = True
    vars(tensor)["_mp_link"] = link = Link(lambda: master)
    return link


def as_saved(tensor: Tensor) -> Tensor:
    """What to save: a copy's fp32 value, from which an average can resume, or else the tensor."""
    master = None if isinstance(tensor, torch.nn.Parameter) else master_of(tensor)
    return tensor if master is None else master.read()


def in_fp32(value: Any) -> Any:
    """A 16-bit tensor's fp32 value. Anything else stays as it is."""
    if not isinstance(value, Tensor) or value.dtype not in (torch.bfloat16, torch.float16):
        return value
    return value.float() if (master := master_of(value)) is None else master.read()
