"""Writes what the models with default int8 inputs compute from their weights alone.

How those inputs are rounded is no part of a file, and may improve. Run it with a package that
reads those files rightly: python -m released.write_unrounded
"""

import pickle
from pathlib import Path

import torch

import mixprec
from released import write_rearranged
from released.write import FOLDERS, MODELS

FILES = Path(__file__).parents[1] / "data" / "released_v1"


def reverted_outputs():
    results, outputs = torch.load(FILES / "results.pt"), {}
    tied = pickle.loads((FILES / "tied_int8.pickle").read_bytes())
    outputs["tied_int8"] = mixprec.revert(tied)(results["tied_int8"][0])
    for name in FOLDERS:
        model = mixprec.revert(mixprec.from_pretrained(FILES / name))
        outputs[name] = model(results[name][0]).logits
    for name in write_rearranged.SIZES:
        folder = FILES.with_name("rearranged_v1") / name
        inputs, _ = torch.load(folder / "result.pt")
        outputs[name] = mixprec.revert(mixprec.from_pretrained(folder))(**inputs)[0]
    make, change = MODELS["tied_int8"]
    model = change(*make())
    mixprec.load_checkpoint(FILES / "checkpoints" / "tied_int8.ckpt", {"model": model})
    input, _ = torch.load(FILES / "checkpoints" / "results.pt")["tied_int8"]
    outputs["tied_int8.ckpt"] = mixprec.revert(model.eval())(input)
    return outputs


if __name__ == "__main__":
    with torch.no_grad():
        torch.save(reverted_outputs(), FILES / "unrounded.pt")
