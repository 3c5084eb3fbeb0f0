"""Damaged calibration files, in our layout and in IPEX's."""

import json

import torch

import mixprec
from fuzz.mutations import accepts, mutated_json_file
from mixprec.compat import ipex
from mixprec.compat.ipex import _toggles
from support.ipex_scales import DATA, LAYOUTS, X, recorded_model
from support.quantized import snapshot

OURS = json.loads((DATA / "calibration_v1.json").read_text())
OURS["layers"] = {
    "conv": {"min": -3.5, "max": 4.25, "weight_shape": [4, 1, 3, 3]},
    "fc": {"scale": 0.0125, "zero_point": 3},
}
IPEX = [*(make() for make in LAYOUTS), json.loads((DATA / "ipex_scales_v1.json").read_text())]


def quantizes(rng, document, folder, read):
    path, model = folder / "scales.json", recorded_model()
    path.write_bytes(mutated_json_file(rng, document))
    before, precision = snapshot(model), rng.choice(["int8", "fp8"])
    if not accepts(lambda: mixprec.quantize(model, precision, "static", read(path, model)), path):
        assert snapshot(model) == before
        return False
    assert model(X).shape == (len(X), 5)
    return True


def by_layer(rng, folder):
    def read(path, model):
        calibration = mixprec.Calibration.load(path)
        calibration.save(folder / "again.json")
        assert mixprec.Calibration.load(folder / "again.json").layers == calibration.layers
        return calibration

    return quantizes(rng, rng.choice([OURS, OURS, *IPEX[-2:]]), folder, read)


def by_call(rng, folder):
    def read(path, model):
        with _toggles.changed(table=_toggles.ScaleTable()):
            conf = ipex.AmpConf(torch.int8, path)
            conf.save(folder / "again.json")
            return conf.to_calibration(model, X)

    return quantizes(rng, rng.choice(IPEX), folder, read)


CASES = [by_layer, by_call]
