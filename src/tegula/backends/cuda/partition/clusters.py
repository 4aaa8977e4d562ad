"""Splits a program's tile over the blocks of a cluster, along the rows or the columns of its largest dot.

It is a plain rewrite: tiles with that axis shrink, and coordinates along it start at the block's part. Loads without
the axis are then the same in every block, and a ring multicasts them.
"""

import math

from tegula.backends.cuda.legalize.atomic_orders import acquires, releases
from tegula.backends.cuda.mma.warpgroups import Arranger
from tegula.backends.cuda.notes import Notes
from tegula.backends.cuda.partition.dimensions import Dimension, follow, tied_operands
from tegula.ir.builder import Builder
from tegula.ir.nodes import Kernel, Op, Region, Value
from tegula.ir.ops import Block, Window, effects_of
from tegula.ir.types import U16, Type
from tegula.passes.analysis.addresses import Addresses
from tegula.passes.analysis.aliasing import Aliasing, is_access, writes
from tegula.passes.analysis.flow import merges
from tegula.passes.rewriting import defined_in

MOST_BLOCKS = 8  # more need the driver's permission


class Unsplittable(Exception):
    """Its message says why."""


def split_over_cluster(kernel: Kernel, notes: Notes, as_written: bool) -> None:
    blocks = min(kernel.options.num_ctas, MOST_BLOCKS)
    if blocks == 1 or cluster_size(kernel.body) > 1 or not (dots := _largest_dots(kernel)):
        return
    axes = [-2, -1] if as_written else Arranger(kernel).factors(dots[0]).cluster_axes(dots[0].result.shape, blocks)
    for axis in axes:
        trial = kernel.copy()  # a split may fail halfway
        dot = _largest_dots(trial)[0]
        dimension = follow(trial, dot.result, axis % len(dot.result.shape))
        try:
            check_parts(trial, dimension, dot.result.shape[axis], blocks)
            Splitter(trial, dimension, blocks).split()
        except Unsplittable as reason:
            if axis == axes[-1]:
                notes.add(dot, f"cluster: the program keeps one block, because {reason}")
        else:
            notes.add(dot, f"cluster: {blocks} blocks share the {'rows' if axis == -2 else 'columns'}")
            kernel.body = trial.body
            return


def _largest_dots(kernel: Kernel) -> list[Op]:
    return sorted((op for op in kernel.body.walk() if op.name == "dot"), key=lambda op: -math.prod(op.result.shape))


def check_parts(kernel: Kernel, dimension: Dimension, side: int, blocks: int) -> None:
    if side % (blocks * 8):
        raise Unsplittable(f"a side of {side} is not a multiple of {blocks * 8}")
    if not dimension.independent:
        raise Unsplittable("values would cross from one block to another")
    aliasing = Aliasing(kernel)
    accesses = [op for op in kernel.body.walk() if is_access(op)]
    for op in kernel.body.walk():
        has_effect = op.name not in ("for", "if", "assume", "reduce_scatter") and effects_of(op) - {"read"}
        if has_effect and op not in dimension.uses:
            raise Unsplittable(f"every block would repeat the {op.name} at {op.location}")
        if acquires(op) or releases(op):
            raise Unsplittable(f"the {op.name} at {op.location} orders the accesses of the whole program")
        others = (other.operands[0] for other in accesses if other is not op)
        if writes(op) and any(aliasing.may_alias(op.operands[0], pointer) for pointer in others):
            raise Unsplittable(f"the program may touch again what it stores at {op.location}")
        if writes(op) and _slides(kernel, op, dimension, side):
            raise Unsplittable(f"one block may overwrite what another stores at {op.location}")


def _slides(kernel: Kernel, store: Op, dimension: Dimension, side: int) -> bool:
    """Whether a loop is seen to move the store along the dimension by other than whole tiles."""
    addresses = Addresses(kernel)
    _, axis = dimension.uses[store][0]
    if store.name == "block_store":
        start = addresses.usual_form(Block.of(store.operands).starts[axis])
    elif (stride := addresses.stride(store.operands[0], axis)) and len(stride.terms) == 1:
        start, _ = addresses.usual_form(store.operands[0]).divide(stride)
    else:
        return False
    loops = [op for op in kernel.body.walk() if op.name == "for" and store in op.walk()]
    varying = defined_in(loops[0]) if loops else set()
    return addresses.form_divisor(start.part(lambda atom: atom.value in varying)) % side != 0


class Splitter:
    def __init__(self, kernel: Kernel, dimension: Dimension, blocks: int, cooperating: bool = False) -> None:
        self.kernel = kernel
        self.dimension = dimension
        self.blocks = blocks
        self.rank = Builder().emit("cluster_rank", [], [Type(U16)], blocks=blocks, cooperating=cooperating)

    def split(self) -> None:
        tiles = self.dimension.tiles
        merged = merges(self.kernel.body)
        for value, axis in tiles.items():
            value.type = self._shrunk(value.type, axis)
        for region in list(self.kernel.body.regions()):
            ops = region.ops
            region.ops = []
            for op in ops:
                self._split_operands(Builder(region, op.location), op)
                region.ops.append(op)
        for op in list(self.kernel.body.walk()):
            if op.results and op.results[0] in merged:
                yielding = op.regions if op.name == "if" else op.regions[-1:]
                for region in yielding:
                    region.results = self._carried(Builder(region, op.location), region.results, op)
        self.kernel.body.ops.insert(0, self.rank)

    def _split_operands(self, builder: Builder, op: Op) -> None:
        if op.name in ("for", "while") and op.results:
            op.operands[-len(op.results) :] = self._carried(builder, op.operands[-len(op.results) :], op)
        for at, axis in self.dimension.uses.get(op, []):
            op.operands[at] = self._part(builder, op.operands[at], axis)
        if op.name in ("block_load", "block_store", "window_load") and op in self.dimension.uses:
            tile = op.result if op.results else op.operands[-1]
            block = (Window if op.name == "window_load" else Block).of(op.operands)
            axis = self.dimension.tiles[tile]
            start = block.starts[axis]
            block.starts[axis] = builder.binary("add", start, self._first(builder, start, tile.shape[axis]))
            op.operands[: len(block.operands)] = block.operands

    def _carried(self, builder: Builder, values: list[Value], op: Op) -> list[Value]:
        axes = map(self.dimension.tiles.get, op.results)
        return [
            value if axis is None else self._part(builder, value, axis)
            for value, axis in zip(values, axes, strict=True)
        ]

    def _shrunk(self, type: Type, axis: int) -> Type:
        return Type(type.element, (*type.shape[:axis], type.shape[axis] // self.blocks, *type.shape[axis + 1 :]))

    def _first(self, builder: Builder, model: Value, side: int) -> Value:
        rank = builder.binary("and", self.rank.result, self.blocks - 1)  # the same number, with a range that shows
        return builder.binary("mul", builder.cast(rank, model.scalar), side)

    def _part(
        self, builder: Builder, value: Value, axis: int, made: dict[tuple[Value, int], Value] | None = None
    ) -> Value:
        """This block's part of a tile. A stored one has shrunk already, and a recomputed one is written anew."""
        made = {} if made is None else made
        if value in self.dimension.tiles or not (op := value.op):
            return value
        if (value, axis) not in made:
            type = self._shrunk(value.type, axis)
            operands = list(op.operands)
            tied = [] if op.name in ("constant", "arange") else tied_operands(op, axis)
            if tied is None:
                raise Unsplittable(f"the {op.name} at {op.location} mixes the axes")
            for at, each in tied:
                operands[at] = self._part(builder, operands[at], each, made)
            part = operands[0] if op.name == "hint" else builder.value(op.name, operands, type, **op.attributes)
            if op.name == "arange":
                first = self._first(builder, part, *type.shape)
                part = builder.binary("add", part, builder.broadcast(first, type.shape))
            made[value, axis] = part
        return made[value, axis]


def cluster_size(body: Region) -> int:
    return next((op["blocks"] for op in body.walk() if op.name == "cluster_rank"), 1)


def cooperating_rank(body: Region) -> Op | None:
    """The `cluster_rank` of a kernel whose blocks may touch the same memory, and so share their barriers."""
    return next((op for op in body.walk() if op.name == "cluster_rank" and op["cooperating"]), None)
