"""Writes a model whose int8 codes are packed: python -m released.write_packed FOLDER"""

import pickle
import sys
from pathlib import Path

import torch
from torch import nn

import mixprec
from released.write import write_graphs

if __name__ == "__main__":
    torch.manual_seed(0)
    folder, input = Path(sys.argv[1]), torch.randn(2, 16, 3, 3)
    model = nn.Sequential(nn.Conv2d(16, 32, 2), nn.Flatten(), nn.Linear(128, 30)).eval()
    mixprec.quantize(model, "int8", "per_row")
    (folder / "model.pickle").write_bytes(pickle.dumps(model))
    write_graphs(model, input, folder / "model")
    with torch.no_grad():
        torch.save((input, model(input), mixprec.revert(model).state_dict()), folder / "result.pt")
