"""What the process tests run in a child."""

import torch

import mixprec
from layers.common import batch, mlp, train


def training_setup(seed):
    model = mixprec.convert(mlp(seed), "fp8", mixprec.DelayedScaling(amax_history_len=4))
    return model, torch.optim.Adam(model.parameters(), lr=0.01)


def resume(path, threads):
    torch.set_num_threads(threads)
    model, optimizer = training_setup(seed=99)
    saved = torch.load(path, weights_only=True)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    train(model, optimizer, range(10, 20))
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)


def call(model):
    return model(batch()).tolist()
