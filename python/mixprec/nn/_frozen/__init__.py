"""Layers whose weights are frozen at 8 or 4 bits, and the tensor that stands for such a weight."""
