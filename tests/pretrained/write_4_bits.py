"""Writes tests/data/auto_round. It needs auto-round, and the tokenizer of SmolLM2."""

import shutil
import tempfile
from pathlib import Path

import auto_round
import torch
import transformers

from pretrained.checkpoints import llama

FOLDER = Path(__file__).parents[1] / "data/auto_round"


def keep(folder, name):
    (FOLDER / name).mkdir(parents=True, exist_ok=True)
    for file in ("config.json", "model.safetensors"):
        shutil.copyfile(Path(folder, file), FOLDER / name / file)


def main():
    torch.manual_seed(0)
    model = llama(hidden_size=64, intermediate_size=96, num_hidden_layers=1).half()
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(source := f"{folder}/source")
        tokenizer.save_pretrained(source)
        keep(source, "source")
        for name, symmetric in ("auto_gptq", False), ("auto_awq", False), ("auto_round", True):
            options = {"bits": 4, "group_size": 32, "sym": symmetric, "iters": 0}
            writer = auto_round.AutoRound(source, disable_opt_rtn=True, **options)
            writer.quantize_and_save(f"{folder}/{name}", format=name)
            keep(next(Path(folder, name).rglob("model.safetensors")).parent, name)


if __name__ == "__main__":
    main()
