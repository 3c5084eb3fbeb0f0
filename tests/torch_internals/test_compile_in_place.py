"""A module's calls go to what was compiled for it, and pickles leave that out."""

import pickle

import torch
from torch import nn

from mixprec._torch.compile_in_place import compile_in_place


def test_each_module_runs_a_compiled_function_with_code_of_its_own(monkeypatch):
    compiled = []

    def compile_(function):
        compiled.append(function)
        return lambda x: 2 * function(x)

    monkeypatch.setattr(torch, "compile", compile_)
    models = [nn.Sequential(nn.Identity()) for _ in range(2)]
    for model in models:
        compile_in_place(model)
    with models[1].register_forward_hook(lambda module, args, output: output + 1):
        assert [model(3) for model in models] == [6, 8]
    assert compiled[0].__code__ is not compiled[1].__code__
    assert pickle.loads(pickle.dumps(models[0]))(3) == 3
