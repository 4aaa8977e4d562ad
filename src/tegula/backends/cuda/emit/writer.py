"""What the emitters of all ops share: where each tile lies, loops over registers, barriers and shared memory."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property

from tegula.backends.cuda.emit.arithmetic import Arithmetic, c_type
from tegula.backends.cuda.emit.source import Source
from tegula.backends.cuda.layout.fragments import MOST_BESIDE_PRODUCTS
from tegula.backends.cuda.layout.indices import ZERO, Index, Point, Variable
from tegula.backends.cuda.layout.layouts import WARP, Layout
from tegula.backends.cuda.layout.shared_tiles import SharedTile
from tegula.backends.cuda.memory.allocation import Allocation, SharedMemory
from tegula.backends.cuda.memory.reuse import Barrier, Claim, Free
from tegula.backends.cuda.notes import Notes
from tegula.backends.cuda.targets import Target
from tegula.errors import CompilationError
from tegula.ir.nodes import Kernel, Op
from tegula.ir.types import Element, Shape, Type

_MOST_REGISTERS = 256  # elements of one tile in one thread. More cannot stay in registers
_FEW_TRIPS = 16  # that are unrolled even then
_SPARE_BYTES = 8 * 1024  # of shared memory, to keep buffers apart and so save barriers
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


class BarrierInTurn(CompilationError):
    """The other groups of warps wait for their turn, so they would never reach the barrier."""

    def __init__(self, op: Op) -> None:
        super().__init__(f"the {op.name} at {op.location} needs a barrier while one group of warps has its turn")
        self.op = op


class Writer:
    def __init__(self, kernel: Kernel, target: Target, notes: Notes) -> None:
        self.kernel = kernel
        self.target = target
        self.notes = notes
        self.source = Source()
        self.line = self.source.line
        self.block = self.source.block
        self.arithmetic = Arithmetic(self.source, target)
        self.memory = SharedMemory(target.shared_bytes, self._record_free)
        self._lingering: set[Allocation] = set()
        self.threads = kernel.options.num_warps * WARP
        self.scalar_layout = Layout((), self.threads)
        self.has_producer = any(op.name == "roles" for op in kernel.body.ops)
        self.op = Op("barrier", [], [])  # the one being emitted
        self.loops: list[Op] = []  # around it
        self.region = kernel.body  # that holds it
        self.just_synchronized = False
        self.has_turn = False
        self.scratch: list[Allocation] = []  # freed after the op
        self.rolls_loops = False

    def limit_unrolling(self, registers: int) -> None:
        """Keeps loops rolled if the largest tile must spill anyway, so that compile time does not grow with it."""
        instructions = {op["instruction"] for op in self.kernel.body.walk() if op.name == "mma"}
        most = MOST_BESIDE_PRODUCTS if instructions else _MOST_REGISTERS
        self.rolls_loops = registers > most and "wgmma" not in instructions

    def _loop_header(self, name: str, count: int) -> str:
        if count <= _FEW_TRIPS or not self.rolls_loops:
            return f"EACH({name}, {count})" if count > 1 else ""
        self.notes.add(self.op, "tiles: in local memory, because they are too large for the registers")
        return f"EACH_IN_MEMORY({name}, {count})"

    @contextmanager
    def each(self, count: int) -> Iterator[Index]:
        """An unrolled loop. What its body needs from other threads is fetched in front of the outermost one."""
        name = LOOP_VARIABLES[self.source.unrolled_depth]
        with self.block(self._loop_header(name, count), unrolled=True):
            yield Index.of(Variable(name, count, static=True)) if count > 1 else ZERO

    @contextmanager
    def steps(self, count: int, unroll: int = 0) -> Iterator[Index]:
        """A loop whose body fetches for itself. Only one that is unrolled in full may index registers."""
        name = self.source.name("step")
        if 0 < unroll < count:
            self.line(f"#pragma unroll {unroll}")
            header = f"for (int {name} = 0; {name} < {count}; {name}++)"
        else:
            header = self._loop_header(name, count)
        with self.block(header):
            yield Index.of(Variable(name, count, static=not 0 < unroll < count))

    def only_if(self, condition: str) -> AbstractContextManager[None]:
        return self.block("" if condition == "true" else f"if ({condition})")

    def declare(self, hint: str, type: Type, layout: Layout) -> Registers:
        name = self.source.name(hint)
        self.line(f"{c_type(type.element)} {name}{f'[{layout.registers}]' * bool(type.shape)};")
        return Registers(name, type, layout)

    def bind(self, hint: str, type: Element | str, expression: str) -> str:
        name = self.source.name(hint)
        spelled = type if isinstance(type, str) else c_type(type)
        self.line(
            f"{spelled} const {name} = {expression};" if "*" in spelled else f"const {spelled} {name} = {expression};"
        )
        return name

    @property
    def _barrier(self) -> str:
        if self.threads == WARP:
            return "__syncwarp();"
        if self.has_turn:
            raise BarrierInTurn(self.op)
        return f"sync_consumers<{self.threads}>();" if self.has_producer else "__syncthreads();"

    def barrier(self, *, needed: bool = True) -> None:
        """Among the consumers. One that is not `needed` is left out if the last thing they did was another."""
        if needed or not self.just_synchronized:
            self.line(self._barrier)
            self.source.record(Barrier())
            self.memory.pass_barrier()
        self.just_synchronized = True

    def buffer(self, tile: SharedTile, purpose: str) -> tuple[SharedTile, Allocation]:
        """Room for a tile, ready to be written, and what to free after its last use."""
        spare = _SPARE_BYTES if self.threads > WARP else 0  # one warp waits for nobody
        allocation = self.memory.allocate_apart(tile.size, tile.alignment, purpose, self.op.location, spare)
        self.claim(allocation)
        if self.op.name == "stage" and self._leaves_products_in_flight:
            self._lingering.add(allocation)
        return tile.at(allocation.start), allocation

    def claim(self, allocation: Allocation) -> None:
        """Comes before the first write, which then waits for whoever may still read what was there."""
        self.source.claim(Claim(allocation), self._barrier)
        self.just_synchronized = False

    @cached_property
    def _leaves_products_in_flight(self) -> bool:
        return any(op.name == "mma_wait" for op in self.kernel.body.walk())

    def _record_free(self, allocation: Allocation) -> None:
        self.source.record(Free(allocation, lingers=allocation in self._lingering))

    def scratch_buffer(self, tile: SharedTile) -> SharedTile:
        """A buffer that lasts until the op is done."""
        tile, allocation = self.buffer(tile, "an exchange between threads")
        self.scratch.append(allocation)
        return tile
