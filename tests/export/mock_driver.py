"""The stand-in driver behind the C interface of libcuda, so that an exported library runs on the emulator."""

import ctypes
import inspect
import subprocess
from ctypes import c_int, c_uint64
from pathlib import Path

from cuda.bindings import driver as real

from tests.emulator.driver import Refused, require

SOURCE = Path(__file__).parents[1] / "driver" / "libcuda.c"
_kept = []  # what C has the address of. Libraries are never unloaded, so these must last.


def _store(kind, address, value):
    kind.from_address(address).value = int(value)


class MockDriver:
    """Each function takes its C arguments as integers. `path` is the library to load in place of the driver's."""

    def __init__(self, device, folder):
        self.device, self.fake, self.path = device, device.driver, folder / "libmock.so"
        self.pools = set()
        subprocess.run(["cc", "-shared", "-fPIC", SOURCE, "-o", self.path], check=True)
        resolve = self._pointer(ctypes.CFUNCTYPE(c_uint64, ctypes.c_char_p)(self._resolve))
        c_uint64.in_dll(ctypes.CDLL(str(self.path)), "resolve").value = resolve

    def _pointer(self, callback):
        _kept.append(callback)
        return ctypes.cast(callback, ctypes.c_void_p).value

    def _resolve(self, symbol):
        if symbol in self.fake.entry_points:
            return self.fake.cuGetProcAddress(symbol, 12000, 0)[1]
        function = getattr(self, symbol.decode())
        parameters = inspect.signature(function).parameters.values()
        kinds = [c_uint64 if each.annotation is each.empty else each.annotation for each in parameters]

        def call(*arguments):
            try:
                function(*arguments)
            except Refused as refusal:
                return int(refusal.status)
            return 0

        return self._pointer(ctypes.CFUNCTYPE(c_int, *kinds)(call))

    def _call(self, name, *arguments):
        status, *results = getattr(self.fake, name)(*arguments)
        require(not status, status.name.removeprefix("CUDA_ERROR_"))
        return results[0] if results else None

    def cuInit(self, flags: c_int):
        require(flags == 0, "INVALID_VALUE")

    def cuGetErrorString(self, error: c_int, text):
        _store(c_uint64, text, self._pointer(ctypes.create_string_buffer(self.fake.thread.detail.encode())))

    def cuDeviceGet(self, device, ordinal: c_int):
        require(ordinal == 0, "INVALID_DEVICE")
        _store(c_int, device, 0)

    def cuDeviceGetAttribute(self, value, attribute: c_int, device: c_int):
        require(attribute == real.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, "INVALID_VALUE")
        _store(c_int, value, self.device.processors)

    def cuDevicePrimaryCtxRetain(self, context, device: c_int):
        _store(c_uint64, context, self.device.context.handle)

    def cuCtxSetCurrent(self, context):
        self._call("cuCtxSetCurrent", real.CUcontext(context))

    def cuCtxGetId(self, context, identity):
        _store(c_uint64, identity, context or self._call("cuCtxGetCurrent"))

    def cuCtxGetDevice(self, device):
        _store(c_int, device, 0)

    def cuThreadExchangeStreamCaptureMode(self, mode):
        wanted = real.CUstreamCaptureMode(c_int.from_address(mode).value)
        _store(c_int, mode, self._call("cuThreadExchangeStreamCaptureMode", wanted))

    def cuModuleLoadData(self, module, image):
        # The image's length is not given, so it is read only as far as it goes on matching.
        for known in self.fake.images:
            starts = range(0, len(known), 16)
            if all(ctypes.string_at(image + at, len(known[at : at + 16])) == known[at : at + 16] for at in starts):
                return _store(c_uint64, module, self._call("cuModuleLoadData", known))
        raise Refused("NO_BINARY_FOR_GPU")

    def cuModuleGetFunction(self, function, module, name: ctypes.c_char_p):
        _store(c_uint64, function, self._call("cuModuleGetFunction", real.CUmodule(module), name))

    def cuFuncSetAttribute(self, function, attribute: c_int, value: c_int):
        self._call("cuFuncSetAttribute", real.CUfunction(function), real.CUfunction_attribute(attribute), value)

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, count, function, threads: c_int, shared_bytes):
        arguments = real.CUfunction(function), threads, shared_bytes
        _store(c_int, count, self._call("cuOccupancyMaxActiveBlocksPerMultiprocessor", *arguments))

    def cuOccupancyMaxActiveClusters(self, count, function, config):
        arguments = real.CUfunction(function), real.CUlaunchConfig(config)
        _store(c_int, count, self._call("cuOccupancyMaxActiveClusters", *arguments))

    def cuMemAlloc(self, address, size):
        _store(c_uint64, address, self._call("cuMemAlloc", size))

    def cuMemFree(self, address):
        self._call("cuMemFree", real.CUdeviceptr(address))

    def cuMemPoolCreate(self, pool, properties):
        expected = real.CUmemPoolProps()
        expected.allocType = real.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        expected.location.type = real.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        require(ctypes.string_at(properties, 88) == ctypes.string_at(expected.getPtr(), 88), "INVALID_VALUE")
        self.pools.add(handle := 77 + len(self.pools))
        _store(c_uint64, pool, handle)

    def cuMemPoolSetAttribute(self, pool, attribute: c_int, value):
        require(pool in self.pools, "INVALID_VALUE")

    def cuMemAllocFromPoolAsync(self, address, size, pool, stream):
        require(pool in self.pools, "INVALID_VALUE")
        self.cuMemAlloc(address, size)

    def cuMemFreeAsync(self, address, stream):
        self.cuMemFree(address)

    def cuMemcpyAsync(self, destination, source, size, stream):
        self._call("cuMemcpyAsync", destination, source, size, stream)

    def cuMemsetD8Async(self, address, byte: ctypes.c_ubyte, size, stream):
        self._call("cuMemsetD8Async", address, byte, size, stream)

    def cuStreamCreate(self, stream, flags: c_int):
        _store(c_uint64, stream, self._call("cuStreamCreate", flags))

    def cuStreamSynchronize(self, stream):
        self._call("cuStreamSynchronize", stream)

    def cuStreamDestroy(self, stream):
        self._call("cuStreamDestroy", real.CUstream(stream))
