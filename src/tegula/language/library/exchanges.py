# mypy: ignore-errors
"""Atomics that hardware lacks, as loops around those that it has."""

import tegula.language as tl
from tegula.language.source import library_function


@library_function
def update_narrow(pointer, mask, value, kind, sem, scope):
    """The old bits of 8-bit or 16-bit elements, which "exchange" theirs for `value`, or "stay".

    `value` holds bits, as uint8 or uint16. A byte is changed through the aligned pair that it is part of.
    """
    address = pointer.to(tl.int64)
    pair = address & -2
    shift = (8 * (address & 1)).to(tl.uint16)
    field = tl.full(pointer.shape, 0xFF if value.dtype == tl.uint8 else 0xFFFF, tl.uint16) << shift
    old = tl.zeros(pointer.shape, tl.uint16)
    pending = mask
    anchor = tl.max(tl.where(pending, pair, 0))
    while anchor != 0:
        # A compare-and-swap has no mask. The elements that are done swap 0 for 0 at the address of one that is not.
        distance = tl.where(pending, pair, anchor) - address
        target = (pointer.to(tl.pointer_type(tl.uint8)) + distance).to(tl.pointer_type(tl.uint16))
        new = value.to(tl.uint16) << shift | (old & ~field) if kind == "exchange" else old
        seen = tl.atomic_cas(target, tl.where(pending, old, 0), tl.where(pending, new, 0), sem, scope)
        has_changed = pending & (seen != old)
        old = tl.where(pending, seen, old)
        pending = has_changed
        anchor = tl.max(tl.where(pending, pair, 0))
    return (old >> shift).to(value.dtype)


@library_function
def atomic_poll(pointer, expected_value, sem=None, scope=None, timeout_ns=None):
    """Waits until each integer has held `expected_value`, or for `timeout_ns` in all. Tells which of them have.

    `sem` is "acquire" (the default) or "relaxed".
    """
    first = tl.atomic_load(pointer, None, sem, scope)
    tl.static_assert(first.dtype.is_int() and first.dtype.itemsize > 1, "atomic_poll takes integers of 16 to 64 bits")
    expected = tl.cast(expected_value, first.dtype)
    found = first == expected
    remaining = tl.full((), 1, tl.int64)
    if timeout_ns is not None:
        if isinstance(timeout_ns, tl.constexpr):
            tl.static_assert(timeout_ns >= 0, "timeout_ns cannot be negative")
        budget = tl.minimum(tl.cast(timeout_ns, tl.uint64), 2**62).to(tl.int64)
        deadline = tl.extra.cuda.globaltimer() + budget
        remaining = budget
    while tl.min(found) == 0 and remaining > 0:
        found |= tl.atomic_load(pointer, ~found, sem, scope) == expected
        if timeout_ns is not None:
            remaining = deadline - tl.extra.cuda.globaltimer()
    return found
