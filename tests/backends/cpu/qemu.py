"""An ARM64 processor for the tests, by way of Debian's qemu-user and gcc-aarch64-linux-gnu.

A kernel is compiled here, and linked with the thread pool into a program. Each launch runs that program, which maps
copies of the arrays' pages at the addresses that they have in this process.
"""

import ctypes
import mmap
import struct
import subprocess
import tempfile
from pathlib import Path

from tegula.backends.cpu import abi
from tegula.backends.cpu.machine import machine_for
from tegula.backends.cpu.native import object_code
from tegula.backends.cpu.pool import pool_text
from tegula.driver.cpu.device import CpuDevice
from tegula.driver.cpu.launcher import _fail
from tegula.ir.types import element_named
from tegula.runtime.interpreted import merged

_COMPILER = "aarch64-linux-gnu-gcc"
_ADDRESS_TAKEN = 75
_ATTEMPTS = 5  # qemu's own memory lies at random addresses, which may be an array's
_PAGE = mmap.PAGESIZE


def _whole_pages(size):
    return size + -size % _PAGE


def _block(artifact, grid, numbers):
    block = struct.pack("4iq", *grid, 0, 0)
    for argument, number in zip(artifact.arguments, numbers, strict=True):
        is_float = element_named(argument.type).is_float
        block += struct.pack("d", number) if is_float else struct.pack("Q", int(number) % 2**64)
    return block


class QemuCpu(CpuDevice):
    needs_arrays = True

    def __init__(self):
        super().__init__("cpu:neon")
        self.folder = tempfile.TemporaryDirectory()
        self.pool = Path(self.folder.name, "pool.o")
        self.runner = Path(self.folder.name, "runner.o")
        machine = machine_for(self.target)
        self.pool.write_bytes(object_code(pool_text(machine), machine))
        subprocess.run([_COMPILER, "-c", Path(__file__).with_name("runner.c"), "-o", self.runner], check=True)

    def load(self, artifact):
        folder = Path(tempfile.mkdtemp(dir=self.folder.name))
        (folder / "kernel.o").write_bytes(artifact.code)
        objects = [self.runner, self.pool, folder / "kernel.o", f"-Wl,--defsym=KERNEL={artifact.symbol}"]
        subprocess.run([_COMPILER, *objects, "-lm", "-o", folder / "program"], check=True)

        def launch(x, y, z, stream, *numbers, arrays):
            with tempfile.NamedTemporaryFile(dir=folder) as file:
                header = self._run(folder / "program", file, artifact, _block(artifact, (x, y, z), numbers), arrays)
            if not any(header[abi.FAILURE : abi.FAILED_PROGRAM]):
                return True
            return _fail(artifact.messages, artifact.resources["scratch"], header)

        return launch

    def _run(self, program, file, artifact, block, arrays):
        """The file holds the runner's `struct launch`, the block, and the pages. This gives the block's header."""
        arrays = [array for array in arrays if array.start < array.stop]
        spans = merged([(array.start - array.start % _PAGE, _whole_pages(array.stop)) for array in arrays])
        block_offset = 8 * (5 + 3 * len(spans))
        file.seek(_whole_pages(block_offset + len(block)))
        pages = []
        for start, stop in spans:
            pages.append((start, stop - start, file.tell()))
            file.write(_memory(start, stop))
        file.seek(0)
        resources = artifact.resources
        file.write(
            struct.pack("5q", resources["scratch"], resources["work"], self.processors, block_offset, len(pages))
        )
        file.write(b"".join(struct.pack("3q", *each) for each in pages) + block)
        file.flush()

        for _ in range(_ATTEMPTS):
            done = subprocess.run(["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", program, file.name])
            if done.returncode != _ADDRESS_TAKEN:
                break
        done.check_returncode()

        with open(file.name, "rb") as results:
            for array in arrays:
                if artifact.arguments[array.index].written:
                    start, _, offset = max(each for each in pages if each[0] <= array.start)
                    results.seek(offset + array.start - start)
                    results.readinto(_memory(array.start, array.stop))
            results.seek(block_offset)
            return results.read(abi.ARGUMENTS)


def _memory(start, stop):
    return (ctypes.c_char * (stop - start)).from_address(start)
