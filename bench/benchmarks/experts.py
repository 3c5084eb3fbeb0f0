"""A mixture of experts with random weights: inference, a training step, and its bytes."""

from collections.abc import Iterator
from functools import partial

import torch
import transformers
from torch import nn

from bench import harness
from bench.results import Row
from bench.tools import TOOLS

WORK = "Mixture of 32 experts"
VOCABULARY = 8192


def add_options(parser: harness.Parser) -> None:
    harness.add_sides(parser, TOOLS, ours=["int8", "bf16"], peers=["stock-fp32", "stock-bf16"])
    parser.set_defaults(budget=3.0)


def _mixture(tiny: bool) -> nn.Module:
    """Four blocks of Qwen3-MoE with 230 million parameters, of whose experts a token uses four."""
    torch.manual_seed(0)
    width = 64 if tiny else 1024
    config = transformers.Qwen3MoeConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        moe_intermediate_size=width // 2,
        num_hidden_layers=1 if tiny else 4,
        num_attention_heads=width // 64,
        num_key_value_heads=max(1, width // 256),
        num_experts=32,
        num_experts_per_tok=4,
        use_cache=False,
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def _side(length: int, trains: bool, tiny: bool, name: str) -> harness.Side | None:
    tool = TOOLS[name]
    if tool.frozen if trains else not (tool.frozen or name.startswith("stock")):
        return None
    model, (ids,) = tool.load(_mixture(tiny), torch.randint(VOCABULARY, (1, length)))
    if not trains:
        return tool.side(tool.forward(lambda: model(ids, logits_to_keep=1)))
    optimizer = tool.optimizer(model.train(), partial(torch.optim.AdamW, lr=1e-5, fused=True))

    def step() -> None:
        tool.forward(model)(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return tool.side(step, training=True)


def _bytes(model: nn.Module) -> int:
    return sum(x.nbytes for x in model.state_dict().values())


def measure(options: harness.Options) -> Iterator[Row]:
    for shape, length in ("1 token", 1), ("256 tokens", 256), ("a step on 1024 tokens", 1024):
        build = partial(
            _side, min(length, 8) if options.tiny else length, length > 256, options.tiny
        )
        yield from harness.compare(options, build, WORK, shape)
    if harness.wanted(options, work := f"{WORK}, size"):
        for name in filter(lambda name: TOOLS[name].frozen, options.ours):
            model = _mixture(options.tiny)
            whole, own = _bytes(model), _bytes(TOOLS[name].load(model)[0])
            yield Row(work, ours=name, values={"Share of fp32's bytes": round(own / whole, 3)})
