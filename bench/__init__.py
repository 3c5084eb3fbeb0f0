"""Benchmarks of mixprec against what a user would pick instead: ``python -m bench``."""
