"""The example with replicas, alone and on ranks that have joined no group yet."""

import re
import runpy
import struct

import torch

from support.process import ROOT
from support.ranks import torchrun

SCRIPT = ROOT / "examples" / "replicas.py"


def test_it_prints_the_same_alone_and_under_torchrun(tmp_path, monkeypatch, capsys):
    patterns = torch.randint(256, (10, 28, 28), dtype=torch.uint8)
    for split, count in (("train", 1200), ("t10k", 50)):
        labels = torch.randint(10, (count,))
        for name, values in (("images", patterns[labels]), ("labels", labels.byte())):
            header = struct.pack(f">I{values.dim()}I", 0x800 + values.dim(), *values.shape)
            path = tmp_path / f"{split}-{name}-idx{values.dim()}-ubyte"
            path.write_bytes(header + values.numpy().tobytes())
    arguments = ["--precision=fp32", f"--data={tmp_path}"]
    monkeypatch.syspath_prepend(SCRIPT.parent)
    monkeypatch.setattr("sys.argv", [str(SCRIPT), *arguments])
    runpy.run_path(str(SCRIPT))
    alone = capsys.readouterr().out.splitlines()
    assert alone[-1] == "test accuracy 100.0%"

    monkeypatch.setenv("PYTHONPATH", str(SCRIPT.parent), prepend=":")
    launched = torchrun(SCRIPT, *arguments)
    assert launched.returncode == 0, launched.stdout
    assert re.findall(r"^(?:step|test) .*", launched.stdout, re.MULTILINE) == alone
