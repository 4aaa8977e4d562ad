"""Stores a tile through TMA. It leaves in parts, each staged in shared memory while TMA still reads earlier ones.
A reduction leaves in the same way, and TMA combines it with what the array holds.

Where it can, each warpgroup stores its own share, behind a barrier of its own. In a kernel that has `resume_store`,
the last parts stay in registers, and leave one by one while the next program's products run.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tegula.backends.cuda.emit.shared_access import Reader, element_of, pack, pack_type, shifted, store_tile
from tegula.backends.cuda.emit.tiles import TileWriter
from tegula.backends.cuda.emit.tma.boxes import Transfers
from tegula.backends.cuda.layout.indices import Index, Point, moved, placed
from tegula.backends.cuda.layout.layouts import Factor
from tegula.backends.cuda.layout.shared_tiles import SharedTile, round_up
from tegula.backends.cuda.memory.staging import Staging
from tegula.backends.cuda.mma.warpgroups import contiguous_axis
from tegula.backends.cuda.tma.store_parts import GROUP, Share, cut, share_of_warpgroups
from tegula.backends.cuda.tma.tensor_maps import conditions_of, on_host
from tegula.ir.nodes import Op
from tegula.ir.ops import Block

_PART_BYTES = 64  # for each thread


class Stores:
    def __init__(self, tiles: TileWriter, transfers: Transfers) -> None:
        self.tiles = tiles
        self.transfers = transfers
        self.staging = Staging(tiles.kernel, tiles.memory)
        self.late: _LateStore | None = None

    def begin_programs(self, loop: Op, is_last: str) -> None:
        """Declares what one program of a persistent block leaves to the next."""
        if resume := next((op for op in loop.walk() if op.name == "resume_store"), None):
            [store] = (op for op in loop.walk() if op.name == "block_store")
            self.late = _LateStore(_Route(self, store, repeated=True), resume["registers"], is_last)

    def store(self, op: Op) -> None:
        if self.late:
            self.late.begin()
        else:
            _Route(self, op, bool(self.tiles.loops)).send(partial(self.tiles.read, op.operands[-1]))

    def resume(self, op: Op) -> None:
        assert self.late
        self.late.resume(op["parts"] == "all")

    def finish(self) -> None:
        for teams in self.staging.areas:
            self.tiles.line(f"if ({_leader(teams)}) tma_store_wait_read<0>();  // TMA still reads shared memory")


def _leader(teams: int) -> str:
    return f"thread % {GROUP} == 0" if teams > 1 else "thread == 0"


class _Route:
    """How one store's tile is cut, and the buffers that its parts take turns in."""

    def __init__(self, stores: Stores, op: Op, repeated: bool) -> None:
        tiles = stores.tiles
        staging = stores.staging
        self.tiles = tiles
        self.transfers = stores.transfers
        self.op = op
        self.overwrites = op.name == "block_store" and self._may_overwrite_itself()
        self.in_use = repeated or bool(staging.areas)  # whether TMA may still be reading the buffers

        # Each team takes a share of the tile.
        value = op.operands[-1]
        layout = tiles.layouts[op]
        tile = SharedTile(value.element, value.shape, max(contiguous_axis(op, tiles.addresses), 0))
        share = None if self.overwrites else share_of_warpgroups(tile, layout)
        self.share = share = share or Share(1, 0, layout)
        own = replace(tile, shape=share.layout.extents) if share.teams > 1 else tile
        self.team = layout.thread // (tiles.threads // share.teams)
        self.span = own.shape[share.axis]
        self.bands = value.shape[share.axis] // (self.span * share.teams)

        # It cuts its share into parts. `parts` has the bytes of each, in order.
        room = staging.room(op, share.teams, repeated)
        # A loop's next products hide a reduction, so there small parts would only add barriers.
        is_hidden = op.name == "block_reduce" and any(loop.name != "each_program" for loop in tiles.loops)
        most = room if is_hidden else min(room, _PART_BYTES * tiles.threads // share.teams)
        self.runs = cut(own, share.layout, most)
        self.parts = [run.part.size for run in self.runs for _ in range(self.bands * math.prod(run.counts))]

        # The parts take turns in as many buffers as there is room for.
        self.size = round_up(self.runs[0].part.size, 1024)
        self.buffers = max(1, min(len(self.parts), room // self.size))
        if recycled := staging.reserve(op, share.teams, self.buffers * self.size, repeated):
            tiles.claim(recycled)
        area = staging.areas[share.teams]
        self.start = self.team * area.size + area.start
        self._explain()

    def _explain(self) -> None:
        how = "TMA"
        if len(self.parts) > 1:
            how += f", in {len(self.parts)} parts"
        if self.share.teams > 1:
            how += " from each warpgroup"
        self.tiles.notes.add(self.op, f"{'store' if self.op.name == 'block_store' else 'atomic'}: {how}")

    def send(self, read: Reader, when: Callable[[Index], str] = lambda turn: "true") -> None:
        """Stores the parts whose numbers meet the condition. They must all leave in order."""
        tiles = self.tiles
        share = self.share
        done = 0
        for run in self.runs:
            count = self.bands * math.prod(run.counts)
            with tiles.steps(count) as step, tiles.only_if(when(step + done)):
                turn = step + done
                band, within = divmod(step, count // self.bands)
                origin = moved(run.corner(within), share.axis, (band * share.teams + self.team) * self.span)
                buffer = run.part.at(str(turn % self.buffers * self.size + self.start))
                if self.in_use and not done:
                    # An earlier trip's store may even be to the same place.
                    self._wait(f"{turn} == 0", "tma_store_wait_all" if self.overwrites else "tma_store_wait_read<0>")
                if done + count > self.buffers:
                    self._wait(f"{turn} >= {self.buffers}", f"tma_store_wait_read<{self.buffers - 1}>")
                store_tile(tiles, buffer, run.layout, partial(_read_from, read, origin))
                tiles.line("fence_async_proxy();")
                self._synchronize()
                with tiles.only_if(_leader(share.teams)):
                    self.transfers.store(self.op, buffer, origin)
                    tiles.line("tma_store_commit();")
            done += count

    def _wait(self, condition: str, function: str) -> None:
        with self.tiles.only_if(condition):
            self.tiles.line(f"if ({_leader(self.share.teams)}) {function}();")
            self._synchronize()

    def _synchronize(self) -> None:
        if self.share.teams > 1:
            self.tiles.line(f"sync_warpgroup({self.team});")
        else:
            self.tiles.barrier()

    def _may_overwrite_itself(self) -> bool:
        """Whether two iterations may store to one place. TMA's stores complete in any order."""
        loops = [loop for loop in self.tiles.loops if loop.name != "each_program"]
        if len(loops) != 1 or loops[0].name != "for":
            return bool(loops)
        block = Block.of(self.op.operands)
        advance = partial(self.tiles.addresses.advance, loop=loops[0])
        steps = zip(map(advance, block.starts), self.op.operands[-1].shape, strict=True)
        moves_on = any(step is not None and abs(step.constant or 0) >= side for step, side in steps)
        return not (moves_on and advance(block.base) == 0)


def _read_from(read: Reader, origin: Point, point: Point) -> str:
    return read(shifted(point, origin))


class _LateStore:
    """A store whose tile, packed in words, and whose place outlive its program."""

    def __init__(self, route: _Route, registers: int, is_last: str) -> None:
        tiles = route.tiles
        op = route.op
        self.route = route
        self.tiles = tiles
        self.is_last = is_last  # C++ for whether no program follows in this block
        self.value = value = op.operands[-1]
        self.layout = layout = tiles.layouts[op]

        # The tile, with neighbours along one axis packed in a word.
        self.axis = max(range(len(value.shape)), key=lambda axis: (layout.run(axis) % 2 == 0, axis))
        self.width = math.gcd(layout.run(self.axis), max(4 // value.element.size, 1))
        *outer, (run, _) = layout.axes[self.axis] if self.width > 1 else (*layout.axes[self.axis], Factor(1))
        self.words = layout.with_axis(self.axis, (*outer, Factor(run // self.width)))
        self.held = tiles.source.name("held")
        tiles.line(f"{pack_type(value.element, self.width)} {self.held}[{self.words.registers}];")

        # Its place: the coordinates, and whatever chooses among tensor maps.
        block = Block.of(op.operands)
        choices = conditions_of(on_host([block.base, *block.shape, *block.strides], tiles.kernel))
        scalars = [each for each in dict.fromkeys([*block.starts, *choices]) if each.constant is None]
        self.place = {each: tiles.declare("held_at", each.type, tiles.scalar_layout) for each in scalars}

        # The first parts leave at once if the registers cannot hold all.
        room = registers * self.width * value.element.size * tiles.threads // route.share.teams
        self.first = next(at for at in range(len(route.parts) + 1) if sum(route.parts[at:]) <= room)
        self.next = tiles.source.name("next_part")
        tiles.line(f"int {self.next} = {len(route.parts)};")
        if count := len(route.parts) - self.first:
            tiles.notes.add(op, f"store: {count} of the parts leave during the next program's loop")

    def begin(self) -> None:
        tiles = self.tiles
        read = partial(self.tiles.read, self.value)
        with tiles.each(self.words.registers) as word:
            point = self.layout.point(word, vector=(self.axis, self.width))
            tiles.line(f"{self.held}[{word}] = {pack(tiles, self.value.element, read, point, self.axis, self.width)};")
        for value, variable in self.place.items():
            tiles.assign(variable, value)
        self._send(lambda turn: f"{turn} < {self.first} || {self.is_last}" if self.first else self.is_last)
        tiles.line(f"{self.next} = {self.first};")

    def resume(self, everything: bool) -> None:
        tiles = self.tiles
        count = len(self.route.parts)
        if everything:
            for value in self.place:
                if value in tiles.homes:
                    tiles.line(f"compute_by_now({tiles.read(value)});")

        def is_due(turn: Index) -> str:
            is_next = f"{self.next} {'<=' if everything else '=='} {turn}"
            return f"{turn} >= {self.first} && {is_next}" if self.first else is_next

        with tiles.block(f"if ({self.next} < {count})"):
            self._send(is_due)
            tiles.line(f"{self.next} = {count};" if everything else f"{self.next}++;")

    def _send(self, when: Callable[[Index], str]) -> None:
        """To the place that was held, and not to the current program's."""
        tiles = self.tiles
        homes = self.tiles.homes
        tiles.homes = homes | self.place
        self.route.send(self._read, when)
        tiles.homes = homes

    def _read(self, point: Point) -> str:
        word, within = divmod(point[self.axis], self.width)
        register = self.words.locate(placed(point, self.axis, word))[0]
        return element_of(f"{self.held}[{register}]", within, self.width)
