"""From a launch's Python values to what the compiler may assume about them, and the numbers that the code takes."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import numpy as np

from tegula import language
from tegula.errors import CompilationError, LaunchError, ShapeError
from tegula.frontend.signature import Constant, Descriptor, Dynamic, Specialised, Tuple
from tegula.ir.nodes import Facts
from tegula.ir.options import Options
from tegula.ir.types import F32, I1, I32, I64, U64, Element, Pointer, Scalar
from tegula.language.context import Settings
from tegula.language.source import SourceFunction
from tegula.runtime.arrays import ArrayView, adapter_for, view_at, view_of
from tegula.runtime.descriptors import TensorDescriptor

WIDE = 1 << 31  # the number of elements from which offsets need 64 bits
OPTIONS = frozenset(option.name for option in fields(Options)) - {"general"}
_TRUTHS = ("launch_pdl", "launch_cooperative_grid", "enable_fp_fusion", "debug")  # Triton takes 0 and 1 for these
# Triton's other launch keywords. None of them can change what a kernel computes here.
_IGNORED = frozenset(
    """allowed_dot_input_precisions arch backend_name cluster_dims enable_reflect_ftz extern_libs instrumentation_mode
    deprecated_fp8_dot_operand_dtypes supported_fp8_dtypes kpack matrix_instr_nonkdim max_num_imprecise_acc_default
    num_buffers_warp_spec num_consumer_groups num_threads ptx_options ptx_version reg_dec_producer reg_inc_consumer
    clc fpsan_homomorphic_casts min_shared_mem sched4reg stream warp_size waves_per_eu""".split()  # noqa: SIM905
)
_SETTINGS = frozenset({"default_dot_input_precision", "sanitize_overflow"})


class UnknownKeyword(LaunchError, KeyError):
    """Also a KeyError, as in Triton."""

    __str__ = LaunchError.__str__


class _Missing:
    def __repr__(self) -> str:
        return "<missing>"


MISSING: Any = _Missing()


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
    return value is None or isinstance(value, SourceFunction | language.constexpr)


def integer_type(number: int) -> Scalar | None:
    if -WIDE <= number < WIDE:
        return I32
    return I64 if -(1 << 63) <= number < 1 << 63 else U64 if 0 <= number < 1 << 64 else None


@dataclass
class Arguments:
    """A launch's arguments, flattened as `frontend.signature` says. Each array is in an alias group of its own.

    An array is a pointer into its whole storage, as in C. The ops pass an `ArrayView`, whose span they keep within.
    """

    signature: dict[str, Specialised] = field(default_factory=dict)
    numbers: list[Any] = field(default_factory=list)
    arrays: list[ArrayArgument] = field(default_factory=list)

    @staticmethod
    def of(parameters: Sequence[KernelParameter], values: Sequence[Any]) -> "Arguments":
        arguments = Arguments()
        for parameter, value in zip(parameters, values, strict=True):
            arguments.signature[parameter.name] = arguments._add(parameter, parameter.name, value)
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
        return [] if self.arrays else [each for each in self.numbers if type(each) is int and each >= 1 << 32]

    @property
    def wide(self) -> bool:
        """Whether an array's storage has so many elements that offsets into it need 64 bits."""
        return any(array.storage[1] - array.storage[0] >= WIDE * array.view.element.size for array in self.arrays)

    def _add(self, parameter: KernelParameter, name: str, value: Any) -> Specialised:
        if parameter.is_constexpr or is_constant(value):
            return self._constant(name, value)
        if isinstance(value, ArrayView):
            return self._array(parameter, name, value)
        if isinstance(value, tuple):
            items = tuple(self._add(parameter, f"{name}[{index}]", item) for index, item in enumerate(value))
            return Tuple(items, getattr(value, "_fields", ()))
        if isinstance(value, TensorDescriptor):
            return self._descriptor(parameter, name, value)
        if isinstance(value, int | float | np.integer | np.floating | np.bool_):
            return self._number(parameter, name, value, parameter.element)
        if adapter_for(type(value)) is None:
            advice = "Pass an array, or a tuple." if isinstance(value, list) else "Annotate it as tl.constexpr."
            raise LaunchError(
                f"argument {name!r} is a {type(value).__name__}, which a kernel cannot take at run time. {advice}"
            )
        if isinstance(parameter.element, Scalar):
            raise LaunchError(f"argument {name!r} is an array, but its parameter takes one {parameter.element}")
        return self._array(parameter, name, value)

    def _constant(self, name: str, value: Any) -> Constant:
        while isinstance(value, language.constexpr):
            value = value.value
        if adapter_for(type(value)):
            raise LaunchError(f"argument {name!r} is an array, but its parameter is a constexpr. Pass a number.")
        return Constant(value.item() if isinstance(value, np.number | np.bool_) else value)

    def _array(self, parameter: KernelParameter, name: str, value: Any) -> Dynamic:
        view = value if isinstance(value, ArrayView) else view_of(value, name)
        storage = view.span if view is value else view.adapter.storage(view)
        hinted = not (parameter.do_not_specialize or parameter.do_not_specialize_on_alignment)
        facts = Facts(16 if hinted and view.address % 16 == 0 else 1, group=len(self.arrays))
        self.arrays.append(ArrayArgument(len(self.numbers), name, view, *view.span, storage, value))
        self.numbers.append(view.address)
        return Dynamic(Pointer(view.element), facts)

    def _number(self, parameter: KernelParameter, name: str, value: Any, element: Element | None) -> Dynamic:
        integral = isinstance(value, int | np.integer | np.bool_)
        if element is None:
            element = I1 if isinstance(value, bool | np.bool_) else integer_type(int(value)) if integral else F32
        if element is None:
            raise LaunchError(f"argument {name!r} does not fit in 64 bits")
        if isinstance(element, Pointer):
            raise LaunchError(f"argument {name!r} is the number {value}, but its parameter takes an array")
        if element.is_float or element is I1:
            self.numbers.append(float(value) if element.is_float else bool(value))
            return Dynamic(element, Facts())
        low, high = element.limits
        if not integral or not low <= int(value) <= high:
            raise LaunchError(f"argument {name!r} is {value}, which its type {element} cannot hold")
        self.numbers.append(number := int(value))
        if parameter.do_not_specialize:
            return Dynamic(element, Facts())
        divisor = 16 if number % 16 == 0 and not parameter.do_not_specialize_on_alignment else 1
        return Dynamic(element, Facts(divisor, 1 if number == 1 else None))

    def _descriptor(self, parameter: KernelParameter, name: str, value: TensorDescriptor) -> Descriptor:
        try:
            shape, strides, block = value.checked()
        except ShapeError as error:
            raise LaunchError(f"argument {name!r}: {error}") from None
        base = self._array(parameter, name, value.base)
        if value.padding == "nan" and not self.arrays[-1].view.element.is_float:
            raise LaunchError(f"argument {name!r} holds integers, which cannot be padded with NaN")
        sides = tuple(self._number(parameter, f"{name}.shape", side, None) for side in shape)
        steps = tuple(self._number(parameter, f"{name}.strides", stride, I64) for stride in strides)
        return Descriptor(base, sides, steps, block, value.padding)

    def overlaps(self) -> list[tuple[int, int]]:
        """The pairs of places in `arrays` whose storages share bytes."""
        pairs = itertools.combinations(enumerate(array.storage for array in self.arrays), 2)
        return [(i, j) for (i, (start, stop)), (j, (first, end)) in pairs if start < end and first < stop]

    def clashes(self, written: frozenset[int]) -> list[tuple[int, int]]:
        """The overlaps in which at least one array is written."""
        return [pair for pair in self.overlaps() if any(self.arrays[place].index in written for place in pair)]


def alias_groups(count: int, clashes: Iterable[tuple[int, int]]) -> tuple[int, ...]:
    """A group for each array, shared along every chain of clashes and named for its first member."""
    groups = list(range(count))
    for pair in clashes:
        kept, dropped = sorted(groups[place] for place in pair)
        groups = [kept if group == dropped else group for group in groups]
    return tuple(groups)


def options_of(kernel: str, keywords: Mapping[str, Any], **defaults: Any) -> Options:
    """The options among a launch's keywords. None stands for the default."""
    if keywords.get("ir_override") is not None:
        raise LaunchError(
            f"{kernel}: ir_override names Triton's IR or PTX to run in place of the kernel, which Tegula cannot do. "
            "Leave it out, or give Tegula's own IR to tegula.compile."
        )
    if unknown := keywords.keys() - OPTIONS - _SETTINGS - _IGNORED - {"ir_override"}:
        raise UnknownKeyword(f"{kernel} has no parameter {min(unknown)!r}, and that is not a launch option either")
    given = {name: value for name, value in keywords.items() if name in OPTIONS and value is not None}
    given = {name: value.item() if isinstance(value, np.generic) else value for name, value in given.items()}
    given |= {name: bool(given[name]) for name in _TRUTHS if name in given}
    try:
        return Options(**defaults | given)
    except CompilationError as error:
        raise CompilationError(f"{kernel}: {error}") from None


def settings_of(keywords: Mapping[str, Any], options: Options, *, debug_is_implied: bool, is_strict: bool) -> Settings:
    """The interpreter implies `debug`, and has a finer test of overflow. Wide offsets are meant to outgrow int32."""
    wanted = keywords.get("sanitize_overflow")
    wanted = not debug_is_implied if wanted is None else wanted
    checks_overflow = wanted and options.debug and not options.wide_offsets
    precision = keywords.get("default_dot_input_precision") or Settings.dot_precision
    return Settings(bool(checks_overflow), precision, is_strict)
