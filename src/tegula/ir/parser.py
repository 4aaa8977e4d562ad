"""Reads the printer's text back. Whatever is wrong with it, the error names the line."""

import json
import re
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, NoReturn, TypeVar

from tegula.errors import CompilationError
from tegula.ir.location import UNKNOWN, Location
from tegula.ir.nodes import Facts, Kernel, Op, Region, Value
from tegula.ir.ops import OPS, UPGRADES
from tegula.ir.options import Options
from tegula.ir.printer import FORMAT_VERSION
from tegula.ir.types import Type, element_named
from tegula.ir.verifier import InvalidIR, verify

_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|#.*|[%*]?[\w.+-]+|\S', re.ASCII)
_WORDS = {"true": True, "false": False, "null": None}
_DEEPEST = 100
T = TypeVar("T")


def parse(text: str) -> Kernel:
    """A verified kernel. Scheduled IR needs its back end imported first, since that declares its ops."""
    return _Parser(text).kernel()


class _Parser:
    def __init__(self, text: str) -> None:
        self.source = re.split(r"\r\n?|\n", text.removeprefix("\ufeff"))  # as any editor may have saved it
        lines = ([token for token in _TOKEN.findall(line) if token[0] != "#"] for line in self.source)
        self.lines = [(number, tokens) for number, tokens in enumerate(lines, 1) if tokens][::-1]
        self.number = 1
        self.tokens: list[str] = []
        self.values: dict[str, Value] = {}
        self.line_of: dict[Op, int] = {}
        self.place_of: dict[Op, int] = {}

    def fail(self, message: str) -> NoReturn:
        raise CompilationError(f"IR line {self.number}: {message}\n    {self.source[self.number - 1].strip()[:200]}")

    def next_line(self) -> bool:
        if self.tokens:
            self.fail(f"unexpected {self.tokens[-1]!r}")
        if self.lines:
            self.number, tokens = self.lines.pop()
            self.tokens = tokens[::-1]
        return bool(self.tokens)

    def peek(self) -> str:
        return self.tokens[-1] if self.tokens else ""

    def take(self, what: str) -> str:
        return self.tokens.pop() if self.tokens else self.fail(f"expected {what}")

    def accept(self, token: str) -> bool:
        return self.peek() == token and bool(self.tokens.pop())

    def expect(self, token: str) -> None:
        if not self.accept(token):
            self.fail(f"expected {token!r}")

    def several(self, item: Callable[[], T], closer: str = "") -> list[T]:
        if closer and self.accept(closer):
            return []
        items = [item()]
        while self.accept(","):
            items.append(item())
        if closer:
            self.expect(closer)
        return items

    def atom(self) -> Any:
        token = self.take("a value")
        if token in _WORDS:
            return _WORDS[token]
        try:
            if token[0] == '"':
                return json.loads(token)
            return int(token) if token.lstrip("-").isdigit() else float(token)
        except ValueError:
            self.fail(f"{token[:40]!r} is no number or string")

    def integer(self) -> int:
        value = self.atom()
        return value if type(value) is int else self.fail("expected an integer")

    def attribute(self) -> tuple[str, Any]:
        name = self.take("an attribute")
        self.expect("=")
        return name, tuple(self.several(self.integer, "]")) if self.accept("[") else self.atom()

    def attributes(self) -> dict[str, Any]:
        return dict(self.several(self.attribute, "}")) if self.accept("{") else {}

    def record(self, defaults: Any) -> dict[str, Any]:
        """Attributes for the fields of a dataclass, whose optional ones are all integers."""
        known = asdict(defaults)
        given = self.attributes()
        for name, value in given.items():
            if name not in known:
                self.fail(f"{name!r} is not one of {', '.join(known)}")
            if type(value) is not type(known[name]) and not (known[name] is None and type(value) is int):
                self.fail(f"{name} cannot be {value!r}")
        return given

    def type(self) -> Type:
        name = self.take("a type")
        sides = self.take("a shape") if self.accept("[") else ""
        try:
            parsed = Type(element_named(name), tuple(map(int, sides.split("x"))) if sides else ())
        except (KeyError, ValueError):
            self.fail(f"{name[:40]}{sides and f'[{sides[:40]}]'} is no type")
        if sides:
            self.expect("]")
        return parsed

    def name(self) -> str:
        return self.take("a name") if re.fullmatch(r"%.+", self.peek()) else self.fail("expected a %name")

    def define(self, name: str, type: Type) -> Value:
        if name in self.values:
            self.fail(f"{name} is defined twice")
        stem = name[1:].partition(".")[0]
        self.values[name] = Value(type, "" if stem.isdigit() else stem)
        return self.values[name]

    def argument(self) -> Value:
        name = self.name()
        self.expect(":")
        return self.define(name, self.type())

    def use(self) -> Value:
        name = self.name()
        return self.values.get(name) or self.fail(f"{name} is not defined")

    def uses(self) -> list[Value]:
        return self.several(self.use) if self.peek().startswith("%") else []

    def kernel(self) -> Kernel:
        if not (self.next_line() and self.accept("tegula")):
            self.fail(f"this is not Tegula's IR, which starts with 'tegula {FORMAT_VERSION}'")
        if (version := self.integer()) != FORMAT_VERSION:
            self.fail(f"the text is of format version {version}, and this release reads {FORMAT_VERSION}")
        if (stage := self.take("a stage")) not in ("tile", "scheduled"):
            self.fail("the stage must be 'tile' or 'scheduled'")
        self.next_line()
        self.expect("kernel")
        name = self.atom()
        if not isinstance(name, str):
            self.fail("expected the kernel's name in quotes")
        given = self.record(Options())
        try:
            kernel = Kernel(name, Region(), [], Options(**given), stage)
        except CompilationError as error:
            self.fail(str(error))
        locations: dict[int, Location] = {}
        while self.next_line():
            if self.accept("parameter"):
                self.parameter(kernel)
            elif self.accept("location"):
                self.location(locations)
            else:
                kernel.body.ops.append(self.op(0))
        for op, place in self.place_of.items():
            self.number = self.line_of[op]
            op.location = locations.get(place) or self.fail(f"there is no location {place}")
        try:
            verify(kernel)
        except InvalidIR as error:
            self.number = self.line_of[error.op] if error.op else self.number
            self.fail(error.reason)
        return kernel

    def parameter(self, kernel: Kernel) -> None:
        value = self.argument()
        facts = Facts(**self.record(Facts()))
        if value.shape or not 1 <= facts.divisor <= 1 << 30:
            self.fail("a parameter is a scalar or a pointer, with a divisor from 1 to 2^30")
        if facts.equals is not None and not (
            value.element.is_integer and value.scalar.wrap(facts.equals) == facts.equals
        ):
            self.fail(f"a {value.type} cannot equal {facts.equals}")
        kernel.parameters.append(value)
        kernel.facts.append(facts)

    def location(self, locations: dict[int, Location]) -> None:
        number = self.integer()
        parts = self.record(UNKNOWN)
        if parts.get("caller") is not None:
            parts["caller"] = locations.get(parts["caller"]) or self.fail("its caller must come first")
        if any(not 0 <= parts.get(name, 0) < 1 << 24 for name in ("line", "column", "end_column")):
            self.fail("a line or a column is out of range")
        locations[number] = caller = Location(**parts)
        for _ in range(_DEEPEST):
            if not caller.caller:
                return
            caller = caller.caller
        self.fail(f"calls nest more than {_DEEPEST} deep")

    def op(self, depth: int) -> Op:
        number = self.number
        names = self.several(self.name) if self.peek().startswith("%") else []
        if names:
            self.expect("=")
        name = self.take("an op")
        if name not in OPS and name not in UPGRADES:
            self.fail(f"there is no op {name[:40]!r}")
        operands = self.uses()
        attributes = self.attributes()
        if name in UPGRADES:
            name, attributes = UPGRADES[name](attributes)
        types = self.several(self.type) if self.accept(":") else []
        if len(types) != len(names):
            self.fail("each result needs one type")
        op = Op(name, operands, list(map(self.define, names, types)), OPS[name].defaults | attributes)
        self.line_of[op] = number
        if self.accept("@"):
            self.place_of[op] = self.integer()
        op.regions = [self.region(depth + 1) for _ in range(OPS[name].regions)]
        return op

    def region(self, depth: int) -> Region:
        if depth > _DEEPEST:
            self.fail(f"regions nest more than {_DEEPEST} deep")
        self.next_line()
        self.expect("region")
        self.expect("(")
        region = Region(self.several(self.argument, ")"))
        while self.next_line():
            if self.accept("yield"):
                region.results = self.uses()
                return region
            region.ops.append(self.op(depth))
        self.fail("the text ends inside a region")
