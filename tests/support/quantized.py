"""Small models and measures for the tests of quantized layers."""

import copy

import torch
from torch import nn

import mixprec

# Bounds on one layer's relative error for Gaussian data, by the precision.
TOLERANCE = {"int8": 0.025, "fp8": 0.06}


def quantized_copy(model, precision="int8", activations="dynamic", *inputs, **options):
    model = copy.deepcopy(model)
    if activations == "static":
        with mixprec.calibrate(model) as options["calibration"]:
            model(*inputs)
    return mixprec.quantize(model, precision, activations, **options)


def mlp():
    return nn.Sequential(nn.Linear(33, 48), nn.ReLU(), nn.Linear(48, 10))


def tied_model():
    """Every kind of stored weight. It takes token numbers under 50, in rows of five."""
    model = nn.Sequential(
        nn.Embedding(50, 32),
        nn.Conv1d(5, 5, 3, padding=1),
        nn.ReLU(),
        nn.Linear(32, 32),
        nn.Linear(32, 50, bias=False),
    )
    model[4].weight = model[0].weight
    return model


def tokens(rows=3):
    return torch.arange(5 * rows).view(rows, 5) * 7 % 50


def tiny_gpt2():
    import transformers

    config = transformers.GPT2Config(
        vocab_size=50,
        n_positions=16,
        n_embd=32,
        n_layer=1,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
    )
    return transformers.GPT2LMHeadModel(config).eval()


def snapshot(model):
    """Compares equal exactly if the classes and the bytes of the state are the same."""
    state = {
        key: (value.dtype, value.shape, value.flatten().view(torch.uint8).tolist())
        for key, value in model.state_dict().items()
    }
    return [type(module) for module in model.modules()], state
