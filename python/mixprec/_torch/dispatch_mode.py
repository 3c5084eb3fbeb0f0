"""The base of a mode that sees every operator on its way through the dispatcher."""

from typing import Any

from mixprec._torch.lookup import private

_Base: Any = private("torch.utils._python_dispatch:TorchDispatchMode", "report with inputs")


class EagerDispatchMode(_Base):
    """For runs in which nothing is compiled. It also sees operators such as ``torch.cond``."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping would import Dynamo, which takes a second.
