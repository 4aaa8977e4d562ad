"""Accesses whose consecutive axis is hidden by `%` and `//`."""

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tegula.driver.cpu.device import cpu_device
from tegula.runtime.devices import host_arrays_on
from tests.backends.cpu.running import TARGETS

CENTRE = 1 << 15
LIMIT = 2**31 - 1


@tegula.jit(do_not_specialize=["start"])
def by_parts(source, out, marks, start, period, limit, WAY: tl.constexpr):
    lane = tl.arange(0, 200)
    x = start + lane
    if WAY == "shift":
        inner = x & 31
        outer = (x >> 5) % 7
    else:
        inner = x % period
        outer = x // period % 7
    tl.store(out + lane, tl.load(source + (inner + 300 * outer), lane < limit, -1))
    tl.store(out + 200 + lane, tl.load(source + outer, lane % 3 > 0, -1))
    tl.store(marks + (inner + 300 * outer), 1, lane < limit)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("way", "period"), [("divide", 49), ("divide", tl.constexpr(49)), ("shift", 32)], ids=str)
def test_each_period_is_followed_across_zero_and_the_end_of_the_integers(target, way, period):
    source = np.arange(2 * CENTRE, dtype=np.int32)
    size = int(getattr(period, "value", period))
    for start in (0, 5, 1000, -100, -1000, LIMIT - 90, LIMIT - 199):
        out = np.zeros((2, 200), np.int32)
        marks = np.zeros_like(source)
        with host_arrays_on(cpu_device(target)):
            compiled = by_parts[(1,)](source[CENTRE:], out, marks[CENTRE:], start, period, 190, way)
        lane = np.arange(200)
        x = (start + lane).astype(np.int32)
        inner = x % size if way == "shift" else np.fmod(x, size)
        outer = np.fmod((x.astype(int) - inner) // size, 7)
        places = CENTRE + inner + 300 * outer
        np.testing.assert_array_equal(out[0], np.where(lane < 190, places, -1))
        np.testing.assert_array_equal(out[1], np.where(lane % 3 > 0, CENTRE + outer, -1))
        np.testing.assert_array_equal(np.flatnonzero(marks), np.unique(places[:190]))
    assert compiled.explain().count("within each period of the index") == 2
    assert "load: one element for each vector" in compiled.explain()


@tegula.jit
def channel_sums(image, sums, running, CHANNELS: tl.constexpr):
    """As Inductor writes the statistics of an image with channels last, in two parts."""
    x = tl.program_id(0) * 32 + tl.arange(0, 32)[:, None]
    total = tl.zeros((32, 8), tl.float32)
    for first in range(0, 24, 8):
        pixel = first + tl.arange(0, 8)[None, :]
        total += tl.load(image + x % CHANNELS + CHANNELS * pixel + 24 * CHANNELS * (x // CHANNELS))
    tl.store(sums + x, tl.sum(total, 1)[:, None])
    tl.store(running + x + 2 * CHANNELS * tl.arange(0, 8)[None, :], tl.cumsum(total, 1))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("channels", [48, 64])
def test_vectors_and_stored_tiles_follow_the_channels(target, channels):
    image = np.random.default_rng(0).integers(0, 9, (2, 3, 8, channels)).astype(np.float32)
    sums = np.zeros((2, channels), np.float32)
    running = np.zeros((8, 2, channels), np.float32)
    with host_arrays_on(cpu_device(target)):
        compiled = channel_sums[(channels // 16,)](image, sums, running, channels)
    np.testing.assert_array_equal(sums, image.sum((1, 2)))
    np.testing.assert_array_equal(running, image.sum(1).cumsum(1).transpose(1, 0, 2))
    assert "along axis 1" not in compiled.explain()
    assert "scatter" not in compiled.asm["llvm"]


@tegula.jit
def quotients(out, START: tl.constexpr):
    lane = tl.program_id(0) * 64 + tl.arange(0, 64)
    x = lane + START
    tl.store(out + lane, 100 * (x // 7) + x % 7)


@pytest.mark.parametrize("start", [0, -30])
def test_only_an_index_that_is_never_negative_is_divided_without_its_sign(start):
    out = np.zeros(128, np.int32)
    with host_arrays_on(cpu_device()):
        compiled = quotients[(2,)](out, start)
    x = np.arange(128) + start
    np.testing.assert_array_equal(out, 100 * np.trunc(x / 7) + np.fmod(x, 7))
    assert (" sdiv <" in compiled.asm["llvm"]) == (start < 0)
