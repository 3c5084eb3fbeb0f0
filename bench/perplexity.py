"""Perplexity of quantized language models against fp32: ``python -m bench.perplexity``.

The models are downloaded from the Hugging Face Hub. The text is the language reference that
comes with Python, unless a file is given.
"""

import argparse
import copy
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import mixprec
from mixprec._tools.commands.markdown import print_header, print_row

MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
SETTINGS = [f"{p}:{a}" for p in ("int8", "fp8") for a in ("dynamic", "per_row", "static", "none")]
# The chapters that are mostly prose.
CHAPTERS = ["objects", "execmodel", "exceptions", "naming", "types", "customization"]
WINDOW = 512
CALIBRATION_WINDOWS = 2


def reference_text() -> str:
    paragraphs = (part for chapter in CHAPTERS for part in topics[chapter].split("\n\n"))
    # Chapters repeat one another, and a repeat is trivial to predict.
    return "\n\n".join(dict.fromkeys(" ".join(part.split()) for part in paragraphs))


@torch.inference_mode()
def perplexity(model: torch.nn.Module, windows: torch.Tensor) -> float:
    losses = [float(model(ids, labels=ids, use_cache=False).loss) for ids in windows.split(1)]
    return math.exp(sum(losses) / len(losses))


def quantized(model: torch.nn.Module, setting: str, samples: torch.Tensor) -> torch.nn.Module:
    precision, activations = setting.split(":")
    calibration = None
    if activations == "static":
        with mixprec.calibrate(model) as calibration:
            perplexity(model, samples)
    rounding = None if activations == "none" else activations
    return mixprec.quantize(copy.deepcopy(model), precision, rounding, calibration)


def measure(name: str, text: str, count: int, settings: list[str]) -> None:
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
    needed = (count + CALIBRATION_WINDOWS) * WINDOW
    if len(ids) < needed:
        raise SystemExit(f"the text has {len(ids)} tokens, but {needed} are needed")
    windows = torch.tensor(ids[:needed]).view(-1, WINDOW)
    scored, samples = windows[:count], windows[count:]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    stock = perplexity(model, scored)
    print_header(f"{name}, {scored.numel()} tokens", "Setting", "Perplexity", "Change")
    print_row("fp32", f"{stock:.2f}", "")
    for setting in settings:
        ours = perplexity(quantized(model, setting, samples), scored)
        print_row(setting, f"{ours:.2f}", f"{ours / stock - 1:+.2%}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.perplexity", description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=SETTINGS)
    parser.add_argument("--text", type=Path, help="a UTF-8 file of English prose")
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW} tokens each")
    arguments = parser.parse_args()
    if arguments.windows < 1:
        parser.error("--windows must be positive")
    text = arguments.text.read_text("utf-8-sig") if arguments.text else reference_text()
    for name in arguments.models:
        measure(name, text, arguments.windows, arguments.settings)


if __name__ == "__main__":
    main()
