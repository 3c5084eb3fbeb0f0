"""The stages of loading a folder."""

from contextlib import ExitStack
from pathlib import Path

import torch
from transformers import PreTrainedModel

from .._convert import convert
from . import files, layouts, skeleton
from .fill import Request, fill_float, fill_quantized
from .memory import trimming
from .plan import plan
from .schemes import Declarations

_HALVES = (torch.bfloat16, torch.float16)


def load(folder: Path, name: str, request: Request, dtype: torch.dtype | None) -> PreTrainedModel:
    config, section = skeleton.read_config(folder)
    config.name_or_path = name
    declarations: Declarations | None = Declarations(folder / files.CONFIG, section)
    with ExitStack() as stack, torch.inference_mode(False), torch.no_grad():
        listing, tensors = files.open_tensors(folder, stack)
        usual = torch.float32
        if layouts.is_own_format(tensors):
            declarations = None
            usual = config.dtype if isinstance(config.dtype, torch.dtype) else usual
        if request.dtype in _HALVES:
            usual = request.dtype
        model = skeleton.build(folder, config, dtype or usual)
        steps = plan(model, listing, tensors, declarations)
        if request.dtype in _HALVES:
            convert(model, request.dtype, None, request.include, request.exclude)
            for step in trimming(steps):
                fill_float(model, step)
        else:
            fill_quantized(model, steps, request)
    return model
