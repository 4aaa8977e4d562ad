"""x86's bfloat16 instructions take a subnormal factor for zero, although its product with a large one may be normal.

So the factors are searched for such numbers, and the products that were lost are added afterwards. The other rows and
columns keep their bits, whatever their neighbours hold. Such a zero times an infinity leaves a NaN, which no addition
mends, so those sums are computed again.
"""

from dataclasses import replace
from typing import TypeGuard

from tegula.backends.cpu.code import Function, Term, Variable
from tegula.backends.cpu.dot.products import (
    DotArguments,
    NeededSides,
    PanelProduct,
    Product,
    Rows,
    covering,
)
from tegula.backends.cpu.elements.conversions import widen
from tegula.backends.cpu.elements.memory import load_run
from tegula.backends.cpu.loops.sweeps import leading_lanes, rounded_up
from tegula.ir.types import BF16

_GREATEST_KEY = 0xFD  # of a subnormal number


def _key(bits: Term) -> Term:
    """Drops the sign, and wraps zero round to the top. Without a sign, subnormal numbers then come first."""
    return bits + bits - 1


def _is_subnormal_key(key: Term) -> Term:
    return key.compare("le", _GREATEST_KEY, signed=False)


class _Search:
    def __init__(self, code: Function, words: int) -> None:
        self.least = Variable(code.constant(-1, "i16").spread(2 * words))

    def include(self, words: Term) -> None:
        least = self.least.get()
        halves = words.code.pure("i16", least.lanes, f"bitcast {words} to {least.type}")
        self.least.set(least.intrinsic("umin", _key(halves)))

    def found(self) -> Term:
        return _is_subnormal_key(self.least.get()).any()


def are_lost_by(product: Product) -> TypeGuard[PanelProduct]:
    return product.instruction.factor == BF16


class Repair:
    """For the strips that are multiplied by one packed B."""

    def __init__(self, product: PanelProduct, b: Rows, extent: NeededSides, spare: Term) -> None:
        """`spare` has room for a strip's sums."""
        self.product = product
        self.spare = spare
        self.b_has_any = self._search_panels(b, extent)

    def _search_panels(self, b: Rows, extent: NeededSides) -> Term:
        code = b.first.code
        product = self.product
        search = _Search(code, product.lanes)
        for pointer in product.packed_vectors(b, extent):
            search.include(code.load(pointer, "i32", product.lanes))
        return search.found()

    def _search_rows(self, given: DotArguments) -> Term:
        code = given.c.code
        lanes = self.product.lanes
        search = _Search(code, lanes)
        words = self.product.needed_words(given.extent, 1)
        whole = words & -lanes
        is_left = leading_lanes(words - whole, lanes)
        with code.loop(0, self._rows(given)) as row:
            line = given.rows_of_a.at(row)
            with code.loop(0, whole, lanes) as word:
                search.include(code.load(line.at(word, "i32"), "i32", lanes))
            search.include(load_run(line.at(whole, "i32"), is_left, code.constant(0, "i32"), lanes))
        return search.found()

    def _rows(self, given: DotArguments) -> Term:
        return covering(given.extent.m, 1, self.product.m)

    def _columns(self, given: DotArguments) -> Term:
        return rounded_up(given.extent.n, self.product.lanes)

    def multiply(self, given: DotArguments) -> None:
        code = given.c.code
        is_needed = self.b_has_any | self._search_rows(given)
        with code.when(is_needed, unlikely=True):
            self._save_addend(given)  # since C may take its place
        outlet = given.outlet
        self.product.call(given._replace(outlet=outlet and replace(outlet, is_open=outlet.is_open & ~is_needed)))
        with code.when(is_needed, unlikely=True):
            self._add_lost_products(given)
            self._recompute_nans(given)
            if outlet:
                with code.when(outlet.is_open):
                    outlet.drain(given.c, self.product.n, self._rows(given), given.extent.n)

    def _save_addend(self, given: DotArguments) -> None:
        code = given.c.code
        product = self.product
        with code.loop(0, product.m * product.n, product.lanes) as place:
            addend = code.load(given.addend.at(place, "float"), "float", product.lanes)
            code.store(given.adds.select(addend, addend.like(0)), self.spare.at(place, "float"))

    def _bits_of_a(self, given: DotArguments, row: Term, step: Term) -> Term:
        return row.code.load(given.rows_of_a.at(row).at(step, "i16"), "i16")

    def _bits_of_b(self, given: DotArguments, step: Term, column: Term) -> Term:
        product = self.product
        words = step.code.load(given.b.first.at(product.packed(step // 2, column), "i32"), "i32", product.lanes)
        return (words >> (step % 2 * 16).resize("i32")).resize("i16")

    def _add_lost_products(self, given: DotArguments) -> None:
        code = given.c.code
        product = self.product
        with code.loop(0, self._rows(given)) as row, code.loop(0, given.extent.k) as step:
            a = self._bits_of_a(given, row, step)
            a_is_lost = _is_subnormal_key(_key(a))
            with code.when(a_is_lost | self.b_has_any), code.loop(0, self._columns(given), product.lanes) as column:
                b = self._bits_of_b(given, step, column)
                pointer = given.c.at(row * product.n + column, "float")
                total = code.load(pointer, "float", product.lanes)
                is_lost = _is_subnormal_key(_key(b)) | a_is_lost
                code.store(is_lost.select(widen(b, BF16).fma(widen(a, BF16), total), total), pointer)

    def _recompute_nans(self, given: DotArguments) -> None:
        code = given.c.code
        product = self.product
        with code.loop(0, self._rows(given)) as row, code.loop(0, self._columns(given), product.lanes) as column:
            place = row * product.n + column
            found = code.load(given.c.at(place, "float"), "float", product.lanes)
            is_number = found.equals(found)
            with code.when(~is_number.all()):
                total = Variable(code.load(self.spare.at(place, "float"), "float", product.lanes))
                with code.loop(0, given.extent.k) as step:
                    a = widen(self._bits_of_a(given, row, step), BF16)
                    b = widen(self._bits_of_b(given, step, column), BF16)
                    total.set(b.fma(a, total.get()))
                code.store(is_number.select(found, total.get()), given.c.at(place, "float"))
