"""A stand-in for `cuda.bindings.driver`, with exactly the functions that Tegula calls.

Enums and handle types are the real ones. Device memory is host memory, and work runs at once. Where the real driver
would refuse a call (no context, a wrong type, too much shared memory, allocating during a capture), so does this one.
"""

import ctypes
import functools
import inspect
import itertools
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from cuda.bindings import driver as real

from tests.emulator.tensor_maps import ADDRESS_OFFSET, encode_im2col

Result = real.CUresult
Pointers = ctypes.POINTER(ctypes.c_void_p)
EARLY = real.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
COOPERATIVE = real.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE


class LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_int), ("padding", ctypes.c_int), ("value", ctypes.c_int), ("rest", ctypes.c_int * 15))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_size_t),
        ("attributes", ctypes.POINTER(LaunchAttribute)),
        ("attribute_count", ctypes.c_uint),
    )


@dataclass
class Function:
    """What a module holds. `run(blocks, threads, shared_bytes, parameters)` takes the bytes of each parameter."""

    name: str
    parameter_sizes: list[int]
    run: Callable
    cluster: int = 1
    context: int = 0
    attributes: dict = field(default_factory=dict)


@dataclass
class Graph:
    """A captured graph, or an executable one. They share the user objects, each of which is called when dropped."""

    work: list
    user_objects: list = field(default_factory=list)


class Refused(Exception):
    def __init__(self, status, detail=""):
        super().__init__(detail)
        self.status = getattr(Result, f"CUDA_ERROR_{status}")


def require(condition, status, detail=""):
    if not condition:
        raise Refused(status, detail)


def entry(results=0, *, context=True):
    """Makes a method answer as cuda-bindings does, with a status before its results, and checks its annotations."""

    def decorate(method):
        kinds = [parameter.annotation for parameter in inspect.signature(method).parameters.values()][1:]

        @functools.wraps(method)
        def call(self, *arguments):
            for argument, kind in zip(arguments, kinds, strict=True):
                if not isinstance(argument, kind):
                    raise TypeError(f"{method.__name__} takes {kind}, not {argument!r}")
            self.latest[method.__name__] = arguments
            try:
                require(self.thread.contexts or not context, "INVALID_CONTEXT")
                value = method(self, *arguments)
            except Refused as refusal:
                self.thread.detail = str(refusal)
                return (refusal.status, *[None] * results)
            return (Result.CUDA_SUCCESS, *(value if results > 1 else [value][:results]))

        return call

    return decorate


class ThreadState(threading.local):
    def __init__(self):
        self.contexts = []
        self.capture_mode = real.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
        self.detail = ""


class FakeDriver:
    def __init__(self, encode_tiled, processors, shared_bytes):
        self.encode_tiled, self.processors, self.shared_bytes = encode_tiled, processors, shared_bytes
        self.images = {}  # the Function in each image that may be loaded
        self.objects = {}  # live modules, functions, allocations, streams and events, by handle
        self.graphs = {}  # for each stream that is capturing, the work to replay
        self.captures = {}  # for each stream, the handle of the Graph that it last captured
        self.sizes = {}  # of the allocations, by address
        self.latest = {}  # the arguments of each function's latest call
        self.latest_stream, self.encodings, self.early_launches = None, 0, 0
        self.cooperative_launches = 0
        self.thread = ThreadState()
        self._handles = itertools.count(1 << 40, 16)  # too wide for a C int, as real handles are
        launch = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(LaunchConfig), ctypes.c_size_t, Pointers, Pointers)
        number, wide, narrow = ctypes.c_int, ctypes.POINTER(ctypes.c_uint64), ctypes.POINTER(ctypes.c_uint32)
        place = ctypes.c_size_t
        encode = ctypes.CFUNCTYPE(number, place, number, number, place, wide, wide, narrow, narrow, *[number] * 4)
        corners = [ctypes.POINTER(number)] * 2
        im2col = ctypes.CFUNCTYPE(
            number, place, number, number, place, wide, wide, *corners, number, number, narrow, *[number] * 4
        )
        self.entry_points = {  # the functions that are called through their addresses
            b"cuTensorMapEncodeTiled": encode(self._encode),
            b"cuTensorMapEncodeIm2col": im2col(self._encode_im2col),
            b"cuTensorMapReplaceAddress": ctypes.CFUNCTYPE(number, place, place)(self._replace_address),
            b"cuLaunchKernelEx": launch(self._launch),
            b"cuCtxGetCurrent": ctypes.CFUNCTYPE(ctypes.c_int, Pointers)(self._get_current),
        }

    def __getattr__(self, name):
        if isinstance(getattr(real, name), type):
            return getattr(real, name)
        raise AttributeError(f"the stand-in driver has no {name}")

    def _current(self):
        return self.thread.contexts[-1] if self.thread.contexts else 0

    def _create(self, kind, value):
        handle = next(self._handles)
        self.objects[handle] = value
        return kind(handle)

    def _find(self, handle):
        require(int(handle) in self.objects, "INVALID_HANDLE")
        return self.objects[int(handle)]

    def _destroy(self, handle):
        self._find(handle)
        del self.objects[int(handle)]

    def _submit(self, stream, work):
        require(not stream or self._find(stream) == self._current(), "INVALID_HANDLE")
        self.latest_stream = stream
        if stream in self.graphs:
            self.graphs[stream].append(work)
        else:
            work()

    def _outside_capture(self):
        relaxed = self.thread.capture_mode == real.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        require(relaxed or not self.graphs, "STREAM_CAPTURE_UNSUPPORTED")

    def _get_current(self, context):
        context[0] = self._current()
        return 0

    def _launch(self, config, handle, pointers, extra):
        # An exception cannot cross ctypes, so it travels as a status and the text of cuGetErrorString.
        try:
            config, function = config.contents, self._find(handle)
            (blocks, *other_blocks), (threads, *other_threads) = config.grid, config.block
            shared_bytes, attributes = config.shared_bytes, real.CUfunction_attribute
            limit = function.attributes.get(attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 48 << 10)
            require(self._current(), "INVALID_CONTEXT")
            require(self._current() == function.context, "INVALID_HANDLE")
            require(other_blocks == other_threads == [1, 1] and not extra, "INVALID_VALUE")
            given = [(each.id, each.value) for each in config.attributes[: config.attribute_count]]
            require(given in ([], [(EARLY, 1)], [(COOPERATIVE, 1)]), "INVALID_VALUE")
            if (COOPERATIVE, 1) in given:
                resident = self.processors * self._blocks_on_a_processor(threads, shared_bytes)
                require(blocks <= resident, "COOPERATIVE_LAUNCH_TOO_LARGE")
                self.cooperative_launches += 1
            self.early_launches += (EARLY, 1) in given
            require(0 < blocks < 2**31 and 0 < threads <= 1024 and shared_bytes <= limit, "INVALID_VALUE")
            require(blocks % function.cluster == 0, "INVALID_CLUSTER_SIZE")
            parameters = [ctypes.string_at(pointers[i], size) for i, size in enumerate(function.parameter_sizes)]
            self._submit(config.stream, lambda: function.run(blocks, threads, shared_bytes, parameters))
        except Refused as refusal:
            self.thread.detail = str(refusal)
            return int(refusal.status)
        except BaseException as error:
            self.thread.detail = f"{type(error).__name__}: {error}"
            return int(Result.CUDA_ERROR_LAUNCH_FAILED)
        return 0

    def _encode(self, encoded, element, rank, base, shape, strides, box, steps, interleave, swizzle, promotion, fill):
        if not self._current():
            return int(Result.CUDA_ERROR_INVALID_CONTEXT)
        try:
            if encoded % 64 or interleave or steps[:rank] != [1] * rank or not strides:
                raise ValueError("the map must be aligned to 64 bytes, and take every element with no interleaving")
            real.CUtensorMapL2promotion(promotion)
            name = real.CUtensorMapDataType(element).name.removeprefix("CU_TENSOR_MAP_DATA_TYPE_")
            width = real.CUtensorMapSwizzle(swizzle).name.removeprefix("CU_TENSOR_MAP_SWIZZLE_")
            modes = {"NONE": 0, "32B": 32, "64B": 64, "128B": 128}[width], bool(real.CUtensorMapFloatOOBfill(fill))
            contents = self.encode_tiled(name, base, shape[:rank], strides[: rank - 1], box[:rank], *modes)
        except Exception as error:
            self.thread.detail = str(error)
            return int(Result.CUDA_ERROR_INVALID_VALUE)
        ctypes.memmove(encoded, contents, 128)
        self.encodings += 1
        return 0

    def _replace_address(self, encoded, base):
        if not self._current():
            return int(Result.CUDA_ERROR_INVALID_CONTEXT)
        if encoded % 64 or not base or base % 16:
            return int(Result.CUDA_ERROR_INVALID_VALUE)
        ctypes.c_uint64.from_address(encoded + ADDRESS_OFFSET).value = base
        return 0

    def _encode_im2col(
        self, encoded, element, rank, base, shape, strides, lower, upper, channels, pixels, steps, *modes
    ):
        interleave, swizzle, _, fill = modes
        if not self._current():
            return int(Result.CUDA_ERROR_INVALID_CONTEXT)
        try:
            if encoded % 64 or interleave:
                raise ValueError("the map must be aligned to 64 bytes, with no interleaving")
            window = lower[: rank - 2], upper[: rank - 2], channels, pixels, steps[:rank]
            contents = encode_im2col(
                element, base, shape[:rank], strides[: rank - 1], *window, (0, 32, 64, 128)[swizzle], bool(fill)
            )
        except Exception as error:
            self.thread.detail = str(error)
            return int(Result.CUDA_ERROR_INVALID_VALUE)
        ctypes.memmove(encoded, contents, 128)
        self.encodings += 1
        return 0

    @entry(1, context=False)
    def cuGetErrorString(self, error: Result):
        return (self.thread.detail or "refused by the stand-in driver").encode()

    @entry(2, context=False)
    def cuGetProcAddress(self, symbol: bytes, cudaVersion: int, flags: int):
        found = real.CUdriverProcAddressQueryResult.CU_GET_PROC_ADDRESS_SUCCESS
        return ctypes.cast(self.entry_points[symbol], ctypes.c_void_p).value, found

    @entry(1, context=False)
    def cuDeviceGet(self, ordinal: int):
        return real.CUdevice(ordinal)

    @entry(1, context=False)
    def cuDeviceGetAttribute(self, attrib: real.CUdevice_attribute, dev: real.CUdevice):
        require(attrib == real.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, "INVALID_VALUE")
        return 1

    @entry(1, context=False)
    def cuDevicePrimaryCtxRetain(self, dev: real.CUdevice):
        return real.CUcontext((1 << 39) + int(dev))

    @entry(1, context=False)
    def cuCtxGetCurrent(self):
        return real.CUcontext(self._current())

    @entry(context=False)
    def cuCtxSetCurrent(self, ctx: real.CUcontext):
        self.thread.contexts[-1:] = [int(ctx)] if int(ctx) else []

    @entry(context=False)
    def cuCtxPushCurrent(self, ctx: real.CUcontext):
        self.thread.contexts.append(int(ctx))

    @entry(1)
    def cuCtxPopCurrent(self):
        return real.CUcontext(self.thread.contexts.pop())

    @entry(1, context=False)
    def cuThreadExchangeStreamCaptureMode(self, mode: real.CUstreamCaptureMode):
        previous, self.thread.capture_mode = self.thread.capture_mode, mode
        return previous

    @entry(1)
    def cuModuleLoadData(self, image: bytes):
        require(image in self.images, "INVALID_IMAGE")
        return self._create(real.CUmodule, self.images[image])

    @entry(1)
    def cuModuleGetFunction(self, hmod: real.CUmodule, name: bytes):
        function = self._find(hmod)
        require(function.name.encode() == name, "NOT_FOUND")
        function.context = self._current()
        return self._create(real.CUfunction, function)

    @entry()
    def cuFuncSetAttribute(self, hfunc: real.CUfunction, attrib: real.CUfunction_attribute, value: int):
        require(0 <= value <= self.shared_bytes, "INVALID_VALUE")
        self._find(hfunc).attributes[attrib] = value

    def _blocks_on_a_processor(self, threads, shared_bytes):
        """At most two, so that persistent loops turn even on small grids."""
        return min(2, self.shared_bytes // max(shared_bytes, 1)) if threads <= 1024 else 0

    @entry(1)
    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, func: real.CUfunction, blockSize: int, dynamicSMemSize: int):
        return self._blocks_on_a_processor(blockSize, dynamicSMemSize)

    @entry(1)
    def cuOccupancyMaxActiveClusters(self, func: real.CUfunction, config: real.CUlaunchConfig):
        cluster = self._find(func).cluster
        require(config.gridDimX and config.gridDimX % cluster == 0, "INVALID_CLUSTER_SIZE")
        blocks = self._blocks_on_a_processor(config.blockDimX, config.sharedMemBytes)
        return blocks * max(self.processors // cluster, 1)

    def _allocate(self, bytesize):
        require(bytesize, "INVALID_VALUE")
        require(bytesize < 1 << 33, "OUT_OF_MEMORY")
        memory = np.full(bytesize + 255, 0xFF, np.uint8)  # NaN in every float type
        address = -(-memory.ctypes.data // 256) * 256
        self.objects[address] = memory
        self.sizes[address] = bytesize
        return real.CUdeviceptr(address)

    @entry(1)
    def cuMemAlloc(self, bytesize: int):
        self._outside_capture()
        return self._allocate(bytesize)

    @entry(1)
    def cuMemAllocAsync(self, bytesize: int, hStream: int):
        self._outside_capture()
        require(hStream not in self.graphs, "NOT_SUPPORTED", "the stand-in has no allocation nodes")
        return self._allocate(bytesize)

    @entry()
    def cuMemFreeAsync(self, dptr: real.CUdeviceptr, hStream: int):
        self._outside_capture()
        require(hStream not in self.graphs, "INVALID_VALUE")
        self._destroy(dptr)

    @entry(2)
    def cuMemGetAddressRange(self, dptr: int):
        found = [start for start, size in self.sizes.items() if start in self.objects and start <= dptr < start + size]
        require(found, "NOT_FOUND")
        return real.CUdeviceptr(found[0]), self.sizes[found[0]]

    @entry()
    def cuMemFree(self, dptr: real.CUdeviceptr):
        self._outside_capture()
        self._destroy(dptr)

    @entry()
    def cuMemcpyAsync(self, dst: int, src: int, ByteCount: int, hStream: int):
        self._submit(hStream, lambda: ctypes.memmove(dst, src, ByteCount))

    @entry()
    def cuMemsetD8Async(self, dstDevice: int, uc: int, N: int, hStream: int):
        self._submit(hStream, lambda: ctypes.memset(dstDevice, uc, N))

    @entry()
    def cuMemsetD2D8Async(self, dstDevice: int, dstPitch: int, uc: int, Width: int, Height: int, hStream: int):
        require(Width <= dstPitch, "INVALID_VALUE")
        self._submit(hStream, lambda: [ctypes.memset(dstDevice + row * dstPitch, uc, Width) for row in range(Height)])

    @entry()
    def cuMemcpy2DAsync(self, pCopy: real.CUDA_MEMCPY2D, hStream: int):
        require(pCopy.WidthInBytes <= min(pCopy.srcPitch, pCopy.dstPitch), "INVALID_VALUE")

        def copy():
            for row in range(pCopy.Height):
                source = pCopy.srcHost + row * pCopy.srcPitch
                ctypes.memmove(int(pCopy.dstDevice) + row * pCopy.dstPitch, source, pCopy.WidthInBytes)

        self._submit(hStream, copy)

    @entry(1)
    def cuStreamCreate(self, Flags: int):
        return self._create(real.CUstream, self._current())

    @entry()
    def cuStreamDestroy(self, hStream: real.CUstream):
        self._destroy(hStream)

    @entry()
    def cuStreamSynchronize(self, hStream: int):
        require(hStream not in self.graphs, "STREAM_CAPTURE_UNSUPPORTED")
        self._submit(hStream, lambda: None)

    @entry(1)
    def cuStreamIsCapturing(self, hStream: int):
        return real.CUstreamCaptureStatus(int(hStream in self.graphs))

    def _graph_of(self, stream):
        """The handle of the capture's graph. A test may have begun the capture by putting a list in `graphs`."""
        graph = self.objects.get(int(self.captures.get(stream, 0)))
        if graph is None or graph.work is not self.graphs[stream]:
            self.captures[stream] = self._create(real.CUgraph, Graph(self.graphs[stream]))
        return self.captures[stream]

    @entry()
    def cuStreamBeginCapture(self, hStream: int, mode: real.CUstreamCaptureMode):
        require(hStream and hStream not in self.graphs, "STREAM_CAPTURE_UNSUPPORTED")
        self.graphs[hStream] = []

    @entry(6)
    def cuStreamGetCaptureInfo(self, hStream: int):
        graph = self._graph_of(hStream) if hStream in self.graphs else real.CUgraph(0)
        return real.CUstreamCaptureStatus(int(hStream in self.graphs)), real.cuuint64_t(int(graph)), graph, [], [], 0

    @entry(1)
    def cuStreamEndCapture(self, hStream: int):
        require(hStream in self.graphs, "ILLEGAL_STATE")
        graph = self._graph_of(hStream)
        del self.graphs[hStream]
        return graph

    @entry(1)
    def cuGraphInstantiate(self, hGraph: real.CUgraph, flags: int):
        graph = self._find(hGraph)
        return self._create(real.CUgraphExec, Graph(list(graph.work), list(graph.user_objects)))

    @entry()
    def cuGraphLaunch(self, hGraphExec: real.CUgraphExec, hStream: int):
        for work in self._find(hGraphExec).work:
            self._submit(hStream, work)

    @entry()
    def cuGraphDestroy(self, hGraph: real.CUgraph):
        self._destroy(hGraph)

    @entry()
    def cuGraphExecDestroy(self, hGraphExec: real.CUgraphExec):
        self._destroy(hGraphExec)

    @entry(1)
    def cuUserObjectCreate(self, ptr: int, destroy: int, initialRefcount: int, flags: int):
        require(initialRefcount == flags == 1, "INVALID_VALUE")
        destructor = functools.partial(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(destroy), ptr)
        user_object = threading.Event()  # any object that can be referred to weakly
        weakref.finalize(user_object, destructor)
        return self._create(real.CUuserObject, user_object)

    @entry()
    def cuGraphRetainUserObject(self, graph: real.CUgraph, object: real.CUuserObject, count: int, flags: int):
        require(count == flags == 1, "INVALID_VALUE", "the stand-in only moves the one reference")
        self._find(graph).user_objects.append(self._find(object))
        self._destroy(object)

    @entry()
    def cuStreamWaitEvent(self, hStream: int, hEvent: real.CUevent, Flags: int):
        self._find(hEvent)

    @entry(1)
    def cuEventCreate(self, Flags: int):
        return self._create(real.CUevent, [])

    @entry()
    def cuEventDestroy(self, hEvent: real.CUevent):
        self._destroy(hEvent)

    @entry()
    def cuEventRecord(self, hEvent: real.CUevent, hStream: int):
        times = self._find(hEvent)
        self._submit(hStream, lambda: times.append(time.perf_counter()))

    @entry()
    def cuEventQuery(self, hEvent: real.CUevent):
        self._find(hEvent)

    @entry()
    def cuEventSynchronize(self, hEvent: real.CUevent):
        self._find(hEvent)

    @entry(1)
    def cuEventElapsedTime(self, hStart: real.CUevent, hEnd: real.CUevent):
        start, end = self._find(hStart), self._find(hEnd)
        require(start and end, "INVALID_HANDLE")
        return (end[-1] - start[-1]) * 1e3
