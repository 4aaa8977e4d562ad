"""A rotated loop gives the same result, and a loop that cannot be rotated stays as it is."""

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tegula.bench.kernels import attention
from tests.backends.cuda.schedule import test_loops
from tests.backends.cuda.schedule.test_loops import integers, remarks, square, times

pytestmark = test_loops.pytestmark


@pytest.mark.parametrize(
    ("causal", "options"),
    [
        (False, {"BLOCK": 128, "STEP": 128, "num_warps": 8, "num_stages": 2}),
        (True, {"BLOCK": 128, "STEP": 64, "num_warps": 8, "num_stages": 3, "persistent": True}),
        (True, {"BLOCK": 192, "STEP": 96, "num_warps": 12, "num_stages": 2}),
    ],
)
def test_rotation_and_turns_leave_attention_as_it_was(backend, causal, options):
    q, k, v = np.random.default_rng(0).normal(size=(3, 1, 3, 384, 64)).astype(np.float16)
    outputs, sums = np.zeros((2, *q.shape), np.float16), np.zeros((2, 1, 3, 384), np.float32)
    compiled = attention.attention(q, k, v, outputs[0], sums[0], options, causal)
    remarks(compiled, "the groups of warps take turns")
    attention.attention(q, k, v, outputs[1], sums[1], options | {"num_stages": 1, "binding_hints": True}, causal)
    np.testing.assert_allclose(sums[0], sums[1], rtol=1e-6)
    np.testing.assert_allclose(outputs[0], outputs[1], atol=1e-3)


@pytest.mark.parametrize("kind", ["other product", "carried row"])
def test_a_loop_is_not_rotated_if_a_sum_starts_in_another_layout(backend, kind):
    @tegula.jit
    def kernel(q, k, v, f, c, steps, KIND: tl.constexpr):
        x = tl.load(square(q, 128, 64))
        total = tl.zeros((128, 64), tl.float32)
        if KIND == "other product":
            start = tl.dot(tl.load(square(f, 128, 16)), tl.load(square(f, 16, 64)), input_precision="ieee")
        else:
            start = tl.broadcast_to(tl.sum(tl.load(square(f, 16, 64)), 0)[None, :], (128, 64))
        for step in range(steps):
            scores = tl.dot(x, tl.load(square(k + step * 4096, 64, 64)), start)
            gate = tl.where(scores > 0, 1.0, 0.0).to(tl.float16)
            total = tl.dot(gate, tl.load(square(v + step * 4096, 64, 64)), total)
            if KIND == "carried row":
                start = scores
        tl.store(square(c, 128, 64), total)

    q, k, v = integers(128, 64), integers(3, 64, 64), integers(4, 64, 64)[:3]
    f, c = integers(128, 16, dtype=np.float32), np.zeros((128, 64), np.float32)
    remarks(kernel[(1,)](q, k, v, f, c, 3, kind, num_warps=8), "a tile would have to change threads")
    rows = f.reshape(32, 64)[:16]
    scores = times(q, k) + f @ rows if kind == "other product" else times(q, k).cumsum(0) + rows.sum(0)
    np.testing.assert_array_equal(c, times(scores > 0, v).sum(0))


@pytest.mark.parametrize("foreseen", [True, False])
def test_a_loop_is_not_rotated_if_it_turns_a_factor_in_registers(backend, foreseen, monkeypatch, tmp_path):
    if not foreseen:
        monkeypatch.setattr("tegula.backends.cuda.schedule.rotation._may_change_threads", lambda *_: False)
        monkeypatch.setenv("TEGULA_CACHE_DIR", str(tmp_path))

    @tegula.jit
    def kernel(a, k, v, c, steps):
        total = tl.zeros((128, 64), tl.float32)
        for step in range(steps):
            x = tl.load(square(a + step * 16384, 128, 128)) * 2
            y = tl.load(square(k + step * 2048, 128, 16))
            gate = tl.where(tl.dot(x, y) > tl.dot(tl.trans(x), y), 1.0, 0.0).to(tl.float16)
            total = tl.dot(gate, tl.load(square(v + step * 1024, 16, 64)), total)
        tl.store(square(c, 128, 64), total)

    a, k, v, c = integers(2, 128, 128), integers(2, 128, 16), integers(2, 16, 64), np.zeros((128, 64), np.float32)
    reason = "a tile would have to change threads" if foreseen else "a turn would hold a barrier"
    remarks(kernel[(1,)](a, k, v, c, 2, num_warps=8), reason)
    np.testing.assert_array_equal(c, times(times(a, k) > times(a.swapaxes(1, 2), k), v).sum(0))


@pytest.mark.parametrize("steps", [0, 2, 5])
@pytest.mark.parametrize("scaled", [False, True])
def test_a_rotated_loop_finishes_each_sum_with_its_own_trips_scale(backend, scaled, steps):
    @tegula.jit
    def kernel(q, k, v, c, steps, SCALED: tl.constexpr):
        x, total = tl.load(square(q, 128, 64)), tl.full((128, 64), 7, tl.float32)
        for step in range(steps):
            scores = tl.dot(x, tl.load(square(k + step * 4096, 64, 64)))
            gates = tl.where(scores > 0, 1.0, 0.0).to(tl.float16)
            values = tl.load(square(v + step * 4096, 64, 64))
            if SCALED:
                total = total * 2 + tl.dot(gates, values) * (tl.max(scores, 1)[:, None] + step)
            else:
                total = tl.dot(gates, values, total)
        tl.store(square(c, 128, 64), total)

    q, k, v, c = integers(128, 64), integers(5, 64, 64), integers(6, 64, 64), np.zeros((128, 64), np.float32)
    remarks(kernel[(1,)](q, k, v, c, steps, scaled, num_warps=8), "take turns")
    expected = np.full_like(c, 7)
    for step in range(steps):
        scores = times(q, k[step])
        sums = times(scores > 0, v[step])
        expected = expected * 2 + sums * (scores.max(1, keepdims=True) + step) if scaled else expected + sums
    np.testing.assert_array_equal(c, expected)


@pytest.mark.parametrize("steps", [0, 2, 7])
def test_a_rotated_loop_reads_a_shared_tile_again_in_the_next_trip(backend, steps):
    @tegula.jit
    def kernel(q, k, v, c, steps):
        x, first, second = tl.load(square(q, 128, 64)), tl.zeros((128, 64), tl.float32), tl.zeros((128, 64), tl.float32)
        for step in range(steps):
            keys, values = tl.load(square(k + step * 4096, 64, 64)), tl.load(square(v + step * 4096, 64, 64))
            gates = tl.where(tl.dot(x, tl.trans(keys)) > 0, 1.0, 0.0)
            first = tl.dot(gates.to(tl.float16), values, first)
            second = tl.dot((gates * tl.dot(x, tl.trans(values))).to(tl.float16), keys, second)
        tl.store(square(c + tl.program_id(0) * 8192, 128, 64), first - second)

    q, k, v, c = integers(128, 64), integers(7, 64, 64), integers(8, 64, 64), np.zeros((5, 128, 64), np.float32)
    remarks(kernel[(5,)](q, k, v, c, steps, num_warps=8), "take turns", "held in registers")
    expected = np.zeros_like(c)
    for keys, values in zip(k[:steps], v, strict=False):
        gates = times(q, keys.T) > 0
        expected += times(gates, values) - times(gates * times(q, values.T), keys)
    np.testing.assert_array_equal(c, expected)
