"""x86's bfloat16 instructions take a subnormal factor for zero, although its product with a large one may be normal.

So the factors are searched for such numbers, and the products that were lost are added afterwards. The other rows and
columns keep their bits, whatever their neighbours hold.
"""

import math
from typing import TypeGuard

from tegula.backends.cpu.code import Function, Term, Variable
from tegula.backends.cpu.dot.products import DotArguments, PanelProduct, Product, Rows, Tables, blocks, spans
from tegula.backends.cpu.elements.conversions import widen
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

    def include(self, pointer: Term) -> None:
        least = self.least.get()
        self.least.set(least.intrinsic("umin", _key(pointer.code.load(pointer, "i16", least.lanes))))

    def found(self) -> Term:
        return _is_subnormal_key(self.least.get()).any()


def are_lost_by(product: Product) -> TypeGuard[PanelProduct]:
    return product.instruction.factor == BF16


class Repair:
    """For the strips that are multiplied by one packed B."""

    def __init__(self, product: PanelProduct, b: Rows) -> None:
        self.product = product
        self.b_has_any = self._search_panels(b)

    def _search_panels(self, b: Rows) -> Term:
        code = b.first.code
        product = self.product
        search = _Search(code, product.lanes)
        for left, columns in blocks(spans(product.n, product.panel), code.constant(product.n)):
            panel = product.panel_from(b, left)
            with code.loop(0, product.words) as word:
                for column in range(0, columns, product.lanes):
                    search.include(panel.at(word * product.panel + column, "i32"))
        return search.found()

    def _search_rows(self, code: Function, a: Rows | Tables) -> Term:
        product = self.product
        words = math.gcd(product.words, 4 * product.lanes)
        search = _Search(code, words)
        with code.loop(0, product.m) as row, code.loop(0, product.words, words) as word:
            search.include(a.at(row).at(word, "i32"))
        return search.found()

    def add_lost_products(self, given: DotArguments) -> None:
        code = given.c.code
        product = self.product
        is_needed = self.b_has_any | self._search_rows(code, given.a)
        with code.when(is_needed, unlikely=True), code.loop(0, product.m) as row, code.loop(0, product.k) as step:
            a = code.load(given.a.at(row).at(step, "i16"), "i16")
            a_is_lost = _is_subnormal_key(_key(a))
            with code.when(a_is_lost | self.b_has_any), code.loop(0, product.n, product.lanes) as column:
                words = code.load(given.b.first.at(product.packed(step // 2, column), "i32"), "i32", product.lanes)
                b = (words >> (step % 2 * 16).resize("i32")).resize("i16")
                pointer = given.c.at(row * product.n + column, "float")
                total = code.load(pointer, "float", product.lanes)
                is_lost = _is_subnormal_key(_key(b)) | a_is_lost
                code.store(is_lost.select(widen(b, BF16).fma(widen(a, BF16), total), total), pointer)
