import pytest
import torch

from mixprec._torch import cpu


@pytest.mark.parametrize("answer", [True, False])
def test_the_answers_are_torchs(monkeypatch, answer):
    # Patching a name fails if torch no longer has it.
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: answer)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_fp16_supported", lambda: not answer)
    monkeypatch.setattr(torch.cpu, "_is_amx_fp16_supported", lambda: answer)
    assert cpu.onednn_supports(torch.bfloat16) is answer
    assert cpu.onednn_supports(torch.float16) is not answer
    assert cpu.has_amx_fp16() is answer


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_onednn_takes_a_tensor_in_just_the_dtypes_that_it_supports(dtype):
    weight = torch.ones(1, 1, 1, 1, dtype=dtype)
    try:
        torch.mkldnn_convolution(weight, weight, None, [0, 0], [1, 1], [1, 1], 1)
    except RuntimeError:
        assert not cpu.onednn_supports(dtype)
    else:
        assert cpu.onednn_supports(dtype)
