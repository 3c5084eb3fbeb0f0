"""The one way in which the lower levels reach code that knows other libraries."""

from torch.nn import Module


class Integration:
    """The defaults are right for a model that only uses torch."""

    def after_master_weights(self, model: Module) -> None:
        """The model's state dict now holds fp32 values for its 16-bit parameters."""


# Importing mixprec replaces it with that of `_hf`. So read it on use, as `integration.active`.
active = Integration()
