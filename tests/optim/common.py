"""A small training set-up. Spawned workers import it too."""

import pickle

import torch
from torch import nn

import mixprec


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(9, 33), nn.LayerNorm(33), nn.Tanh(), nn.Linear(33, 3))


def setup(kind=torch.optim.AdamW, seed=0, /, **options):
    model = mlp(seed)
    return mixprec.master_weights(model, kind(model.parameters(), lr=0.01), **options)


def loss_of(model, step=0):
    x = torch.randn(16, 9, generator=torch.Generator().manual_seed(step))
    narrow = {p.dtype for p in model.parameters()} - {torch.float32}
    with torch.autocast("cpu", narrow.pop() if narrow else torch.bfloat16):
        return (model(x).float() - x[:, :3]).square().mean()


def train(model, optimizer, steps):
    for step in steps:

        def closure(step=step):
            optimizer.zero_grad()
            loss = loss_of(model, step)
            loss.backward()
            return loss

        optimizer.step(closure)


def resume(path, kind, options, model_first, threads):
    torch.set_num_threads(threads)
    model, optimizer = setup(kind, 1, **options)
    saved = torch.load(path, weights_only=True)
    loads = [(model, saved["model"]), (optimizer, saved["optimizer"])]
    for target, state in loads if model_first else loads[::-1]:
        target.load_state_dict(state)
    carry_on(model, optimizer, path)


def unpickle(pickled, path, threads):
    torch.set_num_threads(threads)
    carry_on(*pickle.loads(pickled), path)


def carry_on(model, optimizer, path):
    train(model, optimizer, range(10, 20))
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
