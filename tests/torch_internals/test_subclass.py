"""What mixprec's frozen weights rely on in torch."""

import pytest
import torch
from torch import Tensor

import mixprec
from mixprec._torch import subclass

CPU = torch.device("cpu")


class Echo(Tensor):
    """Each operator on it raises, with the operator as the error's argument."""

    __torch_function__ = torch.nn.Parameter.__torch_function__

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        raise LookupError(op)


def test_a_tensor_without_memory_has_a_shape_but_no_address():
    """This takes _make_wrapper_subclass and _set_throw_on_mutable_data_ptr."""
    tensor = subclass.without_memory(Echo, (2, 3), torch.float16, CPU)
    assert (type(tensor), tensor.shape, tensor.dtype) == (Echo, (2, 3), torch.float16)
    with pytest.raises(RuntimeError, match="data pointer"):
        tensor.data_ptr()


def test_a_subclass_can_share_a_tensors_memory():
    plain = torch.ones(2)
    tensor = subclass.with_memory_of(Echo, plain, True)
    assert type(tensor) is Echo and tensor.requires_grad and tensor.data_ptr() == plain.data_ptr()


def test_a_move_to_another_device_is_one_operator():
    with pytest.raises(LookupError) as caught:
        subclass.without_memory(Echo, (2,), torch.float32, CPU).to("meta")
    assert caught.value.args[0] is subclass.CAST


def test_written_arguments():
    aten = torch.ops.aten
    assert subclass.written_arguments(aten.add.Tensor, ("a", "b"), {}) == []
    assert subclass.written_arguments(aten.add_.Tensor, ("a", "b"), {}) == ["a"]
    assert subclass.written_arguments(aten.add.out, ("a", "b"), {"out": "c"}) == ["c"]


def test_a_hook_can_stop_an_assignment_to_data():
    """It tries the hook of frozen weights, since a second one could not be removed again."""
    target, source = torch.ones(3), mixprec.quantize(torch.nn.Linear(2, 2)).weight
    with pytest.raises(TypeError, match="no float memory"):
        target.data = source
    assert target.tolist() == [1, 1, 1]


def test_a_hook_that_would_never_run_is_refused(monkeypatch):
    monkeypatch.setattr(subclass, "_MAY_TAKE_DATA", "_no_such_operator")
    monkeypatch.setattr(subclass, "_Probe", type("Probe", (Tensor,), {"was_seen": False}))
    monkeypatch.setattr(subclass, "without_memory", lambda cls, *_: cls())
    with pytest.raises(RuntimeError, match="cannot support quantized weights"):
        subclass.before_data_assignment(print)
