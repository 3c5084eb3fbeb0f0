"""Plans for machines that need not be at hand."""

import itertools
import platform

import pytest

from mixprec import _C

BACKENDS = ["neon"] if platform.machine() == "aarch64" else ["avx2", "avx512", "avx512_bf16", "amx"]
# Rows, outputs and inputs of layers in BERT, GPT-2's head, and a model of 8B weights.
LAYERS = [(512, 3072, 768), (1024, 768, 3072), (1024, 50257, 768), (2048, 14336, 4096)]


def products(rows, outputs, inputs):
    yield (1, rows, outputs, inputs), (False, False), True
    yield (1, rows, outputs, inputs), (False, False), False
    yield (1, rows, inputs, outputs), (False, True), False
    yield (1, outputs, inputs, rows), (True, True), False


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_64_threads_all_work_and_pack_each_value_at_most_twice(backend, layer):
    for (sizes, transposed, int8), l2 in itertools.product(products(*layer), (1 << 19, 2 << 20)):
        plan = _C.plan(backend, sizes, transposed, int8, 64, l2)
        assert plan["workers"] == 64, (sizes, plan)
        assert max(plan["packs"]) <= 2, (sizes, plan)
