"""The commands of ``python -m mixprec``, each of which adds its own parser, and their helpers."""
