"""The benchmark kernels against NumPy, at small and ragged sizes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tegula.bench.kernels.attention import attention, attention_backward
from tegula.bench.kernels.cross_entropy import cross_entropy
from tegula.bench.kernels.fused_products import gated_linear, linear_with_row_max
from tegula.bench.kernels.layer_norm import layer_norm, layer_norm_backward
from tegula.bench.kernels.linear_attention import linear_attention
from tegula.bench.kernels.matmul import matmul
from tegula.bench.kernels.softmax import softmax
from tegula.bench.kernels.vector_add import vector_add

TILES = {"BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_K": 32}


def normal(seed, *shape, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def small_integers(seed, *shape, dtype=np.float16):
    return np.random.default_rng(seed).integers(-1, 2, shape).astype(dtype)


def unset(*shape, dtype=np.float32):
    return np.full(shape, np.nan, dtype)


def wide(*arrays):
    return [array.astype(np.float64) for array in arrays]


def exact_softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def test_vector_add(backend):
    x, y, out = normal(0, 2500), normal(1, 2500), unset(2500)
    vector_add(x, y, out, {"BLOCK": 1024})
    assert_array_equal(out, x + y)


def test_softmax(backend):
    x, out = normal(0, 5, 781), unset(5, 781)
    softmax(x, out, {})
    assert_allclose(out, exact_softmax(x), rtol=1e-5)


def test_layer_norm_and_its_gradients(backend):
    x, dy, weight, bias = normal(0, 11, 200), normal(1, 11, 200), normal(2, 200), normal(3, 200)
    y, mean, rstd = unset(11, 200), unset(11), unset(11)
    layer_norm(x, weight, bias, y, mean, rstd, {})
    deviation = np.sqrt(x.var(1, keepdims=True) + 1e-5)
    normalised = (x - x.mean(1, keepdims=True)) / deviation
    assert_allclose(y, normalised * weight + bias, atol=1e-5)

    dx, dweight, dbias = unset(11, 200), unset(200), unset(200)
    layer_norm_backward(dy, x, weight, mean, rstd, dx, dweight, dbias, unset(5, 200), unset(5, 200), {})
    scaled = dy * weight
    wanted = scaled - scaled.mean(1, keepdims=True) - normalised * (scaled * normalised).mean(1, keepdims=True)
    assert_allclose(dx, wanted / deviation, atol=1e-5)
    assert_allclose(dweight, (dy * normalised).sum(0), atol=1e-5)
    assert_allclose(dbias, dy.sum(0), atol=1e-5)


def test_cross_entropy(backend):
    logits, labels, loss, gradient = 3 * normal(0, 4, 700), np.array([3, -100, 699, 256]), unset(4), unset(4, 700)
    cross_entropy(logits, labels, loss, gradient, {"BLOCK": 256})
    probabilities, counted = exact_softmax(*wide(logits)), labels >= 0
    assert_allclose(loss, -np.log(probabilities[range(4), labels]) * counted, rtol=1e-5)
    assert_allclose(gradient, (probabilities - np.eye(700)[labels]) * counted[:, None], atol=1e-6)


@pytest.mark.parametrize(("dtype", "m", "n", "k"), [(np.float16, 144, 80, 112), (np.float32, 70, 65, 41)])
def test_matmul(backend, dtype, m, n, k):
    a, b, c = small_integers(0, m, k, dtype=dtype), small_integers(1, k, n, dtype=dtype), unset(m, n, dtype=dtype)
    matmul(a, b, c, {**TILES, "GROUP_M": 2})
    assert_array_equal(c, a @ b)


def attention_case(causal):
    q, k, v, dout = (normal(seed, 1, 2, 128, 32, dtype=np.float16) for seed in range(4))
    scores = np.matmul(*wide(q, k.mT)) / np.sqrt(32)
    if causal:
        scores = np.where(np.tri(128, dtype=bool), scores, -np.inf)
    return q, k, v, dout, exact_softmax(scores), np.log2(np.exp(scores).sum(-1)).astype(np.float32)


@pytest.mark.parametrize("causal", [False, True])
def test_attention(backend, causal):
    q, k, v, _, probabilities, wanted_lse = attention_case(causal)
    out, lse = np.full_like(q, np.nan), unset(1, 2, 128)
    attention(q, k, v, out, lse, {"BLOCK": 64, "STEP": 32}, causal)
    assert_allclose(out, probabilities @ v, atol=3e-3)
    assert_allclose(lse, wanted_lse, atol=1e-4)


@pytest.mark.parametrize("causal", [False, True])
def test_attention_gradients(backend, causal):
    q, k, v, dout, probabilities, lse = attention_case(causal)
    out = np.ascontiguousarray(probabilities @ v, np.float16)
    dq, dk, dv = (np.full_like(q, np.nan) for _ in range(3))
    attention_backward(q, k, v, out, lse, dout, dq, dk, dv, unset(1, 2, 128), {"BLOCK": 64, "STEP": 32}, causal)
    dp = np.matmul(*wide(dout, v.mT))
    dscores = probabilities * (dp - (probabilities * dp).sum(-1, keepdims=True)) / np.sqrt(32)
    assert_allclose(dq, dscores @ k, atol=5e-3)
    assert_allclose(dk, dscores.mT @ q, atol=5e-3)
    assert_allclose(dv, probabilities.mT @ dout, atol=5e-3)


def test_linear_attention(backend):
    q, k, v = (small_integers(seed, 1, 2, 150, 64) for seed in range(3))
    out, state = np.full_like(v, np.nan), unset(1, 2, 64, 64)
    linear_attention(q, k, v, out, state, {"CHUNK": 64, "BLOCK_V": 64})
    q, k, v = wide(q, k, v)
    assert_array_equal(out, np.tril(q @ k.mT) @ v / 8)
    assert_array_equal(state, k.mT @ v)


def test_linear_with_row_max(backend):
    x, weight, bias = small_integers(0, 100, 104), small_integers(1, 72, 104), small_integers(2, 72) - 40
    out, maxima = unset(100, 72, dtype=np.float16), unset(2, 100)
    linear_with_row_max(x, weight, bias, out, maxima, TILES)
    assert_array_equal(out, x @ weight.T + bias)
    assert_array_equal(maxima, [out[:, :64].max(1), out[:, 64:].max(1)])


def test_gated_linear(backend):
    x, gate, up = small_integers(0, 100, 104), small_integers(1, 72, 104), small_integers(2, 72, 104)
    out = unset(100, 72, dtype=np.float16)
    gated_linear(x, gate, up, out, TILES)
    x, gate, up = wide(x, gate, up)
    assert_allclose(out, x @ gate.T / (1 + np.exp(-x @ gate.T)) * (x @ up.T), rtol=1e-3, atol=1e-6)
