"""Spells index arithmetic cheaply. A thread computes the first of its indices, and steps to the rest.

With `at = start + i * 1024 + thread`, where `i` counts registers and is a constant once unrolled:

    x + at          (x + (start + thread)) + i * 1024       the step goes into the instruction
    at < n          i * 1024 < n - (start + thread)         so does the left side
    at < 32000      (start + thread) < 32000                for all of a run that is known to be constant
    at % n          (start + thread) % n + i                within a run that is known to be contiguous

Indices are also compared and divided in 32 bits, and without signs, where their ranges allow. NVRTC does not know those
ranges.
"""

from typing import Protocol

from tegula.backends.cuda.emit.arithmetic import c_type
from tegula.backends.cuda.emit.source import tight
from tegula.backends.cuda.emit.widening import for_widening
from tegula.backends.cuda.layout.indices import ZERO, Index, Point, placed
from tegula.ir.nodes import Kernel, Op, Value
from tegula.ir.types import I32, I64, Pointer
from tegula.passes.analysis.addresses import Addresses
from tegula.passes.analysis.polynomials import Polynomial

_SYMBOLS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


class Elements(Protocol):
    """The part of `TileWriter` that is needed here."""

    kernel: Kernel
    addresses: Addresses

    def read(self, value: Value, point: Point = ()) -> str: ...


def cheaper_index(tiles: Elements, op: Op, point: Point) -> str | None:
    """C++ for a scalar, or an element of a tile without storage, if the analysis knows a better way."""
    if isinstance(op.result.element, Pointer):
        return _stepped_pointer(tiles, op.result, point)
    if op.name == "compare" and op.operands[0].element in (I32, I64):
        return _within_run(tiles, op.result, point) or _stepped_comparison(tiles, op, point)
    if op.name in ("div", "rem") and op.result.element in (I32, I64):
        return _within_run(tiles, op.result, point) or _unsigned_division(tiles, op, point)
    return None


def _split(index: Index) -> tuple[Index, Index]:
    """What differs between threads, and what the unrolled loops add to that."""
    own = Index.sum(digit for digit in index.digits if not digit.variable.static)
    return own, Index.sum((digit for digit in index.digits if digit.variable.static), index.constant)


def _stepped_pointer(tiles: Elements, pointer: Value, point: Point) -> str | None:
    steps = []
    for axis, index in enumerate(point):
        own, step = _split(index)
        stride = tiles.addresses.form(pointer).slope(axis) if step != ZERO else None
        if stride is not None and stride != 0 and not any(atom.value and atom.value.shape for atom in stride.atoms()):
            point = placed(point, axis, own)
            steps.append(str(step) if stride == 1 else f"{_in_64_bits(tiles, stride)} * {tight(str(step))}")
    return " + ".join([tight(tiles.read(pointer, point)), *map(tight, steps)]) if steps else None


def _in_64_bits(tiles: Elements, form: Polynomial) -> str:
    """Unsigned, since an address may wrap as the machine's does."""
    terms = []
    for atoms, coefficient in form.terms.items():
        scalars = [for_widening(tiles.addresses, atom.value, tiles.read(atom.value)) for atom in atoms if atom.value]
        factors = [f"(u64){tight(scalar)}" for scalar in scalars]
        if coefficient != 1 or not atoms:
            factors.append(f"{coefficient % (1 << 64)}ull")
        terms.append(" * ".join(factors))
    return tight(" + ".join(terms))


def _fits_32_bits(tiles: Elements, form: Polynomial, model: Value) -> bool:
    """An argument is an int64 mostly because it is large, and then a guard that it is small would always fail."""
    given = (atom.value for atom in form.atoms() if atom.value and not atom.value.op)
    if model.element == I64 and (tiles.kernel.options.wide_offsets or any(each.element == I64 for each in given)):
        return False
    return tiles.addresses.fits(form, I32, model.shape)


def _stepped_comparison(tiles: Elements, compare: Op, point: Point) -> str | None:
    left, right = compare.operands
    if left.element == I32 and all(_split(index)[1] == ZERO for index in point):
        return None
    excess = tiles.addresses.form(left) - tiles.addresses.form(right)
    steps = []
    for axis, index in enumerate(point):
        own, step = _split(index)
        slope = excess.slope(axis) if step != ZERO else None
        if slope is not None and slope.constant and abs(slope.constant) * index.limit < 1 << 24:
            point = placed(point, axis, own)
            steps.append(str(step) if slope == 1 else f"{slope.constant} * {tight(str(step))}")
    if not (steps or left.element == I64) or not _fits_32_bits(tiles, -excess, left):
        return None
    room = f"sub<int>({tiles.read(right, point)}, {tiles.read(left, point)})"
    return f"{tight(' + '.join(steps) or '0')} {_SYMBOLS[compare['predicate']]} {room}"


def _unsigned_division(tiles: Elements, division: Op, point: Point) -> str | None:
    addresses = tiles.addresses
    value = division.result
    forms = [addresses.form(operand) for operand in division.operands]
    # A guard on a divisor's sign nearly always holds. One on a dividend's might not, and is not worth the risk.
    if not addresses.range_of(division.operands[0]).is_nonnegative or division.operands[1].constant == 0:
        return None
    # A branch may have tested the divisor, since -1 often stands for none. Then no guard should.
    if not (addresses.range_at(division.operands[1], division).is_nonnegative or addresses.is_nonnegative(forms[1])):
        return None
    is_narrow = value.element == I32 or all(_fits_32_bits(tiles, form, value) for form in forms)
    unsigned = "u32" if is_narrow else "u64"
    dividend, divisor = (f"({unsigned}){tight(tiles.read(operand, point))}" for operand in division.operands)
    if division.operands[1].constant is None:
        divisor = f"greatest<{unsigned}>({divisor}, 1)"  # C++ may not divide by 0
    return f"({c_type(value.element)})({dividend} {'/' if division.name == 'div' else '%'} {divisor})"


def run_start(index: Index, run: int) -> tuple[Index, Index]:
    """The first index of the run that this thread holds, and how far the given one lies past it."""
    within = index % run
    if any(digit.variable.opaque for digit in within.digits):
        return index, ZERO
    own, step = _split(within)
    return index // run * run + own, step


def _within_run(tiles: Elements, value: Value, point: Point) -> str | None:
    for axis, index in enumerate(point):
        if _split(index)[1] == ZERO:
            continue
        contiguity = tiles.addresses.proven.contiguity(value, axis)
        first, step = run_start(index, max(contiguity, tiles.addresses.proven.constancy(value, axis)))
        if step != ZERO:
            start = tiles.read(value, placed(point, axis, first))
            return f"{tight(start)} + {tight(str(step))}" if contiguity > 1 else start
    return None
