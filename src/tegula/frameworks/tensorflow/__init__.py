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
from tegula.errors import DtypeError, LaunchError, ShapeError
from tegula.frameworks.tensorflow import kernel
from tegula.frameworks.tensorflow.deferred import DEFERRED
from tegula.library.gradients import RULES
from tegula.library.planning.calls import Op, call
from tegula.library.planning.shape_inference import Outline, remembered_outline
from tegula.library.serialization import check_immutable, decode, encode
from tegula.runtime.arrays import Adapter, ArrayView, element_of, register_adapter

kernel.register()


class _Sized:
    """A tensor of known sizes, as a gradient rule expects an array to be."""

    def __init__(self, tensor: Any) -> None:
        self.tensor, self.shape, self.dtype = tensor, tuple(tensor.shape), tensor.dtype

    def __tf_tensor__(self, dtype: Any = None, name: Any = None) -> Any:
        return self.tensor

    def reshape(self, *shape: Any) -> "_Sized":
        sides = shape[0] if shape and isinstance(shape[0], tuple) else shape
        return self if sides == self.shape else _Sized(tf.reshape(self.tensor, tf.constant(sides, tf.int64)))


class _TensorFlow:
    def ones(self, shape: Sequence[int], like: Any) -> Any:
        with tf.device(like.tensor.device):
            return _Sized(tf.ones(shape, like.dtype))

    def convert(self, array: Any, dtype: str) -> Any:
        if array.dtype.name == dtype:
            return array
        return _Sized(tf.cast(array.tensor, dtype)) if isinstance(array, _Sized) else tf.cast(array, dtype)


def _outline(op: Op, tensor: Any) -> Outline:
    if tensor.shape.rank is None:
        raise ShapeError(f"{op.name}: {tensor.name} has an unknown number of axes. Give it one with tf.ensure_shape.")
    try:
        return Outline(tuple(tensor.shape), kernel.element_of(tensor.dtype.as_datatype_enum))
    except DtypeError as error:
        raise DtypeError(f"{op.name}: {error}") from None


def _home(array: Any) -> str | None:
    """A graph moves its tensors where it places the op."""
    return getattr(array, "device", None) if tf.executing_eagerly() else None


def apply(op: Op, inputs: Sequence[Any], options: tuple[Any, ...], outputs: Sequence[Any] = ()) -> list[Any]:
    given = check_immutable(ADAPTER, op, inputs, options, outputs, _home)
    tensors, text = [tf.convert_to_tensor(array) for array in given], encode(op, inputs, options)
    outlines = remembered_outline(decode(text), tuple([_outline(op, tensor) for tensor in tensors]))
    types = [kernel.CODES[each.element] for each in outlines]
    if tf.executing_eagerly():
        attributes = "call", text, "timing", "", "Tin", [x.dtype.as_datatype_enum for x in tensors], "Tout", types
        results = execute.execute(kernel.NAME.encode(), len(types), tensors, attributes, context.context())
    else:
        results = op_def_library.apply_op(kernel.NAME, arrays=tensors, call=text, timing="", Tout=types)
        for result, each in zip(results, outlines, strict=True):
            result.set_shape(each.shape)
        tensors = results[0].op.inputs  # a function has captured those from outside
    tf.__internal__.record_gradient(kernel.NAME, tensors, ("call", text), results)
    return list(map(_Sized, results) if isinstance(given[0], _Sized) else results)


@tf.RegisterGradient(kernel.NAME)
def _gradient(node: Any, *incoming: Any) -> list[Any]:
    text, skipped = tf.compat.as_str(node.get_attr("call")), getattr(node, "skip_input_indices", None) or ()
    called, arrays, results = decode(text), list(node.inputs), list(node.outputs)
    wanted = tuple([array.dtype.is_floating and place not in skipped for place, array in enumerate(arrays)])
    gradients = [
        tf.zeros_like(result) if gradient is None else tf.ensure_shape(gradient, result.shape)
        for result, gradient in zip(results, incoming, strict=True)
    ]
    if called.op not in RULES or not RULES[called.op].needs_sizes:
        return called.backward(_TensorFlow(), arrays, results, gradients, wanted)
    if all(tensor.shape.is_fully_defined() for tensor in (*arrays, *results)):
        arrays, results, gradients = (list(map(_Sized, each)) for each in (arrays, results, gradients))
        return [each and each.tensor for each in called.backward(_TensorFlow(), arrays, results, gradients, wanted)]
    found = iter(call(DEFERRED, arrays + results + gradients, (text, wanted, len(results))) if any(wanted) else ())
    return [next(found) if kept else None for kept in wanted]


def _shared(tensor: Any) -> dlpack.Tensor:
    return dlpack.read_capsule(tf.experimental.dlpack.to_dlpack(tensor))


def _gpu_of(found: dlpack.Tensor) -> Device:
    """TensorFlow tells its logical number, which `set_visible_devices` and logical devices part from the driver's."""
    if not found.address:  # an empty tensor has no memory to ask about
        with tf.device(f"GPU:{found.device_index}"):
            found = _shared(tf.fill([1], 0.0))
    return kernel.gpu_holding(found.address)


class TensorFlowAdapter(Adapter):
    framework = "TensorFlow"

    def view(self, array: Any) -> ArrayView:
        if tf.is_symbolic_tensor(tensor := tf.convert_to_tensor(array)):
            raise LaunchError("it is part of a graph, so it has no memory yet. Launch kernels in a tegula.ops.define.")
        kernel.element_of(tensor.dtype.as_datatype_enum)
        found = _shared(tensor)
        device = _gpu_of(found) if found.device_type == dlpack.CUDA else None
        kernel.settle(device)
        return ArrayView(found.address, element_of(found.dtype), found.shape, found.strides, device, False, found, self)

    def layout(self, array: Any) -> tuple[int, Any]:
        return 0, None  # it never has a plan of its own

    def autodiff(self, array: Any) -> Callable[..., Any]:
        return apply

    def times_later(self, result: Any, count: int) -> bool:
        if symbolic := tf.is_symbolic_tensor(result):
            kernel.timed[timing := f"{count} {uuid.uuid4()}".encode()] = result
            result.op._set_attr("timing", tf.compat.v1.AttrValue(s=timing))
        return symbolic


ADAPTER = TensorFlowAdapter()
register_adapter(_Sized, ADAPTER)
