"""Random numbers against Triton's streams and Philox's published answers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tegula
import tegula.language as tl


def test_the_streams_are_tritons(backend):
    @tegula.jit
    def kernel(seeds, words, floats):
        row, offsets = tl.program_id(0) * 2, tl.arange(0, 2)
        seed = tl.load(seeds + tl.program_id(0))
        tl.store(words + row + offsets, tl.randint(seed, offsets))
        tl.store(floats + row + offsets, tl.rand(seed, offsets))
        tl.store(floats + 4 + row + offsets, tl.randn(seed, offsets))

    words, floats = np.zeros(4, np.uint32), np.zeros((2, 4), np.float32)
    kernel[(2,)](np.array([0, 123], np.int32), words, floats)
    assert_array_equal(words[:3], [0x6627E8D5, 0xF8E4CCA4, 0x11237CDC])
    assert_allclose(floats[:, :3], [[0.7980929, 0.0555176, 0.1338955], [0.0465515, -0.3883614, 0.6753044]], atol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "wanted"),
    [
        (np.uint32, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (np.uint64, np.random.Philox(counter=2**256 - 2, key=2**64 - 1).random_raw(4)),
    ],
)
def test_philox_with_every_bit_set(host_backend, dtype, wanted):
    @tegula.jit
    def kernel(words, seed):
        word = tl.load(words)
        results = tl.philox(seed, word, word, word, word)
        for index in tl.static_range(4):
            tl.store(words + index, results[index])

    words = np.full(4, np.iinfo(dtype).max, dtype)
    kernel[(1,)](words, 2**64 - 1)
    assert_array_equal(words, np.array(wanted, dtype))


def test_wide_offsets_use_their_high_half(host_backend):
    @tegula.jit
    def kernel(out, offset):
        tl.store(out, tl.randint(7, offset))
        tl.store(out + 1, tl.philox(7, 5, 3, 0, 0)[0])
        tl.store(out + 2, tl.randint(7, 5))

    out = np.zeros(3, np.uint32)
    kernel[(1,)](out, 3 * 2**32 + 5)
    assert out[0] == out[1] != out[2]


def test_four_streams_are_independent_and_well_distributed(host_backend):
    @tegula.jit
    def kernel(out, seed):
        offsets = tl.arange(0, 3000)
        streams = tl.rand4x(seed, offsets) + tl.randn4x(seed + 1, offsets)
        for index in tl.static_range(8):
            tl.store(out + index * 3000 + offsets, streams[index])

    out = np.zeros((8, 3000), np.float32)
    kernel[(1,)](out, 42)
    assert_allclose(out.mean(1), [0.5] * 4 + [0] * 4, atol=0.06)
    assert_allclose(out.std(1), [12**-0.5] * 4 + [1] * 4, rtol=0.05)
    assert_allclose(np.corrcoef(out), np.eye(8), atol=0.07)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_uniform_floats_never_reach_one(host_backend, dtype):
    @tegula.jit
    def kernel(words, out):
        tl.store(out + tl.arange(0, 4), tl.uint_to_uniform_float(tl.load(words + tl.arange(0, 4))))

    out = np.zeros(4, np.float32)
    kernel[(1,)](np.array([0, -1, np.iinfo(dtype).max, np.iinfo(dtype).min], dtype), out)
    assert out[0] == out[1] == 0 and 0.9999 < out[2] == out[3] < 1
