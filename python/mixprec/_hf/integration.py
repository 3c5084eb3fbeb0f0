"""What Hugging Face's libraries add to the steps of the lower levels."""

from torch.nn import Module

from mixprec._core import integration
from mixprec._hf.master_weights import label_as_fp32


class HuggingFace(integration.Integration):
    def after_master_weights(self, model: Module) -> None:
        label_as_fp32(model)


def install() -> None:
    integration.active = HuggingFace()
