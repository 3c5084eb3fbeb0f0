"""Imports point towards the top of LEVELS, and form no cycle."""

import graphlib

import pytest

from structure.source import folder_of, imports, modules

LEVELS = [
    ["_C"],
    ["_torch"],
    ["_core"],
    ["_ops"],
    ["nn", "_autocast", "_accelerate", "_compile", "_quantization", "_optim", "distributed"],
    ["_hf"],
    ["_tools"],
    [""],  # The package itself. Adapters build on its public names.
    ["compat", "__main__"],
]
LEVEL_OF = {folder: level for level, folders in enumerate(LEVELS) for folder in folders}


def dependencies(module):
    for _, path in imports(modules()[module]):
        if path.partition(".")[0] == "mixprec":
            yield path if path in modules() or path == "mixprec._C" else path.rpartition(".")[0]


def cycle_in(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def test_every_module_has_a_level():
    assert set(map(folder_of, modules())) | {"_C"} == LEVEL_OF.keys()


def test_no_import_points_down():
    wrong = [
        f"{module} imports {other}"
        for module in modules()
        for other in dependencies(module)
        if LEVEL_OF[folder_of(other)] > LEVEL_OF[folder_of(module)]
    ]
    assert wrong == []


@pytest.mark.parametrize("unit", [str, folder_of], ids=["modules", "folders"])
def test_no_cycle(unit):
    graph = {}
    for module in modules():
        others = set(map(unit, dependencies(module))) - {unit(module)}
        graph.setdefault(unit(module), set()).update(others)
    assert cycle_in(graph) is None
