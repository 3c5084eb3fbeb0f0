"""The base of a mode that sees every operator on its way through the dispatcher."""

from typing import Any

from mixprec._torch.lookup import private

DispatchMode: Any = private("torch.utils._python_dispatch:TorchDispatchMode", "report with inputs")
