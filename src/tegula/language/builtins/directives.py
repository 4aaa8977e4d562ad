"""What a kernel tells the compiler, and what helps to debug it: loop ranges, hints, assertions, prints and PTX."""

import builtins
from collections.abc import Iterator
from typing import Any

from tegula.errors import CompilationError
from tegula.ir.types import Type
from tegula.language.constants import as_tuple
from tegula.language.context import builder, compilation, mistake
from tegula.language.math import where
from tegula.language.tensors import (
    NUMBERS,
    common_shape,
    element_from,
    integer,
    spread,
    tensor,
    to_tensor,
    truth,
)

MOST_UNROLLED = 4096


class StaticAssertionError(CompilationError):
    """A `static_assert` failed. A tuner passes over the configuration."""


class static_range:
    """A loop that is unrolled, so that its counter is a constant."""

    def __init__(self, arg1: Any, arg2: Any = None, step: Any = None) -> None:
        self.start = 0 if arg2 is None else arg1
        self.end = arg1 if arg2 is None else arg2
        self.step = 1 if step is None else step
        if isinstance(self.step, NUMBERS) and self.step == 0:
            raise mistake("a range's step cannot be 0")

    def __iter__(self) -> Iterator[int]:
        bounds = (integer(each, "the bound of an unrolled loop") for each in (self.start, self.end, self.step))
        if (counters := builtins.range(*bounds))[MOST_UNROLLED:]:
            message = f"cannot unroll {counters}: the limit is {MOST_UNROLLED} iterations"
            raise mistake(message, "Write a `for` loop over `range`, which is not unrolled.")
        return iter(counters)

    def __reversed__(self) -> Iterator[int]:
        return reversed(list(self))


class range(static_range):
    """A run-time loop. `num_stages` pipelines its loads, and Triton's other hints are left to the compiler.

    With `split_ctas`, the `num_ctas` blocks of a program share the trips of a loop that only sums products.
    """

    def __init__(
        self,
        arg1: Any,
        arg2: Any = None,
        step: Any = None,
        num_stages: int | None = None,
        loop_unroll_factor: int | None = None,
        disallow_acc_multi_buffer: bool = False,
        flatten: bool = False,
        warp_specialize: bool = False,
        disable_licm: bool = False,
        *,
        split_ctas: bool = False,
    ) -> None:
        super().__init__(arg1, arg2, step)
        self.split_ctas = bool(integer(split_ctas, "split_ctas"))
        self.num_stages = None if num_stages is None else integer(num_stages, "num_stages")
        if not 0 <= (self.num_stages or 0) <= 64:
            raise mistake(f"num_stages must be from 0 to 64, not {num_stages}")


def condition(arg1: Any, disable_licm: bool = False) -> Any:
    """Gives a `while` loop's test back. The hint is left to the compiler."""
    return arg1


def _hint(kind: str, input: Any, values: Any) -> Any:
    if isinstance(input, NUMBERS):
        return input
    input = to_tensor(input)
    values = tuple(integer(each, f"the value of {kind}") for each in as_tuple(values))
    if len(values) != max(len(input.shape), 1) or min(values) < 1:
        raise mistake(f"{kind} needs a positive value for each axis of {input}, not {list(values)}")
    return tensor(builder().value("hint", [input.handle], input.handle.type, kind=kind, values=values))


def multiple_of(input: Any, values: Any) -> Any:
    """Gives `input` back, with the promise that each run of it starts at a multiple of `values`, by axis."""
    return _hint("multiple_of", input, values)


def max_contiguous(input: Any, values: Any) -> Any:
    """Gives `input` back, with the promise that it counts up by 1 in runs of `values` elements, by axis."""
    return _hint("max_contiguous", input, values)


def max_constancy(input: Any, values: Any) -> Any:
    """Gives `input` back, with the promise that it is constant in runs of `values` elements, by axis."""
    return _hint("max_constancy", input, values)


def assume(cond: Any) -> None:
    """Promises that the condition holds."""
    builder().emit("assume", [truth(cond).handle])


def debug_barrier() -> None:
    """Puts all of the program's earlier accesses before all of its later ones."""
    builder().emit("barrier")


def static_assert(cond: Any, msg: str = "") -> None:
    """Stops the compilation with `msg` unless the constant is true."""
    if not cond:
        raise StaticAssertionError(builder().location.report("static assertion failed" + (f": {msg}" if msg else "")))


def static_print(*values: Any, sep: str = " ", end: str = "\n", file: Any = None, flush: bool = False) -> None:
    """Prints constants, and the types of tiles, while the kernel compiles."""
    texts = (f"{each.dtype}{list(each.shape)}" if isinstance(each, tensor) else each for each in values)
    print(*texts, sep=sep, end=end, file=file, flush=flush)


def device_assert(cond: Any, msg: str = "", mask: Any = None) -> None:
    """Under `debug=True`, fails the launch with `msg` unless `cond` is true wherever `mask` is."""
    if compilation().options.debug:
        holds = truth(cond) if mask is None else where(mask, truth(cond), True)
        builder().emit("assert", [holds.handle], message=str(msg))


def expect_zero(x: Any, mask: Any) -> Any:
    """Gives `x` back. Under `debug=True`, asserts that it is zero wherever `mask` is true."""
    if compilation().options.debug:
        device_assert(to_tensor(x) == 0, "expect_zero is given a value that is not zero", mask)
    return x


def inline_asm_elementwise(asm: str, constraints: str, args: Any, dtype: Any, is_pure: bool, pack: int) -> Any:
    """Applies PTX to `pack` elements of `args` at a time. `$0` and so on name the results' registers, then theirs.

    `dtype` is the result's type, or a tuple of them. `is_pure` promises that the code has no other effect.
    """
    if not (isinstance(asm, str) and isinstance(constraints, str) and isinstance(args, tuple)):
        raise mistake("inline assembly takes its text and constraints as strings, and its arguments as a list")
    elements = [element_from(each) for each in as_tuple(dtype)]
    if (pack := integer(pack, "pack")) < 1 or not elements:
        raise mistake("inline assembly needs a positive `pack` and at least one result type")
    shape = common_shape(*args)
    operands = [spread(to_tensor(each).handle, shape) for each in args]
    types = [Type(x, shape) for x in elements]
    op = builder().emit("inline_asm", operands, types, text=asm, constraints=constraints, pack=pack, pure=bool(is_pure))
    return tuple(map(tensor, op.results)) if isinstance(dtype, tuple) else tensor(op.result)
