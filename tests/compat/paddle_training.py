"""Trains a perceptron twice on the example plug-in, through Paddle's calls."""

import torch
import torch.nn.functional as F
from fashion_mnist_data import DEBIAN_FOLDER, load
from torch import nn

import mixprec
from mixprec._ops import recording
from mixprec.compat import paddle

BATCH = 1024


def prepare(split):
    images, labels = split
    return (F.interpolate(images, size=32, mode="bilinear") - 0.286) / 0.353, labels


def perceptron():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(1024, 10), nn.ReLU(), nn.Linear(10, 10))
    return model, torch.optim.Adam(model.parameters(), lr=0.003)


def run(model, step, training, test):
    """One epoch. Returns the accuracies, and the kernels of ours that training used."""
    images, labels = training
    with recording() as products:
        for rows in torch.randperm(len(labels)).split(BATCH)[:-1]:
            model.zero_grad()
            step(images[rows], labels[rows])
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        hits = model.eval()(test[0]).topk(5).indices == test[1].unsqueeze(1)
    return {
        "top1": hits[:, 0].float().mean().item(),
        "top5": hits.any(1).float().mean().item(),
        "kernels": sorted({product.kernel for product in products}),
    }


class Traced(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        if self.training and not torch.compiler.is_compiling():
            raise AssertionError("training ran in eager mode")
        return self.inner(x)


def compiled(*data):
    inner, optimizer = perceptron()
    model = Traced(mixprec.convert(inner, "bf16"))
    paddle.jit.to_static(model, build_strategy=paddle.static.BuildStrategy(), full_graph=True)

    def step(images, labels):
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()

    return run(model, step, *data)


def under_o1(black_list, *data):
    model, optimizer = paddle.amp.decorate(*perceptron(), level="O1")
    scaler = paddle.amp.GradScaler(init_loss_scaling=1024)

    def step(images, labels):
        with paddle.amp.auto_cast(custom_black_list=black_list, level="O1"):
            loss = F.cross_entropy(model(images), labels)
        scaled = scaler.scale(loss)
        scaled.backward()
        scaler.minimize(optimizer, scaled)

    return run(model, step, *data)


def main():
    paddle.set_device("plain_c")
    data = [prepare(split) for split in load(DEBIAN_FOLDER)]
    black_list = {"flatten_contiguous_range", "greater_than"}
    return {
        "compiled": compiled(*data),
        "fp16": under_o1(black_list, *data),
        "products in fp32": under_o1(black_list | {"matmul_v2"}, *data),
    }
