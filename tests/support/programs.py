"""Programs that are written by hand, so that many shapes need no capture."""

import math

import torch

from mixprec import _C
from mixprec._compile.layouts import TYPE_CODES


def run_program(tensors, instructions, threads=1):
    """Tensor i is view i."""
    views = [(at, TYPE_CODES[x.dtype], 0, x.shape, x.stride()) for at, x in enumerate(tensors)]
    program = _C.Program(len(tensors), 0, views, instructions)
    assert program.run([], tuple(tensors), torch.empty(0), False, threads, None) is None


def attend(query, key, value, mask, scale, cap, causal, threads):
    result = query.new_full((*query.shape[:3], value.shape[3]), math.nan)
    masks = [] if mask is None else [mask.expand(*query.shape[:3], key.shape[2])]
    options = scale, cap, causal, TYPE_CODES[query.dtype], False
    instruction = _C.attention_instruction(0, 1, 2, 3, 4 if masks else None, *options)
    run_program([query, key, value, result, *masks], [instruction], threads)
    return result


def exact_attention(query, key, value, mask, scale, cap, causal):
    key, value = (
        x.double().repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value)
    )
    logits = query.double() @ key.mT * scale
    logits = cap * torch.tanh(logits / cap) if cap else logits
    if causal:
        mask = torch.ones(logits.shape[2:], dtype=torch.bool).tril()
    if mask is not None:
        logits = logits.where(mask, -math.inf) if mask.dtype == torch.bool else logits + mask
    return logits.softmax(-1).nan_to_num(0.0) @ value
