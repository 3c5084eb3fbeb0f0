import pytest
import torch

import mixprec


@pytest.fixture
def accelerated():
    with mixprec.accelerate(force=True):
        yield


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def dtype(request):
    return request.param
