import gc
import re
import runpy
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from cuda.bindings import driver as bindings
from numpy.testing import assert_allclose, assert_array_equal

import tegula
from tegula import ops
from tegula.driver import dlpack
from tegula.errors import DtypeError, LaunchError, ShapeError
from tests.compat.processes import ROOT, python
from tests.frameworks.cases import CASES, _power, power

tf = pytest.importorskip("tensorflow")


@pytest.fixture(autouse=True)
def _autograph_must_not_fail(monkeypatch):
    monkeypatch.setenv("AUTOGRAPH_STRICT_CONVERSION", "1")


def integers(*shape):
    return tf.constant(np.random.default_rng(shape).integers(-3, 4, shape), tf.float32)


def with_gradients(function, *tensors):
    with tf.GradientTape() as tape:
        tape.watch(tensors)
        loss = tf.reduce_sum((result := function(*tensors)) ** 2)
    return [result, *tape.gradient(loss, tensors)]


@pytest.mark.parametrize("name", CASES)
def test_every_op_eagerly_and_in_a_function(name):
    case = CASES[name]
    variables = [tf.Variable(array) for array in case.arrays()]
    case.check(with_gradients(case.function, *variables))
    case.check(with_gradients(tf.function(case.function), *variables))
    case.check(tf.function(lambda: with_gradients(case.function, *variables), autograph=False)())


@pytest.mark.parametrize("unknown", ["none", "batch", "all"])
@pytest.mark.parametrize("name", CASES)
def test_every_op_in_a_session(name, unknown):
    case = CASES[name]
    shapes = [[None] * len(shape) if unknown == "all" else list(shape) for shape in case.shapes]
    shapes[0][0] = case.shapes[0][0] if unknown == "none" else None
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        inputs = [tf.compat.v1.placeholder(tf.float32, shape) for shape in shapes]
        result = case.function(*inputs)
        fetched = [result, *tf.gradients(tf.reduce_sum(result**2), inputs)]
        case.check(session.run(fetched, dict(zip(inputs, case.arrays(), strict=True))))
    if unknown != "all":
        assert result.shape.as_list() == [shapes[0][0], *case.expected()[0].shape[1:]]


def test_an_unknown_size_may_turn_out_to_be_broadcast_or_empty():
    stack = tf.TensorSpec([None, None, None])
    ours = tf.function(lambda a, b: with_gradients(ops.matmul, a, b), [stack, stack], autograph=False)
    for batches in (2, 2), (1, 2), (2, 1), (0, 1):
        a, b = integers(batches[0], 3, 5), integers(batches[1], 5, 7)
        for pair in zip(ours(a, b), with_gradients(tf.matmul, a, b), strict=True):
            assert_array_equal(*pair)


def test_second_derivatives():
    def second(product):
        with tf.GradientTape() as tape:
            tape.watch(w := integers(5, 7))
            first = with_gradients(lambda w: product(integers(3, 5), w), w)[1]
        return tape.gradient(first, w)

    assert_array_equal(second(ops.matmul), second(tf.matmul))


@pytest.mark.parametrize("name", CASES)
def test_a_forward_accumulator_gives_the_tangent(name):
    case = CASES[name]
    tensors = [tf.constant(array) for array in case.arrays()]
    with tf.autodiff.ForwardAccumulator(tensors, tensors) as accumulator:
        result = case.function(*tensors)
    case.check([accumulator.jvp(result)], case.expected_tangents()[:1])


def test_types():
    a, b = (tf.cast(integers(*shape), tf.bfloat16) for shape in ((3, 5), (5, 7)))
    found = with_gradients(lambda a, b: ops.matmul(a, b, out_dtype=tf.float32), a, b)
    assert [each.dtype for each in found] == [tf.float32, tf.bfloat16, tf.bfloat16]
    assert_array_equal(found[0], integers(3, 5) @ integers(5, 7))


def test_bench():
    a = integers(5, 5)
    assert tegula.bench_registry[ops.dot(a, a, bench=2)] > 0
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        result = ops.dot(x := tf.compat.v1.placeholder(tf.float32, [None, 5]), x, bench=2)
        assert result not in tegula.bench_registry
        session.run(result, {x: a.numpy()})
    assert tegula.bench_registry[result] > 0
    alive = weakref.ref(result)
    del result, x, session
    gc.collect()
    assert alive() is None


def test_a_failure_as_it_runs_reaches_the_caller():
    with pytest.raises(tf.errors.InvalidArgumentError, match="ValueError: the exponent is negative"):
        power(integers(3), exponent=-1)
    late = tf.function(ops.dot, [tf.TensorSpec([None, None])] * 2, autograph=False)
    with pytest.raises(tf.errors.InvalidArgumentError, match="The inner sizes, 3 and 2, must match"):
        late(integers(2, 3), integers(2, 3))


def traced(function, shape):
    return tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec(shape))


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda x: ops.matmul(x, x[:2]), ShapeError, "The inner sizes, 3 and 2, must match"),
        (lambda x: traced(lambda a: ops.matmul(a, x), [None, 4]), ShapeError, r"a of shape \(None, 4\) by b"),
        (lambda x: traced(lambda a: ops.matmul(a, x), None), ShapeError, "unknown number of axes"),
        (lambda x: ops.matmul(x, x, out=x), LaunchError, "TensorFlow's arrays cannot be written into"),
        (lambda x: ops.matmul(x.numpy(), x), LaunchError, "a is an array of NumPy, but b is an array of TensorFlow"),
        (lambda x: ops.matmul(x, tf.constant("text")), DtypeError, "matmul: kernels have no type for string"),
        (lambda x: _power[(1,)](x, x, 9, 2, 16), LaunchError, "read-only"),
        (lambda x: traced(lambda a: _power[(1,)](a, a, 9, 2, 16), [9]), LaunchError, "part of a graph"),
    ],
)
def test_mistakes_are_named(call, kind, message):
    with pytest.raises(kind, match=message):
        call(integers(3, 3))


@pytest.mark.parametrize("size", [0, 3])
def test_a_tensor_is_on_the_gpu_that_holds_it_whatever_tensorflow_calls_that(monkeypatch, size):
    """As after `set_visible_devices(gpus[1])`, when TensorFlow's GPU 0 is the driver's GPU 1."""
    from tegula.frameworks import tensorflow
    from tegula.frameworks.tensorflow import kernel as tensorflow_kernel

    def on_logical_gpu_0(capsule):
        found = read_capsule(capsule)
        return found._replace(device_type=dlpack.CUDA, device_index=0, address=found.address * all(found.shape))

    def pointer_attribute(attribute, address):
        assert attribute == bindings.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        return (0, 1) if address else (bindings.CUresult.CUDA_ERROR_INVALID_VALUE, None)

    read_capsule = dlpack.read_capsule
    driver = SimpleNamespace(CUpointer_attribute=bindings.CUpointer_attribute, cuPointerGetAttribute=pointer_attribute)
    monkeypatch.setattr(dlpack, "read_capsule", on_logical_gpu_0)
    monkeypatch.setattr(tensorflow_kernel, "start_driver", lambda: driver)
    monkeypatch.setattr(tensorflow_kernel, "cuda_device", lambda index: f"the driver's GPU {index}")
    assert tensorflow.ADAPTER.view(tf.ones(size)).device == "the driver's GPU 1"


def test_the_manuals_sample(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [sample] = re.findall(r"```py\n(.*?)```", (ROOT / "docs" / "frameworks.md").read_text(), re.DOTALL)
    (tmp_path / "sample.py").write_text(sample)
    assert runpy.run_path(str(tmp_path / "sample.py"))["y"].shape == (3, 7)


RELOAD = """
import sys
import tensorflow as tf

[cpu] = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
import tegula.frameworks.tensorflow

model = tf.saved_model.load(sys.argv[1])
with tf.GradientTape() as tape:
    y = model.layer(tf.ones([4, 5]))
print(*y.numpy().flat, *tape.gradient(y, model.w).numpy().flat)
with tf.device("CPU:1"):
    elsewhere = tf.identity(y)
try:
    tegula.ops.dot(y, elsewhere, True)
except tegula.TegulaError as error:
    print(error)
"""


def test_a_saved_model_reloads_in_a_new_process(tmp_path):
    model = tf.Module()
    model.w = tf.Variable(integers(5, 7))
    model.layer = tf.function(lambda x: ops.matmul(x, model.w, activation="relu"), [tf.TensorSpec([None, 5])])
    tf.saved_model.save(model, tmp_path)
    numbers, refusal = python("-c", RELOAD, tmp_path).splitlines()
    y = np.maximum(np.ones((4, 5)) @ model.w.numpy(), 0)
    assert_allclose(np.array(numbers.split(), float), [*y.flat, *(np.ones((5, 4)) @ (y > 0)).flat])
    assert "dot: a is on /job" in refusal and refusal.endswith("CPU:1. Move them to one device.")
