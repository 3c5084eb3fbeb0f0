"""How mixprec recognises the work of fully_shard."""

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from mixprec._torch import fsdp


def test_a_sharded_model_is_recognised():
    model = nn.Sequential(nn.Linear(2, 2))
    layer = model[0]
    assert not fsdp.is_managed(layer) and not fsdp.is_shard(layer.weight)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    finally:
        dist.destroy_process_group()
    assert fsdp.is_managed(layer) and fsdp.is_shard(layer.weight)
    assert type(model).__bases__ == (fsdp.sharding_mixin(), nn.Sequential)
