"""Writes random kernels as Python source. A seed always gives the same one.

Every value is a whole number with a known bound, which is kept within what its type holds exactly. So the order of
a sum cannot matter, and all back ends must agree to the last bit.
"""

import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

# How large a whole number each type may hold. The kernel takes an input and an output array of each.
LIMITS = {"int8": 127, "int16": 2**14, "int32": 2**30, "int64": 2**40}
LIMITS |= {"bfloat16": 2**8, "float16": 2**11, "float32": 2**24, "float64": 2**40}
INPUT_SIZE, INPUT_BOUND = 1 << 18, 4
MOST_TRIPS = 6  # of any one loop

_MOST_ELEMENTS = 4096
_SIDES = [[1, 2, 3, 4, 5, 7, 8], [6, 12, 16, 16, 17, 24, 32, 32], [16, 32, 33, 40, 48, 64, 64, 64, 100, 128]]


@dataclass(frozen=True)
class Tile:
    text: str
    shape: tuple[int, ...]
    dtype: str
    bound: int

    def __str__(self):
        return self.text


@dataclass(frozen=True)
class Case:
    """A kernel that takes the inputs, the outputs, a scratch array of int32, and `numbers`."""

    source: str
    programs: int
    numbers: tuple[int, ...]  # n, m, stride and steps
    options: dict
    output_size: int


def generate(seed):
    return _Writer(random.Random(seed)).case()


_HEAD = f"""import tegula
import tegula.language as tl


@tegula.jit
def lowest(a, i, b, j):
    first = (a < b) | ((a == b) & (i < j))
    return tl.where(first, a, b), tl.where(first, i, j)


@tegula.jit
def latest(a, b):
    return tl.where(b != 0, b, a)


@tegula.jit
def kernel({", ".join(f"in_{each}" for each in LIMITS)},
           {", ".join(f"out_{each}" for each in LIMITS)},
           scratch, n, m, stride, steps):
    pid = tl.program_id(0)
"""


class _Writer:
    def __init__(self, rng):
        self.rng, self.pick = rng, rng.choice
        self.sides = [self.pick(each) for each in _SIDES] + [self.pick(_SIDES[2])]
        # Chance alone seldom meets the conditions of rings, roles and clusters, so some kernels are steered to them.
        self.aligned = self.chance(0.4)
        if self.aligned:
            self.sides = [self.pick([2, 8, 16]), self.pick([16, 32]), 64, self.pick([64, 128])]
        self.dtypes = ["int32", "float32", *rng.sample(list(LIMITS), 2)]
        self.lines, self.depth, self.names = [], 1, 0
        self.tiles = []  # those in scope
        self.counters = ["pid", "steps"]  # scalars from 0 to MOST_TRIPS
        self.used = 0  # elements of each output array, and of the scratch array

    def case(self):
        rng = self.rng
        self.programs = self.pick([1, 2, 3, 5])
        if not self.aligned:
            self.block(rng.randint(4, 9))
        elif self.chance(0.4):  # a cluster shares out only a kernel that is little more than one product
            self.product(stored=False)
            self.pick([self.elementwise, self.elementwise, self.reduce, self.dot])()
            self.store(self.tiles[-1])
        else:
            self.block(rng.randint(0, 2))
            self.pick([self.product, self.product, self.loop])()
            self.block(rng.randint(1, 4))
        near = [max(self.pick(self.sides) + self.pick([0, 0, -1, -3, 5, 16]), 0) for _ in range(2)]
        numbers = (*near, self.pick([1, 3, 16, 37, 64, 144]), rng.randint(0, MOST_TRIPS))
        options = {"num_warps": self.pick([1, 2, 4, 4, 4, 8]), "num_stages": rng.randint(1, 4)}
        options |= {"num_ctas": self.pick([1, 1, 1, 2]), "persistent": self.chance(0.2)}
        if self.aligned:
            numbers = (*(-(-max(each, 1) // 16) * 16 for each in numbers[:3]), numbers[3])
            options |= {"num_warps": self.pick([4, 4, 8]), "num_ctas": self.pick([1, 2])}
        return Case(_HEAD + "\n".join(self.lines) + "\n", self.programs, numbers, options, self.used + 16)

    def chance(self, probability):
        return self.rng.random() < probability

    def write(self, line):
        self.lines.append("    " * self.depth + line)

    def name(self, stem):
        self.names += 1
        return f"{stem}{self.names}"

    def define(self, text, shape, dtype, bound):
        tile = Tile(self.name("v"), tuple(shape), dtype, bound)
        self.write(f"{tile} = ({text}).to(tl.{dtype})")
        self.tiles.append(tile)
        return tile

    @contextmanager
    def nested(self, header, counter=None) -> Iterator[None]:
        tiles, counters = list(self.tiles), list(self.counters)
        self.write(header)
        self.depth += 1
        self.counters += [counter] * 2 if counter else []
        yield
        self.tiles, self.counters, self.depth = tiles, counters, self.depth - 1

    def block(self, count):
        """Statements, and then stores of some of what they made."""
        known = len(self.tiles)
        simple = [self.load, *[self.elementwise] * 3, *[self.rearrange] * 3, self.reduce, self.reduce, self.scan]
        simple += [self.dot, self.through_memory, self.accumulate]
        simple += [self.product] * 12 if self.aligned and self.depth == 2 else []
        compound = [self.loop, self.loop, self.branch, self.product] if self.depth < 3 else []
        for _ in range(count):
            self.pick(simple + compound)()
        made = self.tiles[known:]
        for tile in made:
            if self.chance(0.15) or (self.depth == 1 and (tile is made[-1] or self.chance(0.3))):
                self.store(tile)

    # Values

    def shape(self, rank=None):
        rank = self.pick([1, 1, 2, 2, 2, 2, 3]) if rank is None else rank
        while math.prod(shape := tuple(self.pick(self.sides) for _ in range(rank))) > _MOST_ELEMENTS:
            pass
        return shape

    def any_tile(self, least_rank=1):
        fitting = [tile for tile in self.tiles if len(tile.shape) >= least_rank][-6:]
        return self.pick(fitting) if fitting else self.load(self.shape(self.pick([max(least_rank, 1), 2])))

    def within(self, tile, bound, dtype=None):
        """An expression for the tile in another type, folded into the bound if it could exceed that."""
        dtype = dtype or tile.dtype
        bound = min(bound, LIMITS[dtype])
        if tile.bound <= bound:
            return tile if dtype == tile.dtype else replace(tile, text=f"{tile}.to(tl.{dtype})", dtype=dtype)
        wide, bound = "int64" if tile.bound > LIMITS["int32"] else "int32", min(bound, self.pick([4, 6, 30]))
        return Tile(f"({tile}.to(tl.{wide}) % {bound + 1}).to(tl.{dtype})", tile.shape, dtype, bound)

    def shaped(self, shape):
        fitting = [tile for tile in self.tiles if tile.shape == shape]
        return self.pick(fitting) if fitting and self.chance(0.8) else self.load(shape)

    def partner(self, shape):
        """Something that broadcasts to the shape."""
        if not shape or self.chance(0.15):
            return self.shaped(()) if self.chance(0.5) else Tile(self.pick(self.counters), (), "int32", MOST_TRIPS)
        axis = self.rng.randrange(len(shape))
        if self.chance(0.15):
            return Tile(self.coordinate(shape, axis), shape, "int32", shape[axis])
        if self.chance(0.3):
            row = self.shaped((shape[axis],))
            return replace(row, text=f"{row}{self.along(shape, axis)}")
        return self.shaped(shape)

    def along(self, shape, axis):
        return f"[{', '.join(':' if each == axis else 'None' for each in range(len(shape)))}]" * (len(shape) > 1)

    def coordinate(self, shape, axis):
        return f"tl.arange(0, {shape[axis]}){self.along(shape, axis)}"

    def row_major(self, shape):
        terms = [f"{self.coordinate(shape, axis)} * {math.prod(shape[axis + 1 :])}" for axis in range(len(shape))]
        return " + ".join(terms) or "0"

    def mask(self, shape):
        terms = []
        for axis in range(len(shape)):
            i, counter = self.coordinate(shape, axis), self.pick(self.counters)
            forms = [
                f"{i} < n",
                f"{i} < m",
                f"{i} + {counter} * 8 < n",
                f"{i} < m - {counter} * 16",
                f"{i} >= {counter}",
            ]
            forms += [f"{i} % 3 != 1", f"n > {i} * 2", f"{i} <= {self.coordinate(shape, 0)}"]
            terms += [self.pick(forms)] if self.chance(0.7) else []
        if not terms or self.chance(0.15):
            terms.append(f"{self.partner(shape)} < 2")
        return self.pick([" & ", " & ", " & ", " | "]).join(f"({term})" for term in terms)

    def condition(self):
        counter = self.pick(self.counters)
        return self.pick([f"{counter} % 2 == 0", f"{counter} > 1", f"n > m + {counter}", f"{self.partner(())} > 0"])

    # Memory

    def offsets(self, shape):
        """They stay inside an input array, whatever the mask."""
        terms = [self.pick(["0", "0", "16", "3", "pid * 64", f"{self.pick(self.counters)} * stride"])]
        for axis, side in enumerate(shape):
            i = self.coordinate(shape, axis)
            if self.chance(0.3):
                forms = [
                    f"({side - 1} - {i})",
                    f"({i} + pid) % (n + 1)",
                    f"{i} // 2",
                    f"{i}.to(tl.int64)",
                    f"({i} ^ 1)",
                ]
                i = self.pick([*forms, f"(tl.load(in_int32 + {i}) + {INPUT_BOUND})", f"tl.minimum({i}, m)"])
            steps = (
                ["1"] * 6 + ["2", "stride"] if axis == len(shape) - 1 else ["stride", "stride", "128", "1", "0", "33"]
            )
            terms.append(f"{i} * {self.pick(steps)}")
        return " + ".join(terms)

    def descriptor(self, array, shape):
        sizes = [self.pick(["n", "m", str(side), str(side + 9)]) for side in shape]
        strides = [self.pick(["stride", "144", "160"]) for _ in shape[1:]] + ["1"]
        return f"tl.make_tensor_descriptor({array}, [{', '.join(sizes)}], [{', '.join(strides)}], {list(shape)})"

    def load(self, shape=None, dtype=None):
        shape, dtype = self.shape() if shape is None else shape, dtype or self.pick(self.dtypes)
        if shape and self.chance(0.25):
            starts = [self.pick(["0", "0", "16", "-2", f"{self.pick(self.counters)} * 8"]) for _ in shape]
            text = f"{self.descriptor(f'in_{dtype}', shape)}.load([{', '.join(starts)}])"
        else:
            mask = f", {self.mask(shape)}{self.pick(['', ', other=0', ', other=-3'])}" if self.chance(0.5) else ""
            text = f"tl.load(in_{dtype} + {self.offsets(shape)}{mask})"
        return self.define(text, shape, dtype, INPUT_BOUND)

    def room(self, count):
        """The offset of `count` elements that belong to one program and one statement."""
        start, count = self.used + self.pick([0, 0, 0, 1]), -(-count // 16) * 16 + 16
        self.used += self.programs * count
        return f"{start} + pid * {count}"

    def store(self, tile):
        shape = tile.shape
        if len(shape) == 2 and self.chance(0.25):
            stride = self.pick([shape[1], -(-shape[1] // 16) * 16])
            base, sizes = self.room(shape[0] * stride), f"[min(n, {shape[0]}), {shape[1]}]"
            target = f"tl.make_tensor_descriptor(out_{tile.dtype} + {base}, {sizes}, [{stride}, 1], {list(shape)})"
            self.write(f"{target}.store([{self.pick(['0', '0', '1', '-1'])}, {self.pick(['0', '0', '8'])}], {tile})")
            return
        offsets = (
            f"({self.row_major(shape[::-1])}).T" if len(shape) == 2 and self.chance(0.2) else self.row_major(shape)
        )
        mask = f", {self.mask(shape)}" if self.chance(0.25) else ""
        self.write(f"tl.store(out_{tile.dtype} + {self.room(math.prod(shape))} + {offsets}, {tile}{mask})")

    def through_memory(self):
        """What a program stores, other threads of it load."""
        tile = self.within(self.any_tile(), 2**20, "int32")
        count, offsets = math.prod(tile.shape), self.row_major(tile.shape)
        base = f"scratch + {self.room(count)}"
        moved = self.pick([f"{count - 1} - ({offsets})", f"({offsets} + 1) % {count}", offsets])
        if self.chance(0.5):
            self.define(f"tl.load({base} + {moved})", tile.shape, "int32", tile.bound)
        self.write(f"tl.store({base} + {offsets}, {tile})")
        self.define(f"tl.load({base} + {moved})", tile.shape, "int32", tile.bound)

    def accumulate(self):
        """Many elements of all programs meet at a few addresses."""
        dtype = self.pick(["int32", "int64", "float32"])
        tile, kind = self.within(self.any_tile(), 3, dtype), self.pick(["add", "add", "max", "min"])
        at = f"out_{dtype} + {self.used} + ({self.row_major(tile.shape)}) % {self.pick([5, 64])}"
        self.write(f"tl.atomic_{kind}({at}, {tile}, {self.mask(tile.shape)}, sem='relaxed')")
        self.used += 64

    # Computation

    def elementwise(self):
        first, dtype = self.any_tile(0), self.pick(self.dtypes)
        root = math.isqrt(LIMITS[dtype]) - 1
        a, b = self.within(first, root, dtype), self.within(self.partner(first.shape), root, dtype)
        most, total = max(a.bound, b.bound, 3), a.bound + b.bound
        forms = [(f"{a} + {b}", total), (f"{b} - {a}", total), (f"{a} * {b} + {a}", a.bound * (b.bound + 1))]
        forms += [(f"tl.maximum({a}, {b})", most), (f"tl.minimum({b}, {a})", most), (f"tl.abs({a}) - 3", most)]
        forms += [(f"tl.where({a} > {b}, -{a}, 2)", most), (f"({a} == {b}) | ({a} < 0)", 1), (f"{a} * 0 + {b}", most)]
        if dtype.startswith("int"):
            forms += [
                (f"{a} // (tl.abs({b}) + 1)", most),
                (f"{a} % 4", 3),
                (f"({a} ^ {b}) & 7", 7),
                (f"{a} >> 1", most),
            ]
            forms += [(f"{a}.to(tl.int32) * 1103515245 + 12345 >> 16 & 63", 63)]
        else:
            forms += [(f"tl.floor({a}.to(tl.float32) * 0.25)", most)]
        if first.shape and self.chance(0.15):
            forms = [(f"tl.where({self.mask(first.shape)}, {a}, {b})", most)]
        text, bound = self.pick(forms)
        self.define(text, first.shape, dtype, max(bound, 1))

    def rearrange(self):
        tile, rng = self.any_tile(), self.rng
        shape, count, axis = tile.shape, math.prod(tile.shape), rng.randrange(len(tile.shape))
        order, before, after = rng.sample(range(len(shape)), len(shape)), shape[:axis], shape[axis + 1 :]
        divisor = self.pick([each for each in range(1, 1025) if count % each == 0 and count <= each * 1024])
        start, step, skipped = rng.randrange(shape[axis]), self.pick([1, 1, 2, 3, -1]), ":, " * axis
        forms = [(f"tl.permute({tile}, {tuple(order)})", [shape[each] for each in order])] * 2
        forms += [(f"tl.reshape({tile}, ({divisor}, {count // divisor}))", (divisor, count // divisor))]
        forms += [(f"tl.reshape({tile}, {shape[::-1]})", shape[::-1]), (f"{tile}[{skipped}{start}]", before + after)]
        forms += [(f"{tile}[{skipped}{start}::{step}]", (*before, len(range(shape[axis])[start::step]), *after))]
        forms += [(f"tl.flip({tile}, {axis})", shape), ("gather", shape)]
        if len(shape) < 3 and count * max(self.sides[0], 2) <= _MOST_ELEMENTS:
            wider = (*before, self.sides[0], *shape[axis:])
            forms += [(f"tl.broadcast_to(tl.expand_dims({tile}, {axis}), {wider})", wider)]
            forms += [(f"tl.join({tile}, -{tile})", (*shape, 2))]
        if shape[-1] % 2 == 0:
            halves = (*shape[:-1], shape[-1] // 2)
            forms += [(f"tl.split(tl.reshape({tile}, {(*halves, 2)}))[{rng.randrange(2)}]", halves)]
        text, result = self.pick(forms)
        if text == "gather":
            indices = f"tl.abs({self.within(self.shaped(shape), 99, 'int32')} * 5 + {self.coordinate(shape, axis)})"
            text = f"tl.gather({tile}, {indices} % {shape[axis]}, {axis})"
        self.define(text, result, tile.dtype, tile.bound)

    def summable(self, tile, count):
        dtype = tile.dtype if LIMITS[tile.dtype] >= 4 * count else "float32"
        return self.within(tile, LIMITS[dtype] // count, dtype)

    def reduce(self):
        tile = self.any_tile()
        axis = self.rng.randrange(len(tile.shape))
        side, shape = tile.shape[axis], tile.shape[:axis] + tile.shape[axis + 1 :]
        match self.pick(["sum", "sum", "all", "max", "min", "argmax", "pair", "centre"]):
            case "sum":
                terms = self.summable(tile, side)
                self.define(f"tl.sum({terms}, {axis})", shape, terms.dtype, terms.bound * side)
            case "all":
                terms = self.summable(tile, count := math.prod(tile.shape))
                self.define(f"tl.sum({terms})", (), terms.dtype, terms.bound * count)
            case "argmax":
                self.define(f"tl.argmax({tile}, {axis})", shape, "int32", side)
            case "pair":
                indices = f"tl.broadcast_to({self.coordinate(tile.shape, axis)}, {tile.shape})"
                self.define(f"tl.reduce(({tile}, {indices}), {axis}, lowest)[1]", shape, "int32", side)
            case "centre":
                terms = self.summable(tile, 2)
                text = f"{terms} - tl.max({terms}, {axis}, keep_dims=True)"
                self.define(text, tile.shape, terms.dtype, 2 * terms.bound)
            case function:
                self.define(f"tl.{function}({tile}, {axis})", shape, tile.dtype, tile.bound)

    def scan(self):
        tile = self.any_tile()
        axis, reverse = self.rng.randrange(len(tile.shape)), self.chance(0.3)
        if self.chance(0.4):
            text = f"tl.associative_scan({tile}, {axis}, latest, reverse={reverse})"
            self.define(text, tile.shape, tile.dtype, tile.bound)
        else:
            terms = self.summable(tile, tile.shape[axis])
            text = f"tl.cumsum({terms}, {axis}, reverse={reverse})"
            self.define(text, tile.shape, terms.dtype, terms.bound * tile.shape[axis])

    def dot_types(self):
        dtype = self.pick(["float16", "float16", "float16", "bfloat16", "float32", "int8", "float64"])
        return dtype, {"int8": "int32", "float64": "float64"}.get(dtype, "float32")

    def dot(self):
        left, (dtype, wide) = self.any_tile(2), self.dot_types()
        *batch, m, k = left.shape
        n = self.pick([side for side in [1, *self.sides] if math.prod(batch) * max(m, k) * side <= _MOST_ELEMENTS][-3:])
        a, b = self.within(left, 30, dtype), self.within(self.shaped((*batch, k, n)), 30, dtype)
        c = self.within(self.shaped((*batch, m, n)), 2**20, wide)
        text = self.pick(
            [f"tl.dot({a}, {b}, {c}, out_dtype=tl.{wide})", f"{c} + tl.dot({a}, {b})", f"tl.dot({a}, {b})"]
        )
        self.define(text, (*batch, m, n), wide, a.bound * b.bound * k + c.bound)

    # Control flow

    def product(self, stored=True):
        """A loop of the kind that gets a ring: loads that advance along K and feed a dot."""
        dtype, wide = self.dot_types()
        (m, n), k = self.pick([self.shape(2), (64, 64), (64, 32), (128, 32)]), self.pick([16, 32, 64, self.sides[1]])
        if self.aligned:
            m, n, k = self.pick([64, 128]), self.pick([32, 64, 128]), self.pick([32, 64])
            dtype, wide = self.pick([(dtype, wide), ("float16", "float32")]) if dtype != "float64" else ("float32",) * 2
        by_descriptors = self.pick([0, 0.5, 1, 1])
        step, operands, moves = self.name("k"), [], []
        total = self.define(f"tl.zeros({(m, n)}, tl.{wide})", (m, n), wide, 2**18)
        for outer, k_axis in (m, 1), (n, 0):
            turned = self.chance(0.4)
            k_axis = 1 - k_axis if turned else k_axis
            shape, source = (outer, k) if k_axis else (k, outer), self.name("p")
            stride, length = self.pick(["stride", "256", "400"]), self.pick(["n * 3", f"steps * {k}", f"{4 * k - 16}"])
            if self.chance(by_descriptors):
                sizes, starts = ([each, "m + 32"][:: -1 if k_axis else 1] for each in (length, f"{step} * {k}"))
                starts[1 - k_axis] = self.pick(["0", "pid * 16"])
                self.write(
                    f"{source} = tl.make_tensor_descriptor(in_{dtype}, [{', '.join(sizes)}], [{stride}, 1], {shape})"
                )
                text = f"{source}.load([{', '.join(starts)}])"
            else:
                rows, columns = self.coordinate(shape, 0), self.coordinate(shape, 1)
                self.write(f"{source} = in_{dtype} + pid * 16 + {rows} * {stride} + {columns}")
                mask = f", {(rows, columns)[k_axis]} < {length} - {step} * {k}{self.pick(['', '', ', other=1'])}"
                text = f"tl.load({source}{self.pick([mask, mask, ''])})"
                moves.append(f"{source} += {k} * {1 if k_axis else stride}")
            operands.append(text + self.pick(["", "", "", "", ".abs()"]) + ".T" * turned)
        with self.nested(f"for {step} in range({self.pick([*self.counters, 'steps', '5'])}):", step):
            self.write(f"{total} = tl.dot({', '.join(operands)}, {total}, out_dtype=tl.{wide})")
            for move in moves:
                self.write(move)
            if self.chance(0.25):
                self.block(1)
        if self.chance(0.7) and stored:
            self.store(self.within(total, 2**18, self.pick([wide, dtype])))

    def variables(self):
        """Fresh copies of some tiles, for a loop or a branch to change."""
        chosen = [self.any_tile(0) for _ in range(self.rng.randint(1, 2))]
        return [self.define(tile, tile.shape, tile.dtype, max(tile.bound, 60)) for tile in chosen]

    def update(self, variables):
        texts = []
        for tile in variables:
            change = self.within(self.partner(tile.shape), 30, "int32")
            total = Tile(f"({self.within(tile, 2**20, 'int32')} + {change})", tile.shape, "int32", 2**21)
            alike = [each for each in self.tiles if (each.shape, each.dtype) == (tile.shape, tile.dtype)]
            texts.append(str(self.within(total if self.chance(0.6) else self.pick(alike), tile.bound, tile.dtype)))
        self.write(f"{', '.join(map(str, variables))} = {', '.join(texts)}")

    def loop(self):
        variables, i, counter = self.variables(), self.name("i"), self.pick(self.counters)
        ranges = [f"range({counter})", "range(3)", f"range({counter}, {MOST_TRIPS}, 2)", f"range({counter}, 0, -1)"]
        ranges += [f"tl.range({counter}, num_stages={self.rng.randint(1, 4)})"] * 2
        if by_while := self.chance(0.25):
            self.write(f"{i} = 0")
        with self.nested(f"while {i} < {counter}:" if by_while else f"for {i} in {self.pick(ranges)}:", i):
            if by_while:
                self.write(f"{i} += 1")
            self.block(self.rng.randint(1, 3))
            if self.chance(0.25):
                with self.nested(f"if {self.condition()}:"):
                    self.update(variables)
                    self.write(self.pick(["break", "continue"]))
            self.update(variables)
        self.store(variables[0])

    def branch(self):
        variables = self.variables()
        for header in [f"if {self.condition()}:", "else:"][: self.rng.randint(1, 2)]:
            with self.nested(header):
                self.block(self.rng.randint(0, 2))
                self.update(variables)
        self.store(variables[0])
