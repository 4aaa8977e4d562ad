"""How the cooperating blocks of a cluster exchange values and wait for each other.

Each block has a mailbox of two slots in shared memory, each with an mbarrier that counts the bytes that arrive. In an
`all_gather`, a block writes its values into every block's next slot, and waits for its own to fill. Slots alternate.
So nothing is overwritten early: a block can be two exchanges ahead of another only after it has heard from that one in
the exchange between, and a block sends only when all its threads have read the slot before.
"""

import math

from tegula.backends.cuda.emit.arithmetic import c_type
from tegula.backends.cuda.emit.tiles import TileWriter
from tegula.backends.cuda.emit.writer import all_of, inside, owning
from tegula.backends.cuda.layout.indices import ZERO, Index, Point
from tegula.backends.cuda.layout.shared_tiles import round_up
from tegula.backends.cuda.partition.clusters import cluster_size
from tegula.errors import CompilationError
from tegula.ir.nodes import Op, Value


def _word_bytes(tile: Value) -> int:
    """What one element takes in a slot. `st.async` moves no less than 4 bytes."""
    return max(tile.element.size, 4)


def _sent_bytes(tile: Value) -> int:
    return math.prod(tile.shape) * _word_bytes(tile)


def _offset(tile: Value, point: Point) -> Index:
    position = sum((index * math.prod(tile.shape[axis + 1 :]) for axis, index in enumerate(point)), ZERO)
    return position * _word_bytes(tile)


class Mailbox:
    def __init__(self, tiles: TileWriter) -> None:
        self.tiles = tiles
        self.gathers = [op for op in tiles.kernel.body.walk() if op.name == "all_gather"]
        self.name = ""

    def set_up(self) -> None:
        if not self.gathers:
            return
        tiles = self.tiles
        first = self.gathers[0]
        blocks = cluster_size(tiles.kernel.body)
        if tiles.has_producer or any(op.results[0].shape[0] != blocks for op in self.gathers):
            raise CompilationError(first.location.report("all_gather needs a part from each block, and no producer"))
        slot_bytes = round_up(max(sum(map(_sent_bytes, op.results)) for op in self.gathers), 16)
        start = tiles.memory.allocate(16 + 2 * slot_bytes, 16, "the cluster's mailbox", first.location).start
        self.name = tiles.source.name("mailbox")
        tiles.line(f"Mailbox<{slot_bytes}> {self.name} = {{shared_base + {start}}};")
        tiles.line(f"{self.name}.open(thread == 0);")

    def all_gather(self, op: Op) -> None:
        tiles = self.tiles
        starts = [sum(map(_sent_bytes, op.results[:at])) for at in range(len(op.results))]
        tiles.line(f"{self.name}.join();")
        tiles.barrier()
        with tiles.only_if("thread == 0"):
            tiles.line(f"barrier_expect({self.name}.barrier(), {sum(map(_sent_bytes, op.results))});")
        for part, gathered, start in zip(op.operands, op.results, starts, strict=True):
            self._send(part, gathered, start)
        tiles.line(f"barrier_wait({self.name}.barrier(), {self.name}.cursor.phase);")
        for gathered, start in zip(op.results, starts, strict=True):
            self._receive(gathered, start)
        tiles.line(f"{self.name}.cursor.advance();")
        tiles.notes.add(op, "reduction: finished through the shared memory of the cluster's blocks")

    def _send(self, part: Value, gathered: Value, start: int) -> None:
        """The thread that will hold an element of block b's part sends this block's same element to b."""
        tiles = self.tiles
        layout = tiles.layout_of(gathered)
        part_bytes = _sent_bytes(gathered) // gathered.shape[0]
        with tiles.each(layout.registers) as register:
            point = layout.point(register)
            value = tiles.bind("part", part.element, tiles.read(part, point[1:]))
            place = f"{start} + cluster_rank * {part_bytes} + {_offset(gathered, (ZERO, *point[1:]))}"
            with tiles.only_if(all_of(owning(layout), inside(point, gathered.shape))):
                tiles.line(f"{self.name}.send({point[0]}, {place}, {value});")

    def _receive(self, gathered: Value, start: int) -> None:
        tiles = self.tiles
        result = tiles.allocate(gathered)
        with tiles.each(result.layout.registers) as register:
            point = result.layout.point(register)
            address = f"shared + ({self.name}.slot() - shared_base) + {_offset(gathered, point) + start}"
            with tiles.only_if(inside(point, gathered.shape)):
                tiles.line(f"{result[register]} = load_shared<{c_type(gathered.element)}>({address});")

    def barrier(self) -> None:
        """Puts all of the program's accesses to global memory so far before all later ones, in whichever block."""
        if self.name:
            self.tiles.line(f"{self.name}.join();")
        self.tiles.line("order_cluster();")
