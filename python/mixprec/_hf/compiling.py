"""What compiling needs to know of transformers' models."""

import contextlib
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.nn import Module

from mixprec._hf.models import pretrained_models
from mixprec._torch.lookup import imported_class

_TOKEN_INPUTS = ("input_ids", "inputs_embeds", "decoder_input_ids", "decoder_inputs_embeds")


def called_alone(model: Module) -> list[Module]:
    """``generate`` calls an encoder by itself, and peft's wrappers call the model inside."""
    inner = pretrained_models(model)[:1]
    return inner + [
        x.get_encoder() for x in inner if getattr(x.config, "is_encoder_decoder", False)
    ]


def is_language_model(model: Any) -> bool:
    return model in pretrained_models(model)[:1] and model.get_output_embeddings() is not None


def without_logits(result: Any, kwargs: dict[str, Any]) -> Any:
    if isinstance(result, tuple):
        # Some models have several losses ahead of their logits.
        wide = [at for at, x in enumerate(result) if at and isinstance(x, Tensor) and x.dim()]
        if kwargs.get("labels") is None or not wide:
            return result
        return *result[: wide[0]], None, *result[wide[0] + 1 :]
    if getattr(result, "loss", None) is None or getattr(result, "logits", None) is None:
        return result
    return type(result)(**{name: x for name, x in result.items() if name != "logits"})


def growing_cache(
    args: tuple[Any, ...], kwargs: dict[str, Any]
) -> contextlib.AbstractContextManager[None]:
    dynamic = imported_class("transformers.cache_utils", "DynamicCache")
    both = imported_class("transformers.cache_utils", "EncoderDecoderCache")
    # The argument's name differs between versions.
    caches = (x.self_attention_cache if type(x) is both else x for x in kwargs.values())
    cache: Any = next((x for x in caches if type(x) is dynamic), None)
    # A backward pass would find its keys changed.
    if cache is None or cache.offloading or is_grad_enabled():
        return contextlib.nullcontext()
    from mixprec._hf.caches import appending

    tokens = *args[:1], *map(kwargs.get, _TOKEN_INPUTS)
    return appending(
        cache, max((x.shape[1] for x in tokens if isinstance(x, Tensor) and x.dim() > 1), default=1)
    )
