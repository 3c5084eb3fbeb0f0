"""A whole training step of a model, with its optimizer."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import peft
import torch
import transformers
from torch import Tensor, nn

from bench import harness, models
from bench.results import Row
from bench.tools import TOOLS

adamw = partial(torch.optim.AdamW, lr=1e-5, fused=True)
sgd = partial(torch.optim.SGD, lr=1e-3, momentum=0.9)


class Step(NamedTuple):
    model: nn.Module
    input: Tensor
    labels: Tensor
    optimizer: Callable[..., torch.optim.Optimizer]
    has_lora: bool = False


def _distilbert(tiny: bool) -> Step:
    tokens = models.DISTILBERT.tokens(8, 128, tiny)
    return Step(models.DISTILBERT.load(tiny), tokens, torch.arange(8) % 2, adamw)


def _gpt2(tiny: bool) -> Step:
    tokens = models.GPT2.tokens(4, 128, tiny)
    return Step(models.GPT2.load(tiny), tokens, tokens, adamw)


def _smollm2(has_lora: bool, tiny: bool) -> Step:
    tokens = models.SMOLLM2.tokens(2, 512, tiny)
    return Step(models.SMOLLM2.load(tiny), tokens, tokens, adamw, has_lora)


def _resnet50(layout: torch.memory_format, tiny: bool) -> Step:
    images = models.images(16, 224, tiny).to(memory_format=layout)
    model = models.RESNET50.load(tiny).to(memory_format=layout)
    return Step(model, images, torch.arange(len(images)) % 2, adamw)


def _resnet18(tiny: bool) -> Step:
    widths = [8] if tiny else [64, 128, 256, 512]
    sizes = {"depths": [2] * len(widths), "hidden_sizes": widths, "num_labels": 1000}
    config = transformers.ResNetConfig(layer_type="basic", **sizes)
    images = models.images(16, 224, tiny)
    model = transformers.ResNetForImageClassification(config)
    return Step(model, images, torch.arange(len(images)), sgd)


def _mlp(tiny: bool) -> Step:
    rows, width = (8, 32) if tiny else (512, 2048)
    hidden = [nn.Linear(784, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    model = nn.Sequential(*hidden, nn.Linear(width, 10))
    return Step(model, torch.randn(rows, 784), torch.randint(10, (rows,)), sgd)


def _small_cnn(tiny: bool) -> Step:
    features = [nn.Conv2d(1, 8, 3, 2), nn.ReLU(), nn.Conv2d(8, 64, 3, 2), nn.ReLU()]
    head = [nn.Dropout(), nn.Linear(256, 128), nn.Dropout(), nn.Linear(128, 10)]
    model = nn.Sequential(*features, nn.AvgPool2d(3, 2), nn.Flatten(), *head)
    images = models.images(64, 28, tiny, channels=1)
    return Step(model, images, torch.randint(10, (len(images),)), sgd)


STEPS = {
    "DistilBERT step, 8 x 128 tokens": _distilbert,
    "GPT-2 step, 4 x 128 tokens": _gpt2,
    "SmolLM2-135M step, 2 x 512 tokens": partial(_smollm2, False),
    "LoRA on SmolLM2-135M, 2 x 512 tokens": partial(_smollm2, True),
    "ResNet-50 step, batch 16": partial(_resnet50, torch.contiguous_format),
    "ResNet-50 step, batch 16, channels last": partial(_resnet50, torch.channels_last),
    "ResNet-18 step, batch 16": _resnet18,
    "MLP 784-2048-2048-10 step, batch 512": _mlp,
    "Small CNN step, batch 64": _small_cnn,
}


def add_options(parser: harness.Parser) -> None:
    peers = ["stock-fp32", "stock-autocast"]
    harness.add_sides(parser, TOOLS, ours=["bf16", "accelerate"], peers=peers)
    parser.set_defaults(budget=3.0)


def step(work: str, tiny: bool, name: str) -> harness.Side | None:
    tool, (model, input, labels, new_optimizer, has_lora) = TOOLS[name], STEPS[work](tiny)
    if tool.frozen and not has_lora:
        return None
    is_pretrained = isinstance(model, transformers.PreTrainedModel)
    if is_pretrained:
        model.config.use_cache = False  # As Trainer has it.
        # Or a classifier's first call sets it, and its second is captured again while timed.
        model.config.problem_type = "single_label_classification"
    model, (input,) = tool.load(model, input)
    if has_lora:
        config = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        model = peft.get_peft_model(model, config)
    optimizer = tool.optimizer(model.train(), new_optimizer)

    @tool.forward
    def loss() -> Tensor:
        if is_pretrained:
            return model(input, labels=labels).loss
        return nn.functional.cross_entropy(model(input), labels)

    def call() -> None:
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    return tool.side(call, training=True)


def measure(options: harness.Options) -> Iterator[Row]:
    for work in STEPS:
        yield from harness.compare(options, partial(step, work, options.tiny), work)
