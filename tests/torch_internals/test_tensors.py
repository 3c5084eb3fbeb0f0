import runpy

import pytest
import torch

from mixprec._torch import tensors


class Refusing(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        raise LookupError("handled")


def test_handlers_are_off_only_inside():
    x = torch.ones(2).as_subclass(Refusing)
    assert tensors.without_handlers(lambda y: y.sum().item(), x) == 2
    assert tensors.NO_HANDLER(torch.sum, (), (x,)) == 2
    with tensors.handlers_off():
        assert x.sum() == 2
    with pytest.raises(LookupError):
        x.sum()


def test_a_change_through_a_view_raises_the_version():
    x = torch.ones(2)
    before = tensors.version(x)
    x[0].zero_()
    assert tensors.version(x) > before
    assert tensors.is_view(x[0]) and not tensors.is_view(x)


@pytest.mark.parametrize("substitute", [False, True])
def test_lazy_tensors_are_known(monkeypatch, substitute):
    """By `is_legacy_batchedtensor` or its substitute, `is_neg` and `_is_zerotensor`."""
    if substitute:
        monkeypatch.delattr(torch._C._functorch, "is_legacy_batchedtensor")
    is_lazy = runpy.run_path(tensors.__file__)["is_lazy"]
    monkeypatch.undo()
    x, seen = torch.ones(2, requires_grad=True), []
    y = x * 2
    y.register_hook(lambda gradient: seen.append(is_lazy(gradient)))
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert seen == [True]
    assert is_lazy(torch.tensor([1j]).conj().imag)
    assert is_lazy(torch._efficientzerotensor(2))
    assert not is_lazy(x)
    for transform in (torch.vmap, torch.func.grad):
        transform(lambda y: seen.append(is_lazy(y)) or y.sum())(x)
    assert seen == [True, False, False]


def test_has_storage_is_false_for_a_wrapper_of_torch_func():
    """`_has_storage` must be true of the others, or every call would lose its fast path."""
    x, seen = torch.ones(2), []
    torch.vmap(lambda y: seen.append(tensors._has_storage(y)) or y)(x)
    assert seen == [False]
    assert tensors._has_storage(x) and tensors._has_storage(x[:0])


def test_only_ordinary_tensors_are_materialized():
    x, left_over = torch.ones(2), []
    torch.func.grad(lambda y: left_over.append(y * 2) or y.sum())(x)
    negated = torch.tensor([1j]).conj().imag
    assert tensors.are_materialized(x, None, torch.nn.Parameter(x), x[:0])
    for other in (*left_over, negated, torch.nn.Parameter(negated), torch._efficientzerotensor(2)):
        assert not tensors.are_materialized(x, other)


def test_the_ragged_dimension_follows_a_transpose():
    offsets = torch.tensor([0, 1, 3])
    jagged = torch.nested.nested_tensor_from_jagged(torch.ones(3, 2, 4), offsets)
    assert tensors.ragged_dim(jagged) == 1
    assert tensors.ragged_dim(jagged.transpose(1, 2)) == 2


def test_the_parts_of_a_sparse_tensor_keep_their_duplicates():
    sparse = torch.sparse_coo_tensor([[1, 0, 1]], [1.0, 2.0, 3.0], check_invariants=True)
    assert [part.tolist() for part in tensors.sparse_parts(sparse)] == [[[1, 0, 1]], [1, 2, 3]]
