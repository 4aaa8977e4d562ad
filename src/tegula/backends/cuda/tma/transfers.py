"""Chooses the accesses that go through TMA: a loop's loads for its dots, and the stores of the dots' results.

They leave as block or window accesses whose arrays the host can describe. Every other access leaves as pointers.
An atomic whose answer and order nobody needs counts as a store, and leaves as a `block_reduce`.
"""

import math
from typing import TypeAlias

from tegula.backends.cuda.layout.shared_tiles import SharedTile
from tegula.backends.cuda.notes import Notes
from tegula.backends.cuda.schedule.dependences import Nesting, behind, readers
from tegula.backends.cuda.schedule.lookahead import LOADS, early_loads, irregular_loads, is_short, is_vector
from tegula.backends.cuda.schedule.ordering import Ordering, orders_memory
from tegula.backends.cuda.targets import Target
from tegula.backends.cuda.tma.patches import Patch, patch_of
from tegula.backends.cuda.tma.raising import NotABlock, Raiser, StridedArray
from tegula.backends.cuda.tma.tensor_maps import MOST_AXES, NotOnHost, box_rows, on_host
from tegula.ir.builder import Builder
from tegula.ir.nodes import Kernel, Op, Value, users_of
from tegula.ir.ops import Block, Window
from tegula.ir.types import F32, I32, I64, Scalar, Shape
from tegula.passes.analysis.addresses import Addresses
from tegula.passes.analysis.aliasing import is_access, writes
from tegula.passes.analysis.forms import materialize
from tegula.passes.analysis.polynomials import Polynomial
from tegula.passes.blocks import expand_blocks
from tegula.passes.rewriting import rewrite
from tegula.passes.windows import expand_windows

_Mapping: TypeAlias = StridedArray | Patch | Window

_SMALLEST_STORE = 4096  # bytes; under that, staging costs more than it saves


def choose_transfers(kernel: Kernel, target: Target, notes: Notes) -> None:
    addresses = Addresses(kernel)
    may_map = target.has_tma and not kernel.options.general
    arrays = _TransferChooser(kernel, addresses, notes).choose() if may_map else {}
    kept: set[Op] = set()

    def as_block(builder: Builder, op: Op) -> list[Value] | None:
        if (array := arrays.get(op)) is None:
            return None
        if isinstance(array, Window):
            kept.add(op)
            return None
        block = array.block(builder) if isinstance(array, Patch) else _block_of(builder, array)
        if op.name == "atomic":
            tile = builder.reshape(op.operands[-1], array.tile)
            builder.emit("block_reduce", [*block.operands, tile], kind=op["kind"])
            return [builder.like(0, op.result)]  # which nobody reads
        if not op.results:
            builder.block_store(block, builder.reshape(op.operands[-1], array.tile))
            kept.add(builder.region.ops[-1])
            return []
        # The policy of a load through pointers is meant for L1, which TMA does not use.
        attributes = op.attributes if op.name == "block_load" else {}
        tile = builder.block_load(block, array.tile, **attributes)
        kept.add(builder.region.ops[-1])
        return [builder.reshape(tile, op.result.shape)]

    rewrite(kernel.body, as_block)
    expand_blocks(kernel, keep=kept.__contains__)
    expand_windows(kernel, keep=kept.__contains__)


def _block_of(builder: Builder, array: StridedArray) -> Block:
    # Only the host computes the sizes and the strides.
    sizes = [materialize(builder, size, _element_for(size)) for size in array.sizes]
    strides = [materialize(builder, axis.stride, _element_for(axis.stride)) for axis in array.axes]
    starts = [materialize(builder, axis.start, axis.coordinate) for axis in array.axes]
    return Block(materialize(builder, array.base), sizes, strides, starts)


def _element_for(form: Polynomial) -> Scalar:
    wide = any(atom.value and atom.value.element.bits == 64 for atom in form.atoms())
    return I64 if wide or any(abs(coefficient) >> 31 for coefficient in form.terms.values()) else I32


def _is_matrix(tile: Value) -> bool:
    """A descriptor's tile also has a side of 1 for each batch axis."""
    return len(tile.shape) >= 2 and math.prod(tile.shape[:-2]) == 1


def _reduction_obstacles(kernel: Kernel, nesting: Nesting) -> dict[Op, str]:
    """For each atomic, why it is not one that TMA could make, or "". TMA gives no answer and no order."""
    atomics = [op for op in kernel.body.walk() if op.name == "atomic"]
    users = users_of(kernel.body) if atomics else {}

    def obstacle(atomic: Op) -> str:
        if atomic["kind"] != "add" or atomic.result.element != F32:
            return "it is not an addition of float32"
        if not nesting.loops_around(atomic):
            return "it is not in a loop"
        if atomic.result in users:
            return "its answer is read"
        if atomic["scope"] == "sys":
            return 'its scope is "sys"'
        return "" if atomic["order"] == "relaxed" else 'it does not have sem="relaxed"'

    return {atomic: obstacle(atomic) for atomic in atomics}


class _TransferChooser:
    def __init__(self, kernel: Kernel, addresses: Addresses, notes: Notes) -> None:
        self.kernel = kernel
        self.addresses = addresses
        self.notes = notes
        self.ordering = Ordering(kernel)
        self.nesting = Nesting(kernel.body)
        self.raiser = Raiser(kernel, addresses)
        self.ops = list(kernel.body.walk())
        self.obstacles = _reduction_obstacles(kernel, self.nesting)
        self.reductions = {atomic for atomic, obstacle in self.obstacles.items() if not obstacle}

    def choose(self) -> dict[Op, _Mapping]:
        chosen: dict[Op, _Mapping] = {}
        for loop, loads in early_loads(self.kernel, Notes()).items():
            if is_short(loop, self.kernel, self.nesting) and all(load.name == "load" for load in loads):
                for load in loads:
                    self.notes.add(load, "load: no TMA, because the loop is too short to pay for setting it up")
            else:
                chosen |= self._arrays(loads)
        chosen |= self._arrays(irregular_loads(self.kernel))
        chosen |= self._arrays(self._lasting_factors(chosen))
        if not chosen:
            return {}
        for op in self.ops:
            is_store = op.name in ("store", "block_store", "atomic")
            if is_store and self._stores_product(op) and (array := self._array(op)):
                chosen[op] = array
        return chosen

    def _arrays(self, loads: list[Op]) -> dict[Op, _Mapping]:
        arrays = {load: array for load in loads if (array := self._array(load))}
        # A ring of its own costs a vector more than it saves.
        is_minor = len(arrays) < len(loads) and all(is_vector(load.result) for load in arrays)
        return {} if is_minor else arrays

    def _lasting_factors(self, chosen: dict[Op, _Mapping]) -> list[Op]:
        """The loads that only the dots of loops with TMA read, where no other block would hide the wait for them."""
        options = self.kernel.options
        if not chosen or (options.num_warps < 8 and not options.persistent):
            return []
        regions = {self.nesting.region_of[load] for load in chosen}
        found = []
        for load in (op for op in self.kernel.body.ops if op.name in LOADS and _is_matrix(op.result)):
            uses = [op for op in readers([load.result], self.ops) if op.name not in ("for", "while", "if")]
            is_factor = all(op.name == "dot" and self.nesting.region_of[op] in regions for op in uses)
            if uses and is_factor and load.result.element.size == 2:
                found.append(load)
        return found

    def _stores_product(self, store: Op) -> bool:
        tile = store.operands[-1]
        large = math.prod(tile.shape) * tile.element.size >= _SMALLEST_STORE
        return large and any(op.name == "dot" for outer in behind([tile], self.ops) for op in outer.walk())

    def _array(self, access: Op) -> _Mapping | None:
        try:
            if not self.kernel.options.allow_tma:
                raise NotABlock("allow_tma is off")
            if obstacle := self.obstacles.get(access):
                raise NotABlock(obstacle)
            self._check_order(access)
            if access.name == "window_load":
                return self._window(access)
            if access.name == "atomic":
                return self._reduced_array(access)
            return self._array_or_patch(access)
        except NotABlock as reason:
            self.notes.add(access, f"{access.name.rpartition('_')[2]}: no TMA, because {reason}")
            return None

    def _array_or_patch(self, access: Op) -> StridedArray | Patch:
        try:
            array = self.raiser.array_of(access)
        except NotABlock:
            if access.name not in ("load", "store"):
                raise
            patch = patch_of(access, self.raiser)
            self._check_box(access, patch.sides, patch.strides)
            return patch
        self._check_tile(access, array)
        return array

    def _reduced_array(self, atomic: Op) -> StridedArray | Patch:
        """That of a store to the same places, if it is sure to suit TMA. A failed guard would cost the loads theirs."""
        pointer, mask, _ = atomic.operands
        array = self._array_or_patch(Op("store", atomic.operands, [], {}, [], atomic.location))
        chunk = 16 // pointer.scalar.size
        long = [axis for axis, side in enumerate(pointer.shape) if side > 1]
        if all(self.addresses.vector_width(pointer, axis, chunk, mask) < chunk for axis in long):
            raise NotABlock("its rows are not known to start and end on multiples of 16 bytes")
        strides = [axis.stride for axis in array.axes] if isinstance(array, StridedArray) else array.strides
        if any(stride.constant is not None and stride.constant < 1 for stride in strides):
            raise NotABlock("a stride is not positive")
        return array

    def _window(self, load: Op) -> Window:
        window = Window.of(load.operands)
        tile = SharedTile(load.result.element, load.result.shape, 1)
        if len(window.shape) > MOST_AXES:
            raise NotABlock(f"im2col mode has {MOST_AXES - 2} spatial axes at most")
        if window.strides[-1].constant != 1:
            raise NotABlock("its channels do not have a stride of 1")
        if tile.shape[1] * tile.element.size % 32 or not box_rows(tile):
            raise NotABlock("its rows are not multiples of 32 bytes, or cannot be cut into boxes")
        if self.addresses.divisor(window.starts[1]) * tile.element.size % 16:
            raise NotABlock("its rows are not known to start on multiples of 16 bytes")
        if not self.addresses.is_nonnegative(self.addresses.form(window.starts[0])):
            raise NotABlock("its first pixel may be negative")
        try:
            on_host(window.geometry, self.kernel)
        except NotOnHost:
            raise NotABlock("its image or its window is not a function of the arguments") from None
        if not all(self.raiser.wraps_nowhere(self.addresses.form(value)) for value in window.geometry):
            raise NotABlock("its image or its window may wrap around")
        return window

    def _check_order(self, access: Op) -> None:
        """TMA is not ordered with a thread's own accesses, so it serves only memory that the program leaves alone."""
        for op in self.ops:
            conflicts = op is not access and is_access(op) and (writes(op) or writes(access))
            if (
                conflicts
                and not {op, access} <= self.reductions
                and self.ordering.aliasing.may_alias(op.operands[0], access.operands[0])
            ):
                raise NotABlock(f"the access at {op.location} may touch the same memory")
            if not orders_memory(op):
                continue
            comes_first = self.ops.index(op) < self.ops.index(access) or self.nesting.loops_around(op)
            if writes(access) or (comes_first and self.ordering.holds_back(op, access)):
                raise NotABlock(f"the {op.name} at {op.location} orders it")

    def _check_box(self, access: Op, sides: Shape, strides: list[Polynomial]) -> SharedTile:
        element = access.operands[0].scalar
        long = [axis for axis, side in enumerate(sides) if side > 1]
        contiguous = [axis for axis in long if strides[axis] == 1]
        if len(long) > 2 or not contiguous:
            raise NotABlock("it needs a tile of two axes, one with a stride of 1")
        tile = SharedTile(element, sides, contiguous[-1])
        if sides[tile.axis] * element.size % 32 or not box_rows(tile):
            raise NotABlock("its rows are not multiples of 32 bytes, or cannot be cut into boxes")
        return tile

    def _check_tile(self, access: Op, array: StridedArray) -> None:
        element = access.operands[0].scalar
        tile = self._check_box(access, array.tile, [axis.stride for axis in array.axes])
        if self.addresses.form_divisor(array.axes[tile.axis].start) * element.size % 16:
            raise NotABlock("its rows are not known to start on multiples of 16 bytes")
        if writes(access) and not all(self.addresses.is_nonnegative(axis.start) for axis in array.axes):
            raise NotABlock("a coordinate may be negative")
        if element.size == 1 and access.attributes.get("padding") == "nan":
            raise NotABlock("TMA has no NaN of 8 bits")
