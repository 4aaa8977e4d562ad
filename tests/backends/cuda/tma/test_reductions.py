"""Atomics on a dot's result, which TMA makes where nobody needs their answer or their order."""

import numpy as np
import pytest

import tegula
import tegula.language as tl

on_hopper = pytest.mark.parametrize("backend", ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)


@tegula.jit
def shares(a, b, c, m, n, steps, UPDATE: tl.constexpr):
    """Program i makes a share of c from the i-th 32 of K, for 128 rows in each trip."""
    left = tl.make_tensor_descriptor(a, [m, 64], [64, 1], [128, 32])
    right = tl.make_tensor_descriptor(b, [64, 64], [64, 1], [32, 64]).load([32 * tl.program_id(0), 0])
    for step in range(steps):
        share = tl.dot(left.load([128 * step, 32 * tl.program_id(0)]), right)
        UPDATE(c, m, n, 128 * step, share.to(c.dtype.element_ty))


@tegula.jit
def places(c, m, n, top):
    rows = top + tl.arange(0, 128)[:, None]
    columns = tl.arange(0, 64)[None, :]
    return c + rows * 64 + columns, (rows < m) & (columns < n)


@tegula.jit
def add(c, m, n, top, share):
    pointers, inside = places(c, m, n, top)
    tl.atomic_add(pointers, share, inside, sem="relaxed")


@tegula.jit
def add_twice(c, m, n, top, share):
    add(c, m, n, top, share + 1)
    add(c, m, n, top, share - 1)


@tegula.jit
def add_block(c, m, n, top, share):
    tl.make_tensor_descriptor(c, [m, n], [64, 1], [128, 64]).atomic_add([top, 0], share)


@on_hopper
@pytest.mark.parametrize(
    ("update", "dtype", "combine", "options"),
    [
        (add, np.float32, np.add, {"num_warps": 8, "persistent": True}),
        (add_block, np.float32, np.add, {}),
        (add_twice, np.float32, lambda old, share: old + 2 * share, {}),
    ],
)
def test_tma_combines_each_share_with_the_array_and_nothing_past_its_edges(backend, update, dtype, combine, options):
    chance = np.random.default_rng(0)
    a, b, c = (chance.integers(-1, 2, (rows, 64)) for rows in (300, 64, 310))
    found = c.astype(dtype)
    compiled = shares[(2,)](a.astype(np.float16), b.astype(np.float16), found, 300, 48, 3, update, **options)
    for depth in slice(0, 32), slice(32, 64):
        c[:300, :48] = combine(c[:300, :48], a[:, depth] @ b[depth, :48])
    np.testing.assert_array_equal(found, c.astype(dtype))
    assert "atomic: TMA" in compiled.explain()
    assert "red.relaxed" not in compiled.asm["cuda"]


@tegula.jit
def add_and_print(c, m, n, top, share):
    pointers, inside = places(c, m, n, top)
    tl.device_print("old", tl.sum(tl.atomic_add(pointers, share, inside, sem="relaxed")))


@tegula.jit
def add_for_the_host(c, m, n, top, share):
    pointers, inside = places(c, m, n, top)
    tl.atomic_add(pointers, share, inside, sem="relaxed", scope="sys")


@tegula.jit
def add_and_signal(c, m, n, top, share):
    add(c, m, n, top, share)
    tl.atomic_add(c + m * 64, 1, sem="release")


@tegula.jit
def add_and_clear(c, m, n, top, share):
    add_block(c, m, n, top, share)
    tl.store(c, 0)


@tegula.jit
def add_to_one_row(c, m, n, top, share):
    tl.atomic_add(c + tl.arange(0, 64)[None, :], share, sem="relaxed")


@tegula.jit
def add_in_order(c, m, n, top, share):
    pointers, inside = places(c, m, n, top)
    tl.atomic_add(pointers, share, inside)


@tegula.jit
def add_integers(c, m, n, top, share):
    add(c.to(tl.pointer_type(tl.int32)), m, n, top, share.to(tl.int32))


@pytest.mark.parametrize(
    ("update", "columns", "reason"),
    [
        (add, 47, "its rows are not known to start and end on multiples of 16 bytes"),
        (add_and_print, 48, "its answer is read"),
        (add_for_the_host, 48, 'its scope is "sys"'),
        (add_and_signal, 48, "the access at"),
        (add_and_clear, 48, "the access at"),
        (add_to_one_row, 48, "a stride is not positive"),
        (add_in_order, 48, 'it does not have sem="relaxed"'),
        (add_integers, 48, "it is not an addition of float32"),
    ],
)
def test_other_atomics_stay_with_the_threads(update, columns, reason):
    a, b = np.zeros((2, 64, 64), np.float16)
    compiled = shares.for_target("sm_90a").compile(a, b, np.zeros((64, 64), np.float32), 64, columns, 3, update)
    assert "load: TMA" in compiled.explain()
    assert f"atomic: no TMA, because {reason}" in compiled.explain()
    assert "block_reduce" not in compiled.asm["scheduled"]
