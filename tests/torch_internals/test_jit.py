"""What we expect of TorchScript, of ``_jit_pass_fold_convbn`` and of ``wrap_cpp_module``."""

import pytest
import torch
from torch import nn

from mixprec._torch.jit import reads_any_twice, with_batch_norms_folded

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
X = torch.arange(8.0).view(1, 2, 2, 2)


def test_folding_gives_a_copy_with_the_same_results():
    model = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2, eps=0.5)).eval()
    traced = torch.jit.trace(model, X, check_trace=False)
    folded = with_batch_norms_folded(traced)
    assert ["batch_norm" in str(x.inlined_graph) for x in (traced, folded)] == [True, False]
    torch.testing.assert_close(folded(X), model(X))


def test_a_layer_that_is_called_twice_is_noticed():
    once, twice = nn.Conv2d(2, 2, 1), nn.Conv2d(2, 2, 1)
    traced = torch.jit.trace(nn.Sequential(twice, once, twice), X, check_trace=False)
    assert reads_any_twice(traced, [twice.weight]) and not reads_any_twice(traced, [once.weight])
