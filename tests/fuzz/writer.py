"""The kernel so far: its lines, its parameters, what is in scope, and the random choices that hold throughout."""

import math
import random
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tests.fuzz.case import FP8_LIMITS, LIMITS, MOST_TRIPS, Case

Shape = tuple[int, ...]

MOST_ELEMENTS = 4096
_SIDES = [[1, 2, 3, 4, 5, 7, 8], [6, 12, 16, 16, 17, 24, 32, 32], [16, 32, 33, 40, 48, 64, 64, 64, 100, 128]]

_COMBINERS = {
    "lowest": """def lowest(a, i, b, j):
    first = (a < b) | ((a == b) & (i < j))
    return tl.where(first, a, b), tl.where(first, i, j)
""",
    "latest": """def latest(a, b):
    return tl.where(b != 0, b, a)
""",
}


@dataclass(frozen=True)
class Tile:
    """Whole numbers within a bound that the type holds exactly, so that the order of a sum cannot matter."""

    text: str
    shape: Shape
    dtype: str
    bound: int

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Integer:
    """An integer of any size, which may have wrapped. The sample is its value in one element of one program. It only
    serves to aim comparisons and offsets, so no kernel's validity rests on it."""

    text: str
    dtype: str
    sample: int

    def __str__(self) -> str:
        return self.text


class Writer:
    def __init__(self, rng: random.Random, aligned: bool) -> None:
        """Chance seldom meets the conditions of vectors, rings, roles and clusters. `aligned` steers towards them."""
        self.rng = rng
        self.pick = rng.choice
        self.aligned = aligned
        if aligned:
            self.sides = [self.pick([2, 8, 16]), self.pick([16, 32]), 64, self.pick([64, 128])]
        else:
            self.sides = [self.pick(each) for each in (*_SIDES, _SIDES[2])]
        self.dtypes = ["int32", "float32", *rng.sample([*LIMITS, *FP8_LIMITS], 2)]
        self.programs = self.pick([1, 2, 3, 5, 5])
        self.numbers = self._usual_numbers()
        self.annotations: dict[str, str] = {}
        self.lines: list[str] = []
        self.depth = 1
        self.names = 0
        self.used = 0  # elements of each array that is written
        # What is in scope
        self.tiles: list[Tile] = []
        self.counters = ["pid", "steps"]  # scalars from 0 to MOST_TRIPS
        self.integers = [Integer("pid", "int32", self.programs - 1)]  # scalars

    def _usual_numbers(self) -> dict[str, int]:
        numbers = {name: max(self.pick(self.sides) + self.pick([0, 0, -1, -3, 5, 16]), 0) for name in ("n", "m")}
        numbers["stride"] = self.pick([1, 3, 16, 37, 64, 144])
        if self.aligned:
            numbers = {name: round_up(max(number, 1)) for name, number in numbers.items()}
        return numbers | {"steps": self.rng.randint(0, MOST_TRIPS)}

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def write(self, line: str) -> None:
        self.lines.append("    " * self.depth + line)

    def name(self, stem: str) -> str:
        self.names += 1
        return f"{stem}{self.names}"

    def define(self, text: object, shape: Shape, dtype: str, bound: int) -> Tile:
        tile = Tile(self.name("v"), tuple(shape), dtype, bound)
        self.write(f"{tile} = ({text}).to(tl.{dtype})")
        self.tiles.append(tile)
        return tile

    def argument(self, number: int, dtype: str) -> Integer:
        name = self.name("a")
        self.numbers[name] = number
        self.annotations[name] = f": tl.{dtype}"
        return Integer(name, dtype, number)

    @contextmanager
    def nested(self, header: str, counter: str | None = None) -> Iterator[None]:
        outer = (list(self.tiles), list(self.counters), list(self.integers))
        self.write(header)
        self.depth += 1
        if counter:
            self.counters += [counter, counter]
            self.integers.append(Integer(counter, "int32", 1))
        yield
        self.depth -= 1
        self.tiles, self.counters, self.integers = outer

    def shape(self, rank: int | None = None) -> Shape:
        rank = self.pick([1, 1, 2, 2, 2, 2, 3]) if rank is None else rank
        while True:
            shape = tuple(self.pick(self.sides) for _ in range(rank))
            if math.prod(shape) <= MOST_ELEMENTS:
                return shape

    def room(self, count: int) -> str:
        """The offset of `count` elements that belong to one program and one statement."""
        start = self.used + self.pick([0, 0, 0, 1])
        count = round_up(count) + 16
        self.used += self.programs * count
        return f"{start} + pid * {count}"

    def shared_room(self, count: int) -> int:
        """The offset of `count` elements that belong to one statement, in all programs."""
        start = self.used
        self.used += round_up(count)
        return start

    def case(self) -> Case:
        body = "\n".join(["    pid = tl.program_id(0)", *self.lines])
        words = dict.fromkeys(re.findall(r"\w+", body))
        arrays = tuple(sorted(word for word in words if re.fullmatch(r"(in|extreme|out|scratch)_\w*\d\w*", word)))
        numbers = {name: number for name, number in self.numbers.items() if name in words}
        parameters = [*arrays, *(name + self.annotations.get(name, "") for name in numbers)]
        functions = [text for name, text in _COMBINERS.items() if name in words]
        functions.append(f"def kernel({', '.join(parameters)}):\n{body}\n")
        source = "\n\n@tegula.jit\n".join(["import tegula\nimport tegula.language as tl\n", *functions])
        return Case(source, self.programs, arrays, numbers, self._options(), self.used + 16)

    def _options(self) -> dict[str, int]:
        return {
            "num_warps": self.pick([4, 4, 8] if self.aligned else [1, 2, 4, 4, 4, 8]),
            "num_stages": self.rng.randint(1, 4),
            "num_ctas": self.pick([1, 2] if self.aligned else [1, 1, 1, 2]),
            "persistent": self.chance(0.2),
        }


def round_up(count: int) -> int:
    return -(-count // 16) * 16


def along(shape: Shape, axis: int) -> str:
    """The subscript that lays a row along an axis."""
    if len(shape) == 1:
        return ""
    return f"[{', '.join(':' if each == axis else 'None' for each in range(len(shape)))}]"


def coordinate(shape: Shape, axis: int) -> str:
    return f"tl.arange(0, {shape[axis]}){along(shape, axis)}"


def row_major(shape: Shape) -> str:
    terms = [f"{coordinate(shape, axis)} * {math.prod(shape[axis + 1 :])}" for axis in range(len(shape))]
    return " + ".join(terms) or "0"
