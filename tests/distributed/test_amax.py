import pytest
import torch
import torch.distributed as dist
from torch import nn

import mixprec
from mixprec.distributed import reduce_amax
from support.ranks import launch


def lazy_branches():
    model = mixprec.convert(nn.ModuleList(nn.Linear(4, 4) for _ in range(2)), "bf16")
    with mixprec.autocast("fp8", recipe=mixprec.DelayedScaling(amax_history_len=2)):
        model[dist.get_rank()](torch.full((1, 4), 2.0 + dist.get_rank())).sum().backward()
    reduce_amax(model)
    mixprec.update_scales(model)
    return [model.state_dict()[f"{i}.amax_history_v1"] for i in range(2)]


@pytest.fixture(scope="module")
def ranks():
    return launch([lazy_branches])


def test_ranks_that_ran_different_layers_agree(ranks):
    first, second = ranks.results(lazy_branches)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert [history[0, 1] for history in first] == [2, 3]
