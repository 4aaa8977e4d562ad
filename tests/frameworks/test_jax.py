"""JAX's arrays, on the CPU and on a GPU."""

import itertools
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tegula
from tegula import ops
from tegula.errors import DtypeError, LaunchError, ShapeError
from tests.compat.processes import python
from tests.frameworks.cases import CASES, _power, power

jax = pytest.importorskip("jax")
jnp = jax.numpy
only_on_cpu = pytest.mark.parametrize("platform", ["cpu"], indirect=True)
only_on_gpu = pytest.mark.parametrize("platform", [pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)


@pytest.fixture(autouse=True, params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def platform(request):
    if request.param not in ("cpu", jax.default_backend()):
        pytest.skip("needs JAX with CUDA")
    with jax.default_device(jax.devices(request.param)[0]):
        yield request.param


def integers(*shape):
    return jnp.asarray(np.random.default_rng(shape).integers(-3, 4, shape), jnp.float32)


@pytest.mark.parametrize("name", CASES)
def test_every_op_under_jit_and_grad(platform, name):
    case = CASES[name]
    arrays = [jnp.asarray(array) for array in case.arrays()]
    gradients = jax.jit(jax.grad(lambda *arrays: (case.function(*arrays) ** 2).sum(), range(len(arrays))))
    result = case.function(*arrays)
    assert isinstance(result, jax.Array) and result.device.platform == platform
    case.check([result, *gradients(*arrays)])


@pytest.mark.parametrize("name", CASES)
def test_every_op_under_jvp(name):
    case = CASES[name]
    arrays = [jnp.asarray(array) for array in case.arrays()]
    gradients = jax.grad(lambda *arrays: (case.function(*arrays) ** 2).sum(), range(len(arrays)))
    tangent = jax.jvp(case.function, arrays, arrays)[1]
    case.check([tangent, *jax.jvp(jax.jit(gradients), arrays, arrays)[1]], case.expected_tangents())


def scanned(function):
    return jax.grad(lambda x: jax.lax.scan(lambda x, _: (jax.checkpoint(function)(x) / 9, None), x, length=2)[0].sum())


TRANSFORMS = {
    "jacfwd": jax.jacfwd,
    "hessian": jax.hessian,
    "forward twice": lambda function: jax.jit(jax.jacfwd(jax.jacfwd(function))),
    "reverse over forward": lambda function: jax.jacrev(jax.jacfwd(function)),
    "linearize": lambda function: lambda x: jax.linearize(function, x)[1](x),
    "forward over a loop's gradient": lambda function: jax.jacfwd(scanned(function)),
    "reverse over a loop's gradient": lambda function: jax.jacrev(scanned(function)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_jacobians_and_hessians(name):
    def ours(x):
        return power(ops.matmul(x, x, bias=x[0], activation="silu"), exponent=3)

    def theirs(x):
        return jax.nn.silu(jnp.matmul(x, x, precision="highest") + x[0]) ** 3

    x = jnp.array([[0.5, -1], [0.25, 1]])
    assert_allclose(TRANSFORMS[name](ours)(x), TRANSFORMS[name](theirs)(x), rtol=1e-4, atol=1e-6)


def test_a_users_gradient_must_fit_its_input():
    idle = ops.define("tests.misfit", lambda x: x)(lambda x, y: None)
    idle.gradient(lambda x, y, dy: dy[:1])
    with pytest.raises(ShapeError, match=r"its gradient has the shape \(1,\) for an input of \(3,\)"):
        jax.grad(lambda x: idle(x).sum())(jnp.ones(3))


def test_integers_have_no_tangents():
    a, bias = jnp.ones((3, 3), jnp.int8), jnp.ones(3)
    tangent = jax.jvp(lambda bias: ops.matmul(a, a, bias=bias, out_dtype=jnp.float16), [bias], [bias])[1]
    assert tangent.dtype == jnp.float16
    assert_array_equal(tangent, np.ones((3, 3)))


@pytest.mark.parametrize("shapes", [((2, 3, 5), (5, 7), (7,)), ((5,), (2, 5, 7), (2, 1)), ((3, 5), (5,), (3,))])
def test_a_mapped_product_is_one_call(shapes):
    for axes in (0, None, None), (None, 0, 0), (None, None, 0):
        arrays = [integers(*[4] * (axis == 0), *shape) for shape, axis in zip(shapes, axes, strict=True)]
        mapped = jax.vmap(lambda a, b, bias: ops.matmul(a, b, bias=bias), axes)
        assert_array_equal(mapped(*arrays), jax.vmap(lambda a, b, bias: a @ b + bias, axes)(*arrays))
        assert "scan" not in str(jax.make_jaxpr(mapped)(*arrays))


def test_transformations_compose():
    def derivatives(product, cube):
        def loss(w, x):
            return cube(product(x, w)).sum()

        w, xs = integers(5, 7), integers(2, 3, 5)
        for_each = jax.vmap(jax.vmap(jax.grad(loss), (None, 0)), (None, 0))
        of_all = jax.grad(lambda w: jax.vmap(loss, (None, 0))(w, xs).sum())
        second = jax.grad(lambda w: jax.grad(loss)(w, xs[0]).sum())
        return jax.jit(lambda w: (for_each(w, xs), of_all(w), second(w)))(w)

    with jax.default_matmul_precision("highest"):
        expected = derivatives(jnp.matmul, lambda x: x**3)
    for pair in zip(derivatives(ops.matmul, lambda x: power(x, exponent=3)), expected, strict=True):
        assert_allclose(*pair, rtol=1e-6)


@only_on_gpu
def test_large_products_keep_their_place_among_xlas_own_kernels(platform):
    def step(product, w, xs):
        def loss(w, x):
            return (product(x + 1, w) * x[:, :512]).sum()

        return jax.vmap(product, (0, None))(-xs, w), jax.vmap(jax.grad(loss), (None, 0))(w, xs)

    w, xs = integers(1024, 512), integers(3, 2048, 1024)
    expected = step(partial(jnp.matmul, precision="highest"), w, xs)
    for dtype in jnp.float32, jnp.bfloat16:
        ours = jax.jit(partial(step, partial(ops.matmul, out_dtype=jnp.float32)))
        for _ in range(3):
            products, gradients = ours(w.astype(dtype), xs.astype(dtype))
            assert products.device.platform == platform
            assert_array_equal(products, expected[0])
            assert_array_equal(gradients, expected[1].astype(dtype))


def test_types_and_empty_arrays():
    a, b = integers(3, 5), integers(5, 7)
    narrow = ops.matmul(a.astype(jnp.bfloat16), b.astype(jnp.bfloat16), out_dtype=jnp.float16)
    assert narrow.dtype == jnp.float16
    assert_array_equal(narrow, a @ b)
    assert ops.matmul(a[:0], b).shape == (0, 7)
    assert_array_equal(ops.matmul(a[:, :0], b[:0]), np.zeros((3, 7)))


def test_bench():
    assert tegula.bench_registry[ops.dot(integers(3, 5), integers(5, 7), bench=2)] > 0


def test_a_failure_as_it_runs_reaches_the_caller():
    with pytest.raises(Exception, match="ValueError: the exponent is negative"):
        power(integers(3), exponent=-1).block_until_ready()


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda x: jax.jit(ops.matmul)(x, x[:2]), ShapeError, "The inner sizes, 3 and 2, must match"),
        (lambda x: ops.matmul(x, x, out=x), LaunchError, "JAX's arrays cannot be written into"),
        (lambda x: ops.matmul(x, [1, 2, 3]), LaunchError, "b is a list, not an array of JAX"),
        (lambda x: ops.matmul(x, x * 1j), DtypeError, "matmul: kernels have no type for complex64"),
        (lambda x: ops.matmul(x, x, out_dtype="float64"), DtypeError, "jax_enable_x64"),
        (lambda x: jax.jit(lambda x: ops.dot(x, x, bench=1))(x), LaunchError, "JAX is tracing it"),
        (lambda x: jax.jvp(ops.define("tests.idle", lambda x: x)(lambda x, y: None), [x], [x]), LaunchError, "no grad"),
        (lambda x: _power[(1,)](x, x, 9, 2, 16), LaunchError, "read-only"),
    ],
)
def test_mistakes_are_named(call, kind, message):
    with pytest.raises(kind, match=message):
        call(integers(3, 3))


def test_two_frameworks_are_refused():
    import torch

    kinds = {"NumPy": np.ones((2, 2), np.float32), "PyTorch": torch.ones(2, 2), "JAX": jnp.ones((2, 2))}
    for (first, a), (second, b) in itertools.permutations(kinds.items(), 2):
        with pytest.raises(LaunchError, match=f"a is an array of {first}, but b is an array of {second}"):
            ops.matmul(a, b)


@only_on_cpu
def test_two_devices_are_refused_and_a_program_may_end_with_work_queued():
    program = """if True:
        import sys, jax, tegula.ops
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 2)
        a, b = (jax.device_put(jax.numpy.ones((256, 256)), device) for device in jax.devices("cpu"))
        try:
            tegula.ops.dot(a, b)
        except tegula.TegulaError as error:
            print(error)
        for _ in range(50):
            tegula.ops.dot(b, b)
        print({"torch", "tensorflow"} & set(sys.modules))
    """
    assert python("-c", program).lower() == "dot: a is on cpu:0, but b is on cpu:1. move them to one device.\nset()\n"


@only_on_cpu
def test_derivatives_under_shard_map():
    program = """if True:
        import jax, numpy, tegula.ops
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 2)
        rows, whole = jax.P("rows"), jax.P()
        mesh = jax.sharding.Mesh(numpy.array(jax.devices()), ["rows"])
        x, w = numpy.arange(8.0).reshape(4, 2), numpy.arange(4.0).reshape(2, 2)
        for product in tegula.ops.matmul, jax.numpy.matmul:
            local = lambda w, x: jax.lax.psum((product(x, w) ** 2).sum(), "rows")
            loss = jax.shard_map(local, mesh=mesh, in_specs=(whole, rows), out_specs=whole)
            print([jax.jit(each)(w, x).tolist() for each in (loss, jax.grad(loss), jax.jacfwd(loss))])
    """
    ours, theirs = python("-c", program).splitlines()
    assert ours == theirs
