"""float32 products and convolutions whose operands are rounded to bf16."""

from typing import Any

from mixprec._accelerate import convolution, matmul
from mixprec._core.state import Kernel, describe_call

NOTE = "by the bf16 toggle"


def _toggled(name: str, kernel: Kernel) -> Kernel:
    is_bmm = name.startswith("bmm")

    def toggled(*arguments: Any, **options: Any) -> Any:
        # Rotary embeddings form an outer product with positions, which bf16 cannot hold.
        if is_bmm and arguments[0].shape[-1:] == (1,):
            return None
        result = kernel(*arguments, **options)
        if result is not None:
            describe_call("bf16", NOTE)
        return result

    return toggled


# Products with a vector stay in float32: they serve optimizers and norms, not layers.
KERNELS = {
    name: _toggled(name, kernel)
    for name, kernel in (matmul.MATRIX_KERNELS | convolution.KERNELS).items()
}
