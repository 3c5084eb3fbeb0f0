"""Train one small transformer language model in each precision, and compare the runs.

The text is the Python reference manual that comes with CPython. All runs start from the
same weights and take turns on the same batches, so a busy machine slows them alike.
"""

import argparse
import copy
import itertools
import multiprocessing
import os
import statistics
import time
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

import mixprec

CONTEXT = 64
HEAD_WIDTH = 64
VOCABULARY = 128  # One token for each ASCII character.
HELD_OUT_WINDOWS = 256
STOCK, OURS = ("fp32", "stock-bf16"), ("bf16", "fp8", "int8")
# Without bf16 hardware, stock bf16 would train for many minutes. It stops this far behind fp32.
PATIENCE_SECONDS = 10


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.projection = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(x).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
        attended = F.scaled_dot_product_attention(*heads.chunk(3, dim=1), is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class LanguageModel(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(torch.randn(CONTEXT, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, windows: Tensor) -> Tensor:
        """The loss of predicting each character of the windows from those before it."""
        x = self.blocks(self.tokens(windows[:, :-1]) + self.positions)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1), windows[:, 1:].flatten())


class Run:
    """One model with its optimizer, and the time that each step took."""

    def __init__(self, name: str, model: nn.Module, steps: int, learning_rate: float) -> None:
        self.model = copy.deepcopy(model)
        if name in OURS:  # The only line that uses mixprec. The training loop is plain PyTorch.
            mixprec.compile(mixprec.convert(self.model, name))
        self.autocast = torch.autocast("cpu", torch.bfloat16, enabled=name == "stock-bf16")
        self.optimizer = torch.optim.AdamW(self.model.parameters(), learning_rate, fused=True)
        # Warm up, then decay to zero so that the final loss does not depend on the last batches.
        self.schedule = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: min(10 * (step + 1) / steps, 1 - step / steps)
        )
        self.step_seconds: list[float] = []

    def step(self, windows: Tensor) -> float:
        start = time.perf_counter()
        with self.autocast:
            loss = self.model(windows)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.schedule.step()
        self.step_seconds.append(time.perf_counter() - start)
        return loss.item()


def load_windows() -> tuple[Tensor, Tensor]:
    """Windows of training text and of held-out text, which is every tenth paragraph."""
    # Topics quote each other, so repeated paragraphs would leak into the held-out text.
    text = "\n\n".join(topics.values())
    paragraphs = list(dict.fromkeys(" ".join(part.split()) for part in text.split("\n\n")))
    held_out = paragraphs[::10]
    del paragraphs[::10]

    def windows(parts: list[str], stride: int) -> Tensor:
        tokens = torch.tensor(list("\n".join(parts).encode("ascii", "ignore")))
        return tokens.unfold(0, CONTEXT + 1, stride)

    return windows(paragraphs, 1), windows(held_out, CONTEXT)[:HELD_OUT_WINDOWS]


@torch.no_grad()
def mean_loss(model: nn.Module, windows: Tensor) -> float:
    return sum(model(batch).item() * len(batch) for batch in windows.split(16)) / len(windows)


def peak_bytes(name: str, width: int, layers: int, batch: int) -> int:
    """The most that a step's tensors take, beyond the model and its optimizer's state."""
    run = Run(name, LanguageModel(width, layers), 2, 0.0)
    windows = torch.randint(VOCABULARY, (batch, CONTEXT + 1))
    run.step(windows[:2].clone())
    with torch.profiler.profile(profile_memory=True) as profile:
        run.step(windows)
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    return max(itertools.accumulate(event.self_cpu_memory_usage for event in events))


def measure_peaks(*sizes: int) -> dict[str, int]:
    os.environ["MIXPREC_REUSE_MB"] = "0"  # The profiler would not see memory that is used again.
    os.environ["KINETO_LOG_LEVEL"] = "6"  # Or it prints each start and stop.
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return {name: pool.apply(peak_bytes, (name, *sizes)) for name in (*STOCK, *OURS)}


def print_results(runs: dict[str, Run], held_out: Tensor, peaks: dict[str, int]) -> None:
    reference, steps = mean_loss(runs["fp32"].model, held_out), runs["fp32"].step_seconds
    row = "{:<10} {:>14} {:>8} {:>9} {:>9} {:>16}".format
    print()
    print(row("precision", "held-out loss", "vs fp32", "step, ms", "speed-up", "step's peak, MB"))
    for name, run in runs.items():
        losses = "stopped", "-"
        if len(run.step_seconds) == len(steps):
            loss = mean_loss(run.model, held_out)
            losses = f"{loss:.4f}", f"{loss / reference - 1:+.2%}"
        pairs = zip(steps, run.step_seconds, strict=False)
        milliseconds = f"{statistics.median(run.step_seconds) * 1e3:.1f}"
        speedup = f"{statistics.median(stock / ours for stock, ours in pairs):.2f}x"
        print(row(name, *losses, milliseconds, speedup, f"{peaks[name] / 1e6:.2f}"))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=160)
    parser.add_argument("--width", type=int, default=384, help=f"a multiple of {HEAD_WIDTH}")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--batch", type=int, default=16, help=f"windows of {CONTEXT} characters")
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    arguments = parser.parse_args()
    for name, value in vars(arguments).items():
        if not value > 0:
            parser.error(f"--{name.replace('_', '-')} must be positive, got {value}")
    if arguments.width % HEAD_WIDTH:
        parser.error(f"--width must be a multiple of {HEAD_WIDTH}, got {arguments.width}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    torch.manual_seed(0)
    training, held_out = load_windows()
    model = LanguageModel(arguments.width, arguments.layers)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    print(f"{parameters:,} parameters, {arguments.batch * CONTEXT:,} characters a step.")
    print(f"Held-out loss before training: {mean_loss(model, held_out):.4f}", flush=True)

    runs = {
        name: Run(name, model, arguments.steps, arguments.learning_rate) for name in (*STOCK, *OURS)
    }
    going = dict(runs)
    progress = trange(arguments.steps, unit="step")
    for _ in progress:
        batch = training[torch.randint(len(training), (arguments.batch,))]
        losses = {name: f"{run.step(batch):.3f}" for name, run in going.items()}
        progress.set_postfix(losses, refresh=False)
        fp32, bf16 = (sum(runs[name].step_seconds) for name in STOCK)
        if bf16 > fp32 + PATIENCE_SECONDS:
            going.pop("stock-bf16", None)
    print_results(runs, held_out, measure_peaks(arguments.width, arguments.layers, arguments.batch))


if __name__ == "__main__":
    main()
