"""Looking into TorchScript modules, and torch's pass that folds their BatchNorm layers."""

import collections
from typing import Any

from torch.jit import ScriptModule

from mixprec._torch.lookup import private

_FEATURE = "folding BatchNorm in TorchScript"
_fold = private("torch._C:_jit_pass_fold_convbn", _FEATURE)
_wrap = private("torch.jit._recursive:wrap_cpp_module", _FEATURE)


def with_batch_norms_folded(module: ScriptModule) -> ScriptModule:
    """A copy. torch's pass heeds neither training mode, nor hooks, nor a layer's other uses."""
    return _wrap(_fold(module._c))


def reads_any_twice(module: Any, tensors: list[Any]) -> bool:
    """Whether the module's compiled ``forward`` uses one of its tensors in several places."""
    if not module._c._has_method("forward"):
        return False
    graph = module.inlined_graph
    values = {next(graph.inputs()).unique(): module._c}
    uses: collections.Counter[int] = collections.Counter()
    for node in graph.findAllNodes("prim::GetAttr"):
        if (owner := values.get(node.input().unique())) is not None:
            value = values[node.output().unique()] = owner.getattr(node.s("name"))
            uses[id(value)] += len(node.output().uses())
    return any(uses[id(tensor)] > 1 for tensor in tensors)
