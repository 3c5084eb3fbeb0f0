"""Refuses a torch that is too old, as one installed after mixprec may be."""

import re

import torch

if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < (2, 9):
    raise ImportError(
        f"mixprec needs torch 2.9 or later, found {torch.__version__};"
        " run: pip install --upgrade 'torch>=2.9'"
    )
