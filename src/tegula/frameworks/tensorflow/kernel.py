"""Registers one TensorFlow op, `Tegula`, through TensorFlow's C interface, so that nothing needs compiling.

Its attribute `call` spells which op to run. Its kernels borrow TensorFlow's own input and output buffers.
"""

import ctypes
import itertools
import math
import weakref
from contextlib import ExitStack
from ctypes import CFUNCTYPE, byref, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import tensorflow as tf

from tegula.driver.cpu.device import cpu_device
from tegula.driver.cuda.context import describe_failure, start_driver
from tegula.driver.cuda.device import CudaDevice, cuda_device
from tegula.driver.device import Device
from tegula.errors import DeviceError, DtypeError, LaunchError
from tegula.frameworks.bench_registry import bench_registry
from tegula.frameworks.serialization import decode
from tegula.ir.types import SCALARS, Scalar
from tegula.library.calls import seconds
from tegula.library.external_buffers import ExternalBuffer
from tegula.library.shape_inference import ArrayType
from tegula.runtime.arrays import DTYPES

NAME = "Tegula"
CODES = {each: tf.as_dtype(DTYPES[each]).as_datatype_enum for each in SCALARS.values()}
ELEMENTS = {code: element for element, code in CODES.items()}
# The graph tensors whose times are wanted, by their op's attribute `timing`: the number of runs, and a unique word.
timed: weakref.WeakValueDictionary[bytes, Any] = weakref.WeakValueDictionary()
_INVALID_ARGUMENT = 3

_library = next(Path(tf.sysconfig.get_lib()).glob("libtensorflow_framework*"), None)
if _library is None:
    raise DeviceError("this build of TensorFlow has no libtensorflow_framework, through which ops are registered")
_C = ctypes.CDLL(str(_library))
_kernels: dict[int, tuple[bytes, bytes]] = {}  # the attributes, by the number that TensorFlow keeps for a kernel
_numbers: dict[tuple[bytes, bytes], int] = {}
_counter = itertools.count(1)


def _function(name: str, result: Any, *parameters: Any) -> Any:
    # These return at once, so handing over the interpreter's lock would cost more than they do.
    return ctypes.PYFUNCTYPE(result, *parameters)((f"TF_{name}", _C))


_new_status = _function("NewStatus", c_void_p)
_delete_status = _function("DeleteStatus", None, c_void_p)
_code = _function("GetCode", c_int, c_void_p)
_message = _function("Message", c_char_p, c_void_p)
_input_count = _function("NumInputs", c_int, c_void_p)
_output_count = _function("NumOutputs", c_int, c_void_p)
_input = _function("GetInput", None, c_void_p, c_int, c_void_p, c_void_p)
_output_type = _function("ExpectedOutputDataType", c_int, c_void_p, c_int)
_output = _function("AllocateOutput", c_void_p, c_void_p, c_int, c_int, c_void_p, c_int, c_size_t, c_void_p)
_rank = _function("NumDims", c_int, c_void_p)
_side = _function("Dim", c_int64, c_void_p, c_int)
_type = _function("TensorType", c_int, c_void_p)
_data = _function("TensorData", c_size_t, c_void_p)
_release = _function("DeleteTensor", None, c_void_p)


def element_of(code: int) -> Scalar:
    if code not in ELEMENTS:
        raise DtypeError(f"kernels have no type for {tf.as_dtype(code).name} elements")
    return ELEMENTS[code]


def _gpu(question: str, *arguments: Any) -> CudaDevice:
    driver = start_driver()
    status, index = getattr(driver, question)(*arguments)
    if status:
        raise DeviceError(describe_failure(driver, "finding TensorFlow's GPU", status))
    return cuda_device(int(index))


def gpu_holding(address: int) -> CudaDevice:
    ordinal = start_driver().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return _gpu("cuPointerGetAttribute", ordinal, address)


def settle(device: Device | None) -> None:
    """The C interface does not give a built-in GPU's stream, so the only way to keep in order with it is to wait."""
    if isinstance(device, CudaDevice):
        device.context.run("cuCtxSynchronize")


def _check(status: int) -> None:
    if _code(status):
        raise LaunchError(f"TensorFlow reports: {_message(status).decode(errors='replace')}")


def _attribute(construction: c_void_p, name: bytes, status: c_void_p) -> bytes:
    count, length = c_int(), c_int()
    _C.TF_OpKernelConstruction_GetAttrSize(construction, name, byref(count), byref(length), status)
    text = ctypes.create_string_buffer(max(length.value, 0))
    _C.TF_OpKernelConstruction_GetAttrString(construction, name, text, c_size_t(len(text)), status)
    return text.raw


@CFUNCTYPE(c_void_p, c_void_p)
def _create(construction: int) -> int:
    """Nothing frees what this keeps: TensorFlow deletes its last kernels when Python can no longer be called."""
    status = c_void_p(_new_status())
    call, timing = (_attribute(c_void_p(construction), name, status) for name in (b"call", b"timing"))
    _delete_status(status)
    number = _numbers.setdefault((call, timing), next(_counter))
    _kernels[number] = call, timing
    return number


def _run(text: bytes, timing: bytes, context: int, device: Device, status: int, stack: ExitStack) -> None:
    def buffer_of(tensor: Any, described: Any) -> ExternalBuffer:
        return ExternalBuffer.at(_data(tensor), described.shape, DTYPES[described.element], device)

    called = decode(text)
    types, arrays, outputs = [], [], []
    for index in range(_input_count(context)):
        _input(context, index, byref(tensor := c_void_p()), status)
        _check(status)
        stack.callback(_release, tensor)
        shape = tuple([_side(tensor, axis) for axis in range(_rank(tensor))])
        types.append(ArrayType(shape, element_of(_type(tensor))))
        arrays.append(buffer_of(tensor, types[-1]))
    results = called.results(types, cached=True)
    if [CODES[x.element] for x in results] != [_output_type(context, at) for at in range(_output_count(context))]:
        raise DtypeError(f"{called.op.name}: its results are not of the types that it had when the graph was built")
    for index, each in enumerate(results):
        rank = len(each.shape)
        size = math.prod(each.shape) * each.element.size
        tensor = _output(context, index, CODES[each.element], (c_int64 * rank)(*each.shape), rank, size, status)
        _check(status)
        stack.callback(_release, tensor)
        outputs.append(buffer_of(tensor, each))
    settle(device)
    stack.callback(settle, device)
    called.run(arrays, outputs)
    if timing and (result := timed.get(timing)) is not None:
        bench_registry[result] = 1e9 * seconds(called.op, called.inputs(arrays), called.options, int(timing.split()[0]))


def _compute(on_gpu: bool) -> Any:
    @CFUNCTYPE(None, c_void_p, c_void_p)
    def compute(number: int, context: int) -> None:
        status = _new_status()
        try:
            # TensorFlow has made the GPU's context current. Its own numbers for GPUs need not be the driver's.
            device = _gpu("cuCtxGetDevice") if on_gpu else cpu_device()
            with ExitStack() as stack:
                _run(*_kernels[number], context, device, status, stack)
        except BaseException as error:  # ctypes would print it and go on, leaving the outputs unwritten
            message = f"{type(error).__name__}: {error}".encode(errors="replace")
            _C.TF_SetStatus(c_void_p(status), _INVALID_ARGUMENT, message)
            _C.TF_OpKernelContext_Failure(c_void_p(context), c_void_p(status))
        _delete_status(status)

    return compute


_COMPUTE = {b"CPU": _compute(False), b"GPU": _compute(True)}


def register() -> None:
    name = NAME.encode()
    status = _new_status()
    definition = c_void_p(_function("NewOpDefinitionBuilder", c_void_p, c_char_p)(name))
    for attribute in b"call: string", b"timing: string = ''", b"Tin: list(type)", b"Tout: list(type)":
        _C.TF_OpDefinitionBuilderAddAttr(definition, attribute)
    _C.TF_OpDefinitionBuilderAddInput(definition, b"arrays: Tin")
    _C.TF_OpDefinitionBuilderAddOutput(definition, b"results: Tout")
    # A shape function cannot read a string attribute, so the shapes are set as the op is added to a graph.
    _C.TF_OpDefinitionBuilderSetShapeInferenceFunction(definition, _C.TF_ShapeInferenceContextSetUnknownShape)
    _C.TF_RegisterOpDefinition(definition, c_void_p(status))
    _check(status)
    for kind, compute in _COMPUTE.items():
        builder = _function("NewKernelBuilder", *[c_void_p] * 6)(name, kind, _create, compute, None)
        _C.TF_RegisterKernelBuilder(name + kind, c_void_p(builder), c_void_p(status))
        _check(status)
    _delete_status(status)
