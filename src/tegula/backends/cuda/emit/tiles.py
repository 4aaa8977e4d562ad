"""Answers the one question that every op asks: what is the C++ for this value's element at this point?

A view passes the question on, and a tile without storage computes the answer. A stored tile answers from the thread's
own registers if it can, else by a shuffle, else through shared memory. That is the whole of layout conversion.
"""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from tegula.backends.cuda.emit.arithmetic import c_type, literal
from tegula.backends.cuda.emit.indexing import cheaper_index
from tegula.backends.cuda.emit.shared_access import Placement, load_tile, shifted, store_tile
from tegula.backends.cuda.emit.widening import for_widening, widens
from tegula.backends.cuda.emit.writer import LOOP_VARIABLES, Registers, Writer, all_of, owning
from tegula.backends.cuda.layout.assignment import Layouts
from tegula.backends.cuda.layout.indices import ZERO, Index, Point, placed
from tegula.backends.cuda.layout.layouts import WARP, Layout
from tegula.backends.cuda.layout.shared_tiles import SharedTile, round_up
from tegula.backends.cuda.layout.views import reshaped, source_point
from tegula.backends.cuda.memory.buffers import Buffers
from tegula.backends.cuda.memory.read_only import unchanging_loads
from tegula.backends.cuda.memory.spaces import Space, Spaces
from tegula.backends.cuda.notes import Notes
from tegula.backends.cuda.targets import Target
from tegula.errors import InternalError
from tegula.ir.nodes import Kernel, Op, Value, users_of
from tegula.ir.types import I32, Type
from tegula.passes.analysis.addresses import Addresses
from tegula.passes.analysis.recompute import REARRANGING

_LARGEST_EXCHANGE = 48 * 1024  # bytes at a time, since more would cost the kernel a block on each multiprocessor


class TileWriter(Writer):
    def __init__(
        self,
        kernel: Kernel,
        target: Target,
        notes: Notes,
        addresses: Addresses,
        layouts: Layouts,
        spaces: Spaces,
        buffers: Buffers,
    ) -> None:
        super().__init__(kernel, target, notes, layouts, buffers)
        self.addresses = addresses
        self.spaces = spaces
        self.users = users_of(kernel.body)
        self.unchanging = unchanging_loads(kernel)
        self.homes: dict[Value, Registers | SharedTile] = {}
        self.converted: dict[Value, Registers] = {}  # copies for the current op
        self.spilled: dict[Registers, SharedTile] = {}  # copies that the current op reads element by element
        self.copied_bytes: Counter[int] = Counter()  # by `cp.async`, for each size of copy

    @contextmanager
    def emitting(self, op: Op) -> Iterator[None]:
        """At its end, the op's own buffers and copies are given up, and so are the buffers that it was last to read."""
        outer = self.op
        outer_scratch = self.scratch
        self.op = op
        self.scratch = []
        if op.results or op.operands:
            self.source.point_at(op.location)
        yield
        for allocation in self.scratch:
            self.free(allocation)
        for value in self.buffers.freed_after.get(op, []):
            self.free(self.allocations[value])
        self.op = outer
        self.scratch = outer_scratch
        self.spilled = {}
        self.converted = {}

    def layout_of(self, value: Value) -> Layout:
        return self.layouts[value] if value.shape else self.scalar_layout

    def name_scalar(self, value: Value, name: str) -> None:
        self.homes[value] = Registers(name, value.type, self.scalar_layout)

    def allocate(self, value: Value, layout: Layout | None = None) -> Registers:
        self.homes[value] = registers = self.declare(value.name, value.type, layout or self.layout_of(value))
        return registers

    def assign(self, into: Registers, value: Value) -> None:
        if self.homes.get(value) != into:
            with self.each(into.layout.registers) as register:
                self.line(f"{into[register]} = {self.read(value, into.layout.point(register))};")

    def convert(self, value: Value, layout: Layout) -> None:
        """Makes the current op read the value from a copy in that layout, if it is not in it already."""
        if getattr(self.homes.get(value), "layout", None) != layout:
            copy = self.declare(value.name, value.type, layout)
            self.assign(copy, value)
            self.converted[value] = copy

    def keep(self, op: Op) -> None:
        """Makes a copy that later reads in this block take, wherever it holds their elements."""
        value = op.operands[0]
        layout = self.layouts[op]
        copies = self.source.recall(("kept", value)) or ()
        if all(copy.layout != layout for copy in copies):
            copy = self.declare(value.name, value.type, layout)
            self.assign(copy, value)
            self.source.remember(("kept", value), (*copies, copy))

    def _read_kept(self, value: Value, point: Point) -> str | None:
        for copy in self.source.recall(("kept", value)) or ():
            register, owner = copy.layout.locate(point)
            is_inside = all(index.limit <= extent for index, extent in zip(point, copy.layout.extents, strict=True))
            if register.static and owner == copy.layout.owner and is_inside:
                return str(copy[register])
        return None

    def read(self, value: Value, point: Point = ()) -> str:
        if point and (kept := self._read_kept(value, point)):
            return kept
        if home := self.converted.get(value) or self.homes.get(value):
            return self.read_from(home, point, value)
        if not (op := value.op):
            raise InternalError(f"{value.name or 'a value'} has no place in the generated code")
        if op.name == "constant":
            return literal(op["value"], value.scalar)
        if op.name == "arange":
            return str(point[0]) if value.element == I32 else f"(i64)({point[0]})"
        if op.name in REARRANGING:
            return self.read(op.operands[0], source_point(op, point))
        if known := self.source.recall((value, point)):
            return str(known)
        expression = self.compute(value, point)
        if not value.name and len(self.users.get(value, ())) < 2:
            return expression
        name = self.bind(value.name, value.element, expression)
        self.source.remember((value, point), name)
        return name

    def compute(self, value: Value, point: Point) -> str:
        """The element of an elementwise op's result, from its operands'."""
        op = value.op
        assert op
        is_index = not value.shape or self.spaces[value] is Space.RECOMPUTED
        if is_index and (cheaper := cheaper_index(self, op, point)):
            return cheaper
        operands = [self.read(operand, point) for operand in op.operands]
        if widens(op, is_index):
            operands[-1] = for_widening(self.addresses, op.operands[-1], operands[-1])
        return self.arithmetic.expression(op, operands)

    def read_from(self, home: Registers | SharedTile, point: Point, value: Value | None = None) -> str:
        if isinstance(home, Registers):
            register, owner = home.layout.locate(point)
            if register.static and owner == home.layout.owner:
                return home[register]
            if register.static and owner // WARP == home.layout.owner // WARP:
                return self.bind("", home.type.element, f"shuffle({home[register]}, {owner % WARP})")
        return self._read_through_shared_memory(home, point, value)

    def _read_through_shared_memory(self, home: Registers | SharedTile, point: Point, value: Value | None) -> str:
        """Fetches all that the open loops will ask for at once, if that is a layout, and else just this element."""
        varying, origin = _split(point)
        layout = Layout.visiting(varying, self.threads)
        if not layout or any(digit.variable.opaque for index in origin for digit in index.digits):
            tile = self.spill(home) if isinstance(home, Registers) else home
            return f"load_shared<{c_type(tile.element)}>(shared + {tile.address(point)})"
        # A home is used again for other values, so a copy serves only this value, or else only the current op.
        key = (value or self.op, home, layout, origin)
        if copy := self.source.recall(key):
            return str(copy.at(varying))
        with self.source.before_unrolled_loops():
            if isinstance(home, Registers):
                copy = self.declare(home.name, Type(home.type.element, layout.extents), layout)
                self._exchange(home, copy, origin)
            else:
                copy = self.declare("fragment", Type(home.element, layout.extents), layout)
                load_tile(self, home, copy, lambda point: (shifted(point, origin), "true"), _first_steps(varying))
            self.source.remember(key, copy)
        return copy.at(varying)

    def spill(self, registers: Registers) -> SharedTile:
        """A copy in shared memory, from which any thread may read any element until the op is done."""
        if registers not in self.spilled:
            with self.source.before_unrolled_loops():
                shape = registers.type.shape
                tile = self.scratch_buffer(SharedTile(registers.type.element, shape, len(shape) - 1, swizzled=False))
                store_tile(self, tile, registers.layout, registers.at)
                self.barrier()
            self.spilled[registers] = tile
        return self.spilled[registers]

    def _exchange(self, source: Registers, into: Registers, origin: Point) -> None:
        shape = source.type.shape
        element = source.type.element
        if math.prod(shape) > self.threads and self.op.name not in ("reduce", "reduce_in_threads", "scan"):
            self.notes.add(self.op, f"a {source.type} tile changes threads through shared memory")

        def merit(axis: int) -> tuple[int, ...]:
            # Whole vectors that go to neighbouring lanes meet in no bank. Stored one by one across the axis, all would.
            has_lanes = any(factor.stride == 1 and factor.size >= WARP for factor in into.layout.axes[axis][-1:])
            is_dealt_out = has_lanes and source.layout.run(axis) * element.size >= 16
            return is_dealt_out, into.layout.run(axis), source.layout.run(axis), shape[axis] > 1, axis

        axis = max(range(len(shape)), key=merit)
        # A swizzle pads a tile to 8 rows of 32 bytes.
        swizzled = shape[axis] * element.size >= 32 and math.prod(shape) >= 8 * shape[axis]
        tile = SharedTile(element, shape, axis, swizzled)
        room = self.memory.room
        # Rounds would cut across the vectors of a part that does not start at the origin, so they are a last resort.
        if all(index == ZERO for index in origin):
            room = min(room, _LARGEST_EXCHANGE)
        with self.in_rounds(source, tile, room) as (part, window):
            load_tile(self, part, into, lambda point: window(shifted(point, origin)))

    @contextmanager
    def in_rounds(self, source: Registers, tile: SharedTile, room: int) -> Iterator[tuple[SharedTile, Placement]]:
        """A loop that shows the tile in shared memory, as much as fits at a time, and says where an element lies."""
        shape = tile.shape
        while tile.size > room and (cuts := [axis for axis, side in enumerate(tile.shape) if side > 16]):
            cut = max(cuts, key=lambda axis: (axis != tile.axis, shape[axis]))
            # Cuts on multiples of 16 never divide a vector.
            tile = replace(tile, shape=(*tile.shape[:cut], round_up(tile.shape[cut] // 2, 16), *tile.shape[cut + 1 :]))
        counts = tuple(-(-whole // side) for whole, side in zip(shape, tile.shape, strict=True))
        rounds = math.prod(counts)
        held = len(self.scratch)
        tile = self.scratch_buffer(tile)
        with self.steps(rounds) as turn:

            def window(point: Point) -> tuple[Point, str]:
                conditions = []
                for axis, part in enumerate(reshaped((turn,), (rounds,), counts)):
                    if counts[axis] > 1:
                        wanted, within = divmod(point[axis], tile.shape[axis])
                        point = placed(point, axis, within)
                        conditions.append(f"{wanted} == {part}")
                return point, all_of(*conditions)

            store_tile(self, tile, source.layout, source.at, window)
            self.barrier()
            yield tile, window
            if rounds > 1:
                self.barrier()
        while len(self.scratch) > held:
            self.free(self.scratch.pop())

    def publish(self, registers: Registers) -> None:
        """Gives the threads that hold copies what the owners hold."""
        if (owner := owning(registers.layout)) != "true":
            shape = registers.type.shape or (1,)
            layout = registers.layout if registers.type.shape else Layout(((),), self.threads)
            tile = self.scratch_buffer(SharedTile(registers.type.element, shape, len(shape) - 1, swizzled=False))
            store_tile(self, tile, layout, replace(registers, layout=layout).at, lambda point: (point, owner))
            self.barrier()
            load_tile(self, tile, replace(registers, layout=layout))


def _first_steps(point: Point) -> tuple[int, ...]:
    """The axes along which the two lowest bits of the outermost loop's counter move the point."""
    digits = [(axis, digit) for axis, index in enumerate(point) for digit in index.digits]
    counted = [(axis, digit) for axis, digit in digits if digit.variable.name == LOOP_VARIABLES[0]]
    return tuple(axis for bit in (1, 2) for axis, digit in counted if digit.divisor <= bit < digit.divisor * digit.size)


def _split(point: Point) -> tuple[Point, Point]:
    """What the thread and the open loops over registers add to a point, and the rest, which is the same for all."""
    varying = []
    origin = []
    for index in point:
        spread = [digit for digit in index.digits if digit.variable.name in ("thread", *LOOP_VARIABLES)]
        varying.append(Index.sum(spread))
        origin.append(Index.sum((digit for digit in index.digits if digit not in spread), index.constant))
    return tuple(varying), tuple(origin)
