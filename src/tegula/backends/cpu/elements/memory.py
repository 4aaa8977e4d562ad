"""Loads, stores and atomics on global memory, a vector at a time. A lane whose mask is false touches nothing."""

from collections.abc import Callable
from functools import partial

from tegula.backends.cpu.code import BITS, MemoryCell, Term, Variable, type_text
from tegula.backends.cpu.elements.conversions import narrow, widen
from tegula.ir.nodes import Op

_ORDERS = {"relaxed": "monotonic", "acquire": "acquire", "release": "release", "acq_rel": "seq_cst"}


def gather(pointers: Term, mask: Term, other: Term) -> Term:
    code = pointers.code
    name = f"llvm.masked.gather.{other.suffix}.{pointers.suffix}"
    return code.call(name, [pointers, code.constant(1, "i32"), mask, other], other.kind, other.lanes)


def scatter(pointers: Term, mask: Term, data: Term) -> None:
    code = pointers.code
    code.call(f"llvm.masked.scatter.{data.suffix}.{pointers.suffix}", [data, pointers, code.constant(1, "i32"), mask])


def load_run(first: Term, mask: Term, other: Term, lanes: int) -> Term:
    """Consecutive elements from a pointer."""
    code = first.code
    other = other.spread(lanes)
    if mask.number == 1:
        return code.load(first, other.kind, lanes)
    if mask.lanes == 1:
        return code.choose(mask, lambda: code.load(first, other.kind, lanes), lambda: other, other)
    if BITS[other.kind] >= 8 * code.machine.masked_from:
        arguments = [first, code.constant(1, "i32"), mask, other]
        masked = partial(code.call, f"llvm.masked.load.{other.suffix}.p0", arguments, other.kind, lanes)
        # Past the end of an array there may be no page, where the instruction takes hundreds of cycles to do nothing.
        return code.choose(mask.any(), masked, lambda: other, other)
    pointers = first.at(code.vector(range(lanes)), other.kind)
    return code.choose(
        mask.all(), lambda: code.load(first, other.kind, lanes), lambda: load_each(pointers, mask, other), other
    )


def store_run(first: Term, mask: Term, data: Term, lanes: int) -> None:
    code = first.code
    data = data.spread(lanes)
    if mask.number == 1:
        code.store(data, first)
    elif mask.lanes == 1:
        with code.when(mask):
            code.store(data, first)
    elif BITS[data.kind] >= 8 * code.machine.masked_from:
        # LLVM 22 turns a narrowing store whose mask is one constant lane into a store of the wide type, which overruns.
        mask = mask if data.is_float else mask & first.bits.differs(0)
        with code.when(mask.any()):
            code.call(f"llvm.masked.store.{data.suffix}.p0", [data, first, code.constant(1, "i32"), mask])
    else:
        pointers = first.at(code.vector(range(lanes)), data.kind)
        code.branch(mask.all(), lambda: code.store(data, first), lambda: store_each(pointers, mask, data))


def _has_masked_gather(data: Term) -> bool:
    """And a masked scatter."""
    return BITS[data.kind] >= 32 and data.code.machine.vector_bytes == 64


def load_each(pointers: Term, mask: Term, other: Term, volatile: bool = False) -> Term:
    code = pointers.code
    # Without the instruction, LLVM would write out a branch for every lane, which takes long to compile.
    if pointers.lanes > 1 and not volatile and (mask.number == 1 or _has_masked_gather(other)):
        return gather(*pointers.together(mask, other))
    if pointers.lanes == mask.lanes == 1:
        return code.choose(mask, lambda: code.load(pointers, other.kind, volatile=volatile), lambda: other, other)
    return code.each_lane(lambda pointer: code.load(pointer, other.kind, volatile=volatile), [pointers], mask, other)


def store_each(pointers: Term, mask: Term, data: Term) -> None:
    code = pointers.code
    if pointers.lanes > 1 and (mask.number == 1 or _has_masked_gather(data)):
        scatter(*pointers.together(mask, data))
    else:
        code.each_lane(code.store, [data, pointers], mask)


def is_run(addresses: Term, mask: Term, size: int) -> Term:
    """Whether the lanes that count hold consecutive addresses, whatever analysis could not prove."""
    expected = addresses.lane(0) + addresses.code.vector(range(0, size * addresses.lanes, size))
    return ~(addresses.differs(expected) & mask).any()


def _update(cell: MemoryCell, change: Callable[[Term], Term], order: str) -> Term:
    code = cell.pointer.code
    old = Variable(code.load(cell.pointer, cell.kind, volatile=True))  # only a guess, which the exchange tests
    with code.forever() as end:
        expected = old.get()
        found = cell.compare_exchange(expected, change(expected), order)
        old.set(found)
        code.leave_if(found.equals(expected), end)
    return old.get()


def _rank(half: Term) -> Term:
    """Orders 16-bit floats by sign and magnitude, as signed integers."""
    return (half < 0).select(half ^ 0x7FFF, half)


def _extreme_16(kind: str, new: Term, old: Term) -> Term:
    wins = _rank(new) < _rank(old) if kind == "min" else _rank(new) > _rank(old)
    return wins.select(new, old)


def atomic(op: Op, pointers: Term, mask: Term, value: Term, lanes: int) -> Term:
    code = pointers.code
    element = op.result.element
    order = _ORDERS[op["order"]]
    sign = "" if element.is_signed else "u"
    names = {"exchange": "xchg", "min": f"{sign}min", "max": f"{sign}max", "add": "fadd" if element.is_float else "add"}

    def apply(pointer: Term, operand: Term) -> Term:
        cell = MemoryCell(pointer, value.kind)
        if element.bits == 16 and op["kind"] in ("min", "max"):
            return _update(cell, partial(_extreme_16, op["kind"], operand), order)
        if element.bits == 16:
            addend = widen(operand, element)
            return _update(cell, lambda old: narrow(widen(old, element) + addend, element), order)
        return cell.update(names.get(op["kind"], op["kind"]), operand, order)

    def one_by_one() -> Term:
        if pointers.lanes > 1:  # each atomic waits for the one before, so their misses would not overlap
            code.each_lane(code.prefetch, [pointers], mask)
        return code.each_lane(apply, [pointers.spread(lanes), value], mask, value.like(0))

    word = "i64" if code.machine.processor == "x86-64" else "i128"  # the first x86-64 cannot exchange 16 bytes
    together = BITS[word] // element.bits
    if op["kind"] != "add" or together < 2 or lanes % together or pointers.lanes == 1:
        return one_by_one()
    first = pointers.lane(0)
    is_aligned = (first.bits & (BITS[word] // 8 - 1)).equals(0)
    is_whole = mask.all() & is_aligned & is_run(pointers.bits, code.constant(1, "i1"), element.size)
    addends = value.spread(lanes)
    return code.choose(is_whole, lambda: _add_words(op, first, addends, word), one_by_one, addends)


def _add_words(op: Op, first: Term, addends: Term, word: str) -> Term:
    """Adds to neighbours with one exchange, which takes no longer than one of a single element."""
    code = first.code
    element = op.result.element
    together = BITS[word] // element.bits
    held = code.stack(addends.type)  # the addends, which the old values then replace
    code.store(addends, held)

    def elements_of(bits: Term) -> Term:
        return code.pure(addends.kind, together, f"bitcast {bits} to {type_text(addends.kind, together)}")

    with code.loop(0, addends.lanes // together) as number:
        own = widen(code.load(held.at(number, word), addends.kind, together), element)

        def added(old: Term) -> Term:
            sums = narrow(widen(elements_of(old), element) + own, element)
            return code.pure(word, 1, f"bitcast {sums} to {word}")

        old = _update(MemoryCell(first.at(number, word), word), added, _ORDERS[op["order"]])
        code.store(old, held.at(number, word))
    return code.load(held, addends.kind, addends.lanes)


def compare_exchange(op: Op, pointers: Term, live: Term, expected: Term, value: Term, lanes: int) -> Term:
    def apply(pointer: Term, wanted: Term, replacement: Term) -> Term:
        return MemoryCell(pointer, replacement.kind).compare_exchange(wanted, replacement, _ORDERS[op["order"]])

    terms = [pointers.spread(lanes), expected.bits, value.bits]
    old = pointers.code.each_lane(apply, terms, live, value.bits.like(0))
    return old.view(value.kind)
