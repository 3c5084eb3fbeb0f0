"""A Llama of 7 billion random parameters: loading it in int4, decoding, and a LoRA step."""

import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import save_file

import mixprec
from bench import harness, processes
from bench.results import Row

TOKENS = 16  # that are decoded
TRAINED_TOKENS = 128


def add_options(parser: harness.Parser) -> None:
    harness.add_sides(parser, ["int4", "int8"], ours=["int4"])
    parser.add_argument("--folder", type=Path, help="where the 13 GB checkpoint lies for a while")
    parser.set_defaults(threads=[torch.get_num_threads()])


def _write(folder: Path, tiny: bool) -> None:
    """In bf16, with a shard for each block."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1} if tiny else {}
    config = transformers.LlamaConfig(architectures=["LlamaForCausalLM"], **sizes)
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {k: x.shape for k, x in transformers.LlamaForCausalLM(config).state_dict().items()}
    index = {
        key: f"{key.split('.')[2] if '.layers.' in key else 'ends'}.safetensors" for key in shapes
    }
    for file in set(index.values()):
        own = {key: shape for key, shape in shapes.items() if index[key] == file}
        tensors = {k: torch.randn(x) * 0.02 if x[1:] else torch.ones(x) for k, x in own.items()}
        save_file({key: x.bfloat16() for key, x in tensors.items()}, folder / file)
    listing = {"metadata": {}, "weight_map": index}
    (folder / "model.safetensors.index.json").write_text(json.dumps(listing))


def _run(folder: Path, precision: str) -> dict[str, float]:
    def work() -> list[float]:
        times = [time.perf_counter()]
        model = mixprec.from_pretrained(folder, precision)
        times.append(time.perf_counter())
        ids = torch.randint(model.config.vocab_size, (1, TRAINED_TOKENS))
        model.generate(ids[:, :1], max_new_tokens=TOKENS, do_sample=False, eos_token_id=None)
        times.append(time.perf_counter())
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")).train()
        optimizer = torch.optim.AdamW(x for x in model.parameters() if x.requires_grad)
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        return [*times, time.perf_counter()]

    before = processes.resident_bytes()
    (start, loaded, decoded, trained), _, peak = processes.growth(work)
    return {
        "Loading, s": round(loaded - start),
        "Tokens a second": round(TOKENS / (decoded - loaded), 1),
        f"LoRA step on {TRAINED_TOKENS} tokens, s": round(trained - decoded, 1),
        "Peak of the process, MB": round((before + peak) / 1e6),
    }


def measure(options: harness.Options) -> Iterator[Row]:
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        _write(Path(folder), options.tiny)
        for name in options.ours:
            with processes.new_process() as process:
                yield Row(
                    "Llama, 7B", ours=name, values=process.submit(_run, Path(folder), name).result()
                )
