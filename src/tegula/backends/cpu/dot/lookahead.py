"""Says what a dot will read next: A's next strip, the tiles of the loop's next trip, or those of the next program."""

from collections.abc import Sequence
from typing import NamedTuple

from tegula.backends.cpu.code import Term
from tegula.backends.cpu.dot.operands import Multiplicand
from tegula.backends.cpu.dot.prefetching import UpcomingRows
from tegula.backends.cpu.dot.products import NeededSides, PanelProduct, Product
from tegula.ir.nodes import Op


class Trip(NamedTuple):
    """Where a dot stands in the innermost `for` around it."""

    loop: Op | None
    adds: Term  # false where the accumulator is known to be zero, and then it is not read
    is_last: Term
    finishes: Term  # whether it is the last of all the loops between the dot and its epilogue


def _next_part(factor: Multiplicand, origin: Sequence[Term], needed: Sequence[Term], trip: Trip) -> UpcomingRows | None:
    """After the last trip comes the next program, whose first tile is taken to move as far as this program's did."""
    loop, _, is_last, _ = trip
    present = loop and factor.stream(origin, needed)
    following = loop and factor.stream(origin, needed, loop)
    if not (present and following):
        return None
    code = is_last.code
    own = code.lasting("i64")  # the address of the program's first tile, or 0 before its first trip
    earlier = code.lasting("i64")
    start = own.get().equals(0).select(present.first.bits, own.get())
    previous = earlier.get()
    own.set(is_last.select(0, start))
    earlier.set(is_last.select(start, previous))
    guess = (start + start - previous).view("ptr")
    is_idle = is_last & (previous.equals(0) | previous.equals(start))
    return following._replace(first=is_last.select(guess, following.first), rows=is_idle.select(0, following.rows))


class Lookahead:
    """For the dot of one pair of matrices, which start at `origin`."""

    def __init__(
        self,
        a: Multiplicand,
        b: Multiplicand,
        origin: Sequence[Term],
        extent: NeededSides,
        product: Product,
        trip: Trip,
    ) -> None:
        self._a = a
        self._origin = origin
        self._extent = extent
        self._product = product
        self._next_a = None
        self._next_b = _next_part(b, origin, (extent.k, extent.n), trip)
        if isinstance(product, PanelProduct):
            self._next_a = _next_part(a, origin, (extent.m.at_most(product.m), extent.k), trip)
        else:  # it finds B's next runs by itself, and needs a stream to know that they are in global memory
            self._next_b = self._next_b or b.stream(origin, (extent.k, extent.n))

    def during(self, top: Term) -> list[UpcomingRows]:
        """What to prefetch while the strip at `top` is multiplied."""
        streams = self._next_a, self._next_b
        if isinstance(self._product, PanelProduct) and self._product.m < self._a.value.shape[-2]:
            bottom = (top + self._product.m).at_most(self._extent.m)
            streams = self._strip_from(bottom), self._part_of_b(top, bottom)
        return [stream for stream in streams if stream]

    def _strip_from(self, top: Term) -> UpcomingRows | None:
        m, _, k = self._extent
        *batch, _, left = self._origin
        strip = self._a.stream([*batch, top, left], ((m - top).at_most(self._product.m), k))
        if not (strip and self._next_a):
            return strip
        pairs = zip(strip.terms, self._next_a.terms, strict=True)
        return strip.replaced([(top < m).select(*pair) for pair in pairs])

    def _part_of_b(self, top: Term, bottom: Term) -> UpcomingRows | None:
        """Only the last strips fetch B: any earlier, a large accumulator would push it out of the cache again.

        But two strips on AMX are over before memory could deliver it.
        """
        m = self._extent.m
        fetching = m if self._product.instruction.on_tiles else m.at_most(2 * self._product.m)
        idle = m - fetching
        return self._next_b and self._next_b.part((top - idle).at_least(0), (bottom - idle).at_least(0), fetching)
