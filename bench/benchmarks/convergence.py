"""Fine-tunes SmolLM2 in each precision, and compares held-out losses with fp32's."""

import functools
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from matplotlib.figure import Figure
from torch import Tensor, nn

from bench import harness, models
from bench.results import Row
from bench.tools import TOOLS, TRAINABLE

LEARNING_RATE = 5e-5
POINTS = 6  # at which the held-out loss is taken, after the first
HELD_OUT = 1024  # tokens


def add_options(parser: harness.Parser) -> None:
    ours = [
        "bf16-compiled",
        "int8-training-compiled",
        "int8-training-8-bit-state",
        "bf16-8-bit-state",
    ]
    harness.add_sides(parser, TRAINABLE, ours=ours)
    add = parser.add_argument
    add("--steps", type=harness.positive, default=300)
    add("--tokens", type=harness.positive, default=256, help="in each step")
    add("--seeds", type=harness.positive, default=3, help="for fp32; ours have the first")
    add("--plot", type=Path, help="a file for the curves")
    parser.set_defaults(threads=[torch.get_num_threads()])


def _texts(tiny: bool) -> tuple[Tensor, Tensor]:
    """Python's language reference, of which every 40th paragraph is held out."""
    if tiny:
        return torch.randint(models.TINY_VOCABULARY, (2, HELD_OUT)).unbind()
    parts = (" ".join(x.split()) for chapter in topics.values() for x in chapter.split("\n\n"))
    training = list(dict.fromkeys(parts))  # Chapters repeat one another.
    held_out = training[::40]
    del training[::40]
    tokenizer = transformers.AutoTokenizer.from_pretrained(models.SMOLLM2.hub_name)
    ids = (tokenizer("\n\n".join(x), verbose=False).input_ids for x in (training, held_out))
    return torch.tensor(next(ids)), torch.tensor(next(ids)[:HELD_OUT])


@torch.no_grad()
def _held_out_loss(judge: nn.Module, trained: nn.Module, tokens: Tensor) -> float:
    """Of the trained weights in fp32, so that only training differs."""
    judge.load_state_dict(trained.state_dict())
    return float(judge(tokens.view(8, -1), labels=tokens.view(8, -1), use_cache=False).loss)


def _curve(options: harness.Options, name: str, seed: int) -> dict[int, float]:
    torch.manual_seed(0)
    training, held_out = _texts(options.tiny)
    tool, steps = TOOLS[name], 2 if options.tiny else options.steps
    judge, (model, _) = (
        models.SMOLLM2.load(options.tiny),
        tool.load(models.SMOLLM2.load(options.tiny)),
    )
    optimizer = tool.optimizer(
        model.train(), functools.partial(torch.optim.AdamW, lr=LEARNING_RATE, fused=True)
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(10 * (step + 1) / steps, 1 - step / steps)
    )
    windows = training.unfold(0, options.tokens, options.tokens)
    order = torch.randperm(len(windows), generator=torch.Generator().manual_seed(seed))
    curve = {0: _held_out_loss(judge, model, held_out)}
    for step in range(1, steps + 1):
        batch = windows[order[step % len(order)]][None]
        with tool.around():
            tool.forward(model)(batch, labels=batch, use_cache=False).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step * POINTS % steps < POINTS:
            curve[step] = _held_out_loss(judge, model, held_out)
    return curve


def _plot(curves: dict[str, dict[int, float]], path: Path) -> None:
    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    for label, curve in curves.items():
        style = {"color": "grey", "linestyle": "--"} if label.startswith("stock") else {}
        axes.plot(list(curve), list(curve.values()), label=label, linewidth=1, **style)
    axes.set(xlabel="step", ylabel="held-out loss")
    axes.legend()
    figure.savefig(path)


def measure(options: harness.Options) -> Iterator[Row]:
    runs = [("stock-fp32", 0), *((name, 0) for name in options.ours)]
    runs += [("stock-fp32", seed) for seed in range(1, options.seeds)]
    curves, losses = {}, []
    for name, seed in runs:
        curves[f"{name}, seed {seed}"] = curve = _curve(options, name, seed)
        losses.append(curve[max(curve)])
        values = {
            "Held-out loss before": round(curve[0], 4),
            "After": round(losses[-1], 4),
            "Against fp32's first seed, %": round(100 * (losses[-1] / losses[0] - 1), 2),
        }
        yield Row(f"SmolLM2-135M, seed {seed}", ours=name, values=values)
        if options.plot:
            _plot(curves, options.plot)
