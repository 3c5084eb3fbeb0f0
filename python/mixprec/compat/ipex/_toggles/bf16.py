"""float32 products and convolutions whose operands are rounded to bf16."""

from typing import Any

from mixprec._accelerate import convolution, products
from mixprec._accelerate.routes import Route, last_call
from mixprec.compat.ipex._toggles.state import are_followed

NOTE = "by the bf16 toggle"

# Products with a vector stay in float32: they serve optimizers and norms, not layers.
_MATRIX_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "addbmm", "_addmm_activation")


def _toggled(name: str, route: Route) -> Route:
    is_bmm = name.startswith("bmm")

    def toggled(*arguments: Any, **options: Any) -> Any:
        # Rotary embeddings form an outer product with positions, which bf16 cannot hold.
        if not are_followed() or (is_bmm and arguments[0].shape[-1:] == (1,)):
            return None
        result = route(*arguments, **options)
        if result is not None:
            last_call.description = "bf16", NOTE
        return result

    return toggled


ROUTES = {
    name: _toggled(name, route)
    for name, route in (products.ROUTES | convolution.ROUTES).items()
    if name in convolution.ROUTES or name.removesuffix(".out").rstrip("_") in _MATRIX_PRODUCTS
}
