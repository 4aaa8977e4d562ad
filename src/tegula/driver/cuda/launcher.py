"""Launches a loaded CUDA function.

One native function serves every kernel. It unboxes the numbers, looks up the tensor maps, and calls the driver. Python
is asked only when the guards and tensor maps meet new values, when another context is current, and on a failure.
An array that has only moved is no new value: the driver puts its address into a copy of its map.
"""

import ctypes
import math
import struct
from collections.abc import Callable
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from tegula.backends.artifact import Artifact, CudaLaunch, TensorMap
from tegula.driver.cuda.context import Context, describe_failure
from tegula.driver.cuda.description import TENSOR_MAP_BYTES, Integers, encoding, launch_attributes
from tegula.driver.device import Launch, Launcher
from tegula.driver.native import Record, Word, builtin, int32, new_reference, python, room, state_of, words
from tegula.driver.parameters import FIRST_ARGUMENT, STREAM, parameters_of, unbox, unbox_in_python
from tegula.errors import LaunchError
from tegula.ir import recipes

CACHE_ENTRIES = 1024
MAX_BLOCKS = 2**31 - 1
_MAP_WORDS = TENSOR_MAP_BYTES // 8
_MAP_ALIGNMENT = 64  # bytes
_LaunchKernel = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4)


class _Config(Record):
    """A CUlaunchConfig. Each of the first four words holds two 32-bit fields."""

    grid_x_y: Word
    grid_z_block_x: Word
    block_y_z: Word
    shared_bytes: Word
    stream: Word
    attributes: Word
    attribute_count: Word


class _CudaKernel(Record):
    function: Word
    context: Word
    launch_kernel: Word  # cuLaunchKernelEx
    get_context: Word  # cuCtxGetCurrent
    replace_address: Word  # cuTensorMapReplaceAddress
    parameters: Word
    argument_count: Word
    threads: Word
    shared_bytes: Word
    cluster: Word
    attributes: Word
    attribute_count: Word
    most_programs: Word  # a larger grid is refused
    most_launched: Word  # a persistent kernel loops over the rest
    map_count: Word
    maps: Word  # a dictionary from the keyed numbers to the encoded tensor maps, or to False where a guard fails
    bases: Word  # for each map, the index of the number that is its address, or 0 if the address is computed
    keyed: Word  # the indices of the numbers that guards and tensor maps read
    key_masks: Word  # and the bits that they read of each
    key_length: Word
    # Methods of `CudaLauncher`
    prepare: Word
    in_context: Word
    refuse_grid: Word
    fail: Word


def launch(self: Word, numbers: Word, count: Word) -> Word:
    kernel: _CudaKernel = state_of(self)
    unboxed = room(count)
    if not unbox(kernel.parameters, numbers, count, unboxed):
        return 0
    current = room(1)
    if int32(kernel.get_context(current)) or current[0] != kernel.context:
        return python.PyObject_Vectorcall(kernel.in_context, numbers, count, 0)
    maps = _tensor_maps(kernel, numbers, count, unboxed)
    if not maps or maps == id(False):
        return maps
    plane = unboxed[0] * unboxed[1]  # tested first, since the product of all three may wrap
    if plane > kernel.most_programs or plane * unboxed[2] > kernel.most_programs:
        python.Py_DecRef(maps)
        return python.PyObject_Vectorcall(kernel.refuse_grid, numbers, 3, 0)
    status = _submit(kernel, unboxed, python.PyBytes_AsString(maps))
    python.Py_DecRef(maps)
    if not status:
        return new_reference(id(True))
    number = python.PyLong_FromLongLong(status)
    raised = number and python.PyObject_CallOneArg(kernel.fail, number)
    python.Py_DecRef(number)
    return raised


def _tensor_maps(kernel: _CudaKernel, numbers: Word, count: Word, unboxed: Word) -> Word:
    """A new reference to the entry of `kernel.maps`, which another thread may empty at any time."""
    keyed = room(kernel.key_length)
    for index in range(kernel.key_length):
        keyed[index] = unboxed[kernel.keyed[index]] & kernel.key_masks[index]
    key = python.PyBytes_FromStringAndSize(keyed, 8 * kernel.key_length)
    maps = key and new_reference(python.PyDict_GetItemWithError(kernel.maps, key))
    if key and not maps:
        maps = python.PyObject_Vectorcall(kernel.prepare, numbers, count, 0)
        if maps and int32(python.PyDict_SetItem(kernel.maps, key, maps)):
            python.PyErr_Clear()  # the launch can do without the cache
    python.Py_DecRef(key)
    return maps


def _move_maps(kernel: _CudaKernel, unboxed: Word, cached: Word, maps: Word) -> Word:
    """Copies the cached maps, with this launch's addresses. It gives the driver's status."""
    for word in range(kernel.map_count * _MAP_WORDS):
        maps[word] = cached[word]
    status = 0
    for index in range(kernel.map_count):
        if kernel.bases[index] and not status:
            status = int32(kernel.replace_address(maps + TENSOR_MAP_BYTES * index, unboxed[kernel.bases[index]]))
    return status


def _submit(kernel: _CudaKernel, unboxed: Word, cached_maps: Word) -> Word:
    """The driver copies the parameters during the call, also into a graph that is being captured."""
    memory = room((kernel.map_count + 1) * _MAP_WORDS)
    maps = (memory + _MAP_ALIGNMENT) & (0 - _MAP_ALIGNMENT)
    status = _move_maps(kernel, unboxed, cached_maps, maps)
    if status:
        return status
    pointers = room(kernel.argument_count + kernel.map_count + 3)
    _point_at_parameters(kernel, pointers, unboxed, maps)
    config = room(7)
    _configure(kernel, config, unboxed)
    thread = python.PyEval_SaveThread()  # a launch blocks when the GPU's queue is full
    status = int32(kernel.launch_kernel(config, kernel.function, pointers, 0))
    python.PyEval_RestoreThread(thread)
    return status


def _point_at_parameters(kernel: _CudaKernel, pointers: Word, unboxed: Word, maps: Word) -> None:
    arguments = kernel.argument_count
    for index in range(arguments):
        pointers[index] = unboxed + 8 * (FIRST_ARGUMENT + index)
    for index in range(kernel.map_count):
        pointers[arguments + index] = maps + TENSOR_MAP_BYTES * index
    for axis in range(3):
        pointers[arguments + kernel.map_count + axis] = unboxed + 8 * axis


def _configure(kernel: _CudaKernel, config: _Config, unboxed: Word) -> None:
    programs = unboxed[0] * unboxed[1] * unboxed[2]
    launched = programs if programs < kernel.most_launched else kernel.most_launched
    config.grid_x_y = launched * kernel.cluster | 1 << 32
    config.grid_z_block_x = 1 | kernel.threads << 32
    config.block_y_z = 1 | 1 << 32
    config.shared_bytes = kernel.shared_bytes
    config.stream = unboxed[STREAM]
    config.attributes = kernel.attributes
    config.attribute_count = kernel.attribute_count


def _index_of_base(tensor_map: TensorMap) -> int:
    base = tensor_map.base
    return FIRST_ARGUMENT + base[1] if isinstance(base, tuple) and base[0] == "argument" else 0


class CudaLauncher(Launcher):
    """Launches the function, of which the GPU holds `resident` programs at once."""

    def __init__(self, context: Context, artifact: Artifact, resources: CudaLaunch, function: int, resident: int):
        self.context = context
        self.artifact = artifact
        self.resources = resources
        self.most_programs = resident if resources.cooperative else MAX_BLOCKS // resources.cluster
        self.maps: dict[bytes, bytes | bool] = {}
        self.flags = [index for index, each in enumerate(artifact.arguments, FIRST_ARGUMENT) if each.type == "i1"]
        conditions = [guard.condition for guard in artifact.guards]
        self.guards_hold = self._compiled(f"all([{self._spelled(*conditions)}])")
        self.encoders = [self._encoder(tensor_map) for tensor_map in resources.tensor_maps]
        bases = [_index_of_base(each) for each in resources.tensor_maps]
        read = list(conditions)
        for base, tensor_map in zip(bases, resources.tensor_maps, strict=True):
            read += tensor_map.recipes[1:] if base else tensor_map.recipes
        masks = recipes.bits_read(read)
        # A CUlaunchAttribute is a word for its number, and eight for its value.
        attributes = [(number, value, *[0] * 7) for number, value in launch_attributes(resources).items()]
        self.kernel = _CudaKernel(
            function=function,
            context=context.handle,
            launch_kernel=context.address_of("cuLaunchKernelEx"),
            get_context=context.address_of("cuCtxGetCurrent"),
            replace_address=context.address_of("cuTensorMapReplaceAddress") if any(bases) else 0,
            parameters=parameters_of(artifact),
            argument_count=len(artifact.arguments),
            threads=resources.threads,
            shared_bytes=resources.shared_bytes,
            cluster=resources.cluster,
            attributes=words(word for attribute in attributes for word in attribute) if attributes else 0,
            attribute_count=len(attributes),
            most_programs=self.most_programs,
            most_launched=resident if resources.persistent else self.most_programs,
            map_count=len(resources.tensor_maps),
            maps=self.maps,
            bases=words(bases),
            keyed=words(index if kind == "grid" else FIRST_ARGUMENT + index for kind, index in masks),
            key_masks=words(masks.values()),
            key_length=len(masks),
            prepare=self.prepare,
            in_context=self.in_context,
            refuse_grid=self.refuse_grid,
            fail=self.fail,
        )

    @cached_property
    def native(self) -> Launch:
        return builtin(launch, self.kernel)

    def launch_in_python(self, *numbers: Any) -> bool:
        kernel = self.kernel
        unboxed = unbox_in_python(kernel.parameters, numbers)
        with self.context.current():
            maps = self.prepare(*numbers)
            if isinstance(maps, bool):  # a guard has failed
                return False
            if math.prod(numbers[:3]) > self.most_programs:
                self.refuse_grid(*numbers[:3])
            held_maps = ctypes.create_string_buffer(maps)
            pointers = words([0] * (kernel.argument_count + kernel.map_count + 3))
            _point_at_parameters(kernel, pointers, ctypes.addressof(unboxed), ctypes.addressof(held_maps))
            fields: Any = SimpleNamespace()
            _configure(kernel, fields, unboxed)
            config = _Config(**vars(fields))
            if status := _LaunchKernel(kernel.launch_kernel)(config.memory, kernel.function, pointers, None):
                self.fail(status)
        return True

    def _spelled(self, *parts: recipes.Recipe) -> str:
        names = [f"numbers[{FIRST_ARGUMENT + index}]" for index in range(len(self.artifact.arguments))]
        return ", ".join(recipes.spell(part, names, [f"numbers[{axis}]" for axis in range(3)]) for part in parts)

    def _compiled(self, expression: str) -> Callable[[list[Any]], Any]:
        """Only numbers enter the expression, since the artifact may have come from a file."""
        return eval(f"lambda numbers: {expression}", {**recipes.FUNCTIONS, "pack": struct.pack, "i64": ctypes.c_int64})

    def _encoder(self, tensor_map: TensorMap) -> Callable[[list[Any]], bytes]:
        name, arguments = encoding(tensor_map)
        # No argument types are declared, since converting by them would cost more than the call.
        encode = ctypes.PYFUNCTYPE(ctypes.c_int)(self.context.address_of(name))
        evaluate = self._compiled(f"[{', '.join(map(self._spelled_for_ctypes, arguments))}]")
        # The CUtensorMap of cuda-bindings lacks the alignment that the driver asks for.
        new_room = ctypes.c_char * (TENSOR_MAP_BYTES + _MAP_ALIGNMENT)

        def encoded(numbers: list[Any]) -> bytes:
            memory = new_room()
            start = -ctypes.addressof(memory) % _MAP_ALIGNMENT
            if status := encode(ctypes.byref(memory, start), *evaluate(numbers)):
                self._refuse_map(tensor_map, numbers, status)
            return memory.raw[start : start + TENSOR_MAP_BYTES]

        return encoded

    def _refuse_map(self, tensor_map: TensorMap, numbers: list[Any], status: int) -> None:
        base = self._compiled(self._spelled(tensor_map.base))(numbers)
        shape = self._compiled(f"[{self._spelled(*reversed(tensor_map.shape))}]")(numbers)
        strides = self._compiled(f"[{self._spelled(*reversed(tensor_map.strides))}]")(numbers)
        array = f"the array at {base:#x} with sides {shape} and outer strides of {strides} bytes"
        action = f"{self.artifact.symbol}: TMA cannot describe {array}. Encoding it"
        raise LaunchError(describe_failure(self.context.driver, action, status))

    def _spelled_for_ctypes(self, argument: recipes.Recipe | Integers) -> str:
        if isinstance(argument, Integers):
            code = "q" if argument.bits == 64 else "i"
            return f"pack('={len(argument.items)}{code}', {self._spelled(*argument.items)})"
        is_small = isinstance(argument, int) and abs(argument) < 2**31  # ctypes passes a bare number as a C int
        return self._spelled(argument) if is_small else f"i64({self._spelled(argument)})"

    def prepare(self, *given: Any) -> bytes | bool:
        numbers = list(given)
        for index in self.flags:
            numbers[index] = bool(numbers[index])
        if len(self.maps) >= CACHE_ENTRIES:
            self.maps.clear()  # unlike evicting the oldest, this needs no lock and no bookkeeping on a hit
        return self.guards_hold(numbers) and b"".join([encoded(numbers) for encoded in self.encoders])

    def in_context(self, *numbers: Any) -> bool:
        with self.context.current():
            return self.native(*numbers)

    def refuse_grid(self, *grid: int) -> None:
        reason = "one launch can hold"
        if self.resources.cooperative:
            reason = "the GPU holds at once, as launch_cooperative_grid asks"
        raise LaunchError(
            f"the grid {grid} of {self.artifact.symbol} has more than {self.most_programs} programs, the most that "
            f"{reason}. Give each program more work."
        )

    def fail(self, status: int) -> None:
        raise LaunchError(describe_failure(self.context.driver, f"launching {self.artifact.symbol}", status))
