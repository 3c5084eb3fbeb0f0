"""Which of a model's matrix weights our layers hold. Coverage is counted in their bytes."""

import re
import warnings
from collections.abc import Collection, Iterable
from typing import NamedTuple

from torch import nn

from mixprec._core import integration
from mixprec._core.repeats import group_repeats
from mixprec.nn._conversion.kinds import is_mixture
from mixprec.nn._frozen.weight import FrozenWeight
from mixprec.nn._layer import ConvertedLayer

# The share of the bytes above which we warn. It is a judgement: a few small layers should stay
# below it, and the experts of a mixture should not.
_WARNING_SHARE = 0.2
_MOST_NAMES = 5
# The names of weights, with those that pruning and parametrizations give them.
_WEIGHT = re.compile(r"(parametrizations\.)?((in|q|k|v)_proj_)?weight(_orig|_g|_v|\..*)?$")
_EXPERTS = re.compile(r"(parametrizations\.)?(gate_up|up|down)_proj(\..*)?$")
LOOKUPS = (nn.Embedding, nn.EmbeddingBag)


class Matrix(NamedTuple):
    """A float parameter with two or more dimensions."""

    name: str
    # In its float dtype, also if it is frozen, so that shares do not depend on the precision.
    bytes: int
    is_frozen: bool
    # Each module that holds it, with its name there.
    holders: list[tuple[nn.Module, str]]

    def is_weight_of(self, layers: Collection[int]) -> bool:
        """Whether one of the layers with these ids multiplies by it, or by what is made from it."""
        return any(
            id(layer) in layers and (_EXPERTS if is_mixture(layer) else _WEIGHT).match(name)
            for layer, name in self.holders
        )


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """With those from which a parametrization computes one. Lazy ones have no size yet."""
    own = dict(module.named_parameters(recurse=False))
    if nn.utils.parametrize.is_parametrized(module):
        own.update(module.get_submodule("parametrizations").named_parameters("parametrizations"))
    return {name: x for name, x in own.items() if not nn.parameter.is_lazy(x)}


def matrices(model: nn.Module) -> list[Matrix]:
    found: dict[int, Matrix] = {}
    for path, module in model.named_modules():
        for name, x in own_parameters(module).items():
            if x.is_floating_point() and x.dim() >= 2 + is_mixture(module):  # Biases are stacked.
                size, full_name = x.numel() * x.dtype.itemsize, f"{path}.{name}".removeprefix(".")
                matrix = Matrix(full_name, size, isinstance(x, FrozenWeight), [])
                found.setdefault(id(x), matrix).holders.append((module, name))
    return list(found.values())


def warn_if_much_is_left(
    model: nn.Module,
    scope: Iterable[nn.Module],
    *,
    quantized: bool = True,
    stacklevel: int = 2,
) -> None:
    """For a finished model. ``scope`` is what ``selection.scope`` made of the user's filters.

    Embeddings count only if it was ``quantized``, since they have no product to convert.
    """
    wanted = set(map(id, scope))
    if quantized:
        wanted -= set(map(id, integration.active.adapters(model)))
    counted = [
        matrix
        for matrix in matrices(model)
        if all(id(holder) in wanted for holder, _ in matrix.holders)
        and (quantized or not all(isinstance(holder, LOOKUPS) for holder, _ in matrix.holders))
    ]
    converted = {id(layer) for layer in model.modules() if isinstance(layer, ConvertedLayer)}
    left = [x for x in counted if not (x.is_frozen or x.is_weight_of(converted))]
    share = sum(x.bytes for x in left) / max(1, sum(x.bytes for x in counted))
    if share > _WARNING_SHARE:
        warnings.warn(
            f"mixprec left {share:.0%} of the bytes of the model's matrix weights as they were: "
            f"{_names(left)}. print(mixprec.report(model)) says why; exclude them to accept it",
            stacklevel=stacklevel + 1,
        )


def _names(left: list[Matrix]) -> str:
    """The largest first. Those that differ only in a block's number are named once."""
    groups = [group for _, group in group_repeats(left)]
    largest = sorted(groups, key=lambda group: -sum(x.bytes for x in group))
    names = [x.name + (f" and {len(rest)} like it" if rest else "") for x, *rest in largest]
    return ", ".join(names[:_MOST_NAMES]) + (", and more" if names[_MOST_NAMES:] else "")
