"""A small training run that has every kind of state, and exact comparison of states."""

import copy
import random

import numpy as np
import torch
from torch import nn

import mixprec


def new_model(width=13):
    return nn.Sequential(nn.Linear(7, width), nn.Dropout(0.2), nn.GELU(), nn.Linear(width, 1))


def seed_all(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def draw():
    return torch.rand(()).item(), random.gauss(0, 1), np.random.randn()


def new_run(seed, mode="fp8", wrap=lambda model: model, width=13):
    seed_all(seed)
    model = new_model(width)
    if mode == "fp8":
        mixprec.convert(model, "fp8", recipe=mixprec.DelayedScaling(amax_history_len=4))
        model = wrap(model)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        dtype = torch.float16 if mode == "fp16" else torch.bfloat16
        mixprec.master_weights(model, optimizer, dtype, stochastic_rounding=mode == "stochastic")
        model = wrap(model)
    return {
        "model": model,
        "optimizer": optimizer,
        "scaler": mixprec.GradScaler(init_scale=8, growth_interval=2),
        "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5]),
        "shuffle": torch.Generator().manual_seed(seed),
    }


def train(run, steps):
    dtype = next(run["model"].parameters()).dtype
    for _ in range(steps):
        inputs = torch.randn(5, 7, generator=run["shuffle"]) + sum(draw())
        loss = run["model"](inputs.to(dtype)).float().square().mean()
        run["optimizer"].zero_grad()
        run["scaler"].scale(loss).backward()
        run["scaler"].minimize(run["optimizer"])
        run["scheduler"].step()


def state_of(run):
    """A copy, with whole tensors in place of DTensors."""
    states = {
        name: entry.get_state()
        if name == "shuffle"
        else getattr(entry, "module", entry).state_dict()
        for name, entry in run.items()
    }
    whole = torch.utils._pytree.tree_map(
        lambda leaf: leaf.full_tensor() if hasattr(leaf, "full_tensor") else leaf, states
    )
    return copy.deepcopy(whole)


def assert_same(ours, expected):
    assert type(ours) is type(expected)
    if isinstance(expected, dict):
        assert ours.keys() == expected.keys()
        for key in expected:
            assert_same(ours[key], expected[key])
    elif isinstance(expected, (list, tuple)):
        for pair in zip(ours, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(ours, expected, rtol=0, atol=0, equal_nan=True)
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(ours, expected, strict=True)
    else:
        assert ours == expected or repr(ours) == repr(expected)
