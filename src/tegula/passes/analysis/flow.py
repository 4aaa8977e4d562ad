"""Where the values of loops and branches come from."""

from tegula.ir.nodes import Region, Value


def merges(body: Region) -> dict[Value, list[Value]]:
    """For each carried value and each result of a loop or a branch, the values that it may be, in program order."""
    sources: dict[Value, list[Value]] = {}
    for op in body.walk():
        if op.name == "if":
            for result, *arms in zip(op.results, *(region.results for region in op.regions), strict=True):
                sources[result] = arms
        elif op.name in ("for", "while"):
            first = -len(op.results)
            for index, result in enumerate(op.results):
                both = [op.operands[first + index], op.regions[-1].results[index]]
                sources |= dict.fromkeys([result, *(region.arguments[first + index] for region in op.regions)], both)
    return sources
