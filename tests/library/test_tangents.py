"""Forward mode and second derivatives in PyTorch, against those of its own functions."""

import itertools

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, jvp
from torch.nn import functional
from torch.testing import assert_close

import tegula
from tegula import ops
from tegula.runtime.devices import host_arrays_on, interpreter
from tests.frameworks.cases import CASES, Case, _power, power

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script:DeprecationWarning")  # forward mode uses it
LAYOUT = np.array([[[1, 0], [1, 1]]])
SOFTMAX = ops.blocksparse.softmax(LAYOUT, 16, config=tegula.Config({"ROWS": 16, "CHUNK": 1}))


def causal_softmax(blocks):
    first, second, third = blocks.unbind(1)
    dense = torch.cat([torch.cat([first, first], 2), torch.cat([second, third], 2)], 1)
    weights = (dense / 2).masked_fill(torch.ones(32, 32).triu(1).bool(), -torch.inf).softmax(2)
    return torch.stack([weights[:, :16, :16], weights[:, 16:, :16], weights[:, 16:, 16:]], 1)


def activated(name, shapes):
    return Case(
        lambda a, b, bias: ops.matmul(a, b, bias=bias, activation=name),
        lambda a, b, bias: getattr(functional, name)(a @ b + bias),
        shapes,
    )


EVERY_OP = CASES | {
    "relu": activated("relu", [(5,), (2, 5, 7), (2, 1)]),
    "silu": activated("silu", [(5,), (5,), ()]),
    "conv with a bias": Case(ops.conv, functional.conv2d, [(2, 3, 4, 5), (4, 3, 2, 2), (4,)]),
    "conv_transpose": Case(ops.conv_transpose, functional.conv_transpose1d, [(2, 3, 4), (3, 5, 2), (5,)]),
    "conv_bprop": Case(
        lambda y, w: ops.conv_bprop(y, w, (2, 5, 5)), functional.conv_transpose1d, [(2, 3, 4), (3, 5, 2)]
    ),
    "conv_wgrad": Case(
        lambda x, y: ops.conv_wgrad(x, y, (3, 5, 2)),
        lambda x, y: functional.conv1d(x.transpose(0, 1), y.transpose(0, 1)).transpose(0, 1),
        [(2, 5, 5), (2, 3, 4)],
    ),
    "causal softmax": Case(lambda a: SOFTMAX(a, scale=0.5, is_causal=True), causal_softmax, [(2, 3, 16, 16)]),
}


@pytest.fixture(autouse=True)
def interpreted():
    torch.manual_seed(0)
    with host_arrays_on(interpreter(None)):
        yield


def random(shapes):
    return tuple(torch.randn(shape, dtype=torch.float64) for shape in shapes)


def dual_tangent(function, arrays, tangents):
    with forward_ad.dual_level():
        duals = [x if dx is None else forward_ad.make_dual(x, dx) for x, dx in zip(arrays, tangents, strict=True)]
        return forward_ad.unpack_dual(function(*duals)).tangent


def second_derivatives(function, arrays, tangents):
    """Along one direction, by each order of the two modes."""
    places = tuple(range(len(arrays)))

    def loss(*arrays):
        return function(*arrays).sin().sum()

    def slope(*arrays):
        return jvp(loss, arrays, tangents)[1]

    def slope_by_gradients(*arrays):
        return sum((x * dx).sum() for x, dx in zip(grad(loss, places)(*arrays), tangents, strict=True))

    return [(jvp(each, arrays, tangents)[1], grad(each, places)(*arrays)) for each in (slope, slope_by_gradients)]


@pytest.mark.parametrize("name", EVERY_OP)
def test_the_tangent_of_any_of_the_operands(name):
    ours, theirs, shapes = EVERY_OP[name]
    arrays = random(shapes)
    ours(*arrays)  # leaves a plan that must not serve the next call
    for tangents in list(itertools.product(*([each, None] for each in random(shapes))))[:-1]:
        assert_close(dual_tangent(ours, arrays, tangents), dual_tangent(theirs, arrays, tangents))


@pytest.mark.parametrize("name", EVERY_OP)
def test_second_derivatives_in_every_order(name):
    ours, theirs, shapes = EVERY_OP[name]
    arrays = random(shapes)
    tangents = random(shapes)
    assert_close(second_derivatives(ours, arrays, tangents), second_derivatives(theirs, arrays, tangents))


@pytest.mark.parametrize("name", ["matmul", "silu", "causal softmax"])
def test_the_kernels_of_second_derivatives(quick_backend, name):
    ours, theirs, shapes = EVERY_OP[name]
    arrays = random(shapes)
    tangents = random(shapes)
    with host_arrays_on(quick_backend.device):
        found = jvp(grad(lambda *arrays: ours(*arrays).sin().sum()), arrays, tangents)
    assert_close(found, jvp(grad(lambda *arrays: theirs(*arrays).sin().sum()), arrays, tangents))


def test_jacobians_and_hessians():
    ours, theirs, _ = EVERY_OP["matmul"]
    arrays = random([(3,), (3, 2), (2,)])
    for transform in torch.func.jacfwd, torch.func.hessian, lambda each: torch.func.jacfwd(torch.func.jacfwd(each)):
        assert_close(transform(ours)(*arrays), transform(theirs)(*arrays))


def test_a_tangent_can_be_differentiated_in_reverse():
    def gradients(function):
        return torch.autograd.grad(dual_tangent(function, arrays, arrays).square().sum(), arrays)

    ours, theirs, shapes = EVERY_OP["matmul"]
    arrays = [each.requires_grad_() for each in random(shapes)]
    assert_close(gradients(ours), gradients(theirs))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.int8])
def test_a_tangent_has_its_results_type(dtype):
    def product(a, b, bias):
        return ops.matmul(a, b, bias=bias, out_dtype=torch.float16)

    a, b, bias = torch.ones(3, 5).to(dtype), torch.ones(5, 2).to(dtype), torch.ones(2)
    tangents = (a, b, bias) if dtype.is_floating_point else (None, None, bias)
    wanted = torch.full((3, 2), 11 if dtype.is_floating_point else 1, dtype=torch.float16)
    assert_close(dual_tangent(product, (a, b, bias), tangents), wanted)


def test_an_operand_with_no_tangent_is_not_multiplied_by_zeros():
    a = torch.full((2, 2), torch.inf)
    assert dual_tangent(ops.matmul, (a, torch.ones(2, 2)), (torch.ones(2, 2), None)).eq(2).all()


def by_a_bare_kernel(x, y, dy):
    _power[(1,)](dy, dx := torch.empty_like(dy), 4, 1, 16)
    return dx


@pytest.mark.parametrize(
    ("gradient", "message"),
    [
        (None, "tests.copy has no gradient rule"),
        (by_a_bare_kernel, "forward mode differentiates the gradient of tests.copy, but argument 'x'"),
        (lambda x, y, dy: power(dy.detach(), exponent=1), "but autograd cannot follow it"),
    ],
)
def test_a_users_op_never_gets_a_tangent_of_zero_for_want_of_a_rule(gradient, message):
    copy = ops.define("tests.copy", lambda x: x)(lambda x, y: _power[(1,)](x, y, 4, 1, 16))
    if gradient:
        copy.gradient(gradient)
    arrays = random([(4,)])
    for differentiate in jvp, dual_tangent:
        with pytest.raises(tegula.LaunchError, match=message):
            differentiate(copy, arrays, arrays)
