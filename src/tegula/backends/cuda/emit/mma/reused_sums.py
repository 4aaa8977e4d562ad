"""Finds where `wgmma` changes registers whose earlier sum has been read.

ptxas 12.8 to 13.5 overlooks that change within a basic block, and so makes one value of `first * c` and `second * c`:

    first = tl.dot(a, b)
    before = first * c
    second = tl.dot(x, y, first)        NVRTC puts it in the registers of `first`
    after = second * c

Such a product therefore starts a block of its own. So does each narrow sum of an fp8 dot, since they share registers.
"""

from tegula.ir.nodes import Kernel, Op, Value, users_of
from tegula.passes.analysis.flow import merges
from tegula.passes.analysis.recompute import REARRANGING


def adding_to_read_sums(kernel: Kernel) -> set[Op]:
    """The `wgmma` ops whose accumulator may be an earlier one's result, which has another reader."""
    users = users_of(kernel.body)
    merged = merges(kernel.body)

    def sources(value: Value) -> list[Value]:
        # NVRTC may remove a branch, or a loop of one trip. It does not unroll a loop with products.
        if value in merged:
            return merged[value] if value.op else merged[value][:1]
        if maker := value.made_by("mma_wait", *REARRANGING):
            return [maker.operands[maker.results.index(value)]]
        return []

    def was_read(accumulator: Value) -> bool:
        pending = [(accumulator, False)]
        seen = set(pending)
        while pending:
            value, is_read = pending.pop()
            is_read = is_read or len(users[value]) > 1
            if is_read and value.op in products:
                return True
            earlier = {(source, is_read) for source in sources(value)} - seen
            seen |= earlier
            pending += earlier
        return False

    products = {op for op in kernel.body.walk() if op.name == "mma" and op["instruction"] == "wgmma"}
    return {op for op in products if was_read(op.operands[2])}
