"""Generates the Python function that launches one CUDA artifact.

A warm launch is one dictionary look-up, one `struct` call and two foreign calls. For a persistent kernel with two
pointers, a size and a tensor map over the first pointer, it begins

    def launch(x, y, z, stream, a0, a1, a2):
        key = (a0, a2, )                          # only what the guards and tensor maps read
        maps = cache.get(key)
        if maps is None:
            maps = prepare(key, (a0 & 15) == 0 and [(a0, [a2], [])])

and goes on to pack a *frame*: the driver's launch configuration, then the kernel's parameters. Each thread has its own
frame, with a fixed table of pointers into it. The driver copies the parameters during the call, also into a graph that
is being captured, so the next launch may overwrite them.
"""

import ctypes
import struct
import threading
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

from tegula.backends.artifact import Artifact, CudaLaunch, TensorMap
from tegula.driver.cuda import native_launcher, parameters
from tegula.driver.cuda.context import Context, describe_failure
from tegula.driver.device import Launch
from tegula.errors import DeviceError, LaunchError
from tegula.ir import recipes

CACHE_ENTRIES = 1024
MAX_BLOCKS = 2**31 - 1

# CUlaunchConfig: the grid's first side; its other sides, the block's sides and the shared bytes, which are constant;
# the stream; the address and the number of its attributes, which are constant too.
_CONFIG = "=I28sQ16s"
_FIXED = struct.Struct("=6I4x")
_Attribute = ctypes.c_uint64 * 9  # a CUlaunchAttribute: its number, then its value

_LOOK_UP = """\
    key = ({key})
    maps = cache.get(key)
    if maps is None:
        maps = prepare(key, {guards} and [{maps}])
    if maps is False:
        return False
"""
_LAUNCH = """\
    programs = x * y * z
    if programs > {limit}:
        refuse_grid(x, y, z)
    try:
        frame, config, pointers, current, current_address = local.frame
    except AttributeError:
        frame, config, pointers, current, current_address = new_frame()
    try:
        pack_into(frame, 0, {blocks}, fixed, stream, attributes, {packed}x, y, z)
    except PACKING_ERRORS:
        pack_into(frame, 0, {blocks}, fixed, stream, attributes, *coerce([{names}]), {maps}x, y, z)
    if get_current(current_address) or current.value != {context}:
        status = launch_in_context(config, pointers)
    else:
        status = launch_kernel(config, function, pointers, None)
    if status:
        fail(status)
    return True
"""


def _key_leaves(artifact: Artifact) -> list[tuple[str, int]]:
    """The arguments and sides that the guards and tensor maps read."""
    assert artifact.cuda is not None
    read = [guard.condition for guard in artifact.guards]
    read += [part for each in artifact.cuda.tensor_maps for part in each.recipes]
    return sorted(set().union(*map(recipes.inputs, read)))


def _most_programs(resources: CudaLaunch, resident: int) -> int:
    return resident if resources.cooperative else MAX_BLOCKS // resources.cluster


def launcher_source(artifact: Artifact, resident: int, context: int) -> str:
    """Nothing but numbers goes from the artifact into the source, since it may have come from a file."""
    resources = artifact.cuda
    assert resources is not None
    names = [f"a{index}" for index in range(len(artifact.arguments))]

    def spell(*parts: recipes.Recipe, between: str = ", ") -> str:
        return between.join(recipes.spell(part, names, "xyz") for part in parts)

    conditions = [guard.condition for guard in artifact.guards]
    source = f"def launch({', '.join(['x', 'y', 'z', 'stream', *names])}):\n"
    if conditions or resources.tensor_maps:
        source += _LOOK_UP.format(
            key="".join(f"{spell(leaf)}, " for leaf in _key_leaves(artifact)),
            guards=spell(*conditions, between=" and ") or "True",
            maps=", ".join(
                f"({spell(each.base)}, [{spell(*each.shape)}], [{spell(*each.strides)}], {spell(*each.window)})"
                for each in resources.tensor_maps
            ),
        )
    packed = "".join(
        f"narrow[{index}](a{index}), " if argument.type in parameters.NARROW_FLOATS else f"a{index}, "
        for index, argument in enumerate(artifact.arguments)
    )
    maps = "maps, " if resources.tensor_maps else ""
    programs = f"(programs if programs < {resident:d} else {resident:d})" if resources.persistent else "programs"
    return source + _LAUNCH.format(
        limit=_most_programs(resources, resident),
        blocks=f"{programs} * {resources.cluster:d}" if resources.cluster > 1 else programs,
        packed=packed + maps,
        names=", ".join(names),
        maps=maps,
        context=context,
    )


def _entry_point(context: Context, name: bytes, prototype: Callable[..., Any]) -> Any:
    """A driver function without declared argument types, whose conversion would cost more than the call."""
    address = context.call("cuGetProcAddress", name, 12000, 0)
    if not address:
        raise DeviceError(f"the NVIDIA driver is too old to have {name.decode()}. Install release 580 or later.")
    return prototype(ctypes.c_int)(int(address))


def _integers(*numbers: int) -> bytes:
    return struct.pack(f"={len(numbers)}i", *numbers)


class _Launcher:
    """The state behind a generated function, and the paths that a warm launch does not take."""

    def __init__(
        self, context: Context, artifact: Artifact, resources: CudaLaunch, function: int, resident: int
    ) -> None:
        self.context, self.artifact, self.resources = context, artifact, resources
        self.handle, self.function = function, ctypes.c_void_p.from_param(function)
        self.fixed = _FIXED.pack(1, 1, resources.threads, 1, 1, resources.shared_bytes)
        self.limit = _most_programs(resources, resident)
        turned_on = [_Attribute(attribute, 1) for attribute in parameters.launch_attributes(resources)]
        self._attribute_list = (_Attribute * len(turned_on))(*turned_on)
        first_attribute = ctypes.addressof(self._attribute_list) if turned_on else 0
        self.attributes = struct.pack("=QI4x", first_attribute, len(turned_on))
        self.cache: dict[tuple[int, ...], bytes | bool] = {}
        self.local = threading.local()
        # A launch blocks when the GPU's queue is full, so it releases the GIL. The other calls never block.
        self.launch_kernel = _entry_point(context, b"cuLaunchKernelEx", ctypes.CFUNCTYPE)
        self.get_current = _entry_point(context, b"cuCtxGetCurrent", ctypes.PYFUNCTYPE)
        self.encoders = [self._encoder(tensor_map) for tensor_map in resources.tensor_maps]
        # The driver copies each parameter to its aligned place, so the frame needs no padding.
        codes = [parameters.struct_code(argument.type) for argument in artifact.arguments]
        map_sizes = [parameters.TENSOR_MAP_BYTES] * len(resources.tensor_maps)
        self.layout = struct.Struct(_CONFIG + "".join(codes) + (f"{sum(map_sizes)}s" if map_sizes else "") + "iii")
        sizes = [struct.calcsize(f"={code}") for code in codes] + map_sizes
        self.offsets = list(accumulate([struct.calcsize(_CONFIG), *sizes, 4, 4]))

    def native(self, generated: Launch, resident: int) -> tuple[Any, ...]:
        artifact, resources, limit = self.artifact, self.resources, self.limit
        calls = (ctypes.cast(each, ctypes.c_void_p).value or 0 for each in (self.launch_kernel, self.get_current))
        driver = *calls, self.context.handle, self.handle, limit, resident if resources.persistent else limit
        config = struct.pack(_CONFIG, 0, self.fixed, 0, self.attributes)
        cache = self.cache if artifact.guards or resources.tensor_maps else None
        described = native_launcher.describe(artifact, driver, config, _key_leaves(artifact))
        return native_launcher.launch, generated, self.fail, cache, *described

    def new_frame(self) -> tuple[Any, ...]:
        frame = bytearray(self.layout.size)
        pinned = ctypes.c_char.from_buffer(frame)
        start = ctypes.addressof(pinned)
        pointers = (ctypes.c_void_p * len(self.offsets))(*(start + offset for offset in self.offsets))
        current = ctypes.c_void_p()
        self.local.frame = made = frame, ctypes.byref(pinned), ctypes.byref(pointers), current, ctypes.byref(current)
        return made

    def prepare(self, key: tuple[int, ...], maps: Any) -> bytes | bool:
        """Caches the encoded tensor maps, or False where `maps` is the value of a guard that failed."""
        entry: bytes | bool = isinstance(maps, list)
        if maps:
            with self.context.current():
                entry = b"".join([encode(*values) for encode, values in zip(self.encoders, maps, strict=True)])
        if len(self.cache) >= CACHE_ENTRIES:
            self.cache.clear()  # unlike evicting the oldest, this needs no lock and no bookkeeping on a hit
        self.cache[key] = entry
        return entry

    def _encoder(self, tensor_map: TensorMap) -> Callable[..., bytes]:
        name = b"cuTensorMapEncodeIm2col" if tensor_map.window else b"cuTensorMapEncodeTiled"
        encode_map = _entry_point(self.context, name, ctypes.PYFUNCTYPE)
        rank, (element, *modes) = len(tensor_map.shape), parameters.tensor_map_modes(tensor_map)
        tiled = _integers(*tensor_map.box), _integers(*[1] * rank)

        def sliding(window: Sequence[int]) -> tuple[Any, ...]:
            lower, upper, steps = (window[at : at + rank - 2] for at in range(0, len(window), rank - 2))
            return _integers(*lower), _integers(*upper), *tensor_map.box, _integers(1, *steps, 1)

        pack, size = struct.Struct(f"={rank}q").pack, parameters.TENSOR_MAP_BYTES
        # The driver asks for an address aligned to 64 bytes, which the CUtensorMap of cuda-bindings does not have.
        new_room = ctypes.c_char * (size + 64)

        def encode(base: int, shape: list[int], strides: list[int], *window: int) -> bytes:
            start = -ctypes.addressof(room := new_room()) % 64
            varying = ctypes.c_void_p(base), pack(*shape), pack(*strides, 0), *(sliding(window) if window else tiled)
            if status := encode_map(ctypes.byref(room, start), element, rank, *varying, 0, *modes):
                array = f"the array at {base:#x} with sides {shape[::-1]} and outer strides of {strides[::-1]} bytes"
                action = f"{self.artifact.symbol}: TMA cannot describe {array}. Encoding it"
                raise LaunchError(describe_failure(self.context.driver, action, status))
            return room.raw[start : start + size]

        return encode

    def coerce(self, values: Sequence[Any]) -> list[Any]:
        return [parameters.coerce(*pair) for pair in zip(self.artifact.arguments, values, strict=True)]

    def launch_in_context(self, config: Any, pointers: Any) -> int:
        with self.context.current():
            return self.launch_kernel(config, self.function, pointers, None)

    def refuse_grid(self, *grid: int) -> None:
        most = (
            "the GPU holds at once, as launch_cooperative_grid asks"
            if self.resources.cooperative
            else "one launch can hold"
        )
        raise LaunchError(
            f"the grid {grid} of {self.artifact.symbol} has more than {self.limit} programs, the most that {most}. "
            "Give each program more work."
        )

    def fail(self, status: int) -> None:
        raise LaunchError(describe_failure(self.context.driver, f"launching {self.artifact.symbol}", status))


def build_launcher(context: Context, artifact: Artifact, function: int, resident: int) -> Launch:
    """The launcher of a loaded function, of which the GPU holds `resident` programs at once.

    Its `native()`, if it has that, gives a native function that does the same more quickly, and then its state.
    """
    resources = artifact.cuda
    assert resources is not None
    state = _Launcher(context, artifact, resources, function, resident)
    shared = ["cache", "coerce", "fail", "function", "get_current", "launch_in_context", "launch_kernel", "local"]
    namespace = {
        **recipes.FUNCTIONS,
        **{
            name: getattr(state, name)
            for name in [*shared, "attributes", "fixed", "new_frame", "prepare", "refuse_grid"]
        },
        "PACKING_ERRORS": (struct.error, OverflowError, TypeError, ValueError),
        "narrow": [parameters.NARROW_FLOATS.get(argument.type) for argument in artifact.arguments],
        "pack_into": state.layout.pack_into,
    }
    exec(compile(launcher_source(artifact, resident, context.handle), "<CUDA launcher>", "exec"), namespace)
    launch = namespace["launch"]
    if not any(namespace["narrow"]):
        launch.native = partial(state.native, launch, resident)
    return launch
