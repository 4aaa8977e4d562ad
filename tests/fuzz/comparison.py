"""Runs a generated kernel on a back end and on the interpreter, which sees the IR before it is optimised."""

import ast
import hashlib
import linecache
from dataclasses import replace

import ml_dtypes
import numpy as np

from tegula.backends import interpreter
from tegula.ir.parser import parse
from tegula.ir.printer import to_text
from tegula.ir.verifier import verify
from tegula.passes.pipeline import PASSES
from tegula.runtime.devices import host_arrays_on
from tests.backends import Backend
from tests.fuzz.generator import INPUT_BOUND, INPUT_SIZE, LIMITS

_DTYPES = [np.dtype(getattr(ml_dtypes, name, name)) for name in LIMITS]
_RNG = np.random.default_rng(0)
_INPUTS = [_RNG.integers(-INPUT_BOUND, INPUT_BOUND + 1, INPUT_SIZE, np.int8).astype(dtype) for dtype in _DTYPES]


def kernel_of(case):
    file = f"<fuzz {hashlib.sha256(case.source.encode()).hexdigest()[:12]}>"
    linecache.cache[file] = (len(case.source), None, case.source.splitlines(keepends=True), file)
    names = {"__name__": __name__}
    exec(compile(case.source, file, "exec"), names)
    return names["kernel"]


def _outputs(case):
    return [np.ones(case.output_size, dtype) for dtype in (*_DTYPES, np.int32)]


def _launch(case, backend):
    outputs = _outputs(case)
    with host_arrays_on(Backend(backend).device):
        return outputs, kernel_of(case)[(case.programs,)](*_INPUTS, *outputs, *case.numbers, **case.options)


def _interpret(case, kernel):
    arrays = _INPUTS + (outputs := _outputs(case))
    extents = [interpreter.Extent(f"array {i}", x.ctypes.data, x.ctypes.data + x.nbytes) for i, x in enumerate(arrays)]
    interpreter.run(kernel, (case.programs, 1, 1), [*(each.start for each in extents), *case.numbers], extents)
    return outputs


def _compare(actual, expected, culprit):
    for name, got, wanted in zip([*(f"out_{each}" for each in LIMITS), "scratch"], actual, expected, strict=True):
        if len(wrong := np.flatnonzero(got != wanted)):
            first = wrong[0]
            raise AssertionError(
                f"{culprit}: {name}[{first}] is {got[first]}, not {wanted[first]} ({len(wrong)} differ)"
            )


def check(case, backend):
    """With the interpreter as the back end, this checks that the IR is valid and means the same after each pass."""
    expected, compiled = _launch(case, "interpreter")
    if backend != "interpreter":
        _compare(_launch(case, backend)[0], expected, backend)
        return
    kernel = parse(to_text(compiled.program.kernel))
    for number, rewrite in enumerate(PASSES):
        rewrite(kernel)
        verify(kernel)
        _compare(_interpret(case, kernel), expected, f"pass {number}, {rewrite.__name__}")


def failure(case, backend):
    try:
        check(case, backend)
    except Exception as error:
        return error
    return None


def shrink(case, backend):
    """Deletes statements for as long as the kernel stays valid and fails in the same way."""
    kind = type(failure(case, backend))
    line = case.source.count("\n")
    while line:
        statements = [node for node in ast.walk(ast.parse(case.source).body[-1]) if isinstance(node, ast.stmt)][1:]
        for node in [each for each in statements if each.lineno == line and not isinstance(each, ast.AugAssign)]:
            lines = case.source.splitlines(keepends=True)
            smaller = replace(case, source="".join(lines[: line - 1] + lines[node.end_lineno :]))
            if _is_valid(smaller) and type(failure(smaller, backend)) is kind:
                case = smaller
        line -= 1
    return case


def _is_valid(case):
    try:
        _launch(case, "interpreter")
    except Exception:
        return False
    return True
