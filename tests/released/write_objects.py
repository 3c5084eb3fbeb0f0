"""Wrote some of tests/data/released_v1, with the package of commit a760ab8."""

import pickle
import sys
from pathlib import Path

import torch
from torch import nn

import mixprec
from mixprec.compat import poptorch

RECIPES = [mixprec.DelayedScaling(margin=1), mixprec.CurrentScaling(), mixprec.BlockScaling()]


def main(folder):
    torch.manual_seed(0)
    torch.save(RECIPES, folder / "recipes.pt")
    model, input = nn.Sequential(nn.Linear(2, 2)), torch.tensor([1.0, 2.0])
    with mixprec.calibrate(model) as calibration:
        model(input)
        (folder / "calibrating.pickle").write_bytes(pickle.dumps((model, calibration)))
    report = mixprec.report(mixprec.convert(model), input)
    (folder / "report.pickle").write_bytes(pickle.dumps(report))
    options = poptorch.Options().deviceIterations(2)
    sampler = torch.utils.data.BatchSampler(range(10), 2, drop_last=True)
    loader = poptorch.DataLoader(options, range(10), batch_sampler=sampler)
    (folder / "loader.pickle").write_bytes(pickle.dumps(loader))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
