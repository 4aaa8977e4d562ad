"""An NVIDIA GPU as a `Device`: modules, memory, streams and events."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any

from tegula.backends.artifact import Artifact, CudaLaunch
from tegula.driver.cuda import discovery
from tegula.driver.cuda.context import Context, start_driver
from tegula.driver.cuda.description import function_attributes
from tegula.driver.cuda.launcher import CudaLauncher
from tegula.driver.device import Device, Launch
from tegula.errors import DeviceError, OutOfResources


class _Owner:
    """Calls `release(*arguments)` when it is dropped. At exit the driver releases everything itself."""

    def __init__(self, release: Callable[..., None], *arguments: Any) -> None:
        weakref.finalize(self, release, *arguments).atexit = False


class Event:
    """A point in a stream, stamped with the GPU's clock when the stream reaches it."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._event = context.run("cuEventCreate", 0)
        self._owner = _Owner(context.release, "cuEventDestroy", self._event)

    def record(self, stream: int) -> None:
        self._context.run("cuEventRecord", self._event, stream)

    def delay(self, stream: int) -> None:
        """Makes the stream's later work wait for this event. The host does not wait."""
        self._context.run("cuStreamWaitEvent", stream, self._event, 0)

    def has_passed(self) -> bool:
        """Whether the stream has reached this event. The host does not wait."""
        with self._context.current():
            (status,) = self._context.driver.cuEventQuery(self._event)
        return not status

    def elapsed_ms(self, end: "Event") -> float:
        """Waits for `end`, and gives the time from this event to it."""
        self._context.run("cuEventSynchronize", end._event)
        return self._context.run("cuEventElapsedTime", self._event, end._event)


class CudaDevice(Device):
    """The driver is started on first use: reading the attributes leaves the process free to fork."""

    def __init__(self, index: int, properties: discovery.Properties) -> None:
        self.index = index
        self.name = properties.name
        self.capability = (properties.major, properties.minor)
        self.target = "sm_90a" if self.capability == (9, 0) else f"sm_{properties.major}{properties.minor}"
        self.processors = properties.processors
        self.shared_bytes = properties.shared_bytes  # the most that one block may use
        self.l2_bytes = properties.l2_bytes
        self._lent_streams: set[int] = set()
        self._spare_streams: list[Any] = []

    def __repr__(self) -> str:
        return f"<GPU {self.index}: {self.name}, {self.target}>"

    @cached_property
    def context(self) -> Context:
        return Context(start_driver(), self.index)

    def load(self, artifact: Artifact) -> Launch:
        image = self._image(artifact)
        resources = artifact.cuda
        assert resources is not None
        if resources.shared_bytes > self.shared_bytes:
            raise OutOfResources(
                f"{artifact.symbol} needs {resources.shared_bytes} bytes of shared memory, and the {self.name} has "
                f"{self.shared_bytes}. Use smaller tiles or fewer stages."
            )
        context = self.context
        with context.beside_capture():
            # Modules are never unloaded: a captured graph may run the function after its launcher has gone.
            module = context.call("cuModuleLoadData", image)
            function = context.call("cuModuleGetFunction", module, artifact.symbol.encode())
            for number, value in function_attributes(resources).items():
                context.call("cuFuncSetAttribute", function, context.driver.CUfunction_attribute(number), value)
            resident = self._resident_programs(function, resources)
        if resident == 0:
            raise OutOfResources(
                f"one program of {artifact.symbol} ({resources.cluster} x {resources.threads} threads, each with "
                f"{resources.registers} registers) does not fit the {self.name}. Lower num_warps or num_ctas."
            )
        return CudaLauncher(context, artifact, resources, int(function), resident)

    def _image(self, artifact: Artifact) -> bytes:
        """The cubin if this GPU can run it, or else PTX for the driver to compile."""
        if self.capability < (8, 0):
            raise DeviceError(f"the {self.name} is {self.target}, and Tegula needs sm_80 or later.")
        number = artifact.target.removeprefix("sm_")
        if artifact.cuda is not None:
            if artifact.target == self.target:
                return artifact.code
            # A suffix, as in sm_90a, marks instructions that later GPUs lack.
            if number.isdecimal() and (built := divmod(int(number), 10)) <= self.capability:
                if built[0] == self.capability[0]:
                    return artifact.code
                if "ptx" in artifact.asm:
                    return artifact.asm["ptx"].encode() + b"\0"
        raise DeviceError(
            f"{artifact.symbol} was compiled for {artifact.target}, which the {self.name} cannot run. "
            f"Compile it for {self.target}."
        )

    def _resident_programs(self, function: Any, resources: CudaLaunch) -> int:
        """How many programs the GPU holds at once."""
        context = self.context
        if resources.cluster == 1:
            query = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
            return self.processors * context.call(query, function, resources.threads, resources.shared_bytes)
        # A cluster cannot span groups of multiprocessors, so dividing the count of blocks would give too many.
        config = context.driver.CUlaunchConfig()
        config.gridDimX = resources.cluster * self.processors
        config.gridDimY = 1
        config.gridDimZ = 1
        config.blockDimX = resources.threads
        config.blockDimY = 1
        config.blockDimZ = 1
        config.sharedMemBytes = resources.shared_bytes
        return context.call("cuOccupancyMaxActiveClusters", function, config)

    def allocate(self, size: int) -> tuple[int, Any]:
        with self.context.beside_capture():
            pointer = self.context.call("cuMemAlloc", max(size, 1))
        return int(pointer), _Owner(self.context.release, "cuMemFree", pointer)

    @contextmanager
    def scratch(self, size: int, stream: int) -> Iterator[int]:
        """The address of memory for what the block puts in a stream that is not being captured. Nothing waits."""
        with self.context.beside_capture():
            pointer = self.context.call("cuMemAllocAsync", max(size, 1), stream)
        try:
            yield int(pointer)
        finally:
            with self.context.beside_capture():
                self.context.call("cuMemFreeAsync", pointer, stream)

    @cached_property
    def has_scratch(self) -> bool:
        """Whether the driver allocates in a stream's order, which it does not on some virtual GPUs."""
        context = self.context
        pools = context.driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED
        return bool(context.call("cuDeviceGetAttribute", pools, context.call("cuDeviceGet", self.index)))

    def allocation_at(self, address: int) -> tuple[int, int] | None:
        """The start and the end of the driver's allocation that holds the address, if one does."""
        with self.context.beside_capture():
            status, start, size = self.context.driver.cuMemGetAddressRange(address)
        return None if status else (int(start), int(start) + size)

    def copy_async(self, destination: int, source: int, size: int, stream: int) -> None:
        if size:
            self.context.run("cuMemcpyAsync", destination, source, size, stream)

    def fill(self, address: int, byte: int, size: int, stream: int) -> None:
        """Sets `size` bytes, in the stream's order. The host does not wait."""
        if size:
            self.context.run("cuMemsetD8Async", address, byte, size, stream)

    def zero_rows(self, address: int, pitch: int, width: int, count: int, stream: int) -> None:
        """Zeroes `count` rows of `width` bytes that start `pitch` bytes apart. The host does not wait."""
        self.context.run("cuMemsetD2D8Async", address, pitch, 0, width, count, stream)

    def upload_rows(self, address: int, source: int, pitch: int, width: int, count: int, stream: int) -> None:
        """Copies such rows from the host, where they lie as far apart. The host must wait for the stream."""
        driver = self.context.driver
        rows = driver.CUDA_MEMCPY2D()
        rows.srcMemoryType = driver.CUmemorytype.CU_MEMORYTYPE_HOST
        rows.srcHost = source
        rows.srcPitch = pitch
        rows.dstMemoryType = driver.CUmemorytype.CU_MEMORYTYPE_DEVICE
        rows.dstDevice = address
        rows.dstPitch = pitch
        rows.WidthInBytes = width
        rows.Height = count
        self.context.run("cuMemcpy2DAsync", rows, stream)

    def synchronize(self, stream: int) -> None:
        self.context.run("cuStreamSynchronize", stream)

    def create_stream(self) -> tuple[int, Any]:
        """A stream's handle, and an object that gives it up when dropped. It is ordered with the default stream."""
        try:
            stream = self._spare_streams.pop()
        except IndexError:
            stream = self.context.run("cuStreamCreate", 0)
        return int(stream), _Owner(self._retire_stream, stream)

    def lend_stream(self, stream: int) -> None:
        """Has the stream reused and never destroyed, since a library's allocator may use its handle at any time."""
        self._lent_streams.add(stream)

    def _retire_stream(self, stream: Any) -> None:
        if int(stream) in self._lent_streams:
            self._spare_streams.append(stream)
        else:
            self.context.release("cuStreamDestroy", stream)

    def order(self, earlier: int, later: int) -> None:
        """Makes the work that is put in one stream from now on wait for what is in another. The host does not wait."""
        event = self.event()
        event.record(earlier)
        event.delay(later)

    def is_capturing(self, stream: int) -> bool:
        return bool(stream) and bool(self.context.run("cuStreamIsCapturing", stream))

    def beside_capture(self) -> AbstractContextManager[None]:
        return self.context.beside_capture()

    def capture(self, stream: int) -> tuple[int, Any] | None:
        """If the stream is being captured, a number that no other capture has, and the graph."""
        if not self.is_capturing(stream):
            return None
        with self.context.current():
            status, state, number, graph, *_ = self.context.driver.cuStreamGetCaptureInfo(stream)
        # A capture that an error has spoilt will give no graph.
        active = self.context.driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE
        return (int(number), graph) if not status and state == active else None

    def event(self) -> Event:
        return Event(self.context)


_devices: dict[int, CudaDevice] = {}


def _discover(*, start: bool) -> None:
    for index, properties in enumerate(discovery.gpus(start=start)):
        _devices.setdefault(index, CudaDevice(index, properties))


def cuda_devices() -> list[CudaDevice]:
    if not _devices:
        _discover(start=False)
    return list(_devices.values())


def devices_in_use() -> list[CudaDevice]:
    """The GPUs on which this process has made a context. Asking starts nothing."""
    return [device for device in _devices.values() if "context" in vars(device)]


def cuda_device(index: int = 0) -> CudaDevice:
    """The one object for the GPU of that number."""
    if index not in _devices:
        start_driver()
        _discover(start=True)
        if index not in _devices:
            raise DeviceError(f"there is no GPU {index!r}: the driver shows {len(_devices)}, numbered from 0.")
    return _devices[index]
