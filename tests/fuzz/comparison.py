"""Runs a generated kernel on a back end, and compares that with the interpreter on IR that no pass has touched."""

import hashlib
import linecache
import traceback
from typing import Any, NamedTuple

import numpy as np

from tegula.backends import interpreter
from tegula.ir.nodes import Kernel
from tegula.ir.parser import parse
from tegula.ir.printer import to_text
from tegula.ir.verifier import verify
from tegula.passes.pipeline import PASSES
from tegula.runtime.devices import host_arrays_on
from tests.backends import Backend
from tests.fuzz.case import Case, is_written

Arrays = dict[str, np.ndarray]


class Failure(NamedTuple):
    kind: str  # "wrong", "invalid", "crash", "hang", or the name of an exception
    message: str


class Mismatch(AssertionError):
    pass


class Invalid(Exception):
    """The front end or the interpreter refuses the kernel, which is the generator's fault or theirs."""


def kernel_of(case: Case) -> Any:
    file = f"<fuzz {hashlib.sha256(case.source.encode()).hexdigest()[:12]}>"
    linecache.cache[file] = (len(case.source), None, case.source.splitlines(keepends=True), file)
    names = {"__name__": __name__}
    exec(compile(case.source, file, "exec"), names)
    return names["kernel"]


def _translate(case: Case, function: Any) -> Kernel:
    with host_arrays_on(Backend("interpreter").device):
        compiled = function.warmup(**case.fresh_arrays(), **case.numbers, **case.options, grid=(case.programs,))
    return compiled.program.kernel


def _interpret(case: Case, kernel: Kernel) -> Arrays:
    arrays = case.fresh_arrays()
    extents = [interpreter.Extent(name, x.ctypes.data, x.ctypes.data + x.nbytes) for name, x in arrays.items()]
    numbers = [*(each.start for each in extents), *case.numbers.values()]
    interpreter.run(kernel, (case.programs, 1, 1), numbers, extents)
    return arrays


def _compare(actual: Arrays, expected: Arrays, culprit: str) -> None:
    for name in filter(is_written, expected):
        wrong = np.flatnonzero(actual[name] != expected[name])
        if len(wrong):
            first = wrong[0]
            difference = f"{name}[{first}] is {actual[name][first]}, not {expected[name][first]}"
            raise Mismatch(f"{culprit}: {difference} ({len(wrong)} differ)")


def _check_passes(case: Case, kernel: Kernel, expected: Arrays) -> None:
    kernel = parse(to_text(kernel))
    for number, rewrite in enumerate(PASSES):
        rewrite(kernel)
        verify(kernel)
        _compare(_interpret(case, kernel), expected, f"pass {number}, {rewrite.__name__}")


def check(case: Case, backend: str) -> None:
    """With the interpreter as the back end, this checks that the IR is valid and means the same after each pass."""
    try:
        function = kernel_of(case)
        kernel = _translate(case, function)
        expected = _interpret(case, kernel)
    except Exception as error:
        raise Invalid(f"{type(error).__name__}: {error}") from error
    if backend == "interpreter":
        return _check_passes(case, kernel, expected)
    actual = case.fresh_arrays()
    with host_arrays_on(Backend(backend).device):
        function[(case.programs,)](**actual, **case.numbers, **case.options)
    _compare(actual, expected, backend)


def failure(case: Case, backend: str) -> Failure | None:
    try:
        check(case, backend)
    except Mismatch as error:
        return Failure("wrong", str(error))
    except Invalid as error:
        return Failure("invalid", str(error))
    except Exception as error:
        return Failure(type(error).__name__, f"{error}\n{''.join(traceback.format_tb(error.__traceback__, -3))}")
    return None
