"""What mixprec relies on in torch.nn, beyond its documentation."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mixprec._torch import modules


def test_a_module_reads_its_attributes_from_three_tables():
    module, child = nn.Module(), nn.ReLU()
    weight, count = nn.Parameter(torch.ones(1)), torch.ones(1)
    module._parameters["weight"], module._buffers["count"] = weight, count
    module._modules["child"] = child
    assert module.weight is weight and module.count is count and module.child is child
    assert list(module.state_dict()) == ["weight", "count"]


def test_a_parent_casts_saves_and_loads_through_each_childs_methods():
    calls = []

    class Child(nn.Module):
        def _apply(self, fn, recurse=True):
            calls.append(fn(torch.ones(1)).dtype)

        def _save_to_state_dict(self, destination, prefix, keep_vars):
            destination[prefix + "extra"] = 3

        def _load_from_state_dict(self, state, prefix, metadata, strict, missing, unused, errors):
            calls.append((state[prefix + "extra"], metadata["assign_to_params_buffers"]))
            missing.append("a")
            unused.append("b")

    parent = nn.Sequential(Child()).half()
    result = parent.load_state_dict(parent.state_dict(), strict=False, assign=True)
    assert calls == [torch.float16, (3, True)]
    assert (result.missing_keys, result.unexpected_keys) == (["a"], ["b"])


def test_base_classes():
    """They are _ConvNd and _NormBase."""
    for kind in (nn.Conv1d, nn.Conv3d, nn.ConvTranspose2d, nn.LazyConv2d):
        assert issubclass(kind, modules.AnyConvolution)
    for kind in (nn.BatchNorm1d, nn.SyncBatchNorm, nn.InstanceNorm2d, nn.LazyBatchNorm3d):
        assert issubclass(kind, modules.NormWithStatistics)
    assert not issubclass(nn.Linear, (modules.AnyConvolution, modules.NormWithStatistics))


def test_a_convolution_passes_its_operands_to_one_method():
    layer, input = nn.Conv1d(1, 1, 1), torch.ones(1, 1)
    setattr(layer, modules.CONVOLUTION_METHOD, lambda *operands: list(map(id, operands)))
    assert layer(input) == [id(input), id(layer.weight), id(layer.bias)]


@pytest.mark.parametrize("padding", [(1, 2), "same"])
def test_pad_widths_pad_as_the_layer_does(padding):
    layer = nn.Conv2d(1, 1, (2, 3), padding=padding, padding_mode="reflect")
    input = torch.arange(20.0).view(1, 4, 5)
    padded = F.pad(input, getattr(layer, modules.PAD_WIDTHS), mode="reflect")
    assert torch.equal(F.conv2d(padded, layer.weight, layer.bias), layer(input))


def test_output_padding_reaches_the_size():
    layer, input = nn.ConvTranspose2d(1, 1, 3, stride=3, output_padding=1), torch.ones(1, 2, 2)
    assert modules.output_padding(layer, input, [8, 6]) == (2, 0)
    assert modules.output_padding(layer, input, None) == (1, 1)


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_forward_hooks_are_seen(register):
    module = nn.ReLU()
    with getattr(module, register)(print):
        assert modules.has_forward_hooks(module)
    assert not modules.has_forward_hooks(module)


def test_a_hook_that_is_deleted_from_its_table_no_longer_runs():
    module, calls = nn.ReLU(), []

    def hook(*_):
        calls.append(1)

    module.register_state_dict_post_hook(hook)
    module.register_load_state_dict_pre_hook(hook)
    module.load_state_dict(module.state_dict())
    assert list(modules.state_dict_hooks(module).values()) == [hook]
    assert modules.load_hook_keys(module, print) == []
    (key,) = modules.load_hook_keys(module, hook)
    del modules.load_hooks(module)[key]
    modules.state_dict_hooks(module).clear()
    module.load_state_dict(module.state_dict())
    assert calls == [1, 1]


def test_non_persistent_buffers():
    module = nn.Module()
    module.register_buffer("saved", torch.ones(1))
    module.register_buffer("unsaved", torch.ones(1), persistent=False)
    assert set(modules.non_persistent_buffers(module)) == {"unsaved"}


def test_compiled_original():
    module = nn.ReLU()
    assert modules.compiled_original(torch.compile(module, backend="eager")) is module
    assert modules.compiled_original(nn.Sequential(module)) is None


def test_metadata_tells_a_module_which_version_saved_it():
    norm = nn.BatchNorm1d(1)
    metadata = modules.state_metadata(norm.state_dict())
    entries = {key: x for key, x in norm.state_dict().items() if key != "num_batches_tracked"}
    assert modules.state_metadata(entries) is None
    norm.load_state_dict(modules.state_with_metadata(entries, None))  # Version 1 had no counter.
    with pytest.raises(RuntimeError, match="num_batches_tracked"):
        norm.load_state_dict(modules.state_with_metadata(entries, metadata))


@pytest.mark.parametrize("kdim", [None, 3])
def test_packed_projections(kdim):
    layer = nn.MultiheadAttention(2, 1, kdim=kdim)
    assert modules.has_packed_projections(layer) == (layer.in_proj_weight is not None)


def test_masks_become_terms_of_the_scores():
    """This is the work of F._canonical_mask."""
    flags, terms = torch.tensor([True, False]), torch.tensor([-math.inf, 0])
    assert all(torch.equal(mask, terms) for mask in modules.additive_masks(flags, flags))
    assert modules.additive_masks(None, None) == (None, None)
    with pytest.warns(UserWarning, match="mismatched"):
        assert modules.additive_masks(flags, terms)[1] is terms
    with pytest.raises(AssertionError, match="only bool and floating"):
        modules.additive_masks(None, flags.long())


def test_a_path_loses_the_names_of_compiled_wrappers():
    model = nn.Sequential(torch.compile(nn.Sequential(nn.Identity()), backend="eager"))
    paths = [modules.path_without_compile(path) for path, _ in model.named_modules()]
    assert paths == ["", "0", "0", "0.0"]


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward_pre"])
def test_global_hooks_are_seen(kind):
    with getattr(torch.nn.modules.module, f"register_module_{kind}_hook")(lambda *_: None):
        assert modules.has_global_hooks()
    assert not modules.has_global_hooks()
