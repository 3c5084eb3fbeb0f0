"""``paddle.static``."""

__all__ = ["BuildStrategy"]


class BuildStrategy:
    """Holds Paddle's fusion and memory switches. torch.compile makes those choices itself."""
