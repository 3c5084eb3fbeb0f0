"""Walks nested containers, with those that libraries register, such as transformers' outputs."""

from mixprec._torch.lookup import private

_FEATURE = "tensors inside tuples, lists and dicts"

tree_flatten = private("torch.utils._pytree:tree_flatten", _FEATURE)
tree_flatten_with_path = private("torch.utils._pytree:tree_flatten_with_path", _FEATURE)
tree_leaves = private("torch.utils._pytree:tree_leaves", _FEATURE)
tree_map = private("torch.utils._pytree:tree_map", _FEATURE)
tree_map_only = private("torch.utils._pytree:tree_map_only", _FEATURE)
tree_unflatten = private("torch.utils._pytree:tree_unflatten", _FEATURE)
