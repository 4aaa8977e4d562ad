"""What the ranges prove, and on which launches their guards let that stand."""

import pytest

import tegula.language as tl
from tegula.frontend.signature import Dynamic
from tegula.ir.nodes import Facts
from tegula.ir.recipes import evaluate
from tegula.ir.types import I32, Pointer
from tegula.passes.analysis.addresses import Addresses
from tegula.passes.pipeline import optimize
from tests.frontend.translating import kernel_of, ops_of

ARGUMENTS = {"p": Dynamic(Pointer(I32), Facts(16)), "n": Dynamic(I32, Facts()), "m": Dynamic(I32, Facts())}


def analysed(function, guarded=True):
    """Whether the last store's address is a polynomial in its axes, and a test of the guards that this took."""
    kernel = optimize(kernel_of(function, **ARGUMENTS))
    kernel.guards = {} if guarded else None
    addresses = Addresses(kernel)
    form = addresses.form(ops_of(kernel, "store")[-1].operands[0])
    is_linear = not any(atom.value and atom.varies for atom in form.atoms())

    def admits(n, m, programs):
        return all(evaluate(condition, (0, n, m), (programs, 1, 1)) for condition in kernel.guards or ())

    return is_linear, admits


def rows(p, n, m):
    tl.store(p + (tl.program_id(0) * n + tl.arange(0, 64)), 1)


def test_a_guard_admits_exactly_the_launches_in_which_nothing_wraps():
    is_linear, admits = analysed(rows)
    assert is_linear
    assert admits(2**31 - 64, 0, programs=2)
    assert not admits(2**31 - 63, 0, programs=2)
    assert admits(1024, 0, programs=2**21)
    assert not admits(1024, 0, programs=2**21 + 1)


def test_without_guards_what_may_wrap_is_opaque():
    assert not analysed(rows, guarded=False)[0]


def hashed(p, n, m):
    tl.store(p + (tl.program_id(0) * 1103515245 + tl.arange(0, 64)), 1)


def loaded(p, n, m):
    tl.store(p + (tl.load(p) * n + tl.arange(0, 64)), 1)


def loaded_trips(p, n, m):
    for row in range(0, tl.load(p), 64):
        tl.store(p + (row // 64 * n + tl.arange(0, 64)), 1)


@pytest.mark.parametrize("function", [hashed, loaded, loaded_trips])
def test_no_guard_is_made_that_ordinary_launches_would_break(function):
    is_linear, admits = analysed(function)
    assert not is_linear
    assert admits(2**20, 2**20, programs=2**20)


def assumed(p, n, m):
    row = tl.load(p)
    tl.assume((row >= 0) & (row < m))
    tl.store(p + (row * n + tl.arange(0, 64)), 1)


def branched(p, n, m):
    row = tl.load(p)
    if row < 0:
        return
    if row < m:
        tl.store(p + (row * n + tl.arange(0, 64)), 1)


def chosen(p, n, m):
    row = tl.load(p)
    tl.store(p + (tl.where((row >= 0) & (row < m), row, 0) * n + tl.arange(0, 64)), 1)


def clamped(p, n, m):
    tl.store(p + (tl.minimum(tl.maximum(tl.load(p), 0), m - 1) * n + tl.arange(0, 64)), 1)


def reduced(p, n, m):
    tl.store(p + (tl.load(p) % m * n + tl.arange(0, 64)), 1)


def strided(p, n, m):
    for row in range(tl.program_id(0), m, tl.num_programs(0)):
        tl.store(p + (row * n + tl.arange(0, 64)), 1)


@pytest.mark.parametrize("function", [assumed, branched, chosen, clamped, reduced, strided])
def test_a_row_is_bounded_by(function):
    is_linear, admits = analysed(function)
    assert is_linear
    assert admits(1024, 2**21 - 132, programs=132)
    assert not admits(1024, 2**21 + 132, programs=132)


def between_loaded_bounds(p, n, m):
    for row in range(tl.load(p), tl.load(p + 1), 64):
        tl.store(p + row + tl.arange(0, 64), 1)


def test_a_counter_never_wraps_even_between_loaded_bounds():
    kernel = optimize(kernel_of(between_loaded_bounds, **ARGUMENTS))
    addresses = Addresses(kernel)
    (store,) = ops_of(kernel, "store")
    assert not any(map(addresses.before_wrapping, addresses.form(store.operands[0]).atoms()))


def grouped(p, n, m):
    for tile in range(tl.program_id(0), n * m, tl.minimum(n * m, 132)):
        _, column = tl.swizzle2d(tile // m, tile % m, n, m, 8)
        tl.store(p + (column * 64 + tl.arange(0, 64)) % 4096, 1)


@pytest.mark.parametrize(("n", "m"), [(1, 1), (7, 3), (8, 40), (1000, 1000)])
def test_a_persistent_walk_through_groups_of_tiles_keeps_its_runs(n, m):
    kernel = optimize(kernel_of(grouped, **ARGUMENTS))
    kernel.guards = {}
    (store,) = ops_of(kernel, "store")
    assert Addresses(kernel).contiguity(store.operands[0], 0) == 64
    assert all(evaluate(condition, (0, n, m), (min(132, n * m), 1, 1)) for condition in kernel.guards)


def pooled_image(p, n, m):
    """Sides that are halved rounding down, as Inductor writes them for dynamic shapes."""
    height = tl.where(n - 1 < 0, (n - 1) // 2 - 1, (n - 1) // 2)
    width = tl.where(m - 1 < 0, (m - 1) // 2 - 1, (m - 1) // 2)
    image = tl.program_id(0) // (1 + height + width + height * width)
    tl.store(p + (image * 64 + tl.arange(0, 64)), 1)


def test_a_product_of_sizes_that_only_could_be_negative_breaks_no_guard():
    is_linear, admits = analysed(pooled_image)
    assert is_linear
    assert admits(224, 160, programs=1000)
