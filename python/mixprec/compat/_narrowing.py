"""16-bit weights without masters, which IPEX's ``optimize`` and Paddle's ``decorate`` make."""

from functools import partial

import torch
from torch import nn

from mixprec._core.commits import commit
from mixprec._core.selection import Patterns
from mixprec._optim.attach import check_narrowable, parameters_left_alone
from mixprec._optim.masters import DATA, plain_data


def narrow_for_inference(model: nn.Module, dtype: torch.dtype, exclude: Patterns = None) -> None:
    """Rounds the parameters that ``master_weights`` would narrow, and keeps no fp32 values."""
    check_narrowable(model)
    if any(isinstance(m, nn.parallel.DistributedDataParallel) for m in model.modules()):
        raise ValueError("narrow the model's weights before wrapping it in DistributedDataParallel")
    left_alone = parameters_left_alone(model, exclude)
    chosen = [p for p in model.parameters() if p not in left_alone]
    commit(
        *(partial(setattr, p, "grad", None) for p in chosen),
        *(partial(DATA.__set__, p, plain_data(p).to(dtype)) for p in chosen),
    )
