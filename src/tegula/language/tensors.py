"""Run-time values, with their operators, conversions and broadcasting. The IR has nothing implicit: it is all here."""

import math
import operator
from collections.abc import Callable
from typing import Any

from tegula.ir.nodes import Value
from tegula.ir.types import F32, I1, I32, I64, MOST_ELEMENTS, SCALARS, U8, U64, Element, Pointer, Scalar, Shape
from tegula.language import dtypes
from tegula.language.constants import as_tuple
from tegula.language.context import builder, choice, mistake
from tegula.language.promotion import fits, integer_type, literal_type, promote, promote_weakly

NUMBERS = (int, float)
_CONSTEXPR_ADVICE = "Make it a `tl.constexpr` parameter, or assign it as `name: tl.constexpr = ...`."


def _operator(name: str, reflected: bool = False) -> Callable[[Any, Any], "tensor"]:
    return lambda self, other: binary(name, other, self) if reflected else binary(name, self, other)


def _comparison(predicate: str) -> Callable[[Any, Any], Any]:
    def method(self: "tensor", other: Any) -> Any:
        # Against None or a string, Python then falls back on identity, which is known at compile time.
        return compare(predicate, self, other) if isinstance(other, tensor | int | float) else NotImplemented

    return method


class tensor:
    """A scalar or a tile, of numbers or pointers. Most functions of the language are also its methods."""

    __slots__ = ("handle",)

    def __init__(self, handle: Value) -> None:
        if (count := math.prod(handle.type.shape)) > MOST_ELEMENTS:
            message = f"a {sides(handle.shape)} tile has {count:,} elements, and the limit is {MOST_ELEMENTS:,}"
            raise mistake(message, "Use smaller blocks, and loop over them.")
        self.handle = handle

    @property
    def shape(self) -> Shape:
        return self.handle.type.shape

    @property
    def element(self) -> Element:
        return self.handle.type.element

    @property
    def dtype(self) -> dtypes.dtype:
        return dtypes.dtype.of(self.element)

    @property
    def type(self) -> dtypes.dtype:
        return dtypes.block_type(self.dtype, self.shape) if self.shape else self.dtype

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> "tensor":
        rank = len(self.shape)
        if rank < 2:
            raise mistake(f"cannot transpose {self}", "It needs two axes or more.")
        return tensor(builder().transpose(self.handle, (*range(rank - 2), rank - 1, rank - 2)))

    def to(self, dtype: dtypes.dtype, fp_downcast_rounding: str | None = None, bitcast: bool = False) -> "tensor":
        """Converts to `dtype`, as `tl.cast` does."""
        return cast(self, dtype, fp_downcast_rounding, bitcast)

    def logical_and(self, other: Any) -> "tensor":
        return truth(self) & truth(other)

    def logical_or(self, other: Any) -> "tensor":
        return truth(self) | truth(other)

    __add__ = _operator("add")
    __radd__ = _operator("add", True)
    __sub__ = _operator("sub")
    __rsub__ = _operator("sub", True)
    __mul__ = _operator("mul")
    __rmul__ = _operator("mul", True)
    __truediv__ = _operator("truediv")
    __rtruediv__ = _operator("truediv", True)
    __floordiv__ = _operator("div")
    __rfloordiv__ = _operator("div", True)
    __mod__ = _operator("rem")
    __rmod__ = _operator("rem", True)
    __and__ = _operator("and")
    __rand__ = _operator("and", True)
    __or__ = _operator("or")
    __ror__ = _operator("or", True)
    __xor__ = _operator("xor")
    __rxor__ = _operator("xor", True)
    __lshift__ = _operator("shl")
    __rlshift__ = _operator("shl", True)
    __rshift__ = _operator("shr")
    __rrshift__ = _operator("shr", True)
    __eq__ = _comparison("eq")
    __ne__ = _comparison("ne")
    __lt__ = _comparison("lt")
    __le__ = _comparison("le")
    __gt__ = _comparison("gt")
    __ge__ = _comparison("ge")

    def __pos__(self) -> "tensor":
        return self

    def __neg__(self) -> "tensor":
        element = number_type(self)
        if element.is_float and element.bits == 8:  # arithmetic would saturate an infinity
            bits = tensor(builder().bitcast(self.handle, U8))
            return tensor(builder().bitcast((bits ^ 0x80).handle, element))
        # 0.0 - 0.0 is 0.0, so a float is taken from -0.0.
        return tensor(
            builder().binary("sub", filled(-0.0 if element.is_float else 0, element, self.shape), self.handle)
        )

    def __invert__(self) -> "tensor":
        return self ^ tensor(filled(-1, number_type(self), self.shape))

    def __pow__(self, other: Any) -> "tensor":
        raise mistake("`**` works only on constants", "Multiply, or call `libdevice.pow`.")

    __rpow__ = __pow__

    def __getitem__(self, index: Any) -> "tensor":
        if is_pointer(self) and not self.shape and isinstance(index, tensor | int):
            raise mistake("a pointer cannot be indexed", "Read memory with `tl.load(pointer + offsets)`.")
        taken, shape = selection(self, index)
        result = self.handle
        if taken != [range(side) for side in self.shape]:
            starts = tuple(each.start for each in taken)
            steps = tuple(each.step for each in taken)
            result = builder().slice(result, starts, tuple(map(len, taken)), steps)
        return tensor(builder().reshape(result, shape))

    def __bool__(self) -> Any:
        raise mistake(f"a compile-time constant is needed here, but this is {self}", _CONSTEXPR_ADVICE)

    __index__ = __bool__

    def __float__(self) -> Any:
        raise mistake(f"Python cannot convert {self}", "Use `.to`, as in `x.to(tl.float32)`.")

    __int__ = __float__

    def __iter__(self) -> Any:
        raise mistake(f"cannot unpack or loop over {self}", "Index it with constants, or use `tl.split`.")

    def __repr__(self) -> str:
        return f"a {sides(self.shape)} tile of {self.dtype}" if self.shape else f"a run-time {self.dtype}"


class Structure:
    """The base of classes that hold tensors. Control flow takes them apart and rebuilds them, as it does tuples."""


def sides(shape: Shape) -> str:
    if len(shape) == 1:
        return f"{shape[0]}-element"
    return "x".join(map(str, shape)) or "scalar"


# Checks of arguments


def integer(value: Any, name: str) -> int:
    if type(value) is tensor:
        raise mistake(f"{name} must be a compile-time constant, but it is {value}", _CONSTEXPR_ADVICE)
    if not hasattr(value, "__index__"):
        raise mistake(f"{name} must be an integer, not {value!r}")
    return int(operator.index(value))


def shape_from(shape: Any) -> Shape:
    result = tuple(integer(side, "a tile's side") for side in as_tuple(shape))
    if min(result, default=1) < 1:
        raise mistake(f"a tile's sides must be positive, but they are {list(result)}")
    return result


def axis_from(axis: Any, rank: int) -> int:
    number = integer(axis, "the axis")
    if not -rank <= number < rank:
        raise mistake(f"there is no axis {number} in a tile of rank {rank}")
    return number % rank


def element_from(dtype: Any) -> Element:
    if not isinstance(dtype, dtypes.dtype):
        raise mistake(f"a type such as tl.float32 is needed here, not {dtype!r}")
    if dtype.element.name.lstrip("*") not in SCALARS:
        raise mistake(f"the type {dtype} is not supported", "The 8-bit floats are tl.float8e4nv and tl.float8e5.")
    return dtype.element


def element_of(value: Any) -> Element:
    if isinstance(value, tensor):
        return value.element
    if isinstance(value, NUMBERS):
        return literal_type(value)
    raise mistake(f"a number or a tile is needed here, not {value!r}")


def number_type(value: Any) -> Scalar:
    element = element_of(value)
    if isinstance(element, Pointer):
        raise mistake(f"a number is needed here, not {value}", "Load from the pointer, or convert it to tl.int64.")
    return element


# Conversions


def to_tensor(x: Any) -> tensor:
    """A constant as a run-time scalar of its literal's type. A tensor stays as it is."""
    return x if isinstance(x, tensor) else tensor(builder().constant(x, number_type(x)))


def filled(number: float, element: Element, shape: Shape = ()) -> Value:
    """A constant, converted as a cast would convert it."""
    if isinstance(element, Pointer):
        return builder().bitcast(filled(number, I64, shape), element)
    if element == I1:
        number = number != 0
    elif element.is_integer and isinstance(number, float) and not fits(number, element):
        number = 0 if math.isnan(number) else element.limits[number > 0]
    elif element.is_float and element.bits == 8 and number:
        return builder().cast(builder().constant(element.wrap(number), F32, shape), element)
    return builder().constant(number, element, shape)


def shape_of(value: Any) -> Shape:
    return value.shape if isinstance(value, tensor) else ()


def common_shape(*values: Any) -> Shape:
    result: Shape = ()
    for shape in map(shape_of, values):
        if shape and result and shape != result:
            rank = max(len(shape), len(result))
            pairs = list(zip(*((1,) * (rank - len(each)) + each for each in (result, shape)), strict=True))
            if any(left != right and 1 not in (left, right) for left, right in pairs):
                message = f"cannot broadcast a {sides(result)} tile with a {sides(shape)} tile"
                raise mistake(message, "Sides must be equal or 1. Add an axis with `x[:, None]` or `x[None, :]`.")
            shape = tuple(map(max, pairs))
        result = shape or result
    return result


def spread(value: Value, shape: Shape) -> Value:
    old = value.shape
    if old == shape:
        return value
    if len(old) > len(shape) or any(side not in (1, new) for side, new in zip(old[::-1], shape[::-1], strict=False)):
        wanted = f"a {sides(shape)} tile" if shape else "a scalar"
        raise mistake(f"cannot broadcast a {sides(old)} tile to {wanted}", "Only sides of 1 can grow.")
    return builder().broadcast(value, shape)


def convert(value: Any, element: Element, shape: Shape | None = None) -> Value:
    """A number or a tensor as IR of the given element type and shape."""
    old = element_of(value)
    emit = builder()
    if not isinstance(value, tensor):
        is_rounded_further = element.is_float and element.bits < 32
        return filled(value if is_rounded_further else number_type(value).wrap(value), element, shape or ())
    result = value.handle
    if isinstance(old, Scalar) and isinstance(element, Scalar):
        result = emit.cast(result, element)
    elif old.is_float or element.is_float or element.bits not in (1, 64):
        advice = "Pointers convert to 64-bit integers, and from integers."
        raise mistake(f"cannot convert {value.dtype} to {dtypes.dtype.of(element)}", advice)
    elif element == I1:
        result = emit.cast(emit.bitcast(result, I64), I1)
    else:
        result = emit.bitcast(result if old.bits == 64 else emit.cast(result, I64), element)
    return result if shape is None else spread(result, shape)


def cast(input: Any, dtype: dtypes.dtype, fp_downcast_rounding: str | None = None, bitcast: bool = False) -> tensor:
    """Converts to `dtype`, or with `bitcast` keeps the bits. A float narrows by "rtne" (the default) or "rtz"."""
    old = element_of(input)
    new = element_from(dtype)
    if bitcast and not isinstance(old, Pointer) and not isinstance(new, Pointer):
        if old.bits != new.bits:
            raise mistake(f"cannot bitcast {old.bits} bits to the {new.bits} of {dtype}", "The widths must match.")
        return tensor(builder().bitcast(to_tensor(input).handle, new))
    if fp_downcast_rounding is not None and old != new:
        if not (isinstance(new, Scalar) and old.is_float and new.is_float and new.bits < old.bits):
            raise mistake("fp_downcast_rounding applies only where a float narrows", "Leave it out here.")
        if choice("fp_downcast_rounding", fp_downcast_rounding, ("rtne", "rtz")) == "rtz":
            return tensor(builder().cast(to_tensor(input).handle, new, "zero"))
    return tensor(convert(input, new))


def truth(value: Any) -> tensor:
    return tensor(convert(value, I1))


# Operators


def common_type(left: Any, right: Any, dividing: bool = False) -> Scalar:
    """The type of arithmetic, in which a Python number gives way to a tensor."""
    if isinstance(left, tensor) and isinstance(right, NUMBERS):
        return promote_weakly(number_type(left), right, dividing)
    if isinstance(right, tensor) and isinstance(left, NUMBERS):
        return promote_weakly(number_type(right), left, dividing)
    return promote(number_type(left), number_type(right), dividing)


def operand(value: Any, element: Element, shape: Shape) -> Value:
    """Like `convert`, but a Python number keeps all the digits that the type can hold."""
    return filled(value, element, shape) if isinstance(value, NUMBERS) else convert(value, element, shape)


def operands(element: Element, *values: Any) -> list[Value]:
    shape = common_shape(*values)
    return [operand(value, element, shape) for value in values]


def is_pointer(value: Any) -> bool:
    return isinstance(value, tensor) and isinstance(value.element, Pointer)


def binary(name: str, left: Any, right: Any) -> tensor:
    if name in ("add", "sub") and is_pointer(left):
        return _offset(left, right, backwards=name == "sub")
    if name == "add" and is_pointer(right):
        return _offset(right, left, backwards=False)
    element = common_type(left, right, dividing=name in ("truediv", "div", "rem"))
    emit = builder()
    if name == "truediv":
        name = "div"
        element = element if element.is_float else F32
    elif element.is_float and name == "div":
        raise mistake(f"`//` takes integers, not {dtypes.dtype.of(element)}", "Use `tl.floor(x / y)`.")
    elif element.is_float and name not in ("add", "sub", "mul", "rem"):
        message = f"invalid operands of type {dtypes.dtype.of(element)}: bitwise operators take integers"
        raise mistake(message, "Put comparisons in parentheses, or get at the bits with `.to(..., bitcast=True)`.")
    first, second = operands(element, left, right)
    if name == "shr" and isinstance(left, tensor) and left.element.is_signed and not element.is_signed:
        signed = integer_type(element.bits, signed=True)
        return tensor(emit.cast(emit.binary(name, emit.cast(first, signed), emit.cast(second, signed)), element))
    return tensor(emit.binary(name, first, second))


def _offset(pointer: tensor, elements: Any, backwards: bool) -> tensor:
    element = element_of(elements)
    if not element.is_integer:
        advice = "Divide with `//`, not `/`." if element.is_float else "For a distance, convert both to tl.int64."
        raise mistake(f"a pointer moves by an integer, not by {elements}", advice)
    if element.bits == 1 or (backwards and element not in (I32, I64)):
        elements = tensor(convert(elements, I32 if element.bits < 32 else I64))  # so that it can be negated
    elements = -elements if backwards else elements
    shape = common_shape(pointer, elements)
    return tensor(builder().offset(spread(pointer.handle, shape), convert(elements, element_of(elements), shape)))


def compare(predicate: str, left: Any, right: Any) -> tensor:
    null = predicate in ("eq", "ne") and isinstance(right, int) and right == 0
    pointers = is_pointer(left) and (null or is_pointer(right))  # `offsets < length_pointer` would always be true
    element = U64 if pointers else promote(number_type(left), number_type(right))
    shape = common_shape(left, right)
    return tensor(builder().compare(predicate, convert(left, element, shape), convert(right, element, shape)))


def selection(source: tensor, index: Any) -> tuple[list[range], Shape]:
    """NumPy's basic indexing: the positions taken on each axis, and their shape once axes are added and dropped."""
    index = as_tuple(index)
    missing = len(source.shape) - sum(each is not None and each is not ... for each in index)
    gaps = [place for place, each in enumerate(index) if each is ...] or [len(index)]
    if len(gaps) > 1:
        raise mistake("an index can hold only one `...`")
    old = iter(source.shape)
    taken = []
    shape = []
    for each in (*index[: gaps[0]], *[slice(None)] * missing, *index[gaps[0] + 1 :]):
        parts = (each.start, each.stop, each.step) if isinstance(each, slice) else (each,)
        if any(type(part) is tensor for part in parts):
            raise mistake("a tile can only be indexed by constants", "Use `tl.gather`, or `tl.where` and `tl.sum`.")
        side = None if each is None else next(old, None)
        if side is None:
            # Triton lets `:` stand for no axis, so that `x[:, None]` also takes a scalar.
            if each not in (None, slice(None)):
                raise mistake(f"too many indices for {source}")
            if each is None:
                shape.append(1)
        elif isinstance(each, slice):
            if not (chosen := range(side)[each]):
                raise mistake(f"this slice of an axis of {side} is empty", "A tile has at least one element.")
            taken.append(chosen)
            shape.append(len(chosen))
        else:
            place = integer(each, "an index")
            if not -side <= place < side:
                raise mistake(f"index {place} is outside an axis of {side}")
            taken.append(range(place % side, place % side + 1))
    return taken, tuple(shape)
