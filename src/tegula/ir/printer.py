"""The IR as text that people read and edit, and that the parser takes back.

    tegula 1 tile
    kernel "scale" {num_warps=8}
    parameter %x : *f32 {divisor=16}
    %sum = for %zero, %n, %one, %zero : i32 @0
    region(%i : i32, %total : i32)
      %next = add %total, %i : i32 @1
    yield %next
    location 0 {file="scale.py", line=7, ...}

Attributes at their defaults are left out. Indentation means nothing, and `#` starts a comment.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, fields
from typing import Any

from tegula.ir.location import UNKNOWN, Location
from tegula.ir.nodes import Facts, Kernel, Op, Region, Value
from tegula.ir.ops import OPS
from tegula.ir.options import Options

FORMAT_VERSION = 1
_NO_LOCATION = asdict(UNKNOWN)
_NO_FACTS = asdict(Facts())
# These say what an op is, so a reader wants them even at their defaults.
_ALWAYS_SHOWN = dict.fromkeys(("axis", "function", "kind", "predicate"), ...)
_NOT_IN_NAMES = re.compile(r"\W", re.ASCII)


def to_text(kernel: Kernel) -> str:
    return "\n".join(_Printer().kernel(kernel)) + "\n"


def _literal(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_literal, value))}]"
    return repr(value) if isinstance(value, float) or type(value) is int else json.dumps(value)


def _attributes(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> str:
    shown = [f"{name}={_literal(value)}" for name, value in values.items() if defaults.get(name, ...) != value]
    return f" {{{', '.join(shown)}}}" if shown else ""


class _Printer:
    def __init__(self) -> None:
        self.names: dict[Value, str] = {}
        self.counts: dict[str, int] = {}
        self.locations: dict[Location, int] = {}

    def kernel(self, kernel: Kernel) -> Iterator[str]:
        yield f"tegula {FORMAT_VERSION} {kernel.stage}"
        yield f"kernel {_literal(kernel.name)}{_attributes(asdict(kernel.options), asdict(Options()))}"
        for value, facts in zip(kernel.parameters, kernel.facts, strict=True):
            yield f"parameter {self.name(value)} : {value.type}{_attributes(vars(facts), _NO_FACTS)}"
        for op in kernel.body.ops:
            yield from self.op(op, "")
        for location, number in self.locations.items():
            parts = {part.name: getattr(location, part.name) for part in fields(location)}
            parts["caller"] = location.caller and self.locations[location.caller]
            yield f"location {number}{_attributes(parts, _NO_LOCATION)}"

    def name(self, value: Value) -> str:
        if value not in self.names:
            stem = _NOT_IN_NAMES.sub("_", value.name.partition(".")[0])
            stem = "" if stem.isdigit() else stem
            count = self.counts[stem] = self.counts.get(stem, -1) + 1
            self.names[value] = f"%{stem}.{count}" if stem and count else f"%{stem or count}"
        return self.names[value]

    def listed(self, values: Iterable[Value]) -> str:
        return ", ".join(map(self.name, values))

    def place(self, location: Location) -> int:
        if (number := self.locations.get(location)) is None:
            if location.caller:
                self.place(location.caller)
            number = self.locations[location] = len(self.locations)
        return number

    def op(self, op: Op, indent: str) -> Iterator[str]:
        line = f"{self.listed(op.results)} = {op.name}" if op.results else op.name
        line = f"{line} {self.listed(op.operands)}".rstrip()
        if op.attributes:
            line += _attributes(op.attributes, OPS[op.name].defaults | _ALWAYS_SHOWN)
        if op.results:
            line += f" : {', '.join(str(value.type) for value in op.results)}"
        yield indent + line + ("" if op.location == UNKNOWN else f" @{self.place(op.location)}")
        for region in op.regions:
            yield from self.region(region, indent)

    def region(self, region: Region, indent: str) -> Iterator[str]:
        yield f"{indent}region({', '.join(f'{self.name(value)} : {value.type}' for value in region.arguments)})"
        for op in region.ops:
            yield from self.op(op, indent + "  ")
        yield f"{indent}yield {self.listed(region.results)}".rstrip()
