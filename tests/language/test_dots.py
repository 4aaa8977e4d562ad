"""Single dots and chains of them: every type, precision and shape."""

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tests.language.tiles import Record, assert_equal, bf16, e4m3, e5m2, named, positions, record, small_integers


@tegula.jit
def products(lefts, rights, sums, SHAPES: tl.constexpr):
    for i in tl.static_range(len(lefts)):
        a, b = tl.load(lefts[i] + positions(SHAPES[i][0])), tl.load(rights[i] + positions(SHAPES[i][1]))
        at = sums[i] + positions(SHAPES[i][2])
        tl.store(at, tl.dot(a, b, tl.load(at), out_dtype=at.dtype.element_ty))


def check_products(cases, **options):
    """Each case is the three types, then the batch side if there is one, M, N and K."""
    arrays = []
    for types, (*batch, m, n, k) in cases:
        shapes = [(*batch, m, k), (*batch, k, n), (*batch, m, n)]
        most = 127 if types[0] is np.int8 else 3
        arrays.append([small_integers(*shapes[i], dtype=types[i], most=most, seed=i) for i in range(3)])
    expected = [a.astype(float) @ b.astype(float) + c for a, b, c in arrays]
    products[(1,)](*zip(*arrays, strict=True), tuple(tuple(x.shape for x in each) for each in arrays), **options)
    for case, (*_, result), wanted in zip(cases, arrays, expected, strict=True):
        assert_equal(result, wanted, named(case))


f16, f32 = np.float16, np.float32
HALF = (f16, f16, f32)
TYPES = [HALF, (f16, f16, f16), (bf16, bf16, f32), (f32, f32, f32), (np.float64,) * 3, (np.int8, np.int8, np.int32)]
TYPES += [(e4m3, e4m3, f32), (e5m2, e4m3, f32), (e4m3, e5m2, f16)]


@pytest.mark.parametrize("sizes", [(64, 32, 64), (16, 8, 32), (5, 9, 19)], ids=named)
@pytest.mark.parametrize("types", [TYPES[:4], TYPES[4:]], ids=["common", "others"])
def test_dots_of_each_type(backend, types, sizes):
    check_products([(each, sizes) for each in types])


@pytest.mark.parametrize("warps", [1, 4, 8])
def test_dots_of_many_shapes(backend, warps):
    sizes = [(1, 1, 1), (1, 64, 16), (64, 1, 16), (16, 16, 16), (48, 40, 24), (128, 16, 16), (65, 17, 33)]
    check_products([(HALF, each) for each in sizes], num_warps=warps)


@pytest.mark.parametrize("warps", [2, 8])
def test_batched_dots(backend, warps):
    cases = [(HALF, (4, 16, 16, 16)), (HALF, (1, 64, 16, 32)), (TYPES[3], (3, 5, 7, 9)), (TYPES[5], (2, 32, 8, 32))]
    check_products(cases, num_warps=warps)


@tegula.jit
def without_loads(x, out):
    ones = tl.dot(tl.full((3, 5), 1, tl.float32), tl.full((5, 7), 1, tl.float32))
    i, tile = tl.arange(0, 16), tl.load(x + positions((16, 16)))
    lower = (i[:, None] >= i[None, :]).to(tl.float16)
    spread = tl.broadcast_to(tl.sum(tile, 0)[None, :], (16, 16))
    record(out, (ones, tl.dot(lower, tile), tl.dot(tile, tile.T), tl.dot(spread, tile[:, 3:8]), tl.dot(tile, tile).T))


def test_operands_may_be_computed_shared_or_sliced(backend):
    x = small_integers(16, 16)
    expected = Record([np.full((3, 7), 5), x.cumsum(0), x @ x.T, [x.sum(0) @ x[:, 3:8]] * 16, (x @ x).T], f32)
    without_loads[(1,)](x.astype(f16), expected.out)
    expected.check()


@tegula.jit
def in_each_precision(a, b, out, PRECISIONS: tl.constexpr):
    x, y = tl.load(a + positions((64, 32))), tl.load(b + positions((32, 16)))
    for i in tl.static_range(len(PRECISIONS)):
        tl.store(out + i * 1024 + positions((64, 16)), tl.dot(x, y, input_precision=PRECISIONS[i]))


def test_each_precision_is_as_good_as_it_promises(backend):
    bits = {"ieee": 21, "tf32": 9, "tf32x3": 19, "bf16x3": 14, "bf16x6": 20}
    rng = np.random.default_rng(0)
    a, b, out = rng.normal(size=(64, 32)).astype(f32), rng.normal(size=(32, 16)).astype(f32), np.zeros((5, 64, 16), f32)
    in_each_precision[(1,)](a, b, out, tuple(bits))
    for result, (precision, good) in zip(out, bits.items(), strict=True):
        assert (abs(result - a.astype(float) @ b) / (abs(a) @ abs(b))).max() < 2.0**-good, precision


@tegula.jit
def chained(a, b, c, out, steps):
    offsets = positions((64, 64))
    x = tl.load(a + offsets)
    straight, turned, as_right = tl.zeros((64, 64), tl.float32), tl.zeros((64, 64), tl.float32), x.to(tl.float32)
    for step in range(steps):
        first = tl.dot(x, tl.load(b + step * 4096 + offsets)).to(x.dtype)
        z = tl.load(c + step * 4096 + offsets)
        straight = tl.dot(first, z, straight)
        turned = tl.dot(first.T, z, turned)
        as_right += tl.dot(z.T, first)
    record(out, (straight, turned, as_right))


def check_chain(dtype, warps, stages):
    a, (b, c) = small_integers(64, 64, most=1), small_integers(2, 3, 64, 64, most=1)
    first, turned = a @ b, (a @ b).transpose(0, 2, 1)
    expected = Record([(first @ c).sum(0), (turned @ c).sum(0), a + (c.transpose(0, 2, 1) @ first).sum(0)], f32)
    chained[(1,)](
        a.astype(dtype), b.astype(dtype), c.astype(dtype), expected.out, 3, num_warps=warps, num_stages=stages
    )
    expected.check()


@pytest.mark.parametrize("case", [(f16, 1, 2), (f16, 2, 1), (bf16, 4, 4), (f16, 8, 3), (f32, 4, 2)], ids=named)
def test_chained_dots_give_one_exact_product_for_any_warps_and_stages(backend, case):
    check_chain(*case)


@tegula.jit
def attention(q, k, v, out, n, M: tl.constexpr, N: tl.constexpr, D: tl.constexpr):
    start = tl.program_id(0) * M
    rows = start + tl.arange(0, M)
    keys, values = tl.make_tensor_descriptor(k, [n, D], [D, 1], [N, D]), v + positions((N, D))
    query = tl.load(q + start * D + positions((M, D)), rows[:, None] < n)
    most, weight, total = tl.full((M,), -1e30, tl.float32), tl.zeros((M,), tl.float32), tl.zeros((M, D), tl.float32)
    for first in range(0, min(start + M, n), N):
        columns = first + tl.arange(0, N)
        scores = tl.where(columns[None, :] <= rows[:, None], tl.dot(query, keys.load([first, 0]).T) / 8, -1e30)
        higher = tl.maximum(most, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - higher[:, None]), tl.exp2(most - higher)
        block = tl.load(values + first * D, columns[:, None] < n)
        total = tl.dot(weights.to(tl.float16), block, total * decay[:, None])
        most, weight = higher, weight * decay + tl.sum(weights, 1)
    tl.store(out + start * D + positions((M, D)), total / weight[:, None], rows[:, None] < n)


@pytest.mark.parametrize(("block", "warps"), [((128, 64, 64), 8), ((64, 32, 32), 4), ((24, 40, 48), 2)], ids=named)
def test_causal_attention(backend, block, warps):
    n, depth = 150, block[2]
    q, k, v = small_integers(3, n, depth, most=2)
    weights, out = np.tril(np.exp2(q @ k.T / 8)), np.zeros((n, depth), f32)
    attention[(tegula.cdiv(n, block[0]),)](*(x.astype(f16) for x in (q, k, v)), out, n, *block, num_warps=warps)
    np.testing.assert_allclose(out, weights @ v / weights.sum(1, keepdims=True), atol=2e-3)


@tegula.jit
def carried_state(q, k, v, out, steps):
    offsets, state = positions((64, 64)), tl.zeros((64, 64), tl.float32)
    for _ in range(steps):
        tl.store(out + offsets, tl.dot(tl.load(q + offsets), state.to(tl.float16)))
        state = tl.dot(tl.load(k + offsets).T, tl.load(v + offsets), -state)
        offsets += 4096


def test_an_accumulator_may_be_the_next_iterations_operand(backend):
    q, k, v = small_integers(3, 4, 64, 64, most=1)
    out, state, expected = np.ones((4, 64, 64), f32), np.zeros((64, 64)), []
    for step in range(4):
        expected.append(q[step] @ state)
        state = k[step].T @ v[step] - state
    carried_state[(1,)](*(x.astype(f16) for x in (q, k, v)), out, 4)
    assert_equal(out, expected)
