"""A small task that ranks share, and that one process can run whole."""

import torch
import torch.distributed as dist
from torch import nn

ROWS = 48


def classifier(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(33, 64), nn.GELU(), nn.LayerNorm(64), nn.Linear(64, 10))


def batch(step, rows=ROWS):
    """Labels are noisy, so the loss levels off well above zero."""
    teacher = torch.randn(33, 10, generator=torch.Generator().manual_seed(1000))
    generator = torch.Generator().manual_seed(step)
    inputs = torch.randn(rows, 33, generator=generator)
    return inputs, (inputs @ teacher + 3 * torch.randn(rows, 10, generator=generator)).argmax(1)


def own_part(tensors):
    return [tensor.chunk(dist.get_world_size())[dist.get_rank()] for tensor in tensors]


def loss_of(model, inputs, labels):
    return nn.functional.cross_entropy(model(inputs).float(), labels)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def train(model, optimizer, steps=range(50), alone=False):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, *(batch(step) if alone else own_part(batch(step)))).backward()
        optimizer.step()


def final_loss(model):
    with torch.no_grad():
        return loss_of(model, *batch(999, rows=1024)).item()


def state_of(model):
    state = getattr(model, "module", model).state_dict()
    return {
        k: v.full_tensor() if hasattr(v, "full_tensor") else v.clone() for k, v in state.items()
    }


def assert_identical(first, *others):
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0, equal_nan=True)


def message_of(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except (RuntimeError, TypeError, ValueError) as error:
        return str(error)
    return "no error"
