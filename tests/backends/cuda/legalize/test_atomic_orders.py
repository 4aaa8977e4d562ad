"""The order and the scope of an atomic show in no result on one device, so most of these tests read the PTX."""

import re

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tests.language.tiles import assert_equal, bf16, small_integers


@tegula.jit
def every_atomic(brains, halves, floats, integers, SEM: tl.constexpr, SCOPE: tl.constexpr):
    i = tl.arange(0, 32)
    tl.store(integers + 2, 1)
    tl.atomic_add(brains + i, 1.0, sem=SEM, scope=SCOPE)
    tl.atomic_add(halves + i, 1.0, sem=SEM, scope=SCOPE)
    tl.atomic_max(floats + i, tl.load(halves + i), sem=SEM, scope=SCOPE)
    tl.atomic_xchg(integers, 1, sem=SEM, scope=SCOPE)
    tl.store(integers + 3, tl.atomic_cas(integers + 1, 0, 1, sem=SEM, scope=SCOPE))


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
@pytest.mark.parametrize(
    ("sem", "scope"), [("acq_rel", "sys"), ("relaxed", "cta"), ("release", "gpu"), ("acquire", "sys")]
)
def test_every_atomic_has_the_order_and_scope_that_it_was_given(target, sem, scope):
    arrays = [np.zeros(32, dtype) for dtype in (bf16, np.float16, np.float32, np.int32)]
    ptx = every_atomic.for_target(target).compile(*arrays, sem, scope).asm["ptx"]
    found = re.findall(r"\b(?:atom|red)\.(\w+\.\w+)\.", ptx)
    assert len(found) >= 6
    assert set(found) == {f"{sem}.{scope}"}


def aligned(array):
    memory = np.empty(array.nbytes + 16, np.uint8)
    copy = memory[-memory.ctypes.data % 16 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@tegula.jit
def add_rows(rows, total, olds, count, ANSWERS: tl.constexpr):
    i = tl.arange(0, 2048)
    old = tl.atomic_add(total + i, tl.load(rows + tl.program_id(0) * 2048 + i), i < count)
    if ANSWERS:
        tl.store(olds + tl.program_id(0) * 2048 + i, old)


@pytest.mark.parametrize("count", [2000, 2001])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, bf16])
def test_vectors_of_floats_are_added_and_answered(backend, dtype, count):
    rows = aligned(small_integers(3, 2048, dtype=dtype))
    total, olds = aligned(np.ones(2048, dtype)), aligned(np.ones((3, 2048), dtype))
    inside = np.arange(2048) < count
    add_rows[(3,)](rows, total, olds, count, False)
    expected = 1 + rows.astype(np.float32).sum(0) * inside
    assert_equal(total, expected)
    add_rows[(1,)](rows, total, olds, count, True)
    assert_equal(olds[0], expected * inside)
    assert_equal(total, expected + rows[0] * inside)


@pytest.mark.parametrize(
    ("target", "dtype", "operation", "count"),
    [
        ("sm_90a", np.float32, "add.v4.f32", 4),
        ("sm_90a", np.float16, "add.noftz.v4.f16x2", 2),
        ("sm_90a", bf16, "add.noftz.v4.bf16x2", 2),
        ("sm_80", np.float16, "add.noftz.f16x2", 8),
        ("sm_80", np.float32, "add.f32", 16),
    ],
)
def test_adding_up_takes_the_widest_vectors_and_no_fence(target, dtype, operation, count):
    arrays = [aligned(np.zeros(2048, dtype)) for _ in range(3)]
    ptx = add_rows.for_target(target).compile(*arrays, 2048, False).asm["ptx"]
    assert ptx.count(f"red.relaxed.gpu.global.{operation} ") == count
    assert "fence" not in ptx


@tegula.jit
def ordered(data, flags, out, CASE: tl.constexpr):
    i = tl.arange(0, 512)
    if CASE == "after a store":
        tl.store(out + i, 1)
    if CASE == "after a load for later":
        later = tl.load(data + i)
    if CASE == "after a spin":
        while tl.load(flags, volatile=True) == 0:
            pass
    if CASE == "in a loop":
        for _ in range(tl.num_programs(0)):
            tl.atomic_add(flags + i, 1)
    else:
        tl.atomic_add(flags + i, 1, scope="sys" if CASE == "for the system" else "gpu")
    if CASE == "after a load for later":
        tl.store(out + i, later)
    if CASE == "after a spin":
        tl.store(out + i, tl.load(data + i))


@tegula.jit
def answered(flags, out):
    i = tl.arange(0, 512)
    tl.store(out + i, tl.atomic_add(flags + i, 1))


def fences_and_atomics(compiled):
    return " ".join(re.findall(r"\b(fence|atom|red)\.", compiled.asm["ptx"]))


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("alone", "red red red red"),
        ("after a store", "fence red red red red"),
        ("after a load for later", "fence red red red red"),
        ("in a loop", "(fence red red red red ?)+"),
        ("after a spin", "fence atom atom atom atom fence"),
        ("for the system", "fence atom atom atom atom fence"),
    ],
)
def test_a_tile_has_one_fence_on_each_side_that_needs_order(case, expected):
    arrays = [np.zeros(512, np.int32) for _ in range(3)]
    assert re.fullmatch(
        expected, fences_and_atomics(ordered.for_target("sm_90a").compile(*arrays, case, binding_hints=True))
    )


def test_an_atomic_that_answers_acquires():
    compiled = answered.for_target("sm_90a").compile(
        np.zeros(512, np.int32), np.zeros(512, np.int32), binding_hints=True
    )
    assert fences_and_atomics(compiled) == "atom atom atom atom fence"


@tegula.jit
def add_under_a_relaxed_lock(lock, totals, addends, IS_SHARED: tl.constexpr):
    at = tl.arange(0, 128)
    while tl.atomic_cas(lock, 0, 1, sem="relaxed") == 1:
        pass
    tl.store(totals + at, tl.load((totals if IS_SHARED else addends) + at) + 1)
    tl.atomic_xchg(lock, 0)


@pytest.mark.parametrize(("is_shared", "order"), [(True, "acquire"), (False, "relaxed")])
def test_a_relaxed_lock_acquires_if_it_guards_what_programs_write(is_shared, order):
    arrays = [np.zeros(128, np.int32) for _ in range(3)]
    ptx = add_under_a_relaxed_lock.for_target("sm_90a").compile(*arrays, is_shared).asm["ptx"]
    assert set(re.findall(r"atom\.(\w+)\.gpu\S*cas", ptx)) == {order}


@pytest.mark.parametrize("backend", [pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
def test_a_relaxed_lock_loses_no_update(backend):
    lock, totals, addends = (np.zeros(128, np.int32) for _ in range(3))
    add_under_a_relaxed_lock[(2000,)](lock, totals, addends, True)
    assert (totals == 2000).all()
