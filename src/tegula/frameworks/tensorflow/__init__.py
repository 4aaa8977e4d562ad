"""Every op in TensorFlow: eager, in `tf.function`, in a `Session` and in a SavedModel, with its gradient.

Importing this module registers the op `Tegula`, which a process must do before it loads a model that uses it.
"""

import uuid
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import op_def_library

from tegula.driver import dlpack
from tegula.driver.device import Device
from tegula.errors import LaunchError, ShapeError
from tegula.frameworks.adapter import FrameworkAdapter
from tegula.frameworks.graphs import Call
from tegula.frameworks.serialization import decode, encode
from tegula.frameworks.tensorflow import kernel
from tegula.frameworks.tensorflow.deferred import DEFERRED, DeferredOptions
from tegula.library.operators import OPERATORS, Operator
from tegula.library.shape_inference import ArrayType
from tegula.runtime import tracers
from tegula.runtime.arrays import ArrayView, element_of

kernel.register()


class _Sized:
    """A tensor of known sizes, as a gradient rule that computes with them expects an array to be."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor
        self.shape = tuple(tensor.shape)
        self.dtype = tensor.dtype

    def reshape(self, *shape: Any) -> "_Sized":
        sides = shape[0] if shape and isinstance(shape[0], tuple) else shape
        return self if sides == self.shape else _Sized(tf.reshape(self.tensor, tf.constant(sides, tf.int64)))


class _TensorFlow:
    def __init__(self, wrap: Callable[[Any], Any]) -> None:
        self.wrap = wrap  # makes of a tensor what the rule works on

    def call(self, name: str, inputs: Sequence[Any], options: Any) -> list[Any]:
        return list(map(self.wrap, _call(OPERATORS[name], list(map(_tensor, inputs)), options)))

    def full(self, shape: Sequence[int], value: int, like: Any) -> Any:
        with tf.device(_tensor(like).device):
            return self.wrap(tf.fill(shape, tf.cast(value, like.dtype)))

    def is_deterministic(self) -> bool:
        return True

    def convert(self, array: Any, dtype: str) -> Any:
        return array if array.dtype.name == dtype else self.wrap(tf.cast(_tensor(array), dtype))


def _tensor(array: Any) -> Any:
    return array.tensor if isinstance(array, _Sized) else array


def _type_of(tensor: Any) -> ArrayType:
    if tensor.shape.rank is None:
        raise ShapeError(f"{tensor.name} has an unknown number of axes. Give it one with tf.ensure_shape.")
    return ArrayType(tuple(tensor.shape), kernel.element_of(tensor.dtype.as_datatype_enum))


def _home(array: Any) -> str | None:
    """A graph moves its tensors where it places the op."""
    return getattr(array, "device", None) if tf.executing_eagerly() else None


@tracers.untraced
def _call(op: Operator, inputs: Sequence[Any], options: Any, outputs: Sequence[Any] = ()) -> list[Any]:
    tensors = list(map(tf.convert_to_tensor, ADAPTER.immutable_arrays(op, inputs, options, outputs, _home)))
    text = encode(Call.of(op, inputs, options))
    with op.naming_errors():
        types = list(map(_type_of, tensors))
    inferred = decode(text).results(types, cached=True)
    codes = [kernel.CODES[each.element] for each in inferred]
    if tf.executing_eagerly():
        attributes = "call", text, "timing", "", "Tin", [x.dtype.as_datatype_enum for x in tensors], "Tout", codes
        results = execute.execute(kernel.NAME.encode(), len(codes), tensors, attributes, context.context())
    else:
        results = op_def_library.apply_op(kernel.NAME, arrays=tensors, call=text, timing="", Tout=codes)
        for result, each in zip(results, inferred, strict=True):
            result.set_shape(each.shape)
        tensors = results[0].op.inputs  # a function has captured those from outside
    tf.__internal__.record_gradient(kernel.NAME, tensors, ("call", text), results)
    return list(results)


@tf.RegisterGradient(kernel.NAME)
def _gradient(node: Any, *incoming: Any) -> list[Any]:
    text = tf.compat.as_str(node.get_attr("call"))
    called = decode(text)
    arrays, results = list(node.inputs), list(node.outputs)
    skipped = getattr(node, "skip_input_indices", None) or ()
    wanted = tuple([array.dtype.is_floating and place not in skipped for place, array in enumerate(arrays)])
    gradients = [
        tf.zeros_like(result) if gradient is None else tf.ensure_shape(gradient, result.shape)
        for result, gradient in zip(results, incoming, strict=True)
    ]
    if called.op.needs_sizes and not all(tensor.shape.is_fully_defined() for tensor in arrays + results):
        options = DeferredOptions(text, wanted, len(results))
        found = iter(_call(DEFERRED, arrays + results + gradients, options) if any(wanted) else ())
        return [next(found) if kept else None for kept in wanted]
    wrap = _Sized if called.op.needs_sizes else _tensor
    arrays, results, gradients = (list(map(wrap, each)) for each in (arrays, results, gradients))
    return list(map(_tensor, called.backward(_TensorFlow(wrap), arrays, results, gradients, wanted)))


def _shared(tensor: Any) -> dlpack.Tensor:
    return dlpack.read_capsule(tf.experimental.dlpack.to_dlpack(tensor))


def _gpu_of(found: dlpack.Tensor) -> Device:
    """TensorFlow tells its logical number, which `set_visible_devices` and logical devices part from the driver's."""
    if not found.address:  # an empty tensor has no memory to ask about
        with tf.device(f"GPU:{found.device_index}"):
            found = _shared(tf.fill([1], 0.0))
    return kernel.gpu_holding(found.address)


class TensorFlowAdapter(FrameworkAdapter):
    framework = "TensorFlow"
    call = staticmethod(_call)

    def view(self, array: Any) -> ArrayView:
        if tf.is_symbolic_tensor(tensor := tf.convert_to_tensor(array)):
            raise LaunchError("it is part of a graph, so it has no memory yet. Launch kernels in a tegula.ops.define.")
        kernel.element_of(tensor.dtype.as_datatype_enum)
        found = _shared(tensor)
        device = _gpu_of(found) if found.device_type == dlpack.CUDA else None
        kernel.settle(device)
        return ArrayView(found.address, element_of(found.dtype), found.shape, found.strides, device, False, found, self)

    def times_later(self, result: Any, count: int) -> bool:
        if symbolic := tf.is_symbolic_tensor(result):
            kernel.timed[timing := f"{count} {uuid.uuid4()}".encode()] = result
            result.op._set_attr("timing", tf.compat.v1.AttrValue(s=timing))
        return symbolic


ADAPTER = TensorFlowAdapter()
