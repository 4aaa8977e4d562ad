"""Tiles that are too large compile, or are refused at their line."""

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tegula.errors import CompilationError
from tests.language.tiles import assert_equal, small_integers


@tegula.jit
def centre(x, SHAPE: tl.constexpr):
    offsets = tl.arange(0, SHAPE[0])[:, None] * SHAPE[1] + tl.arange(0, SHAPE[1])[None, :]
    tile = tl.load(x + offsets)
    tl.store(x + offsets, tile - tl.sum(tile, 1)[:, None])


def test_a_tile_of_4_by_65536_runs_on_the_host(host_backend):
    x = small_integers(4, 65536)
    expected = x - x.sum(1, keepdims=True)
    centre[(1,)](x, x.shape)
    assert_equal(x, expected)


def test_a_tile_past_the_languages_limit_is_refused_with_the_limit(host_backend):
    with pytest.raises(CompilationError, match=r"(?s)test_limits\.py:\d+.*(1048576|1,048,576|2\^20)"):
        centre[(1,)](np.zeros(1, np.float32), (32, 65536))
