"""Tiny checkpoints, and ways to damage them."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn.utils import parametrize

TOKENS = torch.tensor([[5, 17, 3, 40, 41, 2, 9]])
_SMALL = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 50}


def llama(**changes):
    """Its matrices end in partial blocks of 128 x 128."""
    sizes = {"hidden_size": 136, "intermediate_size": 264, "tie_word_embeddings": False}
    return randomised(
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**_SMALL | sizes | changes))
    )


def tiny(architecture, **changes):
    cls = getattr(transformers, architecture)
    return randomised(cls(cls.config_class(**_SMALL | changes)))


def randomised(model):
    """No bias or norm keeps the value that a fresh model would have."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.02)
    return model.eval()


def edit_tensors(folder, change):
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def edit_json(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def shard(folder, shard_of):
    tensors = load_file(folder / "model.safetensors")
    index = {key: f"{shard_of(key)}.safetensors" for key in tensors}
    for name in set(index.values()):
        save_file({k: v for k, v in tensors.items() if index[k] == name}, folder / name)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))


def same_bits(first, second):
    return (first.dtype, first.shape) == (second.dtype, second.shape) and torch.equal(
        first.flatten().view(torch.uint8), second.flatten().view(torch.uint8)
    )


def _kinds(model):
    """Each parametrized layer has a class of its own."""
    return [parametrize.type_before_parametrizations(module) for module in model.modules()]


def assert_same_model(ours, theirs):
    assert type(ours) is type(theirs)
    assert _kinds(ours) == _kinds(theirs)
    assert not any(module.training for module in ours.modules())
    # Ties drop names from this list.
    assert [(n, p.requires_grad) for n, p in ours.named_parameters()] == [
        (n, p.requires_grad) for n, p in theirs.named_parameters()
    ]
    mine, other = (m.state_dict() | dict(m.named_buffers()) for m in (ours, theirs))
    assert list(mine) == list(other)
    assert [key for key in mine if not same_bits(mine[key], other[key])] == []
