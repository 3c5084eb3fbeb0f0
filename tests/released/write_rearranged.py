"""Writes folders of models whose weights transformers computes or splits on loading.

Run it with the package that is to write them: python -m released.write_rearranged FOLDER
"""

import sys
from pathlib import Path

import torch

import mixprec
from support.architectures import build, inputs_for

SIZES = {
    "MarianMTModel": {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1},
    "NomicBertModel": {"hidden_size": 16, "num_hidden_layers": 1, "head_dim": 8},
}

if __name__ == "__main__":
    torch.manual_seed(0)
    for name, sizes in SIZES.items():
        model, folder = mixprec.quantize(build(name, **sizes)), Path(sys.argv[1], name)
        model.save_pretrained(folder)
        inputs = inputs_for(model)
        with torch.no_grad(), mixprec.exact():
            torch.save((inputs, model(**inputs)[0]), folder / "result.pt")
