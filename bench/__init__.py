"""Benchmarks of mixprec against stock PyTorch. Run one with ``python -m bench.NAME --help``."""
