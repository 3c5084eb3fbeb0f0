"""The commands of ``python -m mixprec``. Each module adds its own parser."""
