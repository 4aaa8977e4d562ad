"""Structured SSA: a kernel holds a region, a region holds ops, and an op may hold regions.

A value is visible after its op in the same region, and in the regions nested there. Passes edit in place.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tegula.ir.location import UNKNOWN, Location
from tegula.ir.options import Options
from tegula.ir.recipes import Recipe
from tegula.ir.types import Element, Number, Pointer, Scalar, Shape, Type


@dataclass(eq=False, slots=True)
class Value:
    type: Type
    name: str = ""  # the user's variable, if any; only a hint for printing
    op: "Op | None" = field(default=None, repr=False)  # None for a parameter or a region's argument

    @property
    def element(self) -> Element:
        return self.type.element

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def scalar(self) -> Scalar:
        """The element type, or the type that it points to."""
        element = self.type.element
        return element.pointee if isinstance(element, Pointer) else element

    @property
    def constant(self) -> Number | None:
        """The number in every element, if the value comes from a `constant` op."""
        return self.op.attributes["value"] if self.op and self.op.name == "constant" else None

    @property
    def is_zero(self) -> bool:
        """Whether it is a constant with no bit set, which -0.0 is not."""
        return repr(self.constant) in ("0", "0.0")

    def made_by(self, *names: str) -> "Op | None":
        return self.op if self.op and self.op.name in names else None


@dataclass(eq=False, slots=True)
class Region:
    arguments: list[Value] = field(default_factory=list)
    ops: "list[Op]" = field(default_factory=list)
    results: list[Value] = field(default_factory=list)

    def walk(self) -> "Iterator[Op]":
        """Every op inside, each before those that it holds."""
        for op in self.ops:
            yield op
            for region in op.regions:
                yield from region.walk()

    def regions(self) -> "Iterator[Region]":
        """This region and all inside it, outermost first."""
        yield self
        for op in self.ops:
            for region in op.regions:
                yield from region.regions()

    def substitute(self, replacements: Mapping[Value, Value]) -> None:
        """Makes every use inside refer to the replacement."""
        for region in self.regions():
            region.results = [replacements.get(value, value) for value in region.results]
            for op in region.ops:
                op.operands = [replacements.get(value, value) for value in op.operands]

    def copy(self, copies: dict[Value, Value]) -> "Region":
        """A deep copy. Values from outside are looked up in `copies`, and those made inside are added to it."""
        copies.update((value, Value(value.type, value.name)) for value in self.arguments)
        arguments = [copies[value] for value in self.arguments]
        ops = [op.copy(copies) for op in self.ops]
        return Region(arguments, ops, [copies.get(value, value) for value in self.results])


@dataclass(eq=False, slots=True)
class Op:
    name: str
    operands: list[Value]
    results: list[Value]
    attributes: dict[str, Any] = field(default_factory=dict)
    regions: list[Region] = field(default_factory=list)
    location: Location = field(default=UNKNOWN, repr=False)

    def __post_init__(self) -> None:
        for result in self.results:
            result.op = self

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes[attribute]

    @property
    def result(self) -> Value:
        (result,) = self.results
        return result

    def walk(self) -> "Iterator[Op]":
        """This op and every op inside it."""
        yield self
        for region in self.regions:
            yield from region.walk()

    def reads(self) -> Iterator[Value]:
        """The operands of this op and of those inside it, and its regions' results."""
        for op in self.walk():
            yield from op.operands
            for region in op.regions:
                yield from region.results

    def copy(self, copies: dict[Value, Value]) -> "Op":
        operands = [copies.get(value, value) for value in self.operands]
        regions = [region.copy(copies) for region in self.regions]
        results = [Value(value.type, value.name) for value in self.results]
        copies.update(zip(self.results, results, strict=True))
        return Op(self.name, operands, results, dict(self.attributes), regions, self.location)


@dataclass(frozen=True)
class Facts:
    """What specialisation promises about a parameter. A launch that breaks a promise needs another variant."""

    divisor: int = 1  # of an integer, or of a pointer's address in bytes
    equals: int | None = None  # an integer's value. It stays a parameter, so that all variants take the same arguments
    group: int = 0  # pointers of different groups never reach the same bytes, unless neither is written through


@dataclass(eq=False)
class Kernel:
    name: str
    body: Region  # its arguments are the parameters, all scalars or pointers
    facts: list[Facts]
    options: Options = field(default_factory=Options)
    stage: str = "tile"  # or "scheduled"
    # The conditions on a launch that its analysis has relied on so far, each with its meaning. Copies of the kernel add
    # to the same ones. With None, nothing may be relied on.
    guards: dict[Recipe, str] | None = None

    @property
    def parameters(self) -> list[Value]:
        return self.body.arguments

    def copy(self) -> "Kernel":
        return replace(self, body=self.body.copy({}), facts=list(self.facts))


def users_of(region: Region) -> dict[Value, list[Op | Region]]:
    """For each value, the ops that take it and the regions that yield it, once for each use."""
    users: dict[Value, list[Op | Region]] = {}
    for inner in region.regions():
        for op in inner.ops:
            for value in op.operands:
                users.setdefault(value, []).append(op)
        for value in inner.results:
            users.setdefault(value, []).append(inner)
    return users
