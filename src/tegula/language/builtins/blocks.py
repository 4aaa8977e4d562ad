"""Block pointers, and tensor and window descriptors. All are structures of scalars that only the front end has."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from tegula.ir.nodes import Region
from tegula.ir.ops import Block, Window
from tegula.ir.types import I1, I32, I64, Pointer, Type
from tegula.language import dtypes
from tegula.language.builtins import atomics
from tegula.language.constants import as_tuple
from tegula.language.context import builder, choice, mistake
from tegula.language.math import where
from tegula.language.tensors import (
    Structure,
    axis_from,
    cast,
    convert,
    element_of,
    filled,
    is_pointer,
    shape_from,
    shape_of,
    sides,
    tensor,
)

Coordinates = tuple[tensor, ...]


def _coordinates(values: Any, rank: int, name: str, axes: str = "the block has {} axes") -> Coordinates:
    """One int32 or int64 for each axis."""
    values = as_tuple(values)
    if len(values) != rank:
        raise mistake(f"{axes.format(rank)}, but there are {len(values)} {name}")
    for value in values:
        if shape_of(value) or not element_of(value).is_integer:
            raise mistake(f"{name} must be scalar integers, not {value}")
    return tuple(map(_coordinate, values))


def _coordinate(value: Any) -> tensor:
    fits_int32 = element_of(value).bits < 32 or element_of(value) == I32
    return tensor(convert(value, I32 if fits_int32 else I64))


@dataclass(frozen=True, eq=False)
class _StridedArray(Structure):
    """A strided array, and the type of the tiles that it is accessed in."""

    base: tensor
    shape: Coordinates
    strides: Coordinates
    block_type: dtypes.block_type

    @property
    def block_shape(self) -> tuple[int, ...]:
        return self.block_type.shape

    def _block(self, starts: Coordinates) -> Block:
        return Block(self.base.handle, *([x.handle for x in part] for part in (self.shape, self.strides, starts)))

    def _pointers(self, starts: Coordinates, checked: Iterable[int]) -> tuple[tensor, tensor]:
        """The address of each element, and whether it is inside the array on the checked axes."""
        rank = len(starts)
        rows = [tensor(builder().arange(side)) + start for side, start in zip(self.block_shape, starts, strict=True)]
        rows = [row[tuple(slice(None) if i == axis else None for i in range(rank))] for axis, row in enumerate(rows)]
        pointers = self.base
        for row, stride in zip(rows, self.strides, strict=True):
            pointers += cast(row, dtypes.int64) * stride
        inside = [(rows[axis] >= 0) & (rows[axis] < self.shape[axis]) for axis in checked] or [True]
        return pointers, tensor(convert(reduce(tensor.logical_and, inside), I1, self.block_shape))

    def _tile(self, value: Any) -> tensor:
        if shape_of(value) not in ((), self.block_shape):
            raise mistake(f"cannot store {value} to a {sides(self.block_shape)} block", "The shapes must match.")
        return tensor(convert(value, self.block_type.element, self.block_shape))

    def _padding(self, option: str | None) -> str:
        padding = choice("padding_option", option, ("zero", "nan"))
        if padding == "nan" and not self.block_type.is_floating():
            raise mistake(f"{self.block_type.scalar} cannot be padded with NaN")
        return padding


def _base_and_tile(base: Any, block_shape: Any) -> tuple[tensor, dtypes.block_type]:
    if not is_pointer(base) or base.shape:
        raise mistake(f"the base must be one pointer, not {base!r}")
    if not (block := shape_from(block_shape)):
        raise mistake("a block needs at least one axis")
    if base.element == Pointer(I1):
        base = cast(base, dtypes.pointer_type(dtypes.int8))
    return base, dtypes.block_type(base.dtype.element_ty, block)


def _array(base: Any, shape: Any, strides: Any, block_shape: Any) -> tuple[Any, ...]:
    base, tile = _base_and_tile(base, block_shape)
    return base, _coordinates(shape, len(tile.shape), "sizes"), _coordinates(strides, len(tile.shape), "strides"), tile


@dataclass(frozen=True, eq=False, repr=False)
class block_pointer(_StridedArray):
    offsets: Coordinates

    @property
    def dtype(self) -> dtypes.dtype:
        return dtypes.pointer_type(self.block_type)

    type = dtype

    def _checked(self, boundary_check: Any) -> set[int]:
        axes = () if boundary_check is None else as_tuple(boundary_check)
        return {axis_from(axis, len(self.shape)) for axis in axes}

    def read(self, boundary_check: Any, padding_option: str | None, **attributes: Any) -> tensor:
        checked = self._checked(boundary_check)
        padding = self._padding(padding_option)
        if len(checked) == len(self.shape) and not attributes["volatile"]:
            return tensor(builder().block_load(self._block(self.offsets), self.block_shape, padding))
        pointers, mask = self._pointers(self.offsets, sorted(checked))
        other = filled(float("nan") if padding == "nan" else 0, self.block_type.element, self.block_shape)
        return tensor(builder().load(pointers.handle, mask.handle, other, **attributes))

    def write(self, value: Any, boundary_check: Any, **attributes: Any) -> None:
        if isinstance(value, tensor) and value.element != self.block_type.element:
            advice = "A block pointer does not convert. Use `value.to(pointer.dtype.element_ty)`."
            raise mistake(f"cannot store {value.dtype} to a block of {self.block_type.scalar}", advice)
        checked = self._checked(boundary_check)
        tile = self._tile(value)
        if len(checked) == len(self.shape):
            return builder().block_store(self._block(self.offsets), tile.handle)
        pointers, mask = self._pointers(self.offsets, sorted(checked))
        builder().store(pointers.handle, tile.handle, mask.handle, **attributes)

    def __repr__(self) -> str:
        return f"a pointer to a {sides(self.block_shape)} block of {self.block_type.scalar}"


def make_block_ptr(base: Any, shape: Any, strides: Any, offsets: Any, block_shape: Any, order: Any) -> block_pointer:
    """A pointer to the block at `offsets` in a strided array. `order` is only checked: the strides say the same."""
    base, shape, strides, tile = _array(base, shape, strides, block_shape)
    order = as_tuple(order)
    if sorted(axis_from(axis, len(shape)) for axis in order) != list(range(len(shape))):
        raise mistake(f"the order {list(order)} does not name each of the block's {len(shape)} axes once")
    return block_pointer(base, shape, strides, tile, _coordinates(offsets, len(shape), "offsets"))


def advance(base: block_pointer, offsets: Any) -> block_pointer:
    """A block pointer that is `offsets` further along each axis."""
    if not isinstance(base, block_pointer):
        raise mistake(f"advance takes a block pointer, not {base!r}", "Move an ordinary pointer with `+`.")
    pairs = zip(base.offsets, _coordinates(offsets, len(base.shape), "offsets"), strict=True)
    return replace(base, offsets=tuple(start if step.handle.constant == 0 else start + step for start, step in pairs))


def _block_atomic(atomic: Callable[..., tensor]) -> Callable[..., None]:
    def method(self: "tensor_descriptor", offsets: Any, value: Any) -> None:
        pointers, mask = self._pointers(self._starts(offsets), range(len(self.shape)))
        atomic(pointers, self._tile(value), mask, sem="relaxed")

    method.__name__ = atomic.__name__
    return method


@dataclass(frozen=True, eq=False, repr=False)
class tensor_descriptor(_StridedArray):
    """Reads and writes blocks of a strided array. Elements outside it load as padding, and are not stored."""

    pads_with_nan: bool | tensor  # a tensor where a run-time branch has chosen between paddings

    @property
    def padding(self) -> str:
        return "nan" if self.pads_with_nan else "zero"

    @property
    def dtype(self) -> dtypes.dtype:
        return self.block_type.scalar

    def _starts(self, offsets: Any) -> Coordinates:
        return _coordinates(offsets, len(self.shape), "offsets")

    def load(self, offsets: Any, *, eviction_policy: str = "") -> tensor:
        """The block whose first element is at `offsets`. The policy is a hint for a GPU's L2, where TMA serves."""
        eviction = choice("eviction_policy", eviction_policy, ("", "evict_first", "evict_last"))
        emit = builder()
        block = self._block(self._starts(offsets))
        if not isinstance(self.pads_with_nan, tensor):
            return tensor(emit.block_load(block, self.block_shape, self._padding(self.padding), eviction))
        arms = Region(), Region()
        for arm, padding in zip(arms, ("nan", "zero"), strict=True):
            with emit.inside(arm):
                arm.results = [emit.block_load(block, self.block_shape, self._padding(padding), eviction)]
        return tensor(*emit.branch(self.pads_with_nan.handle, *arms))

    def store(self, offsets: Any, value: Any) -> None:
        """Writes the block whose first element is at `offsets`."""
        builder().block_store(self._block(self._starts(offsets)), self._tile(value).handle)

    def _rows(self, x_offsets: Any, y_offset: Any) -> tuple[tensor, tensor]:
        if self.block_shape[:-1] != (1,) or len(shape_of(x_offsets)) != 1:
            raise mistake("gather and scatter take a descriptor whose block is one row, and a row of indices")
        rows = cast(x_offsets, dtypes.int64)[:, None]
        pointers, mask = self._pointers(self._starts((0, y_offset)), [1])
        return pointers + rows * self.strides[0], mask & (rows >= 0) & (rows < self.shape[0])

    def gather(self, x_offsets: Any, y_offset: Any) -> tensor:
        pointers, mask = self._rows(x_offsets, y_offset)
        if isinstance(self.pads_with_nan, tensor):
            other = convert(where(self.pads_with_nan, float("nan"), 0.0), self.dtype.element, pointers.shape)
        else:
            other = filled(float("nan") if self.pads_with_nan else 0, self.dtype.element, pointers.shape)
        return tensor(builder().load(pointers.handle, mask.handle, other))

    def scatter(self, value: Any, x_offsets: Any, y_offset: Any) -> None:
        pointers, mask = self._rows(x_offsets, y_offset)
        builder().store(pointers.handle, convert(value, self.dtype.element, pointers.shape), mask.handle)

    atomic_add = _block_atomic(atomics.atomic_add)
    atomic_and = _block_atomic(atomics.atomic_and)
    atomic_min = _block_atomic(atomics.atomic_min)
    atomic_max = _block_atomic(atomics.atomic_max)
    atomic_or = _block_atomic(atomics.atomic_or)
    atomic_xor = _block_atomic(atomics.atomic_xor)

    def __repr__(self) -> str:
        padding = " padded with NaN" if self.pads_with_nan is True else ""
        return f"a descriptor of {sides(self.block_shape)} blocks of {self.dtype}{padding}"


def make_tensor_descriptor(
    base: Any, shape: Any, strides: Any, block_shape: Any, padding_option: str = "zero"
) -> tensor_descriptor:
    """Describes the array at `base`, whose strides count elements. Its padding is "zero" or "nan"."""
    base, shape, strides, tile = _array(base, shape, strides, block_shape)
    padding = choice("padding_option", padding_option, ("zero", "nan"))
    return tensor_descriptor(base, shape, strides, tile, padding == "nan")


def _descriptor(desc: Any) -> tensor_descriptor:
    if not isinstance(desc, tensor_descriptor):
        raise mistake(f"a tensor descriptor is needed here, not {desc!r}")
    return desc


def load_tensor_descriptor(desc: tensor_descriptor, offsets: Any) -> tensor:
    """`desc.load(offsets)`: the block whose first element is at `offsets`."""
    return _descriptor(desc).load(offsets)


def store_tensor_descriptor(desc: tensor_descriptor, offsets: Any, value: Any) -> None:
    """`desc.store(offsets, value)`: writes the block whose first element is at `offsets`."""
    _descriptor(desc).store(offsets, value)


def _spatial(values: Any, rank: int, name: str) -> Coordinates:
    """One number may stand for all spatial axes."""
    values = values if isinstance(values, tuple) else (values,) * rank
    return _coordinates(values, rank, name, "the image has {} spatial axes")


@dataclass(frozen=True, eq=False, repr=False)
class window_descriptor(_StridedArray):
    output_shape: Coordinates
    window_shape: Coordinates
    window_strides: Coordinates
    padding: Coordinates

    @property
    def dtype(self) -> dtypes.dtype:
        return self.block_type.scalar

    def _operands(self, offsets: Any, tap: Any) -> list[Any]:
        place = _coordinates(offsets, 2, "offsets"), _spatial(tap, len(self.padding), "tap offsets")
        window = self.output_shape, self.window_shape, self.window_strides, self.padding
        parts = ([x.handle for x in part] for part in (self.shape, self.strides, *window, *place))
        return Window(self.base.handle, *parts).operands

    def load(self, offsets: Any, tap: Any) -> tensor:
        tile = Type(self.block_type.element, self.block_shape)
        return tensor(builder().value("window_load", self._operands(offsets, tap), tile))

    def store(self, offsets: Any, tap: Any, value: Any) -> None:
        builder().emit("window_store", [*self._operands(offsets, tap), self._tile(value).handle])

    def __repr__(self) -> str:
        return f"a window descriptor of {sides(self.block_shape)} blocks of {self.dtype}"


def make_window_descriptor(
    base: Any,
    shape: Any,
    strides: Any,
    block_shape: Any,
    output_shape: Any,
    window_shape: Any,
    window_strides: Any = 1,
    padding: Any = 0,
) -> window_descriptor:
    """A window that slides over an image [batch, spatial..., channels]. Blocks are output pixels by channels."""
    base, tile = _base_and_tile(base, block_shape)
    if len(tile.shape) != 2:
        raise mistake(f"a window's block is pixels by channels, but this one has {len(tile.shape)} axes")
    if not isinstance(shape, tuple) or len(shape) < 3:
        raise mistake("an image's shape is its batch, one or more spatial sizes, and its channels")
    rank = len(shape)
    axes = "the image has {} axes"
    layout = _coordinates(shape, rank, "sizes", axes), _coordinates(strides, rank, "strides", axes)
    names = "output sides", "window sides", "window strides", "paddings"
    window = zip((output_shape, window_shape, window_strides, padding), names, strict=True)
    return window_descriptor(base, *layout, tile, *(_spatial(values, rank - 2, name) for values, name in window))
