"""From a launch's Python values to what the compiler may assume about them, and the numbers that the code takes.

These are the only rules of specialisation. The warm route compiles `traits_of`, `is_wide` and `overlap` into its keys,
and asks a value's `Kind` about anything that it cannot read itself. The tuner, the choice of a stream and `export` find
an argument's arrays through its `Kind` too. So a new kind of argument is one more `Kind`.
"""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tegula import language
from tegula.errors import LaunchError, ShapeError, lacking
from tegula.frontend.signature import Constant, Descriptor, Dynamic, Specialised, Tuple
from tegula.ir.nodes import Facts
from tegula.ir.types import F32, I1, I32, I64, U64, Element, Pointer, Scalar
from tegula.language.source import SourceFunction
from tegula.runtime.arrays import ArrayView, adapter_for, view_at, view_of
from tegula.runtime.compile.descriptions import describe_constant
from tegula.runtime.descriptors import TensorDescriptor

WIDE = 1 << 31  # the number of elements from which offsets need 64 bits
IS_ONE, MULTIPLE_OF_16, NEGATIVE, FITS_INT32, MAY_BE_ADDRESS = (1 << bit for bit in range(5))  # an integer's traits


class TooLarge(LaunchError, OverflowError):
    """Also an OverflowError, as in Triton."""


class _Missing:
    def __repr__(self) -> str:
        return "<missing>"


MISSING: Any = _Missing()


@lacking("annotation_type is_const")
@dataclass(frozen=True)
class KernelParameter:
    """The names of the attributes are Triton's, which its clients read."""

    num: int
    name: str
    is_constexpr: bool = False
    default: Any = MISSING
    element: Element | None = None  # the type that an annotation fixes
    do_not_specialize: bool = False
    do_not_specialize_on_alignment: bool = False

    @property
    def has_default(self) -> bool:
        return self.default is not MISSING

    @property
    def annotation(self) -> str:
        return "constexpr" if self.is_constexpr else str(self.element or "")


class ArrayArgument(NamedTuple):
    index: int  # type: ignore[assignment]  # among the flat numbers
    name: str
    view: ArrayView
    start: int  # of the view's span
    stop: int
    storage: tuple[int, int]  # the start and the end of all that the kernel may reach
    given: Any


def is_constant(value: Any) -> bool:
    """Whether the value is fixed at compile time even where its parameter is no constexpr."""
    return isinstance(value, _Constants.classes)


def is_dtype(kind: type) -> bool:
    return issubclass(kind, np.dtype | language.dtype) or (kind.__module__, kind.__name__) == ("torch", "dtype")


def is_symbol(kind: type) -> bool:
    """Whether values of the class can stand for themselves in a key: they never change, and hold no array."""
    return kind in (str, _Missing) or is_dtype(kind)


def traits_of(number: int) -> int:
    """All that a kernel is specialised on in an integer or an address."""
    traits = (number == 1) * IS_ONE | (number & 15 == 0) * MULTIPLE_OF_16 | (number < 0) * NEGATIVE
    return traits | (number >= -WIDE and number < WIDE) * FITS_INT32 | (number >= 1 << 32) * MAY_BE_ADDRESS


def is_wide(size: int, element_size: int) -> bool:
    """Whether offsets into so many bytes need 64 bits."""
    return size >= WIDE * element_size


def overlap(start: int, stop: int, other_start: int, other_stop: int) -> bool:
    return start < other_stop and other_start < stop


class Int64(int):
    """An argument that has 64 bits whatever its value."""


class Multiple(int):
    """An argument of which the kernel is told this divisor, and no greater one. Launch keys do not know it."""

    divisor: int

    @staticmethod
    def of(divisor: int, number: int) -> "Multiple":
        assert number % divisor == 0
        multiple = Multiple(number)
        multiple.divisor = divisor
        return multiple


def integer_type(number: int) -> Scalar | None:
    if traits_of(number) & FITS_INT32:
        return I32
    return next((each for each in (I64, U64) if each.limits[0] <= number <= each.limits[1]), None)


@dataclass
class Arguments:
    """A launch's arguments, flattened as `frontend.signature` says. Each array is in an alias group of its own.

    An array is a pointer into its whole storage, as in C. The ops pass an `ArrayView`, whose span they keep within.
    """

    signature: dict[str, Specialised] = field(default_factory=dict)
    numbers: list[Any] = field(default_factory=list)
    arrays: list[ArrayArgument] = field(default_factory=list)
    repeatable: bool = True  # whether the warm route would read the same numbers

    @staticmethod
    def of(parameters: Sequence[KernelParameter], values: Sequence[Any]) -> "Arguments":
        arguments = Arguments()
        for parameter, value in zip(parameters, values, strict=True):
            arguments.signature[parameter.name] = arguments.add(parameter, parameter.name, value)
        return arguments

    @property
    def views(self) -> dict[str, ArrayView]:
        """What says where the launch runs: the arrays, or without any, an integer that is an address on a GPU."""
        if self.arrays:
            return {array.name: array.view for array in self.arrays}
        found = next(filter(None, map(view_at, self.possible_addresses)), None)
        return {"address": found} if found else {}

    @property
    def possible_addresses(self) -> list[int]:
        """The integers that may decide where a launch without arrays runs."""
        if self.arrays:
            return []
        return [each for each in self.numbers if type(each) is int and traits_of(each) & MAY_BE_ADDRESS]

    @property
    def wide(self) -> bool:
        """Whether an array's storage has so many elements that offsets into it need 64 bits."""
        return any(is_wide(array.storage[1] - array.storage[0], array.view.element.size) for array in self.arrays)

    def add(self, parameter: KernelParameter, name: str, value: Any) -> Specialised:
        return _kind_of(type(value), parameter.is_constexpr).specialise(self, parameter, name, value)

    def add_array(self, parameter: KernelParameter, name: str, value: Any) -> Dynamic:
        view, storage = _view_and_storage(value, name)
        facts = Facts(_divisor(parameter, view.address), group=len(self.arrays))
        self.arrays.append(ArrayArgument(len(self.numbers), name, view, *view.span, storage, value))
        self.numbers.append(view.address)
        return Dynamic(Pointer(view.element), facts)

    def add_number(self, parameter: KernelParameter, name: str, value: Any, element: Element | None) -> Dynamic:
        integral = isinstance(value, int | np.integer | np.bool_)
        if element is None and isinstance(value, bool | np.bool_):
            element = I1
        elif element is None and isinstance(value, Int64):
            element = I64
        elif element is None:
            element = integer_type(int(value)) if integral else F32
        if element is None:
            raise TooLarge(f"argument {name!r} does not fit in 64 bits")
        if isinstance(element, Pointer):
            raise LaunchError(f"argument {name!r} is the number {value}, but its parameter takes an array")
        if element.is_float or element is I1:
            self.numbers.append(float(value) if element.is_float else bool(value))
            return Dynamic(element, Facts())
        low, high = element.limits
        if not integral or not low <= int(value) <= high:
            raise LaunchError(f"argument {name!r} is {value}, which its type {element} cannot hold")
        number = int(value)
        self.numbers.append(number)
        is_one = traits_of(number) & IS_ONE and not parameter.do_not_specialize
        divisor = value.divisor if isinstance(value, Multiple) else _divisor(parameter, number)
        return Dynamic(element, Facts(divisor, 1 if is_one else None))

    def clashes(self, written: frozenset[int]) -> list[tuple[int, int]]:
        """The pairs of places in `arrays` whose storages share bytes, and of which at least one is written."""
        return [
            (i, j)
            for (i, first), (j, second) in itertools.combinations(enumerate(self.arrays), 2)
            if overlap(*first.storage, *second.storage) and (first.index in written or second.index in written)
        ]


def _divisor(parameter: KernelParameter, number: int) -> int:
    is_wanted = not (parameter.do_not_specialize or parameter.do_not_specialize_on_alignment)
    return 16 if is_wanted and traits_of(number) & MULTIPLE_OF_16 else 1


def _view_and_storage(value: Any, name: str) -> tuple[ArrayView, tuple[int, int]]:
    if isinstance(value, ArrayView):
        return value, value.span
    view = view_of(value, name)
    return view, view.adapter.storage(view)


class Memory(NamedTuple):
    """An array as the warm route takes it from an adapter."""

    given: Any
    address: int
    element_size: int
    start: int
    stop: int
    storage_start: int
    storage_stop: int


Parts = tuple[Any, tuple[Any, ...]]


class Kind:
    """Values of `classes`, as arguments. This base is for arrays, and refuses what is of no kind."""

    classes: Any = ArrayView

    def specialise(self, arguments: Arguments, parameter: KernelParameter, name: str, value: Any) -> Specialised:
        """Adds the value's numbers and arrays to `arguments`, and gives what the compiler may assume."""
        if not isinstance(value, ArrayView) and adapter_for(type(value)) is None:
            advice = "Pass an array, or a tuple." if isinstance(value, list) else "Annotate it as tl.constexpr."
            raise LaunchError(
                f"argument {name!r} is a {type(value).__name__}, which a kernel cannot take at run time. {advice}"
            )
        if isinstance(parameter.element, Scalar):
            raise LaunchError(f"argument {name!r} is an array, but its parameter takes one {parameter.element}")
        return arguments.add_array(parameter, name, value)

    def split(self, value: Any, held: list[Any] | None) -> Parts | None:
        """For the warm route: the plainer values that give those numbers, after a key for all else that counts.

        An array that must be told the stream gives None outside a handover. Inside one, `held` keeps it alive.
        """
        if held is None and getattr(adapter_for(type(value)), "is_told_stream", False):
            return None
        view, storage = _view_and_storage(value, "")
        if held is not None:
            held.append(view)
        memory = Memory(value, view.address, view.element.size, *view.span, *storage)
        return (view.element.name, view.device, view.writable, view.adapter), (memory,)

    def members(self, value: Any) -> dict[str, Any]:
        """The values inside it that may hold arrays, each by what it adds to the argument's name."""
        return {}

    def with_members(self, value: Any, members: list[Any]) -> Any:
        """A copy with other values in the places of its `members`."""
        raise NotImplementedError


class _Constants(Kind):
    """Also takes any value for a constexpr parameter."""

    classes: Any = type(None) | SourceFunction | language.constexpr

    def specialise(self, arguments: Arguments, parameter: KernelParameter, name: str, value: Any) -> Specialised:
        while isinstance(value, language.constexpr):
            value = value.value
        if adapter_for(type(value)):
            raise LaunchError(f"argument {name!r} is an array, but its parameter is a constexpr. Pass a number.")
        return Constant(value.item() if isinstance(value, np.number | np.bool_) else value)

    def split(self, value: Any, held: list[Any] | None) -> Parts:
        return describe_constant(value), ()


class _Numbers(Kind):
    classes = int | float | np.integer | np.floating | np.bool_

    def specialise(self, arguments: Arguments, parameter: KernelParameter, name: str, value: Any) -> Specialised:
        return arguments.add_number(parameter, name, value, parameter.element)

    def split(self, value: Any, held: list[Any] | None) -> Parts:
        if isinstance(value, np.bool_):
            return None, (bool(value),)
        return None, (int(value) if isinstance(value, int | np.integer) else float(value),)


class _Tuples(Kind):
    """Native code splits these itself."""

    classes = tuple

    def specialise(self, arguments: Arguments, parameter: KernelParameter, name: str, value: Any) -> Specialised:
        items = tuple(arguments.add(parameter, f"{name}[{index}]", item) for index, item in enumerate(value))
        return Tuple(items, getattr(value, "_fields", ()))

    def members(self, value: Any) -> dict[str, Any]:
        return {f"[{index}]": item for index, item in enumerate(value)}

    def with_members(self, value: Any, members: list[Any]) -> Any:
        return getattr(type(value), "_make", type(value))(members)


class _Descriptors(Kind):
    classes = TensorDescriptor

    def specialise(self, arguments: Arguments, parameter: KernelParameter, name: str, value: Any) -> Specialised:
        try:
            shape, strides, block = value.checked()
        except ShapeError as error:
            raise LaunchError(f"argument {name!r}: {error}") from None
        arguments.repeatable &= all(map(_are_integers, (value.shape, value.strides, value.block_shape)))
        base = arguments.add_array(parameter, name, value.base)
        if value.padding == "nan" and not arguments.arrays[-1].view.element.is_float:
            raise LaunchError(f"argument {name!r} holds integers, which cannot be padded with NaN")
        sides = tuple(arguments.add_number(parameter, f"{name}.shape", side, None) for side in shape)
        steps = tuple(arguments.add_number(parameter, f"{name}.strides", stride, I64) for stride in strides)
        return Descriptor(base, sides, steps, block, value.padding)

    def split(self, value: Any, held: list[Any] | None) -> Parts:
        key = len(value.shape), len(value.strides), value.padding, *value.block_shape
        return key, (value.base, *value.shape, *value.strides)

    def members(self, value: Any) -> dict[str, Any]:
        return {"": value.base}

    def with_members(self, value: Any, members: list[Any]) -> Any:
        twin = copy.copy(value)
        [twin.base] = members
        for name in ("shape", "strides", "block_shape"):  # a hook may change these lists in place
            setattr(twin, name, copy.copy(getattr(value, name)))
        return twin


def _are_integers(sides: Any) -> bool:
    """Unlike an array, or a list of arrays that each hold one, which the warm route would take for addresses."""
    return isinstance(sides, list | tuple) and all(isinstance(side, int | np.integer) for side in sides)


_ARRAYS = Kind()
_CONSTANTS = _Constants()
_KINDS = (_ARRAYS, _CONSTANTS, _Numbers(), _Tuples(), _Descriptors())


def _find_kind(kind: type, is_constexpr: bool) -> Kind:
    return _CONSTANTS if is_constexpr else next((each for each in _KINDS if issubclass(kind, each.classes)), _ARRAYS)


_kind_of: Callable[[type, bool], Kind] = lru_cache(maxsize=256)(_find_kind)


def split(value: Any, is_constexpr: bool, held: list[Any] | None = None) -> Parts | None:
    return _kind_of(type(value), is_constexpr).split(value, held)


def members_of(value: Any) -> dict[str, Any]:
    return _kind_of(type(value), False).members(value)


def arrays_in(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """An argument's arrays, with names such as "tiles[0]"."""
    kind = _kind_of(type(value), False)
    if kind is _ARRAYS and (isinstance(value, ArrayView) or adapter_for(type(value))):
        yield name, value
    for suffix, member in kind.members(value).items():
        yield from arrays_in(name + suffix, member)


def map_arrays(change: Callable[[Any], Any], value: Any) -> Any:
    """The argument with `change(array)` in the place of each of its arrays. What holds them is copied."""
    if not any(arrays_in("", value)):
        return value
    kind = _kind_of(type(value), False)
    if kind is _ARRAYS:
        return change(value)
    return kind.with_members(value, [map_arrays(change, member) for member in kind.members(value).values()])


def alias_groups(count: int, clashes: Iterable[tuple[int, int]]) -> tuple[int, ...]:
    """A group for each array, shared along every chain of clashes and named for its first member."""
    groups = list(range(count))
    for pair in clashes:
        kept, dropped = sorted(groups[place] for place in pair)
        groups = [kept if group == dropped else group for group in groups]
    return tuple(groups)
