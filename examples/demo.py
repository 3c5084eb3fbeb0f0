"""Train one small transformer language model in fp32, bf16 and fp8, and compare the runs.

The text is the Python reference manual that comes with CPython. All three runs start from the
same weights and take turns on the same batches, so a busy machine slows them alike.
"""

import argparse
import copy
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


def in_each_precision(model: nn.Module) -> dict[str, nn.Module]:
    """The only lines that use mixprec. The training loop is plain PyTorch."""
    return {
        "fp32": model,
        "bf16": mixprec.convert(copy.deepcopy(model), "bf16"),
        "fp8": mixprec.convert(copy.deepcopy(model), "fp8", recipe=mixprec.DelayedScaling()),
    }


class Run:
    """One model with its optimizer, and the time that each step took."""

    def __init__(self, model: nn.Module, steps: int, learning_rate: float) -> None:
        self.model = model
        self.optimizer = torch.optim.AdamW(model.parameters(), learning_rate, fused=True)
        # Warm up, then decay to zero so that the final loss does not depend on the last batches.
        self.schedule = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: min(10 * (step + 1) / steps, 1 - step / steps)
        )
        self.step_seconds: list[float] = []

    def step(self, windows: Tensor) -> float:
        start = time.perf_counter()
        self.optimizer.zero_grad()
        loss = self.model(windows)
        loss.backward()
        self.optimizer.step()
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


def saved_activation_bytes(model: nn.Module, windows: Tensor) -> int:
    """The memory that one forward pass keeps for backward, apart from the parameters."""
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(windows)
    for parameter in model.parameters():
        storages.pop(parameter.data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values())


def print_results(runs: dict[str, Run], held_out: Tensor, batch: Tensor) -> None:
    losses = {name: mean_loss(run.model, held_out) for name, run in runs.items()}
    row = "{:<9} {:>14} {:>8} {:>9} {:>9} {:>23}".format
    print()
    print(
        row(
            "precision", "held-out loss", "vs fp32", "step, ms", "speed-up", "saved for backward, B"
        )
    )
    for name, run in runs.items():
        pairs = zip(runs["fp32"].step_seconds, run.step_seconds, strict=True)
        cells = (
            f"{losses[name]:.4f}",
            f"{losses[name] / losses['fp32'] - 1:+.2%}",
            f"{statistics.median(run.step_seconds) * 1e3:.1f}",
            f"{statistics.median(stock / ours for stock, ours in pairs):.2f}x",
            f"{saved_activation_bytes(run.model, batch):,}",
        )
        print(row(name, *cells))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=160)
    parser.add_argument("--width", type=int, default=512, help=f"a multiple of {HEAD_WIDTH}")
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
        name: Run(variant, arguments.steps, arguments.learning_rate)
        for name, variant in in_each_precision(model).items()
    }
    progress = trange(arguments.steps, unit="step")
    for _ in progress:
        batch = training[torch.randint(len(training), (arguments.batch,))]
        losses = {name: f"{run.step(batch):.3f}" for name, run in runs.items()}
        progress.set_postfix(losses, refresh=False)
    print_results(runs, held_out, batch)


if __name__ == "__main__":
    main()
