"""Wrote tests/data/released_v1, with the package of commit a760ab8. A later package must not."""

import copy
import io
import pickle
import sys
import zipfile
from pathlib import Path

import torch
import transformers
from torch import nn

import mixprec

DELAYED = mixprec.DelayedScaling(amax_history_len=4)


def images():
    layers = nn.Conv2d(4, 8, 3), nn.ReLU(), nn.ConvTranspose2d(8, 4, 2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(100, 8)), torch.randn(3, 4, 6, 6)


def encoder():
    return nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True), torch.randn(2, 5, 16)


def tied():
    model = nn.Sequential(nn.Embedding(20, 32), nn.Linear(32, 32), nn.Linear(32, 20, bias=False))
    model[2].weight = model[0].weight
    return model, torch.randint(20, (2, 5))


def step(model, optimizer, input):
    optimizer.zero_grad()
    model(input).float().square().mean().backward()
    optimizer.step()


def delayed(model, input):
    step(mixprec.convert(model, "fp8", DELAYED), torch.optim.SGD(model.parameters(), 0.1), input)
    model.zero_grad()


def static(model, input):
    with mixprec.calibrate(model) as calibration:
        model(input)
    mixprec.quantize(model, "int8", "static", calibration)


MODELS = {
    "images_bf16": (images, lambda model, _: mixprec.convert(model, "bf16")),
    "images_delayed": (images, delayed),
    "images_per_row": (images, lambda model, _: mixprec.quantize(model, "int8", "per_row")),
    "images_static": (images, static),
    "encoder_delayed": (encoder, delayed),
    "encoder_fp8": (encoder, lambda model, _: mixprec.quantize(model, "fp8")),
    "tied_blocks": (tied, lambda model, _: mixprec.convert(model, "fp8", mixprec.BlockScaling())),
    "tied_int8": (tied, lambda model, _: mixprec.quantize(model, "int8")),
}
RECORDED = ("images_bf16", "images_delayed", "images_per_row", "tied_blocks", "tied_int8")
SIZES = {"vocab_size": 48, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
FOLDERS = {
    "llama_int8": ("llama", "int8", {"intermediate_size": 32, "tie_word_embeddings": True}),
    "gpt2_fp8": ("gpt2", "fp8", {"n_positions": 8, "bos_token_id": 0, "eos_token_id": 0}),
}


def write_models(folder, results):
    for name, (make, change) in MODELS.items():
        model, input = make()
        change(model, input)
        with torch.no_grad():
            results[name] = input, model.eval()(input)
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(model))
        if name in RECORDED:
            write_graphs(model, input, folder / name)


def write_graphs(model, input, path):
    """Without their stack traces, which name the writer's files."""
    traced = io.BytesIO()
    torch.jit.save(torch.jit.trace(model, input), traced)
    with zipfile.ZipFile(traced) as old, zipfile.ZipFile(path.with_suffix(".trace"), "w") as new:
        for name in old.namelist():
            if not name.endswith(".debug_pkl"):
                new.writestr(name, old.read(name))
    program = torch.export.export(model, (input,))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, path.with_suffix(".pt2"))


def write_runs(folder, results):
    for dtype in (torch.bfloat16, torch.float16):
        name, input = f"masters_{str(dtype)[6:]}", torch.randn(4, 8).to(dtype)
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 4))
        run = mixprec.master_weights(model, torch.optim.AdamW(model.parameters()), dtype)
        step(*run, input)
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(run))
        step(*run, input)
        results[name] = input, copy.deepcopy(model.state_dict())


def write_folders(folder, results):
    for name, (kind, precision, options) in FOLDERS.items():
        config = transformers.AutoConfig.for_model(kind, **SIZES, **options)
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        mixprec.quantize(model, precision).save_pretrained(folder / name)
        input = torch.randint(48, (2, 5))
        with torch.no_grad():
            results[name] = input, model(input).logits


def main(folder):
    torch.manual_seed(0)
    results = {}
    with mixprec.exact():
        for write in (write_models, write_runs, write_folders):
            write(folder, results)
    torch.save(results, folder / "results.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
