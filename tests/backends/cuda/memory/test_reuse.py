"""Which writes to shared memory wait for the readers of an earlier buffer."""

import numpy as np

import tegula
import tegula.language as tl
from tegula.backends.cuda.memory.allocation import Allocation
from tegula.backends.cuda.memory.reuse import claims_that_wait
from tegula.backends.cuda.statements import Barrier, Claim, Free, Scope
from tegula.ir.location import UNKNOWN
from tests.language.tiles import assert_equal, small_integers


def exchange(start, lingers=False):
    allocation = Allocation(start, 64, "a test", UNKNOWN, lingers)
    return [Claim(allocation), Barrier(), Free(allocation)]


def loop(body):
    return Scope("while (true)", body)


def test_only_a_claim_of_memory_freed_since_the_last_barrier_waits():
    first, overlapping, apart, again = exchange(0), exchange(32), exchange(128), exchange(0)
    assert claims_that_wait(first + overlapping + apart + again) == {overlapping[0]}


def test_a_barrier_that_may_not_run_frees_nothing():
    for header in ("if (x)", "while (x)"):
        later = exchange(0)
        assert claims_that_wait([*exchange(0), Scope(header, [Barrier()]), *later]) == {later[0]}


def test_a_loop_waits_for_its_own_last_trip_unless_another_barrier_comes_between():
    alone = exchange(0)
    assert claims_that_wait([loop(alone)]) == {alone[0]}
    assert claims_that_wait([loop(exchange(0) + exchange(64))]) == set()


def test_a_buffer_that_is_freed_after_its_loop_is_in_use_at_each_claim():
    claim, barrier, free = exchange(0)
    assert claims_that_wait([loop([claim, barrier]), free]) == {claim}


def test_a_loop_may_be_left_before_its_last_barrier():
    later = exchange(0)
    assert claims_that_wait([loop([*exchange(0), Barrier()]), *later]) == {later[0]}


def test_a_barrier_does_not_free_what_a_product_in_flight_reads():
    later = exchange(0)
    assert claims_that_wait([*exchange(0, lingers=True), Barrier(), *later]) == {later[0]}


@tegula.jit
def centred(source, out, rows):
    i = tl.arange(0, 512)
    for row in range(rows):
        x = tl.load(source + row * 512 + i)
        x -= tl.max(x)
        if row % 2:
            x -= tl.min(x)
        tl.store(out + row * 512 + i, tl.cumsum(x))


def test_exchanges_in_a_loop_take_one_barrier_each():
    arrays = [np.zeros((4, 512), np.float32) for _ in range(2)]
    source = centred.for_target("sm_90a").compile(*arrays, 4).asm["cuda"]
    assert source.count("__syncthreads") == source.count("store_shared(shared") == 3


def test_one_warp_waits_for_no_block():
    @tegula.jit
    def kernel(source, out):
        at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
        tl.store(out + at, tl.trans(tl.load(source + at)))

    arrays = [np.zeros((32, 32), np.float32) for _ in range(2)]
    source = kernel.for_target("sm_90a").compile(*arrays, num_warps=1).asm["cuda"]
    assert "__syncwarp" in source
    assert "__syncthreads" not in source


def test_exchanges_in_a_loop_do_not_overwrite_each_other(backend):
    x, out = small_integers(4, 512), np.zeros((4, 512), np.float32)
    centred[(1,)](x, out, 4)
    x = x - x.max(1, keepdims=True)
    x[1::2] -= x[1::2].min(1, keepdims=True)
    assert_equal(out, x.cumsum(1))


@tegula.jit
def centred_in_reverse(row):
    i = tl.arange(0, 512)
    x = tl.load(row + i)
    tl.store(row + 511 - i, x - tl.max(x))


def test_a_reductions_barrier_also_orders_the_accesses_around_it(backend):
    x = small_integers(512)
    row = x.copy()
    centred_in_reverse[(1,)](row, binding_hints=True)
    assert_equal(row[::-1], x - x.max())
    source = centred_in_reverse.for_target("sm_90a").compile(row, binding_hints=True).asm["cuda"]
    assert source.count("__syncthreads") == 1
