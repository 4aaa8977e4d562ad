"""Launches a CPU kernel on the thread pool. One native function serves every kernel."""

import ctypes
import struct
from functools import cached_property, partial
from typing import Any

from tegula.backends.artifact import Artifact
from tegula.backends.cpu import abi
from tegula.backends.cpu.native import link
from tegula.driver.cpu.threads import THREADS
from tegula.driver.device import Launch, Launcher
from tegula.driver.native import Record, Word, builtin, new_reference, python, room, state_of
from tegula.driver.parameters import parameters_of, unbox, unbox_in_python
from tegula.errors import LaunchError

_BRIEF_WORK = 1 << 12  # about a microsecond
_HEADER_BYTES = 24
_Run = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


class _CpuKernel(Record):
    run: Word  # the pool's tegula_run
    function: Word
    scratch: Word
    work: Word
    parameters: Word
    brief_programs: Word  # up to so many take about as long as releasing the GIL would
    fail: Word


class CpuLauncher(Launcher):
    def __init__(self, artifact: Artifact) -> None:
        pool = THREADS.functions()
        function = link(artifact.code, [artifact.symbol], {"tegula_poll": pool["tegula_poll"]})[artifact.symbol]
        work = artifact.resources["work"]
        self.kernel = _CpuKernel(
            run=pool["tegula_run"],
            function=function,
            scratch=artifact.resources["scratch"],
            work=work,
            parameters=parameters_of(artifact),
            brief_programs=_BRIEF_WORK // max(work, 1) if artifact.resources.get("bounded") else 0,
            fail=partial(_fail, artifact.messages, artifact.resources["scratch"]),
        )

    @cached_property
    def native(self) -> Launch:
        return builtin(launch, self.kernel)

    def launch_in_python(self, *numbers: Any) -> bool:
        kernel = self.kernel
        unboxed = unbox_in_python(kernel.parameters, numbers)
        _write_header(unboxed)
        block = ctypes.addressof(unboxed) + 8
        try:
            _Run(kernel.run)(kernel.function, block, kernel.scratch, kernel.work)
        except SystemError as error:  # which is how Python reports what a signal's handler has raised inside ctypes
            raise error.__cause__ or error from None
        return not unboxed[2] >> 32 or kernel.fail(ctypes.string_at(block, _HEADER_BYTES))


def _write_header(unboxed: Word) -> None:
    """The header of `abi`'s block takes the place of the three words before the arguments."""
    unboxed[1] = unboxed[0] | unboxed[1] << 32
    unboxed[3] = 0


def launch(self: Word, numbers: Word, count: Word) -> Word:
    kernel: _CpuKernel = state_of(self)
    unboxed = room(count)
    if not unbox(kernel.parameters, numbers, count, unboxed):
        return 0
    plane = unboxed[0] * unboxed[1]  # tested first, since the product of all three may wrap
    is_brief = plane <= kernel.brief_programs and plane * unboxed[2] <= kernel.brief_programs
    _write_header(unboxed)
    block = unboxed + 8
    thread = 0 if is_brief else python.PyEval_SaveThread()
    kernel.run(kernel.function, block, kernel.scratch, kernel.work)
    if thread:
        python.PyEval_RestoreThread(thread)
    if not block[1] >> 32:  # the failure, beside the grid's last side
        return new_reference(id(True))
    if python.PyErr_Occurred():  # a signal's handler has raised
        return 0
    header = python.PyBytes_FromStringAndSize(block, _HEADER_BYTES)
    result = header and python.PyObject_CallOneArg(kernel.fail, header)
    python.Py_DecRef(header)
    return result


def _fail(messages: tuple[str, ...], scratch: int, header: bytes) -> bool:
    """Raises the failure, unless it is only that the general variant must run."""
    x, y, z, failure, program = struct.unpack("4iq", header)
    if failure == abi.GUARD_BROKEN:
        return False
    if failure == abi.NO_MEMORY:
        raise LaunchError(
            f"there is not enough memory for {scratch:,} bytes of tiles on each thread. Use smaller tiles."
        )
    if failure == abi.NOT_RESIDENT:
        raise LaunchError(
            f"the programs of the grid {(x, y, z)} must run at once, and there cannot be a thread for each. The limit "
            f"is {abi.MOST_RESIDENT}, or less where the system allows fewer threads. Use a smaller grid."
        )
    raise LaunchError(f"{messages[failure - 1]}\nIn program ({program % x}, {program // x % y}, {program // x // y}).")
