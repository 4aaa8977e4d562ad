"""What the kernel suite shares: data that every back end computes exactly, and a way to record many tiles at once."""

import math

import ml_dtypes
import numpy as np

import tegula
import tegula.language as tl

bf16, e4m3, e5m2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
INTEGERS = (np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64)
FLOATS = (e4m3, e5m2, bf16, np.float16, np.float32, np.float64)
UNTOUCHED = 77


def named(value):
    """A test's id for a parameter."""
    if isinstance(value, dict):
        return ",".join(f"{key}={named(each)}" for key, each in value.items())
    if isinstance(value, tuple):
        return "x".join(map(named, value))
    return np.dtype(value).name if isinstance(value, type) else str(value)


def small_integers(*shape, dtype=np.float32, most=3, seed=0):
    return np.random.default_rng([seed, *shape]).integers(-most, most + 1, shape).astype(dtype)


def shuffled(*shape, dtype=np.int32):
    """All different, so that an element in the wrong place shows."""
    return np.random.default_rng(shape).permutation(math.prod(shape)).reshape(shape).astype(dtype)


def surrounded(array, filler, before=0, stride=None):
    """A copy of a matrix in a buffer of `filler`, which is its `base`, with the given start and row stride."""
    rows, columns = array.shape
    stride = stride or (columns + 16) // 16 * 16
    buffer = np.full(before + (rows + 2) * stride, filler, array.dtype)
    view = buffer[before + stride : before + (rows + 1) * stride].reshape(rows, stride)[:, :columns]
    view[...] = array
    return view


def assert_same(actual, expected, label=""):
    """Equal bit for bit, except that all NaNs are alike."""
    expected = np.broadcast_to(np.asarray(expected).astype(actual.dtype), actual.shape)
    if actual.dtype.type in FLOATS:
        with np.errstate(invalid="ignore"):
            actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        np.testing.assert_array_equal(actual, expected, label)
        actual, expected = (np.signbit(each) & (each == 0) for each in (actual, expected))
        label += " (the sign of zero)"
    np.testing.assert_array_equal(actual, expected, label)


def assert_equal(actual, expected, label=""):
    """Equal as numbers."""
    assert np.shape(actual) == np.shape(expected), label
    np.testing.assert_array_equal(*(np.asarray(each).astype(np.float64) for each in (actual, expected)), label)


@tegula.jit
def positions(SHAPE: tl.constexpr):
    """Row-major offsets, made as users make them."""
    if len(SHAPE) == 0:
        return 0
    elif len(SHAPE) == 1:
        return tl.arange(0, SHAPE[0])
    elif len(SHAPE) == 2:
        return tl.arange(0, SHAPE[0])[:, None] * SHAPE[1] + tl.arange(0, SHAPE[1])[None, :]
    else:
        return tl.expand_dims(positions(SHAPE[:-1]), -1) * SHAPE[-1] + tl.arange(0, SHAPE[-1])


@tegula.jit
def record(out, tiles):
    """Stores the tiles one after the other."""
    for i in tl.static_range(len(tiles)):
        tl.store(out + positions(tiles[i].shape), tiles[i])
        out += tiles[i].numel


class Record:
    """An array for `record` to fill, and what should be in it afterwards."""

    def __init__(self, expected, dtype=np.int32):
        self.expected = [np.asarray(each) for each in expected]
        self.out = np.full(sum(each.size for each in self.expected) + 64, UNTOUCHED, dtype)

    def check(self, compare=assert_equal):
        *parts, rest = np.split(self.out, np.cumsum([each.size for each in self.expected]))
        for number, (part, expected) in enumerate(zip(parts, self.expected, strict=True)):
            compare(part.reshape(expected.shape), expected, f"tile {number} of {self.out.dtype}")
        assert_same(rest, UNTOUCHED, "after the last tile")
