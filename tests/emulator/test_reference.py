"""The emulator agrees with an H100 on the reference kernels, and finds each fault that is put into them."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tests.emulator import EmulatorError, reference


def operands(m, n, k, dtype=bfloat16):
    random = np.random.default_rng(0)
    return (random.integers(-3, 4, shape).astype(dtype) for shape in ((m, k), (k, n)))


def assert_product(c, a, b):
    exact = a.astype(np.float32) @ b.astype(np.float32)
    np.testing.assert_array_equal(c.astype(np.float32), exact.astype(c.dtype).astype(np.float32))


@pytest.mark.parametrize("mn", [0, 1])
@pytest.mark.parametrize("width", [32, 64, 128])
def test_descriptors_of_every_swizzle(width, mn):
    a, b = operands(64, 64, 64)
    assert_product(reference.swizzles(a, b, width, mn), a, b)


@pytest.mark.parametrize(("orders", "cluster"), [("CC", 2), ("FF", 1)])
def test_persistent_ring_with_ragged_edges(orders, cluster):
    a, b = (x.copy(order) for x, order in zip(operands(264, 136, 200), orders, strict=True))
    for seed in range(2):
        assert_product(reference.gemm_bf16(a, b, cluster=cluster, seed=seed), a, b)


def test_strided_convolution_through_im2col():
    pixels, _ = operands(3 * 14 * 14, 1, 64)
    _, weights = operands(1, 64, 9 * 64)
    image = pixels.reshape(3, 14, 14, 64)
    padded = np.pad(image, [(0, 0), (1, 1), (1, 1), (0, 0)])
    windows = np.concatenate([padded[:, r : r + 14 : 2, s : s + 14 : 2] for r in range(3) for s in range(3)], axis=3)
    convolution = {"TAPS": 3, "CHANNELS": 64, "SIDE": 7, "STRIDE": 2, "PAD": 1}
    c = reference.gemm_bf16(image, weights, bn=64, cluster=1, convolution=convolution)
    assert_product(c, windows.reshape(-1, 9 * 64), weights)


@pytest.mark.parametrize("wgmma", [False, True])
def test_ring_filled_by_cp_async(wgmma):
    a, b = operands(136, 72, 328)
    assert_product(reference.gemm_async(a, b, wgmma=wgmma), a, b)


@pytest.mark.parametrize(("dtype", "on_an_h100"), [(reference.TFLOAT32, 2.9e-4), (reference.FLOAT32, 7.8e-4)])
def test_tf32_has_the_error_of_the_hardware(dtype, on_an_h100):
    a, b = (np.random.default_rng(i).standard_normal(s, np.float32) for i, s in enumerate([(150, 100), (100, 192)]))
    error = np.linalg.norm(reference.gemm_tf32(a, b, dtype=dtype) - a @ b) / np.linalg.norm(a @ b)
    assert error == pytest.approx(on_an_h100, rel=0.05)


RING_FAULTS = {
    "no wait for a full stage": ("mbar_wait(full + 8 * ring.slot, ring.phase);", "", "in flight|too many arrivals"),
    "flipped phase": ("ring.phase ^ 1", "ring.phase", r"(?s)deadlock.*thread 0: waits for parity 0.*gemm_bf16.cu:\d+"),
    "stage released early": ("wgmma_wait<1>();", "wgmma_wait<2>();", "while a wgmma's read"),
    "too few bytes expected": ("mbar_expect(bar, STAGE_BYTES)", "mbar_expect(bar, STAGE_BYTES - BOX)", "in flight"),
    "no wait for the product": ("wgmma_wait<0>();", "", "in flight"),
    "no wgmma fence": ("wgmma_fence();", "if (tile == 0) wgmma_fence();", "since the last wgmma.fence"),
    "no proxy fence": ("fence_async_proxy();", "", "no fence.proxy.async"),
    "staging reused early": ("tma_store_wait_read<BN % 128 == 0>()", "", "while a TMA store's read"),
    "exit before the store": ("tma_store_wait_read<0>()", "", "exits before a TMA store"),
    "no cluster barrier": ("cluster_sync();", "", "initialised"),
    "too many registers": ("u32 232", "u32 240", "(?s)deadlock.*setmaxnreg"),
}


@pytest.mark.parametrize("fault", RING_FAULTS)
def test_faults_in_the_tma_ring_are_found(fault):
    *edit, finding = RING_FAULTS[fault]
    with pytest.raises(EmulatorError, match=finding):
        reference.gemm_bf16(*operands(256, 256, 256), edit=edit)


@pytest.mark.parametrize(
    ("wgmma", "edit", "finding"),
    [
        (True, ("if (WGMMA) fence_async_proxy();", ""), "no fence.proxy.async"),
        (True, ("__syncthreads();", ""), "in flight"),
        (False, ("wait<AHEAD - 1>", "wait<AHEAD>"), "cp.async is in flight"),
    ],
)
def test_faults_in_the_cp_async_ring_are_found(wgmma, edit, finding):
    with pytest.raises(EmulatorError, match=finding):
        reference.gemm_async(*operands(128, 64, 320), wgmma=wgmma, edit=edit)


def test_a_block_must_outlive_the_arrivals_that_it_is_owed():
    drain = "for (int s = 0; s < STAGES; s++, ring.advance(STAGES)) mbar_wait(empty + 8 * ring.slot, ring.phase ^ 1);"
    with pytest.raises(EmulatorError, match="has exited while it was still owed"):
        for seed in range(16):
            reference.gemm_tf32(*operands(32, 64, 32, np.float32), bm=16, consumers=1, edit=(drain, ""), seed=seed)
