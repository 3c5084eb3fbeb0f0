"""Train a small CNN on Fashion-MNIST in fp32, bf16 and fp8, and plot the loss curves.

Runs with the same seed start from the same weights and see the same batches.
"""

import argparse
import math
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import fashion_mnist_data as data
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import nn
from tqdm import tqdm

import mixprec

PRECISIONS = ("fp32", "bf16", "fp8")
BATCH = 128
PEAK_LEARNING_RATE = 4e-3
PLOTTED_POINTS = 60


class Run(NamedTuple):
    losses: list[float]
    seconds: float
    accuracy: float  # On the test set, in percent.


def build_model(precision: str) -> nn.Module:
    model = nn.Sequential(
        nn.Conv2d(1, 16, 5, stride=2, padding=2, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, 128),
        nn.ReLU(),
        nn.Linear(128, data.CLASSES),
    )
    # The only line that needs mixprec. The training loop is plain PyTorch.
    return model if precision == "fp32" else mixprec.convert(model, precision)


def train(model: nn.Module, split: data.Split, epochs: int, title: str) -> list[float]:
    images, labels = split
    steps = epochs * math.ceil(len(labels) / BATCH)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    # Decaying to almost zero makes the final accuracy steady from run to run.
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, PEAK_LEARNING_RATE, steps)
    batches = (rows for _ in range(epochs) for rows in torch.randperm(len(labels)).split(BATCH))
    losses = []
    for rows in (progress := tqdm(batches, title, steps, unit="step")):
        loss = F.cross_entropy(model(images[rows]), labels[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        progress.set_postfix(loss=f"{statistics.fmean(losses[-50:]):.3f}", refresh=False)
    return losses


@torch.no_grad()
def accuracy(model: nn.Module, split: data.Split) -> float:
    images, labels = split
    model.eval()
    predictions = torch.cat([model(batch).argmax(1) for batch in images.split(BATCH)])
    return 100 * int((predictions == labels).sum()) / len(labels)


def run(precision: str, seed: int, epochs: int, training: data.Split, test: data.Split) -> Run:
    torch.manual_seed(seed)
    model = build_model(precision)
    start = time.perf_counter()
    losses = train(model, training, epochs, f"{precision}, seed {seed}")
    return Run(losses, time.perf_counter() - start, accuracy(model, test))


def print_table(results: dict[str, list[Run]]) -> None:
    print("precision  mean test accuracy  seconds a run  each seed")
    for precision, runs in results.items():
        mean = statistics.fmean(run.accuracy for run in runs)
        seconds = statistics.fmean(run.seconds for run in runs)
        each = " ".join(f"{run.accuracy:.2f}%" for run in runs)
        print(f"{precision:9}  {mean:17.2f}%  {seconds:13.1f}  {each}")


def plot(results: dict[str, list[Run]], epochs: int, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    # The curves nearly coincide, so their line styles differ too.
    for (precision, runs), style in zip(results.items(), ("-", "--", ":"), strict=False):
        losses = torch.tensor([run.losses for run in runs]).mean(0)
        positions = torch.linspace(0, epochs, len(losses))
        x, y = (
            [float(part.mean()) for part in v.chunk(PLOTTED_POINTS)] for v in (positions, losses)
        )
        mean = statistics.fmean(run.accuracy for run in runs)
        axes.plot(x, y, style, label=f"{precision}: {mean:.2f}% test accuracy")
    axes.set(title="Fashion-MNIST", xlabel="epoch", ylabel="training loss", ylim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=150)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--data",
        type=Path,
        help="a folder with the four IDX files (default: Debian's, or download)",
    )
    add("--url", default=data.URL, help="where to download the files from")
    add("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    add("--seeds", nargs="+", type=int, default=[0], help="one run for each, such as 0 1 2")
    add("--epochs", type=int, default=2)
    add("--plot", type=Path, default=Path("fashion_mnist.png"), help="where to save the curves")
    options = parser.parse_args()
    if options.epochs < 1:
        parser.error("--epochs must be at least 1")
    if options.plot.suffix not in (".png", ".svg", ".pdf") or not options.plot.parent.is_dir():
        parser.error("--plot must name a .png, .svg or .pdf file in a folder that exists")
    try:
        training, test = data.load(options.data, options.url)
    except data.DataError as error:
        parser.exit(1, f"{error}\n")

    results = {
        precision: [run(precision, seed, options.epochs, training, test) for seed in options.seeds]
        for precision in options.precisions
    }
    print_table(results)
    plot(results, options.epochs, options.plot)
    print(f"Saved the loss curves as {options.plot}")


if __name__ == "__main__":
    main()
