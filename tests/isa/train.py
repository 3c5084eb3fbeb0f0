"""Trains a small network on each emulated backend.

Prints a line for each run: backend, precision, first loss, last loss, and the kernels used.
"""

import copy

import torch
from torch import nn

import mixprec


def train(model, inputs, targets):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    losses = []
    with mixprec._ops.recording() as products:
        for _ in range(30):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(inputs), targets)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return losses[0], losses[-1], *sorted({product.kernel for product in products})


def main():
    torch.manual_seed(0)
    inputs = torch.randn(150, 70)
    targets = (inputs @ torch.randn(70, 10)).argmax(1)
    model = nn.Sequential(nn.Linear(70, 90), nn.GELU(), nn.Linear(90, 10))
    print("stock fp32", *train(copy.deepcopy(model), inputs, targets))
    for backend in mixprec.backends():
        if backend.endswith("_emulated"):
            mixprec.set_backend(backend)
            for precision in ("bf16", "fp8"):
                converted = mixprec.convert(copy.deepcopy(model), precision)
                print(backend, precision, *train(converted, inputs, targets))


if __name__ == "__main__":
    main()
