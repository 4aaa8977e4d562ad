"""The interpreter as a debugger: what it reports, and what it must not."""

import mmap
import tracemalloc

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tegula.backends.interpreter.races import MOST_SLOTS
from tegula.errors import CompilationError, LaunchError
from tegula.runtime.devices import host_arrays_on, interpreter


@pytest.fixture(autouse=True)
def _interpreted():
    with host_arrays_on(interpreter(None)):
        yield


def zeros(count, dtype=np.int32):
    return np.zeros(count, dtype)


def report(launch, *arguments, **keywords):
    with pytest.raises(LaunchError) as caught:
        launch(*arguments, **keywords)
    assert str(caught.value).startswith(f"{__file__}:")
    return str(caught.value)


@tegula.jit
def copy(x, y, shift):
    offsets = tl.program_id(1) * 8 + tl.arange(0, 2)[:, None] * 4 + tl.arange(0, 4)
    tl.store(y + offsets, tl.load(x + offsets + shift))


def test_out_of_bounds_names_the_line_the_program_and_the_element():
    first, source, carets, advice = report(copy[(1, 2)], zeros(14), zeros(16), 0).splitlines()
    assert first.endswith("element [1, 2] of program (0, 1, 0) reads x[14], which is out of bounds")
    assert source[carets.index("^") : len(carets)] == "tl.load(x + offsets + shift)"
    assert advice.startswith("x spans the elements from 0 to 13.")


@pytest.mark.parametrize("shift", [-1, 8, 2**40, -(2**50)])
def test_straying_from_an_argument_is_out_of_bounds_even_into_its_neighbour(shift):
    before, x, after = zeros(24).reshape(3, 8)
    assert f"reads x[{shift}], which is out of bounds" in report(copy[(1,)], x, after if shift > 0 else before, shift)


def test_a_bad_store_changes_nothing():
    y = zeros(8)
    assert "writes y[7], which is out of bounds" in report(copy[(1,)], np.ones(8, np.int32), y[:7], 0)
    assert not y.any()


def test_an_empty_array_has_no_element():
    assert "x is empty" in report(copy[(1,)], zeros(0), zeros(8), 0)


@tegula.jit
def through_choices(x, y, out, steps):
    i = tl.arange(0, 4)
    pointers = tl.where(i < 2, x + i, y + i)
    for _ in range(steps):
        pointers += 1
    tl.store(out + i, tl.load(pointers[::-1]))


def test_pointers_remember_their_argument_through_choices_loops_and_shapes():
    both = zeros(12)
    through_choices[(1,)](both[:4], both[4:], zeros(4), 2)
    assert "element [2] of program (0, 0, 0) reads x[4]" in report(
        through_choices[(1,)], both[:4], both[4:], zeros(4), 3
    )


@tegula.jit
def lying_descriptor(x, out, rows):
    tl.store(out, tl.sum(tl.make_tensor_descriptor(x, [rows, 4], [4, 1], [4, 4]).load([0, 0])))


def test_a_descriptor_larger_than_its_array_is_out_of_bounds():
    assert "element [2, 0] of program (0, 0, 0) reads x[8]" in report(lying_descriptor[(1,)], zeros(8), zeros(1), 3)


@tegula.jit
def by_address(table, n):
    source, target = (tl.load(table).to(tl.pointer_type(tl.int32)), tl.load(table + 1).to(tl.pointer_type(tl.int32)))
    tl.store(target + tl.arange(0, 4), tl.load(source + tl.arange(0, 4)) + n * tl.program_id(0))


def test_an_address_in_a_table_may_point_to_an_array_that_is_no_argument():
    source, target = np.arange(4, dtype=np.int32), zeros(4)
    table = np.array([source.ctypes.data, target.ctypes.data], np.int64)
    by_address[(2,)](table, 0)
    assert target.tolist() == [0, 1, 2, 3]
    assert "in a race" in report(by_address[(2,)], table, 5)


def test_a_wild_address_is_reported_and_never_followed():
    good = zeros(8)
    with mmap.mmap(-1, 4096, prot=mmap.PROT_READ) as page:
        view = np.frombuffer(page, np.uint8)
        read_only = view.ctypes.data
        del view
        for address, problem in (0, "in no array"), (-8, "in no array"), (good.ctypes.data + 2, "misaligned"):
            assert problem in report(by_address[(1,)], np.array([address, good.ctypes.data], np.int64), 0)
        assert "read-only" in report(by_address[(1,)], np.array([good.ctypes.data, read_only], np.int64), 0)


@tegula.jit
def far(x, stride, limit, HOW: tl.constexpr):
    i = tl.arange(0, 4)
    if HOW == "product":
        offsets = i * stride * 4
    elif HOW == "widened too late":
        offsets = (i * stride * 4).to(tl.int64)
    elif HOW == "carried":
        offsets = i * 0
        for _ in range(4):
            offsets += stride * (i > 0)
    elif HOW == "hash":
        offsets = (i * stride * 77 + i) & 3
    elif HOW == "unsigned hash":
        offsets = (i * stride * 4).to(tl.uint32) % 3
    else:
        offsets = i * stride * 4 - i * stride * 4
    tl.store(x + offsets + i, 1, i < limit)


@pytest.mark.parametrize(("how", "line"), [("product", "* 4"), ("widened too late", ".to("), ("carried", "+= stride")])
def test_an_overflow_that_leads_out_of_bounds_is_reported_where_it_happens(how, line):
    first, source, *_ = report(far[(1,)], zeros(8), 2**29, 4, how).splitlines()
    assert "element [1] of program (0, 0, 0) overflows int32 on the way to an address" in first
    assert f"writes x[{1 - 2**31}], which is out of bounds" in first
    assert line in source


def test_an_overflow_in_other_elements_is_not_blamed():
    message = report(far[(1,)], zeros(8), 2**28, 4, "product")
    assert f"element [1] of program (0, 0, 0) writes x[{2**30 + 1}], which is out of bounds" in message
    assert "overflow" not in message.splitlines()[0]


@pytest.mark.parametrize("how", ["product", "widened too late", "carried"])
def test_an_address_that_wraps_back_into_its_array_is_fine(how):
    x = zeros(8)
    far[(1,)](x, 2**30, 4, how)
    assert x.tolist() == [1, 1, 1, 1, 0, 0, 0, 0]


@tegula.jit
def hashed(table, rows, n):
    i = tl.arange(0, 8)
    h = (i + 42) * 1103515245 + 12345
    tl.store(rows + i, tl.load(table + (h % n + n) % n))


def test_a_signed_hash_that_ends_in_bounds_is_fine():
    rows = np.zeros(8, np.int32)
    hashed[(1,)](np.arange(1000, dtype=np.int32), rows, 1000)
    assert rows.tolist() == ((np.arange(42, 50, dtype=np.int32) * np.int32(1103515245) + 12345) % 1000).tolist()


@pytest.mark.parametrize(("how", "limit"), [("product", 1), ("hash", 4), ("unsigned hash", 4), ("cancelled", 4)])
def test_an_overflow_that_is_masked_meant_or_cancelled_is_fine(how, limit):
    x = zeros(8)
    far[(1,)](x, 2**30, limit, how)
    assert x.sum() == limit


@tegula.jit
def two_programs(x, y, FIRST: tl.constexpr, SECOND: tl.constexpr):
    for program in tl.static_range(2):
        STEPS: tl.constexpr = (FIRST, SECOND)[program]
        at = (x, y)[program] + 2
        if tl.program_id(0) == program:
            for i in tl.static_range(len(STEPS)):
                if STEPS[i] == "r":
                    tl.load(at)
                elif STEPS[i] == "+":
                    tl.atomic_add(at, 1, sem="relaxed")
                else:
                    tl.store(at, int(STEPS[i]))


@pytest.mark.parametrize(
    ("first", "second"),
    [("1", "2"), ("0", "2"), ("1", "r"), ("r", "1"), ("r", "r1"), ("1", "+"), ("+", "r"), ("r", "+")],
)
def test_races(first, second):
    x = zeros(4)
    message = report(two_programs[(2,)], x, x, first, second)
    verb = "reads" if second == "r" else "writes"
    assert f"program (1, 0, 0) {verb} y[2], in a race with program (0, 0, 0)" in message
    assert f"That program {'read' if first == 'r' else 'wrote'} it at {__file__}:" in message


@pytest.mark.parametrize(
    ("first", "second", "result"), [("r", "r", 0), ("5", "5", 5), ("5r", "5r", 5), ("r", "0", 0), ("+", "+", 2)]
)
def test_sharing_that_cannot_change_a_result_is_no_race(first, second, result):
    x = zeros(4)
    two_programs[(2,)](x, x, first, second)
    assert x[2] == result


def test_a_race_between_views_of_different_widths():
    x = zeros(4)
    assert "writes y[2], in a race" in report(two_programs[(2,)], x.view(np.int8)[7:], x, "1", "2")
    two_programs[(2,)](x.view(np.int8)[5:], x, "3", "4")


@tegula.jit
def locked(locks, data, spread, TAKE: tl.constexpr, GIVE: tl.constexpr):
    lock, spins = locks + tl.program_id(0) * spread, 0
    while tl.atomic_cas(lock, 0, 1, sem=TAKE) == 1:
        spins += 1
    tl.store(data, tl.load(data) + 1 + spins)
    if GIVE is not None:
        tl.atomic_xchg(lock, 0, sem=GIVE)


def test_only_a_release_and_an_acquire_of_the_same_lock_order_two_programs():
    data = zeros(1)
    locked[(3,)](zeros(3), data, 0, "acquire", "release")
    assert data[0] == 3
    for spread, take, give in (0, "relaxed", "release"), (0, "acquire", "relaxed"), (1, "acquire", "release"):
        assert "reads data[0], in a race" in report(locked[(3,)], zeros(3), data, spread, take, give)


@pytest.mark.parametrize("programs", [2, 50])
def test_a_lock_that_is_never_released_is_a_deadlock_although_the_spins_are_counted(programs):
    message = report(locked[(programs,)], zeros(1), zeros(1), 0, "acquire", None)
    assert "deadlock: program (1, 0, 0) never leaves this loop\n    while tl.atomic_cas" in message


@tegula.jit
def wait_for_the_next(flags, sums, VOLATILE: tl.constexpr):
    me, total = tl.program_id(0), 1
    if me + 1 < tl.num_programs(0):
        while (tl.load(flags + me + 1, volatile=True) if VOLATILE else tl.atomic_add(flags + me + 1, 0)) == 0:
            pass
        total += tl.load(sums + me + 1)
    tl.store(sums + me, total)
    tl.atomic_xchg(flags + me, 1)


@pytest.mark.parametrize("volatile", [False, True])
def test_a_program_may_wait_for_later_ones(volatile):
    sums = zeros(300)
    wait_for_the_next[(300,)](zeros(300), sums, volatile)
    assert sums.tolist() == list(range(300, 0, -1))


@tegula.jit
def meet(lock, arrived, expected):
    tl.atomic_add(arrived, 1)
    seen = 0
    while seen < expected:
        while tl.atomic_cas(lock, 0, 1) == 1:
            pass
        seen = tl.atomic_add(arrived, 0)
        tl.atomic_xchg(lock, 0)


def test_polling_under_a_lock_lets_others_run_and_is_a_deadlock_if_nobody_comes():
    meet[(4,)](zeros(1), zeros(1), 4)
    assert "All 4 programs" in report(meet[(4,)], zeros(1), zeros(1), 5)


@tegula.jit
def give_up(flag, out, patience):
    spins = 0
    while (tl.atomic_add(flag, 0) == 0) & (spins < patience):
        spins += 1
    while patience < 0:
        spins += 1
    tl.store(out, spins)


def test_a_wait_with_a_limit_ends_and_an_endless_loop_is_reported():
    out = zeros(1)
    give_up[(1,)](zeros(1), out, 500)
    assert out[0] == 500
    assert "never leaves this loop\n    while patience < 0" in report(give_up[(1,)], zeros(1), out, -1)


@tegula.jit
def sparse(x, last, stride):
    at = x + tl.minimum(tl.program_id(0), last) * 2**29 + tl.arange(0, 2) * stride
    tl.store(at, tl.load(at) + 1)


def test_finding_races_in_a_huge_array_takes_bounded_memory():
    x = zeros(2**31 + 2**26, np.int8)
    tracemalloc.start()
    try:
        sparse[(5,)](x, 4, MOST_SLOTS - 1)
        assert tracemalloc.get_traced_memory()[1] < 200 << 20
    finally:
        tracemalloc.stop()
    assert x[2**31] == 1
    assert "in a race with program (4, 0, 0)" in report(sparse[(6,)], x, 4, 2**22)


@tegula.jit
def talk(x):
    values = tl.load(x + tl.arange(0, 2))
    tl.device_print("value {%d}:", values)
    tl.device_assert(values >= 0, "no {negatives}")


def test_printing_and_assertions(capsys):
    talk[(1,)](np.float32([1.5, -2]))
    assert capsys.readouterr().out.splitlines() == [
        "pid (0, 0, 0) idx (0) value {%d}: 1.500000",
        "pid (0, 0, 0) idx (1) value {%d}: -2.000000",
    ]
    message = report(talk[(1,)], np.float32([1.5, -2]), debug=True)
    assert "element [1] of program (0, 0, 0) fails an assertion: no {negatives}" in message


@tegula.jit
def with_ptx(x, n):
    if n > 5:
        tl.store(x, tl.inline_asm_elementwise("activemask.b32 $0;", "=r,r", [n], tl.int32, True, 1))


def test_inline_ptx_that_needs_a_gpu_is_refused_even_where_it_would_not_run():
    with pytest.raises(CompilationError, match=r"test_checks.py:\d+:\d+: a CPU cannot run the inline PTX"):
        with_ptx[(1,)](zeros(1), 0)
