"""The one way in which the lower levels reach code that knows other libraries."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch.nn import Module


class Integration(NamedTuple):
    # Whether a class is another library's Linear, with a weight of shape [in, out].
    is_transposed_linear: Callable[[type], bool]
    # Whether a class holds a mixture's experts, as transformers' experts interface has them.
    is_experts: Callable[[type], bool]
    # Such a module's own gate or activation, and its norm of the results, given each row's expert.
    between_experts: Callable[[Any, torch.Tensor], torch.Tensor]
    after_experts: Callable[[Any, torch.Tensor, torch.Tensor], torch.Tensor]
    # For another library's operator, the name of torch's product that it stands for, or "".
    product_name: Callable[[Any], str]
    # The layers that turn a model's last features into its logits, with all inside them.
    heads: Callable[[Module], list[Module]]
    # By name, the outermost parts of a model that take token ids, and running one on random ones.
    language_models: Callable[[Module], dict[str, Module]]
    run_on_random_tokens: Callable[[Module], None]
    # The modules in a model that are adapters, which are there to be trained.
    adapters: Callable[[Module], list[Module]]
    # The objects, other than modules, whose attributes `after_quantize` and `after_revert` set.
    configs: Callable[[Module], list[Any]]

    after_quantize: Callable[[Module], None]
    after_revert: Callable[[Module], None]
    after_master_weights: Callable[[Module], None]

    # The parts of a model that are called without it, and so are compiled too.
    called_alone: Callable[[Module], list[Module]]
    is_language_model: Callable[[Module], bool]
    # Such a model's result for these keyword arguments, with no logits if it has a loss.
    without_logits: Callable[[Any, dict[str, Any]], Any]
    # Surrounds a captured call with these arguments.
    growing_cache: Callable[[tuple[Any, ...], dict[str, Any]], AbstractContextManager[None]]

    # It runs before each frozen weight is made, also when one is unpickled.
    before_freezing: Callable[[], None]
    # A frozen weight's counterpart on the meta device, from which it can be brought back.
    offload: Callable[[Any, torch.dtype], torch.Tensor]


# Importing mixprec sets it, after the lower levels. So read it on use, as `integration.active`.
active: Integration
