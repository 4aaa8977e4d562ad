"""Attention."""

from typing import Any

from tegula.frameworks.dispatch import call
from tegula.library.attention import ATTENTION
from tegula.library.attention.shapes import AttentionOptions


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    lengths: Any = None,
    config: Any = None,
) -> Any:
    """softmax(scale q kᵀ) v, for arrays of [batch, heads, length, dim] with any strides.

    k and v may have fewer heads than q, and another length. `scale` is 1 / sqrt(dim) by default. Query i sees the keys
    up to i if `is_causal`, and those from i - left to i + right with `window=(left, right)`. `lengths` is an int32
    array on the device with each sequence's number of keys. With it, the last query is aligned to a sequence's last
    key. A query that sees no key gives zeros.
    """
    options = AttentionOptions(bool(is_causal), scale, tuple(window) if isinstance(window, list) else window, config)
    return call(ATTENTION, (q, k, v, lengths), options)[0]
