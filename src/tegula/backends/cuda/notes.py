"""What `explain()` says: how each access and dot was lowered, and why not better, by source line."""

from tegula.ir.nodes import Op


class Notes:
    def __init__(self) -> None:
        self._by_line: dict[tuple[str, int, str], dict[str, None]] = {}

    def add(self, op: Op, remark: str) -> None:
        place = op.location.for_user
        self._by_line.setdefault((place.file, place.line, place.text.strip()), {})[remark] = None

    def __str__(self) -> str:
        lines = []
        for (file, line, text), remarks in sorted(self._by_line.items()):
            lines += [f"{file}:{line}: {text}", *(f"    {remark}" for remark in remarks)]
        return "\n".join(lines)
