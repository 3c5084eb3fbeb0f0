"""Running a language model without data. Its layers' inputs are about as large as on real text."""

import inspect
from typing import Any

import torch
from torch.nn import Module

from mixprec._torch.lookup import imported_class

_TOKENS = 512
_RESERVED_POSITIONS = 2  # RoBERTa's start after its padding index.


def language_models(model: Module) -> dict[str, Module]:
    if isinstance(model, imported_class("transformers.modeling_utils", "PreTrainedModel")):
        return {"": model} if model.main_input_name == "input_ids" else {}
    return {
        f"{name}.{path}".removesuffix("."): part
        for name, child in model.named_children()
        for path, part in language_models(child).items()
    }


def run(inner: Any) -> None:
    positions = getattr(inner.config.get_text_config(), "max_position_embeddings", None) or 0
    length = (
        min(positions - _RESERVED_POSITIONS, _TOKENS)
        if positions > _RESERVED_POSITIONS
        else _TOKENS
    )
    vocabulary, generator = len(inner.get_input_embeddings().weight), torch.Generator()
    ids = torch.randint(vocabulary, (1, _TOKENS), generator=generator.manual_seed(0), device="cpu")
    accepted = inspect.signature(type(inner).forward).parameters
    for row in ids.split(length, 1):
        options = {"attention_mask": torch.ones_like(row), "use_cache": False, "logits_to_keep": 1}
        options["decoder_input_ids"] = row
        # Past a compiled model's own forward, and past its hooks.
        type(inner).forward(
            inner, input_ids=row, **{k: x for k, x in options.items() if k in accepted}
        )
