import torch

from mixprec._torch.storage import has_tensors


def test_views_and_saved_tensors_use_a_storage():
    """As `_storage_Use_Count` tells."""
    x = torch.ones(4)
    storage, view = x.untyped_storage(), x[1:]
    del x
    assert has_tensors(storage)
    loss = (view * torch.ones(3, requires_grad=True)).sum()
    del view
    assert has_tensors(storage)
    loss.backward()
    assert not has_tensors(storage)
