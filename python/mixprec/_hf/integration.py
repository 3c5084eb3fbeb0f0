"""What Hugging Face's libraries add to the steps of the lower levels."""

from torch.nn import Module

from mixprec._core import integration
from mixprec._hf import (
    adapters,
    compiling,
    experts,
    master_weights,
    models,
    offloading,
    random_tokens,
)
from mixprec._hf.quantization_config import update_configs


def _after_quantize(model: Module) -> None:
    adapters.mark_containers(model)
    update_configs(model)


def install() -> None:
    integration.active = integration.Integration(
        is_transposed_linear=models.is_conv1d,
        is_experts=experts.is_experts,
        between_experts=experts.between,
        after_experts=experts.after,
        product_name=experts.product_name,
        heads=models.heads,
        language_models=random_tokens.language_models,
        run_on_random_tokens=random_tokens.run,
        adapters=adapters.adapters_in,
        configs=lambda model: [part.config for part in models.pretrained_models(model)],
        after_quantize=_after_quantize,
        after_revert=update_configs,
        after_master_weights=master_weights.save_as_fp32,
        called_alone=compiling.called_alone,
        is_language_model=compiling.is_language_model,
        without_logits=compiling.without_logits,
        growing_cache=compiling.growing_cache,
        before_freezing=adapters.watch_new_adapters,
        offload=offloading.offload,
    )
