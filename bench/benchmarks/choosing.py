"""Whether `mixprec.compare` finds the speed-ups that paired timing finds, and how long it takes."""

import copy
import time
from collections.abc import Iterator
from functools import partial

import torch

import mixprec
from bench import harness, models
from bench.results import Row
from mixprec._tools import timing
from mixprec._tools.compare import trials


def _encoder(tiny: bool):
    source = models.ENCODERS["MiniLM-L6"]
    inputs = source.padded(16, 128, tiny)
    return source.load(tiny), lambda model: model(*inputs)[0]


def _generator(tiny: bool):
    prompt, count = models.SMOLLM2.tokens(1, 16, tiny), 2 if tiny else 32
    settings = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
    return models.SMOLLM2.load(tiny), lambda model: model.generate(prompt, **settings)


def _classifier(tiny: bool):
    images = models.images(4, 224, tiny)
    return models.RESNET50.load(tiny), lambda model: model(images.to(model.dtype)).logits


WORKS = {
    "MiniLM-L6, padded 16 x 128": _encoder,
    "SmolLM2-135M, generating 32 tokens": _generator,
    "ResNet-50, 4 images": _classifier,
}


def add_options(parser: harness.Parser) -> None:
    parser.set_defaults(budget=30.0, threads=[torch.get_num_threads()])


def measure(options: harness.Options) -> Iterator[Row]:
    for work, build in WORKS.items():
        if not harness.wanted(options, work):
            continue
        model, run = build(options.tiny)
        if options.tiny:
            trials.BUDGET_SECONDS = 0
        start = time.perf_counter()
        result = mixprec.compare(model, run)
        seconds = time.perf_counter() - start
        found = [x for x in list(result)[1:] if x.problem is None]
        networks = [model, *(x.apply(copy.deepcopy(model)) for x in found)]
        stock, *sides = (timing.Side(partial(run, x), torch.no_grad) for x in networks)
        paired = {
            x.name: y.speedup
            for x, (y,) in zip(found, timing.alternate(sides, [stock], options.budget), strict=True)
        }
        best = result.best
        values = {
            "compare, s": round(seconds),
            "Its best": best.name,
            "Its speed-up": round(best.speedup, 2),
            "Paired": round(paired.get(best.name, 1.0), 2),
            "Candidates": len(found),
            "Largest difference, %": round(
                100 * max(abs(x.speedup / paired[x.name] - 1) for x in found)
            ),
        }
        yield Row(work, values=values)
