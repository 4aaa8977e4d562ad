"""What each pass does to the IR. That none changes a result is the fuzzer's subject."""

from dataclasses import replace

import tegula.language as tl
from tegula.ir.types import I32, I64
from tegula.passes.aliasing import written_parameters
from tegula.passes.pipeline import optimize
from tegula.passes.recompute import recomputable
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
