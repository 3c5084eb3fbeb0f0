"""Resident memory of models from `from_pretrained`, and its peak while loading. Linux only."""

import argparse
import gc
import multiprocessing
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

MODELS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
FILES = ["config.json", "generation_config.json", "model*.safetensors*"]


def _status_bytes(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10


def _warm_up(folder: Path, precision: str) -> None:
    """Load a tiny model of the same kind, so that imports and code pages are not counted."""
    import transformers

    import mixprec

    config = transformers.AutoConfig.from_pretrained(folder)
    config.num_hidden_layers, config.vocab_size = 0, 512
    config.bos_token_id = config.eos_token_id = config.pad_token_id = None
    if hasattr(config, "layer_types"):
        config.layer_types = []
    with tempfile.TemporaryDirectory() as tiny:
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tiny)
        mixprec.from_pretrained(tiny, precision)


def measure(folder: Path, precision: str) -> tuple[int, int, int]:
    """The bytes of fp32 weights, and how far loading raised the resident set and its peak."""
    import ctypes

    import mixprec

    _warm_up(folder, precision)
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Else the model could hide in memory that is already held.
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _status_bytes("VmRSS")
    model = mixprec.from_pretrained(folder, precision)
    resident, peak = _status_bytes("VmRSS") - before, _status_bytes("VmHWM") - before
    return 4 * sum(parameter.numel() for parameter in model.parameters()), resident, peak


def reshard(source: Path, target: str, size: str) -> None:
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    model.save_pretrained(target, max_shard_size=size)


def _in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _print_rows(name: str, folder: Path, precisions: list[str]) -> None:
    shard = max(file.stat().st_size for file in folder.glob("*.safetensors"))
    for precision in precisions:
        fp32, resident, peak = _in_new_process(measure, folder, precision)
        cells = [f"{size / 1e6:.0f}" for size in (fp32, resident, peak, shard)]
        cells.insert(2, f"{resident / fp32:.3f}")
        print("|", " | ".join([name, precision, *cells]), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.memory", description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", default=MODELS, help="causal language models: names or folders")
    add("--precision", nargs="+", choices=["int8", "fp8", "bf16"], default=["int8", "fp8"])
    add("--shard-size", help="save each model again in shards of this size first, such as 50MB")
    options = parser.parse_args()

    from huggingface_hub import snapshot_download

    print("| Model | Precision | fp32 (MB) | Resident | Of fp32 | Peak | Largest shard |")
    print("|---|---|---|---|---|---|---|")
    for name in options.models:
        folder = Path(
            name if Path(name).is_dir() else snapshot_download(name, allow_patterns=FILES)
        )
        with tempfile.TemporaryDirectory() as shards:
            if options.shard_size:
                _in_new_process(reshard, folder, shards, options.shard_size)
                folder = Path(shards)
            _print_rows(name.rpartition("/")[2], folder, options.precision)


if __name__ == "__main__":
    main()
