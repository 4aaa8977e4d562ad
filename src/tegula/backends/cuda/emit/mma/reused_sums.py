"""Finds where `wgmma` may change registers whose earlier sum has been read.

ptxas 12.8 to 13.5 overlooks that change within a basic block, and so makes one value of `first * c` and `second * c`:

    first = tl.dot(a, b)
    before = first * c
    second = tl.dot(x, y, first)        NVRTC puts it in the registers of `first`
    after = second * c

Such a product therefore starts a block of its own. So does each narrow sum of an fp8 dot, since they share registers.
"""

from collections.abc import Iterator

from tegula.ir.nodes import Kernel, Op, Value, users_of
from tegula.ir.ops import OPS
from tegula.passes.analysis.flow import merges
from tegula.passes.analysis.recompute import REARRANGING


def changing_read_sums(kernel: Kernel) -> set[Op]:
    sums = _Sums(kernel)
    found = {op for op in sums.products if any(is_read for _, is_read in sums.behind(op.operands[2]))}
    for op in kernel.body.walk():
        if op.name in ("for", "while"):
            found.update(sums.read_and_carried(op))
    return found


def _uses_in_one_run(kernel: Kernel) -> dict[Value, int]:
    """A value that one arm of a branch uses, and the other only hands on, counts once."""
    uses = {value: len(users) for value, users in users_of(kernel.body).items()}
    for op in kernel.body.walk():
        if op.name == "if" and op.results:
            then, otherwise = op.regions
            for value in users_of(then).keys() & otherwise.results:
                uses[value] -= 1
    return uses


class _Sums:
    def __init__(self, kernel: Kernel) -> None:
        self.products = {op for op in kernel.body.walk() if op.name == "mma" and op["instruction"] == "wgmma"}
        self._uses = _uses_in_one_run(kernel)
        self._merges = merges(kernel.body)

    def read_and_carried(self, loop: Op) -> Iterator[Op]:
        """The products whose sum a trip both reads and hands on. It lies where the trip may have read the last one."""
        inside = self.products.intersection(loop.walk())
        unseen = set(inside)
        pending = list(loop.regions[-1].results) if inside else []
        while pending:
            for product, is_read in self.behind(pending.pop()):
                if is_read and product in inside:
                    yield product
                if product in unseen:
                    unseen.remove(product)
                    pending.append(product.operands[2])

    def behind(self, tile: Value) -> Iterator[tuple[Op, bool]]:
        """The products whose sum the tile may be, and whether anything else reads that on the way."""
        pending = [(tile, False)]
        seen = set(pending)
        while pending:
            value, is_read = pending.pop()
            is_read = is_read or self._uses[value] > 1
            if value.op and value.op in self.products:
                yield value.op, is_read
            earlier = {(source, is_read) for source in self._sources(value) if source.shape} - seen
            seen |= earlier
            pending += earlier

    def _sources(self, value: Value) -> list[Value]:
        """What it may turn out to be, since NVRTC removes `x * 1`, a decided branch and a loop of one trip."""
        maker = value.op
        if maker is None:
            return self._merges.get(value, [])[:1]
        if maker.name == "mma_wait":
            return [maker.operands[maker.results.index(value)]]
        if maker.name in REARRANGING or (OPS[maker.name].elementwise and maker.name != "math"):
            return maker.operands
        return self._merges.get(value, [])
