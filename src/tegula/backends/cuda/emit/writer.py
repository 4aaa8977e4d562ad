"""What the emitters of all ops share: variables, loops over registers, barriers and buffers."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from tegula.backends.cuda.emit.arithmetic import ElementArithmetic, c_type
from tegula.backends.cuda.emit.source import Source
from tegula.backends.cuda.layout.assignment import Layouts
from tegula.backends.cuda.layout.fragments import MOST_BESIDE_PRODUCTS
from tegula.backends.cuda.layout.indices import ZERO, Index, IndexVariable, Point
from tegula.backends.cuda.layout.layouts import WARP, Layout
from tegula.backends.cuda.layout.shared_tiles import SharedTile
from tegula.backends.cuda.memory.allocation import Allocation, SharedMemory
from tegula.backends.cuda.memory.block_barriers import BarrierInTurn, ops_in_turns
from tegula.backends.cuda.memory.buffers import Buffers
from tegula.backends.cuda.notes import Notes
from tegula.backends.cuda.statements import Barrier, Claim, Free
from tegula.backends.cuda.targets import Target
from tegula.ir.nodes import Kernel, Op, Value
from tegula.ir.types import Element, Shape, Type

_MOST_REGISTERS = 256  # elements of one tile in one thread. More cannot stay in registers
_FEW_TRIPS = 16  # that are unrolled even then
LOOP_VARIABLES = "ijk"


@dataclass(frozen=True)
class Registers:
    """A tile in a C++ array, or a scalar in a variable."""

    name: str
    type: Type
    layout: Layout

    def __getitem__(self, register: Index) -> str:
        return f"{self.name}[{register}]" if self.type.shape else self.name

    def at(self, point: Point) -> str:
        """The element at a point that this thread holds."""
        return self[self.layout.locate(point)[0]]


def all_of(*conditions: str) -> str:
    return " && ".join(condition for condition in conditions if condition != "true") or "true"


def inside(point: Point, shape: Shape) -> str:
    """The condition that a point is no padding."""
    return all_of(*(f"{index} < {side}" for index, side in zip(point, shape, strict=True) if index.limit > side))


def owning(layout: Layout) -> str:
    """The condition that this thread owns its elements, rather than copies."""
    return "true" if layout.owner == layout.thread else f"thread == {layout.owner}"


def _rolls_loops(kernel: Kernel, layouts: Layouts) -> bool:
    """Whether the largest tile must spill anyway. Rolled loops then keep compile time from growing with it."""
    instructions = {op["instruction"] for op in kernel.body.walk() if op.name == "mma"}
    most = MOST_BESIDE_PRODUCTS if instructions else _MOST_REGISTERS
    registers = max((layout.registers for layout in layouts.values()), default=0)
    return registers > most and "wgmma" not in instructions


class Writer:
    def __init__(self, kernel: Kernel, target: Target, notes: Notes, layouts: Layouts, buffers: Buffers) -> None:
        self.kernel = kernel
        self.target = target
        self.notes = notes
        self.layouts = layouts
        self.buffers = buffers
        self.threads = kernel.options.num_warps * WARP  # of one program, without a producer
        self.scalar_layout = Layout((), self.threads)
        self.has_producer = any(op.name == "roles" for op in kernel.body.ops)
        self.uses_wgmma = any(op.attributes.get("instruction") == "wgmma" for op in kernel.body.walk())
        self._rolls_loops = _rolls_loops(kernel, layouts)
        self._in_turns = ops_in_turns(kernel)

        self.source = Source()
        self.line = self.source.line
        self.block = self.source.block
        self.arithmetic = ElementArithmetic(self.source, target)
        self.memory = SharedMemory(target.shared_bytes, kernel.options.num_warps)
        self.allocations: dict[Value, Allocation] = {}  # of staged tiles and rings

        self.op = Op("barrier", [], [])  # the one being emitted
        self.loops: list[Op] = []  # around it
        self.scratch: list[Allocation] = []  # that it holds

    # Loops and variables

    def _loop_header(self, name: str, count: int) -> str:
        if count <= 1:
            return ""
        if count <= _FEW_TRIPS or not self._rolls_loops:
            return f"EACH({name}, {count})"
        self.notes.add(self.op, "tiles: in local memory, because they are too large for the registers")
        return f"EACH_IN_MEMORY({name}, {count})"

    @contextmanager
    def each(self, count: int) -> Iterator[Index]:
        """An unrolled loop. What its body needs from other threads is fetched in front of the outermost one."""
        name = LOOP_VARIABLES[self.source.unrolled_depth]
        with self.block(self._loop_header(name, count), unrolled=True):
            yield Index.of(IndexVariable(name, count, static=True)) if count > 1 else ZERO

    @contextmanager
    def steps(self, count: int, unroll: int = 0) -> Iterator[Index]:
        """A loop whose body fetches for itself. Only one that is unrolled in full may index registers."""
        name = self.source.name("step")
        is_rolled = 0 < unroll < count
        if is_rolled:
            self.line(f"#pragma unroll {unroll}")
            header = f"for (int {name} = 0; {name} < {count}; {name}++)"
        else:
            header = self._loop_header(name, count)
        with self.block(header):
            yield Index.of(IndexVariable(name, count, static=not is_rolled))

    def only_if(self, condition: str) -> AbstractContextManager[None]:
        return self.block("" if condition == "true" else f"if ({condition})")

    def declare(self, hint: str, type: Type, layout: Layout) -> Registers:
        name = self.source.name(hint)
        size = f"[{layout.registers}]" if type.shape else ""
        self.line(f"{c_type(type.element)} {name}{size};")
        return Registers(name, type, layout)

    def bind(self, hint: str, type: Element | str, expression: str) -> str:
        """Gives the expression a name."""
        name = self.source.name(hint)
        spelled = type if isinstance(type, str) else c_type(type)
        constant = f"{spelled} const" if "*" in spelled else f"const {spelled}"
        self.line(f"{constant} {name} = {expression};")
        return name

    # Shared memory

    def barrier(self) -> None:
        self._refuse_in_turn()
        self.line(Barrier())
        self.memory.pass_barrier()

    def claim(self, allocation: Allocation) -> None:
        self._refuse_in_turn()  # since it may turn out to need a barrier
        self.line(Claim(allocation))

    def _refuse_in_turn(self) -> None:
        if self.op in self._in_turns:
            raise BarrierInTurn(self.op)

    def free(self, allocation: Allocation) -> None:
        self.memory.free(allocation)
        self.line(Free(allocation))

    def buffer(self, tile: SharedTile, purpose: str) -> Allocation:
        """Room for a tile, ready to be written."""
        lingers = self.op in self.buffers.lingering
        allocation = self.memory.allocate_apart(tile.size, tile.alignment, purpose, self.op.location, lingers)
        self.claim(allocation)
        return allocation

    def scratch_buffer(self, tile: SharedTile) -> SharedTile:
        """A buffer that lasts until the op is done."""
        allocation = self.buffer(tile, "an exchange between threads")
        self.scratch.append(allocation)
        return tile.at(allocation.start)
