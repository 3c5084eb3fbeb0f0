"""A transformers model and typical work for it, from its name alone."""

import functools
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import interpolate, mse_loss

NEW_TOKENS = 32
_AUDIO_SECONDS = 5
# The chapters of Python's language reference that are mostly prose.
_CHAPTERS = ["objects", "execmodel", "exceptions", "naming", "types", "customization"]


def reference_text() -> str:
    """English that comes with every Python."""
    paragraphs = (part for chapter in _CHAPTERS for part in topics[chapter].split("\n\n"))
    # Chapters repeat one another, and a repeat is trivial to predict.
    return "\n\n".join(dict.fromkeys(" ".join(part.split()) for part in paragraphs))


def load_stock(name: str) -> Any:
    """In fp32, as the class that saved it. No code of the repository's is run."""
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if getattr(config, "quantization_config", None):
        raise ValueError("it is quantized already, so there is no fp32 to compare with")
    saved = getattr(transformers, (config.architectures or [""])[0], None)
    known = isinstance(saved, type) and issubclass(saved, transformers.PreTrainedModel)
    loader: Any = saved if known else transformers.AutoModel
    return loader.from_pretrained(name, config=config, dtype=torch.float32)


def _text(name: str, batch: int, length: int, text: str) -> dict[str, Tensor]:
    # A word is at least a token, so each row is full.
    if len(words := text.split()) < batch * length:
        raise ValueError(f"the text has {len(words)} words of the {batch * length} needed")
    rows = [" ".join(words[row * length : (row + 1) * length]) for row in range(batch)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    return dict(tokenizer(rows, truncation=True, max_length=length, return_tensors="pt"))


def _images(config: Any, batch: int) -> dict[str, Tensor]:
    config = getattr(config, "encoder", config)
    coarse = _noise(batch, getattr(config, "num_channels", 3), 14, 14)
    size = getattr(config, "image_size", None) or 224
    return {"pixel_values": interpolate(coarse, size, mode="bilinear")}


def _audio(name: str, batch: int) -> dict[str, Tensor]:
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
    rate = extractor.sampling_rate
    sounds = list(_noise(batch, _AUDIO_SECONDS * rate).mul(0.1).numpy())
    return dict(extractor(sounds, sampling_rate=rate, return_tensors="pt"))


@functools.cache
def _noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def example_work(
    model: Any, name: str, training: bool, batch: int | None, length: int, text: str | None
) -> tuple[Callable[[Any], object], str]:
    """A ``run`` for ``compare``, and what it does."""
    generates, kind = model.can_generate(), model.main_input_name
    batch = batch or (1 if generates and not training else 4)
    if kind == "input_ids":
        inputs = _text(name, batch, length, reference_text() if text is None else text)
        what = f"{batch} x {length} tokens"
    elif text is not None:
        raise ValueError(f"it takes {kind}, not text")
    elif kind == "pixel_values":
        inputs, what = _images(model.config, batch), f"a batch of {batch} random images"
    elif kind in ("input_features", "input_values"):
        inputs, what = _audio(name, batch), f"{batch} x {_AUDIO_SECONDS} s of noise"
    else:
        raise ValueError(f"no example can be made of its input, {kind}")

    def given(copy: Any) -> dict[str, Tensor]:
        return {k: x.to(copy.dtype) if x.is_floating_point() else x for k, x in inputs.items()}

    def loss(copy: Any) -> Tensor:
        if generates:
            labels = inputs.get("input_ids", torch.arange(NEW_TOKENS).repeat(batch, 1))
            return copy(**given(copy), labels=labels).loss
        output = copy(**given(copy))[0].float()
        return mse_loss(output, _noise(*output.shape))

    if training:
        return loss, f"a forward and a backward pass on {what}"
    if not generates:
        return lambda copy: copy(**given(copy))[0], f"a forward pass on {what}"
    settings = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
    return (
        lambda copy: copy.generate(**given(copy), **settings)[:, -NEW_TOKENS:],
        f"generating {NEW_TOKENS} tokens from {what}",
    )
