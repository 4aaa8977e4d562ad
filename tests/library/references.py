"""Attention, grouped products and scales in plain PyTorch."""

import torch


def attention(q, k, v, is_causal=False, scale=None, window=None, lengths=None):
    keys = torch.arange(k.shape[2], device=q.device)
    positions = torch.arange(q.shape[2], device=q.device)[:, None]
    visible = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device)
    if lengths is not None:
        lengths = lengths.clamp(0, k.shape[2])[:, None, None, None]
        positions = positions + lengths - q.shape[2]
        visible = visible & (keys < lengths)
        k, v = (torch.where(keys[:, None] < lengths, each, 0) for each in (k, v))
    left, right = window or (None, None)
    if is_causal:
        visible = visible & (keys <= positions)
    if left is not None:
        visible = visible & (keys >= positions - left)
    if right is not None:
        visible = visible & (keys <= positions + right)
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    return (scores.masked_fill(~visible, torch.finfo(q.dtype).min).softmax(-1) * visible) @ v


def grouped_matmul(a, b, ends):
    products = []
    start = 0
    for matrix, end in zip(b, ends.tolist(), strict=True):
        end = min(max(end, start), len(a))
        products.append(a[start:end] @ matrix)
        start = end
    return torch.cat([*products, a.new_zeros(len(a) - start, b.shape[2])])


def scaled(x, scales):
    if scales is None:
        return x
    for axis, count in enumerate(getattr(scales, "shape", ())):
        block = 128 if x.shape[axis] % count else x.shape[axis] // count
        scales = scales.index_select(axis, torch.arange(x.shape[axis], device=x.device) // block)
    return x * scales
