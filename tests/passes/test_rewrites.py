"""What each pass does to the IR. That none changes a result is the fuzzer's subject."""

from dataclasses import replace

import tegula.language as tl
from tegula.ir.types import I32, I64
from tegula.passes.analysis.aliasing import written_parameters
from tegula.passes.analysis.recompute import recomputable
from tegula.passes.pipeline import optimize
from tests.frontend.translating import kernel_of, ops_of


def test_a_sum_of_dots_accumulates_in_the_dot():
    def summed(p, n):
        at = p + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
        total = tl.zeros((16, 16), tl.float32)
        for _ in range(n):
            total += tl.dot(tl.load(at), tl.load(at + 256))
        tl.store(at, total)

    kernel = optimize(kernel_of(summed))
    (loop,), (dot,) = ops_of(kernel, "for"), ops_of(kernel, "dot")
    assert dot.operands[2] is loop.regions[0].arguments[1]
    assert [op.name for op in loop.regions[0].ops] == ["load", "load", "dot"]


def test_a_value_that_only_feeds_itself_is_not_carried():
    def idle(p, n):
        unused = tl.load(p)
        for trip in range(n):
            unused *= unused
            tl.store(p + trip, 1.0)

    kernel = optimize(kernel_of(idle))
    assert not ops_of(kernel, "load")
    assert not ops_of(kernel, "for")[0].results


def test_dividing_and_recombining_is_nothing():
    def there_and_back(q, n, m):
        tl.store(q, n // m * m + n % m)

    kernel = optimize(kernel_of(there_and_back))
    assert ops_of(kernel, "store")[0].operands[2] is kernel.parameters[1]


def test_widening_stops_at_bitwise_ops_and_spares_other_uses():
    def hashed(q, n, m):
        product = n * m
        tl.store(q + product + ((product * 31) & 1023), product)

    kernel = kernel_of(hashed)
    kernel.options = replace(kernel.options, wide_offsets=True)
    kernel = optimize(kernel)
    assert sorted(op.result.element.bits for op in ops_of(kernel, "mul")) == [32, 32, 64]
    assert {op.operands[1].element for op in ops_of(kernel, "offset")} == {I64}
    assert ops_of(kernel, "store")[0].operands[2].element == I32


def test_only_tiles_of_coordinates_and_scalars_are_recomputed():
    def gathered(p, q, n):
        at = n + tl.arange(0, 8)
        tl.store(p + tl.load(q + at), 0.0, at < n)

    kernel = optimize(kernel_of(gathered))
    free, (pointer, mask, _) = recomputable(kernel), ops_of(kernel, "store")[0].operands
    assert mask in free
    assert pointer not in free


def test_a_pointer_is_written_through_choices_and_casts():
    def choosing(p, other, q, n):
        target = p if n > 0 else other
        tl.store(target.to(tl.pointer_type(tl.int32)), tl.load(q))

    assert written_parameters(kernel_of(choosing, other="*f32")) == {0, 1}


def test_a_mask_that_every_trip_passes_is_dropped():
    def summed(p):
        total = tl.zeros((8,), tl.float32)
        for start in range(0, 392, 8):
            at = start + tl.arange(0, 8)
            total += tl.load(p + at, at < 392, 0.0) + tl.load(p + at, at < 391, 0.0) + tl.load(p + at, at >= 392, 0.0)
        tl.store(p + tl.arange(0, 8), total)

    kernel = optimize(kernel_of(summed))
    assert [load.operands[1].constant for load in ops_of(kernel, "load")] == [True, None, False]


def test_a_mask_stays_where_its_index_may_wrap():
    def shifted(p):
        at = tl.program_id(0) * 64 + tl.arange(0, 64)
        tl.store(p + at, 1.0, at >= 0)

    assert ops_of(optimize(kernel_of(shifted)), "compare")


def test_a_loop_carries_one_copy_of_what_repeats():
    def mean(p, n):
        columns = tl.arange(0, 8)[None, :]
        at = p + tl.arange(0, 64)[:, None] * n + columns
        average = tl.zeros((64, 8), tl.float32)
        count = tl.zeros((64, 8), tl.float32)
        trips = tl.zeros((64, 8), tl.float32)
        for start in range(0, n, 8):
            count = tl.where(start + columns < n, count + 1, count)
            if start > 0:
                trips += 1
            average += (tl.load(at + start) - average) / count
        tl.store(at, average + trips)

    (loop,) = ops_of(optimize(kernel_of(mean)), "for")
    assert sorted(result.shape for result in loop.results) == [(), (1, 8), (64, 8)]
