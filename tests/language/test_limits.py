"""Tiles that are too large compile, or are refused at their line."""

import re

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tegula.errors import CompilationError, OutOfResources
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


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_a_tile_of_4_by_65536_compiles_for_a_gpu(target):
    compiled = centre.for_target(target).compile(np.zeros(1, np.float32), (4, 65536))
    assert ("blocks share the tiles" in compiled.explain()) == (target == "sm_90a")


@tegula.jit
def deep_product(a, b, c, steps):
    total = tl.zeros((64, 256), tl.float32)
    for step in range(steps):
        x = a.load([0, step * 512])
        y = b.load([step * 512, 0])
        total = tl.dot(x, y, total)
    c.store([0, 0], total)


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_tiles_that_overfill_shared_memory_with_one_stage_are_listed(target):
    kinds = [(np.float16, (64, 512)), (np.float16, (512, 256)), (np.float32, (64, 256))]
    descriptors = [tegula.TensorDescriptor.from_tensor(np.zeros(shape, dtype), shape) for dtype, shape in kinds]
    with pytest.raises(OutOfResources) as caught:
        deep_product.for_target(target).compile(*descriptors, 5)
    assert re.findall(r"(\d+) bytes for .* at .*test_limits\.py:\d+", str(caught.value)) == ["65536", "262144"]
