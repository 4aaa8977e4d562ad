"""Gives a layout to each tile that lives in registers, and to each op that walks over one.

Products fix theirs first. Then memory accesses choose coalesced ones, the largest first. Each choice spreads to all
tiles that have none yet, in both directions, so a bias adopts the accumulator's layout and a mask its load's. Where two
choices meet, the emitter converts. Assignment therefore never fails.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeAlias

from tegula.backends.cuda.layout.access_widths import Vectors, cheapest_run, widest_access
from tegula.backends.cuda.layout.folds import Folds
from tegula.backends.cuda.layout.fragments import fragments_of
from tegula.backends.cuda.layout.indices import ZERO
from tegula.backends.cuda.layout.layouts import WARP, Factor, Layout, blocked
from tegula.backends.cuda.layout.reductions import is_spread_again, shared_out
from tegula.backends.cuda.layout.views import beneath, reshaped, source_point
from tegula.backends.cuda.schedule.prefetch import rows_across_lanes
from tegula.backends.cuda.scheduled import TMA_WRITES, in_shared_memory
from tegula.backends.cuda.targets import Target
from tegula.ir.nodes import Kernel, Op, Region, Value, users_of
from tegula.ir.ops import OPS
from tegula.passes.analysis.addresses import Addresses
from tegula.passes.analysis.flow import merges
from tegula.passes.analysis.forms import source_axes
from tegula.passes.analysis.recompute import REARRANGING, factored, recomputable

Layouts: TypeAlias = dict[Value | Op, Layout]
_Step: TypeAlias = Callable[[Layout], Layout | None]

_ACCESSES = ("load", "store", "atomic", "compare_exchange", "copy")
_IN_STEP = (*_ACCESSES, "scan", "inline_asm")
_SECTOR = 32  # bytes; memory moves in these


def assign_layouts(kernel: Kernel, addresses: Addresses, target: Target) -> Layouts:
    return _Assigner(kernel, addresses, target).assign()


def best_vector(access: Op, addresses: Addresses, target: Target) -> tuple[int, int]:
    """The axis along which an access should run, and how many elements it can take at once."""
    pointer = access.operands[0]
    masks = access.operands[1:2] if access.name != "compare_exchange" else []
    most = widest_access(access, target)
    long = [axis for axis, side in enumerate(pointer.shape) if side > 1]
    if not long:
        return 0, 1
    axis = max(long, key=lambda axis: (*_promise(pointer, axis, addresses), axis))
    return axis, addresses.vector_width(pointer, axis, most, *masks)


def _promise(pointer: Value, axis: int, addresses: Addresses) -> tuple[int, int, bool]:
    """How likely neighbours along the axis are to share a sector. An irregular axis may, and a strided one will not."""
    irregular = addresses.stride(pointer, axis) is None
    return addresses.usual_contiguity(pointer, axis), -addresses.constancy(pointer, axis), irregular


def _same(layout: Layout) -> Layout:
    return layout


def _into_source(view: Op, layout: Layout) -> Layout | None:
    if view.name == "slice":
        return _resized(view.operands[0], layout) if set(view["steps"]) == {1} else None
    return Layout.visiting(source_point(view, layout.any_point()), layout.threads)


def _out_of_source(view: Op, layout: Layout) -> Layout | None:
    point = layout.any_point()
    source = view.operands[0]
    if view.name == "slice":
        return _resized(view.result, layout) if set(view["steps"]) == {1} else None
    if (axes := source_axes(view)) is None:
        return Layout.visiting(reshaped(point, source.shape, view.result.shape), layout.threads)
    moved = tuple(point[axes.index(axis)] if axis in axes else ZERO for axis in range(len(view.result.shape)))
    return Layout.visiting(moved, layout.threads)


def _resized(tile: Value, layout: Layout | None) -> Layout | None:
    for axis, side in enumerate(tile.shape):
        if layout and layout.extents[axis] != side:
            layout = layout.resized(axis, side)
    return layout


def _links(op: Op, users: dict[Value, list[Op | Region]]) -> Iterator[tuple[Value, Value, _Step]]:
    """From which tile a layout may spread to which, and how it changes on the way."""
    tiles = [value for value in op.operands + op.results if value.shape]
    if op.name in REARRANGING and len(tiles) == 2:
        yield op.result, op.operands[0], partial(_into_source, op)
        if op.name != "broadcast":
            yield op.operands[0], op.result, partial(_out_of_source, op)
    elif op.name == "concat":
        for part in op.operands:
            yield part, op.result, partial(_resized, op.result)
            yield op.result, part, partial(_resized, part)
    elif op.name == "reduce":
        yield from ((a, b, _same) for a in op.operands for b in op.operands)
        reduced = Layout.with_axis if is_spread_again(op, users) else shared_out
        yield from ((op.operands[0], result, lambda layout: reduced(layout, op["axis"])) for result in op.results)
    else:
        if op.name == "mma_wait":
            groups = [list(pair) for pair in zip(op.operands, op.results, strict=True)]
        elif op.name == "mma":
            groups = [[*op.operands[2:], op.result]]
        elif op.name == "gather":
            groups = [[op.operands[-1], op.result]]
        else:
            groups = [tiles] if OPS[op.name].elementwise or op.name in _IN_STEP else []
        yield from ((a, b, _same) for group in groups for a in group for b in group if a is not b)


class _Assigner:
    def __init__(self, kernel: Kernel, addresses: Addresses, target: Target) -> None:
        self.target = target
        self.users = users_of(kernel.body)
        self.addresses = addresses
        self.threads = kernel.options.num_warps * WARP
        self.body = kernel.body
        self.ops = list(kernel.body.walk())
        self.free = recomputable(kernel)
        accesses = [op for op in self.ops if op.name in _ACCESSES and op.operands[0].shape]
        self.vectors = {op: best_vector(op, addresses, target) for op in accesses}
        self.layouts: Layouts = {}
        self.links: dict[Value, list[tuple[Value, _Step]]] = {}
        links = [link for op in self.ops for link in _links(op, self.users)]
        for value, sources in merges(kernel.body).items():
            links += [link for source in sources for link in ((value, source, _same), (source, value, _same))]
        unstored = factored(kernel)
        for source, reached, step in links:
            # A factored tile only passes its first user's layout on to its terms. It ties no two users together.
            if source not in unstored or (source.op and reached in source.op.operands):
                self.links.setdefault(source, []).append((reached, step))

    def assign(self) -> Layouts:
        self._spread_from_mmas()
        self.folds = Folds(self.body, self.layouts)
        self._spread_from_accesses()
        self._fill_in_the_rest()
        self._assign_to_ops()
        return self.layouts

    def _spread_from_mmas(self) -> None:
        products = [(op, fragments_of(op, self.threads)) for op in self.ops if op.name == "mma"]
        sums = [(op.result, fragments.accumulator) for op, fragments in products]
        # What is in flight cannot be copied, so the loop must carry it as it lies.
        sums += [(op.operands[2], fragments.accumulator) for op, fragments in products if op["in_flight"]]
        factors = {op: (op.operands[0], fragments.a(op.operands[0].shape[-1])) for op, fragments in products}
        self._spread(*rows_across_lanes(self.body, self.threads, self.addresses))
        # Nor can a factor change threads while the groups of warps take turns.
        self._spread(*sums, *(factor for op, factor in factors.items() if op["in_flight"]))
        self._spread(*factors.values())

    def _spread_from_accesses(self) -> None:
        for op in sorted(self.vectors, key=self._urgency):
            for tile in self.folds.leading(math.prod(op.operands[0].shape)):
                if tile not in self.layouts:
                    self._spread((tile, self._plain(tile)))
            self._spread(*((tile, self._coalesced(op)) for tile in op.results + op.operands if tile.shape))

    def _fill_in_the_rest(self) -> None:
        tiles = [value for region in self.body.regions() for value in region.arguments]
        tiles += [value for op in self.ops for value in op.results]
        for tile in sorted(tiles, key=lambda tile: -math.prod(tile.shape)):
            if tile not in self.layouts:
                self._spread((tile, self._plain(tile)))

    def _assign_to_ops(self) -> None:
        for op in self.ops:
            only_writes = op.name in ("store", "copy") or (op.name == "atomic" and op.result not in self.users)
            if only_writes and op.operands[0].shape:
                self.layouts[op] = self._for_store(op)
            elif op.name in ("load", "store", "atomic", "compare_exchange", "reduce", "stage", "assert", *TMA_WRITES):
                tile = op.operands[0] if op.name in ("reduce", "stage") else (op.results or op.operands)[-1]
                self.layouts[op] = self.layouts.get(tile) or self._plain(tile)

    def _urgency(self, access: Op) -> tuple[int, int]:
        return -math.prod(access.operands[0].shape), -self.vectors[access][1]

    def _spread(self, *seeds: tuple[Value, Layout]) -> None:
        pending = deque(seeds)
        while pending:
            tile, layout = pending.popleft()
            if tile in self.layouts or tile in self.free or not tile.shape or in_shared_memory(beneath(tile)[0]):
                continue
            covers = all(extent >= side for extent, side in zip(layout.extents, tile.shape, strict=True))
            if covers:
                self.layouts[tile] = layout
                for target, step in self.links.get(tile, []):
                    if target not in self.layouts and (spread := step(layout)):
                        pending.append((target, spread))

    def _plain(self, tile: Value) -> Layout:
        if not tile.shape:
            return Layout((), self.threads)
        axis = len(tile.shape) - 1
        if (fetch := tile.made_by("fetch")) and (wait := fetch.operands[0].made_by("wait")):
            axis = wait["axes"][wait.results.index(fetch.operands[0])]
        return self.folds.suited(self._blocked(tile, axis, 16 // tile.element.size), tile, axis)

    def _blocked(self, tile: Value, axis: int, width: int, least: int = 1) -> Layout:
        share = 1 << max(math.prod(tile.shape) // self.threads, least).bit_length() - 1
        order = [axis, *(other for other in reversed(range(len(tile.shape))) if other != axis)]
        return blocked(tile.shape, self.threads, order, math.gcd(width, share, tile.shape[axis]))

    def _coalesced(self, access: Op) -> Layout:
        pointer = access.operands[0]
        axis, width = self.vectors[access]
        if access.name == "copy":
            return self._blocked(pointer, axis, width, least=16 // pointer.scalar.size)
        if squares := self._in_squares(access):
            return squares
        layout = self._blocked(pointer, axis, self._shared_run(access, axis, width))
        return self.folds.suited(layout, pointer, axis)

    def _in_squares(self, access: Op) -> Layout | None:
        """For a tile that is loaded along one axis and stored along another. Each thread turns a square of vectors."""
        store, *others = self.users.get(access.result, [access]) if access.name == "load" else [access]
        if others or not isinstance(store, Op) or store.name != "store":
            return None
        if not (load := store.operands[2].made_by("load")):
            return None
        runs = dict([self.vectors[load], self.vectors[store]])
        shape = load.result.shape
        if len(runs) == 1 or 1 in runs.values() or math.prod(shape) < self.threads * math.prod(runs.values()):
            return None
        sides = tuple(side // runs.get(axis, 1) for axis, side in enumerate(shape))
        order = sorted(range(len(shape)), key=lambda axis: axis != self.vectors[store][0])
        squares = blocked(sides, self.threads, order).axes
        return Layout.build(((*each, Factor(runs.get(axis, 1))) for axis, each in enumerate(squares)), self.threads)

    def _shared_run(self, access: Op, axis: int, width: int) -> int:
        """The access's own width, or less where wider elements will come to share its layout."""
        shape = access.operands[0].shape
        # A loop waits for memory in every trip, and there the fewest instructions keep the most bytes in flight.
        if width <= 2 or self.folds.access_depths[shape]:
            return width
        # In a short row, fewer neighbours in a thread would mean more lanes to reduce across.
        if shape in self.folds.folds and shape[axis] < WARP * width:
            return width
        peers = [
            Vectors(most, op.operands[0].scalar.size)
            for op, (along, most) in self.vectors.items()
            if op.operands[0].shape == shape and along == axis and most > 1 and op.name != "copy"
        ]
        return cheapest_run(width, peers) if peers else width

    def _for_store(self, store: Op) -> Layout:
        """The value's own layout, unless it would write parts of sectors where another writes whole ones."""
        best = self._coalesced(store)
        own = self.layouts.get(store.operands[2]) if store.name != "copy" else None
        axis, width = self.vectors[store]
        size = store.operands[0].scalar.size

        def span(layout: Layout) -> int:
            """The neighbouring bytes that a warp writes at once."""
            run = layout.run(axis)
            lanes = 1
            if run <= width:
                for factor in reversed(layout.axes[axis][: -1 if run > 1 else None]):
                    if not 0 < factor.stride < WARP:
                        break
                    lanes *= min(factor.size, math.ceil(WARP / factor.stride))  # the rest of it is in other warps
            return min(min(run, width) * lanes * size, _SECTOR)

        pointer = store.operands[0]
        small = math.prod(pointer.shape) <= self.threads
        promises = {_promise(pointer, each, self.addresses) for each, side in enumerate(pointer.shape) if side > 1}
        regular = len(promises) > 1 or self.addresses.usual_contiguity(pointer, axis) > 1
        return own if own and (small or not regular or span(own) >= span(best)) else best
