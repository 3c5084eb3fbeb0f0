"""Applies the shared options, and says what is being measured."""

import argparse
from collections.abc import Iterator

import torch

import mixprec
from mixprec._core.backends import current_backend
from mixprec._tools.commands.info import cpu_name


def each_thread_count(options: argparse.Namespace) -> Iterator[int]:
    if options.backend:
        mixprec.set_backend(options.backend)
    print(f"CPU: {cpu_name()}. Instruction set: {options.isa}.")
    print(f"Backend: {current_backend()[0]}. torch {torch.__version__}.")
    print("A speed-up is the median of paired ratios, with its quartiles in brackets.")
    for threads in options.threads or sorted({1, torch.get_num_threads()}):
        torch.set_num_threads(threads)
        yield threads
