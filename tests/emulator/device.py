"""Tegula's own CUDA device over the stand-in driver, with the emulator for a GPU. Host arrays are its memory too."""

import re
from functools import cache

from cuda.bindings import driver as real

from tegula.driver.cuda.context import Context
from tegula.driver.cuda.device import CudaDevice
from tegula.driver.cuda.discovery import Properties
from tegula.ir.types import element_named
from tests.emulator import build, encode_tiled
from tests.emulator.driver import FakeDriver, Function

# Few multiprocessors, so that persistent loops turn.
GPUS = {
    "sm_90a": Properties("Emulated Hopper", 9, 0, 4, 227 << 10, 50 << 20),
    "sm_89": Properties("Emulated Ada", 8, 9, 4, 99 << 10, 72 << 20),
    "sm_80": Properties("Emulated Ampere", 8, 0, 4, 163 << 10, 40 << 20),
}


def _encode(element, address, shape, strides, box, swizzle, fill_nan):
    number = int(getattr(real.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"))
    return encode_tiled(number, address, shape, strides, box, [1] * len(shape), swizzle, fill_nan)


class EmulatedDevice(CudaDevice):
    """A finding of the emulator is raised as a LaunchError. `seed` chooses the order of asynchronous work."""

    needs_arrays = True  # so that every access is checked against the arguments' bounds

    def __init__(self, target):
        super().__init__(0, GPUS[target])
        self.driver = FakeDriver(_encode, self.processors, self.shared_bytes)
        self.context = Context(self.driver, 0)
        self.seed = 0

    def provide(self, artifact):
        """Builds the artifact's CUDA source, and lets the driver load that in place of its code."""
        module, resources = build(artifact.asm["cuda"], artifact.symbol), artifact.cuda
        sizes = [element_named(argument.type).size for argument in artifact.arguments]
        sizes += [128] * len(resources.tensor_maps) + [4, 4, 4]
        assert [size for _, size in module.parameters] == sizes, "the source's parameters are not the artifact's"
        assert module.cluster == (resources.cluster, 1, 1), "the source's cluster is not the artifact's"
        # A pointer that is made from an integer may lead anywhere.
        bounded = not re.search(r"\bbitcast\b.*\*|\*.*\bbitcast\b", artifact.asm.get("ir", ""))

        def run(blocks, threads, shared_bytes, parameters):
            packed = bytearray(module.parameter_bytes)
            for (offset, size), parameter in zip(module.parameters, parameters, strict=True):
                packed[offset : offset + size] = parameter
            ranges = self._ranges() if bounded else None
            module.launch((blocks,), threads, shared_bytes, bytes(packed), self.seed, ranges=ranges)

        function = Function(artifact.symbol, sizes, run, resources.cluster)
        self.driver.images[self._image(artifact)] = function

    def _ranges(self):
        arrays = getattr(self.driver.thread, "arrays", None)
        return None if arrays is None else [(array.start, array.stop - array.start) for array in arrays]

    def load(self, artifact):
        self.provide(artifact)
        generated = super().load(artifact)

        def launch(*numbers, arrays=None):
            self.driver.thread.arrays = arrays
            try:
                return generated(*numbers)
            finally:
                self.driver.thread.arrays = None

        return launch


@cache
def emulated_device(target="sm_90a"):
    return EmulatedDevice(target)
