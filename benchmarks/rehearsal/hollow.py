"""Skips PyTorch's work on large tensors. Their pages are never touched, so they take neither time nor memory."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_LARGE = 1 << 24  # elements. Indices and masks, whose values decide what is launched, have no more than this


def _tensors_in(tree: Any) -> list[Any]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _blank(tensor: Any, device: str) -> Any:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


class Hollow(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, arguments: Sequence[Any] = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if op.is_view:
            return op(*arguments, **keywords)
        try:
            meta_arguments, meta_keywords = tree_map_only(
                torch.Tensor, lambda tensor: _blank(tensor, "meta"), (arguments, keywords)
            )
            if "device" in keywords:
                meta_keywords["device"] = torch.device("meta")
            shapes = op(*meta_arguments, **meta_keywords)
        except RuntimeError:  # the result's shape depends on values, or a tensor is sparse
            return op(*arguments, **keywords)
        if any(tensor.numel() > _LARGE for tensor in _tensors_in((arguments, shapes))):
            if op._schema.is_mutable:
                return keywords.get("out", arguments[0])
            return tree_map_only(torch.Tensor, lambda tensor: _blank(tensor, "cpu"), shapes)
        result = op(*arguments, **keywords)
        if "empty" in op.__name__ and not result.is_floating_point():
            result.fill_(1)  # no kernel will fill it, and the host may read a count or an index from it
        return result
