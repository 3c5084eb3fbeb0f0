"""Uses mixprec once for each private name that it looks up, with that name gone from torch."""

import json
import multiprocessing
import pkgutil

import torch
import torch.distributed.tensor  # Quantizing imports it, which would take each fork a second.

torch.set_num_threads(1)
RESOLVE = pkgutil.resolve_name


def operator(mixprec, layer, x):
    return torch.ops.mp.bf16_linear(x, layer.weight, layer.bias)


def converted(mixprec, layer, x):
    return torch.autograd.grad(mixprec.convert(layer)(x).square().sum(), layer.weight)[0]


def quantized(mixprec, layer, x):
    return mixprec.quantize(layer, "int8")(x)


def region(mixprec, layer, x):
    with mixprec.autocast("fp8"):
        return layer(x)


def outcome(feature, mixprec):
    torch.manual_seed(0)
    try:
        return feature(mixprec, torch.nn.Linear(8, 8), torch.randn(4, 8)).tolist()
    except RuntimeError as error:
        return str(error)


def run_without(gone):
    """The names that the import asked for, and each feature's values or error."""
    asked = []

    def resolve(path):
        asked.append(path)
        if path == gone:
            raise AttributeError(path)
        return RESOLVE(path)

    pkgutil.resolve_name = resolve
    import mixprec.compat.ipex
    import mixprec.compat.paddle
    import mixprec.compat.poptorch

    features = operator, converted, quantized, region
    return sorted(set(asked)), {x.__name__: outcome(x, mixprec) for x in features}


if __name__ == "__main__":
    # A process can import mixprec only once, but its forks share the import of torch.
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        names, whole = pool.apply(run_without, [None])
        outcomes = {name: pool.apply(run_without, [name])[1] for name in names}
    print(json.dumps([whole, outcomes]))
