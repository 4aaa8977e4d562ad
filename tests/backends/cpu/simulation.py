"""Runs code for extensions that this processor lacks, by giving their intrinsics a meaning in NumPy.

The meanings follow Intel's manual, with its conditions for a fault. LLVM splits wide vectors for this processor itself.
"""

import ctypes
import dataclasses
import re
import struct
import threading

import ml_dtypes
import numpy as np

from tegula.backends.cpu.machine import MACHINES, host_machine, machine_for, runs_here
from tegula.backends.cpu.native import object_code
from tegula.driver.cpu.device import CpuDevice, cpu_device

FAULTS = []  # an exception cannot pass through native code


def _memory(address, size):
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


def _floats(data):
    """Subnormal numbers count as zero."""
    values = data.view(ml_dtypes.bfloat16).astype(np.float32)
    return np.where(abs(values) < 2.0**-126, np.float32(0), values)


class Tiles:
    def __init__(self):
        self.configured = {}  # by thread. On one that Python did not start, a `threading.local` lasts for one call

    @property
    def registers(self):
        return self.configured[threading.get_ident()]

    def ldtilecfg(self, address):
        data = _memory(address, 64).tobytes()
        palette, start, reserved, *sides = struct.unpack("<BB14s16H16B", data)
        shapes = list(zip(sides[16:], sides[:16], strict=True))
        assert (palette, start, reserved) == (1, 0, bytes(14)) and shapes[8:] == [(0, 0)] * 8
        assert all(0 < rows <= 16 and 0 < width <= 64 and width % 4 == 0 for rows, width in shapes[:8])
        self.configured[threading.get_ident()] = [np.zeros(shape, np.uint8) for shape in shapes[:8]]

    def tilerelease(self):
        del self.configured[threading.get_ident()]

    def tilezero(self, tile):
        self.registers[tile][:] = 0

    def tileloadd64(self, tile, address, stride):
        for number, row in enumerate(self.registers[tile]):
            row[:] = _memory(address + number * stride, len(row))

    tileloaddt164 = tileloadd64

    def tilestored64(self, tile, address, stride):
        for number, row in enumerate(self.registers[tile]):
            _memory(address + number * stride, len(row))[:] = row

    def _multiply(self, tiles, widen, total):
        assert len(set(tiles)) == 3
        c, a, b = (self.registers[tile] for tile in tiles)
        assert (len(c), c.shape[1], a.shape[1]) == (len(a), b.shape[1], 4 * len(b))
        left = widen(a).reshape(len(a), len(b), -1)
        right = widen(b).reshape(len(b), c.shape[1] // 4, -1)
        c.view(total)[:] += np.einsum("mkd,knd->mn", left, right)

    def tdpbf16ps(self, *tiles):
        self._multiply(tiles, _floats, np.float32)

    def tdpbssd(self, *tiles):
        self._multiply(tiles, lambda data: data.view(np.int8).astype(np.int32), np.int32)


def vpdpbusd(total, unsigned, signed):
    total.view(np.int32)[:] += (unsigned.astype(np.int32) * signed.view(np.int8)).reshape(-1, 4).sum(1, np.int32)


def dpbf16ps(total, left, right):
    total.view(np.float32)[:] += (_floats(left) * _floats(right)).reshape(-1, 2).sum(1)


def pmaddw(total, left, right):
    products = left.view(np.int16).astype(np.int32) * right.view(np.int16)
    total.view(np.int32)[:] = products.reshape(-1, 2).sum(1, np.int32)


_TILES = Tiles()
_C_TYPES = {"i8": ctypes.c_uint8, "i64": ctypes.c_int64, "ptr": ctypes.c_void_p}
_callbacks = []  # code is never unloaded, so these must last


def _callee(function, kinds):
    def guarded(*arguments):
        try:
            function(*arguments)
        except Exception as fault:
            FAULTS.append(fault)

    _callbacks.append(ctypes.CFUNCTYPE(None, *(_C_TYPES[kind] for kind in kinds))(guarded))
    return f"inttoptr (i64 {ctypes.cast(_callbacks[-1], ctypes.c_void_p).value} to ptr)"


def _definition(declaration):
    """Tile instructions call back as they are. Vectors pass through memory, where the first becomes the result."""
    result, name, listed = declaration.groups()
    kinds = listed.split(", ") if listed else []
    parameters = ", ".join(f"{kind} %p{number}" for number, kind in enumerate(kinds))
    if result == "void":
        passed = parameters.replace("i8 ", "i8 zeroext ")
        body = [f"call void {_callee(getattr(_TILES, name), kinds)}({passed})", "ret void"]
    elif "scalef" in name:
        lanes = re.search(r"\d+", result)[0]
        whole = f"<{lanes} x i32>"
        suffix = f"v{lanes}f{512 // int(lanes)}.v{lanes}i32"
        body = [f"%n = fptosi {result} %p1 to {whole}", f"%frozen = freeze {whole} %n"]
        body += [
            f"%scaled = call {result} @llvm.ldexp.{suffix}({result} %p0, {whole} %frozen)",
            f"ret {result} %scaled",
        ]
    else:
        meaning = globals()[name.split(".")[1]]
        size = 4 * int(re.search(r"\d+", result)[0])
        callee = _callee(lambda address: meaning(*_memory(address, 3 * size).reshape(3, size)), ["ptr"])
        body = [f"%vectors = alloca [3 x {result}]"]
        for number, kind in enumerate(kinds):
            body += [f"%at{number} = getelementptr {result}, ptr %vectors, i64 {number + 3 - len(kinds)}"]
            body += [f"store {kind} %p{number}, ptr %at{number}"]
        body += [f"call void {callee}(ptr %vectors)", f"%sum = load {result}, ptr %vectors", f"ret {result} %sum"]
    return "\n".join([f"define internal {result} @llvm.x86.{name}({parameters}) #0 {{", *body, "}"])


class SimulatedCpu(CpuDevice):
    def load(self, artifact):
        text = re.sub(r"declare (.+) @llvm\.x86\.([\w.]+)\((.*)\)", _definition, artifact.asm["llvm"])
        code = object_code(text.replace("@llvm.x86.", "@simulated."), host_machine())
        resources = {**artifact.resources, "machine": MACHINES.index(host_machine())}
        launch = super().load(dataclasses.replace(artifact, code=code, resources=resources))

        def checked(*arguments):
            launched = launch(*arguments)
            if FAULTS:
                first = FAULTS[0]
                FAULTS.clear()
                raise first
            return launched

        return checked


def device_for(target):
    """This processor, if it can run the target's code."""
    return cpu_device(target) if runs_here(machine_for(target)) else SimulatedCpu(target)
