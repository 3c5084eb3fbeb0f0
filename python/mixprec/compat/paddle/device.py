"""``paddle.device``: a device is one of mixprec's backends or plug-ins."""

import mixprec
from mixprec._core.backends import current_backend

__all__ = ["get_device", "set_device"]


def set_device(device: str) -> str:
    """Selects a backend, as ``name`` or ``name:0``. ``"cpu"`` is the automatic choice."""
    if not isinstance(device, str):
        raise TypeError(f"device must be 'cpu' or one of {mixprec.backends()}, got {device!r}")
    name = device.removesuffix(":0")
    mixprec.set_backend(None if name == "cpu" else name)
    return device


def get_device() -> str:
    """The backend in use."""
    return current_backend()[0]
