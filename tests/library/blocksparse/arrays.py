"""Sparse arrays spelled out as dense ones in PyTorch, which gives the block-sparse ops their reference."""

import numpy as np
import torch


def packed(dense, layout, block):
    batch, (heads, rows, columns) = len(dense), layout.shape
    return dense.reshape(batch, heads, rows, block, columns, block).transpose(3, 4)[:, torch.tensor(layout != 0)]


def unpacked(sparse, layout, block, absent=0.0):
    batch, (heads, rows, columns) = len(sparse), layout.shape
    dense = sparse.new_full((batch, heads, rows, columns, block, block), absent)
    dense[:, torch.tensor(layout != 0)] = sparse
    return dense.transpose(3, 4).reshape(batch, heads, rows * block, columns * block)


def operand_shapes(layout, block, mode, flags, batch, free):
    """The shapes of a and b as they are stored."""
    heads, rows, columns = layout.shape
    turned = dict(zip("abc", flags, strict=True))["cab"[mode.index("s")]]
    down, across = (rows * block, columns * block)[:: -1 if turned else 1]
    m, k, n = {"sdd": (down, free, across), "dsd": (down, across, free), "dds": (free, down, across)}[mode]
    return [
        (batch, int(layout.sum()), block, block) if letter == "s" else (batch, heads, *sides[:: -1 if flag else 1])
        for letter, sides, flag in zip(mode[1:], ((m, k), (k, n)), flags, strict=False)
    ]


def dense_product(layout, block, mode, flags, a, b):
    a, b = (unpacked(x, layout, block) if letter == "s" else x for x, letter in zip((a, b), mode[1:], strict=True))
    c = (a.mT if flags[0] else a) @ (b.mT if flags[1] else b)
    c = c.mT if flags[2] else c
    return packed(c, layout, block) if mode == "sdd" else c


def dense_softmax(layout, block, a, scale, is_causal):
    scores = unpacked(a * scale, layout, block, -np.inf)
    if is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[2:], dtype=torch.bool).triu(1), -np.inf)
    blind = (scores == -np.inf).all(-1, keepdim=True)
    return packed(scores.masked_fill(blind, 0).softmax(-1) * ~blind, layout, block)
