"""Saves float models, inputs and their int8 results, for another system to repeat."""

import sys

import torch
from torch import nn

import mixprec

WORKS = {
    "one row": (lambda: nn.Linear(700, 300), (1, 700)),
    "a few rows": (lambda: nn.Linear(700, 300), (9, 700)),
    "many rows": (lambda: nn.Linear(1100, 200), (150, 1100)),
    "convolution": (lambda: nn.Conv2d(40, 48, 3, padding=1), (2, 40, 15, 17)),
    "depthwise": (lambda: nn.Conv2d(24, 24, 3, groups=24), (2, 24, 15, 17)),
}


def results(work, state, input):
    """By how the layer was made int8. Training also gives its gradients."""

    def layer():
        made = WORKS[work][0]()
        made.load_state_dict(state)
        return made

    found = {
        x: mixprec.quantize(layer(), "int8", x)(input).detach() for x in ("dynamic", "per_row")
    }
    if "row" in work:
        trained, input = mixprec.convert(layer(), "int8"), input.clone().requires_grad_()
        output = trained(input)
        output.backward(output.detach())
        found |= {"trained": output.detach(), "input": input.grad, "weight": trained.weight.grad}
    return found


if __name__ == "__main__":
    torch.manual_seed(0)
    given = {
        work: (make().state_dict(), torch.randn(shape)) for work, (make, shape) in WORKS.items()
    }
    saved = {}
    for backend in mixprec.backends():
        mixprec.set_backend(backend)
        saved[backend] = {work: results(work, *given[work]) for work in WORKS}
    torch.save({"given": given, "results": saved}, sys.argv[1])
