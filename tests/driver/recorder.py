"""A GPU whose kernels do nothing but record how they were launched."""

import ctypes
from typing import NamedTuple

from tegula.backends.artifact import Argument, Artifact, CudaLaunch
from tegula.driver.cuda.context import Context
from tegula.driver.cuda.device import CudaDevice
from tegula.driver.cuda.discovery import Properties
from tests.emulator.driver import FakeDriver, Function

SIZES = {"i1": 1, "i8": 1, "u8": 1, "f8e4": 1, "i16": 2, "f16": 2, "bf16": 2, "i32": 4, "u32": 4, "f32": 4}


class Launched(NamedTuple):
    blocks: int
    threads: int
    shared_bytes: int
    parameters: list[bytes]


def artifact(*types, target="sm_90a", guards=(), threads=128, shared_bytes=0, **resources):
    arguments = tuple(Argument(f"argument{index}", kind) for index, kind in enumerate(types))
    launch = CudaLaunch(threads, shared_bytes, **resources)
    return Artifact(target, "kernel", b"cubin", arguments, {"ptx": "ptx"}, guards=guards, cuda=launch)


class Recorder(CudaDevice):
    def __init__(self, capability=(9, 0), index=0, driver=None):
        super().__init__(index, Properties("Recorder", *capability, 4, 227 << 10, 1 << 20))
        self.driver = driver or FakeDriver(self._encode, self.processors, self.shared_bytes)
        self.context = Context(self.driver, index)
        self.launches, self.maps = [], []

    def _encode(self, element, address, shape, *rest):
        if address % 16 or max(shape) > 2**32:
            raise ValueError("the address is not aligned, or a side is too long")
        self.maps.append((element, address, shape, *rest))
        return bytes(ctypes.c_uint64(address)) * 16

    def load(self, artifact):
        if artifact.cuda:
            sizes = [SIZES.get(argument.type, 8) for argument in artifact.arguments]
            sizes += [128] * len(artifact.cuda.tensor_maps) + [4, 4, 4]
            function = Function("kernel", sizes, lambda *how: self.launches.append(Launched(*how)))
            function.cluster = artifact.cuda.cluster
            self.driver.images.update({b"cubin": function, b"ptx\0": function})
        return super().load(artifact)
