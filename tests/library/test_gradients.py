import itertools

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

import tegula
from tegula import ops
from tegula.runtime.devices import host_arrays_on, interpreter
from tests.library.arrays import small_integers


@pytest.fixture(autouse=True)
def interpreted():
    with host_arrays_on(interpreter(None)):
        yield


def leaf(*shape, dtype=torch.float64, seed=0):
    return (torch.from_numpy(small_integers(*shape, seed=seed)) / 2).to(dtype).requires_grad_()


def assert_same_gradients(ours, theirs, leaves, **tolerances):
    assert_close(ours, theirs, **tolerances)
    seed = leaf(*ours.shape, dtype=ours.dtype, seed=9).detach()
    assert_close(torch.autograd.grad(ours, leaves, seed), torch.autograd.grad(theirs, leaves, seed), **tolerances)


def test_the_gradients_of_a_sum_of_ones(quick_backend):
    a, b = torch.ones(3, 5, requires_grad=True), torch.ones(5, 7, requires_grad=True)
    with host_arrays_on(quick_backend.device):
        ops.dot(a, b).sum().backward()
    assert a.grad.eq(7).all()
    assert b.grad.eq(3).all()


@pytest.mark.parametrize(("turn_a", "turn_b"), list(itertools.product([False, True], repeat=2)))
def test_dot_with_every_flag(turn_a, turn_b):
    a, b = leaf(*(3, 5)[:: -1 if turn_a else 1]), leaf(*(5, 7)[:: -1 if turn_b else 1])
    assert_same_gradients(ops.dot(a, b, turn_a, turn_b), (a.T if turn_a else a) @ (b.T if turn_b else b), (a, b))


@pytest.mark.parametrize(
    "shapes",
    [
        [(5,), (5,), ()],
        [(5,), (2, 5, 7), (7,)],
        [(2, 3, 5), (5,), (2, 1)],
        [(2, 4, 3, 5), (5, 7), (4, 1, 7)],
        [(2, 1, 3, 5), (4, 5, 7), (7,)],
        [(3, 5), (0, 5, 7), (7,)],
        [(3, 0), (0, 7), (3, 7)],
    ],
    ids=str,
)
def test_broadcast_operands_get_summed_gradients(shapes):
    a, b, bias = leaves = [leaf(*shape) for shape in shapes]
    assert_same_gradients(ops.matmul(a, b, bias=bias), a @ b + bias, leaves)


@pytest.mark.parametrize("activation", ["relu", "gelu", "silu"])
def test_activations(activation):
    a, b, bias = leaves = leaf(3, 5), leaf(5, 7), leaf(7)
    theirs = getattr(torch.nn.functional, activation)(a @ b + bias)
    assert_same_gradients(ops.matmul(a, b, bias=bias, activation=activation), theirs, leaves, atol=1e-13, rtol=0)


def test_gelu_tanh_and_two_derivatives_from_its_tails_to_its_middle():
    x = torch.tensor([[-1e30, -40, -6, -1, 0, 0.3, 2, 40, 1e30]], dtype=torch.float64, requires_grad=True).T

    def derivatives(y):
        [slope] = torch.autograd.grad(y.sum(), x, create_graph=True)
        return y, slope, *torch.autograd.grad(slope.sum(), x)

    found = derivatives(ops.matmul(x, torch.ones(1, 1, dtype=torch.float64), activation="gelu_tanh"))
    assert_close(found, derivatives(torch.nn.functional.gelu(x, approximate="tanh")), atol=1e-13, rtol=1e-13)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_gradients_have_their_operands_types(dtype):
    a, b, bias = leaf(3, 5, dtype=dtype), leaf(5, 2, dtype=dtype), leaf(2, dtype=torch.float32)
    ops.matmul(a, b, bias=bias, out_dtype=torch.float32).sum().backward()
    assert a.grad.dtype == b.grad.dtype == dtype
    assert_close(a.grad.float(), b.float().sum(1).expand(3, 5))
    assert_close(bias.grad, torch.full((2,), 3.0))


def test_one_operand_alone_may_need_a_gradient():
    for index in range(3):
        a, b, bias = leaves = [x.detach() for x in (leaf(3, 5), leaf(5, 7), leaf(7))]
        ops.matmul(a, b, bias=bias)  # leaves a plan that must not serve the next call
        leaves[index].requires_grad_()
        assert_same_gradients(ops.matmul(a, b, bias=bias), a @ b + bias, leaves[index])


def test_second_derivatives_and_torch_func():
    a, b = leaf(3, 5), leaf(5, 7)

    def penalty(product):
        return torch.autograd.grad(product(a, b).square().sum(), a, create_graph=True)[0]

    assert_same_gradients(penalty(ops.matmul), penalty(torch.matmul), (a, b))
    assert_close(torch.func.grad(lambda a: ops.matmul(a, b).sum())(a), b.sum(1).expand(3, 5))


def test_tiled_matmul_to_the_second_derivative():
    a, b = [[leaf(m, k) for k in (2, 3)] for m in (4, 5)], [[leaf(k, n) for n in (6, 7, 8)] for k in (2, 3)]
    leaves = [tile for row in (*a, *b) for tile in row]

    def joined(tiles):
        return torch.cat([torch.cat(row, 1) for row in tiles])

    def penalty(product):
        return torch.cat([x.flatten() for x in torch.autograd.grad(product.square().sum(), leaves, create_graph=True)])

    assert_same_gradients(penalty(joined(ops.tiled_matmul(a, b))), penalty(joined(a) @ joined(b)), leaves)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script:DeprecationWarning")  # forward mode uses it
def test_a_gradient_is_never_lost_in_silence():
    a, b, out = leaf(3, 5), leaf(5, 7), torch.empty(3, 7, dtype=torch.float64)
    with torch.no_grad():
        assert not ops.matmul(a, b, out=out).requires_grad
    with pytest.raises(tegula.LaunchError, match="a needs a gradient, which cannot pass through `out`"):
        ops.matmul(a, b, out=out)
    with pytest.raises(tegula.LaunchError, match="a is an array of NumPy, but b is an array of PyTorch"):
        ops.matmul(np.ones((3, 5)), b)
    with forward_ad.dual_level(), pytest.raises(tegula.LaunchError, match="cannot pass through `out`"):
        ops.matmul(forward_ad.make_dual(a.detach(), a.detach()), b.detach(), out=out)
    [slopes] = torch.autograd.grad(ops.matmul(a, b, activation="silu").sum(), a, create_graph=True)
    [curvatures] = torch.autograd.grad(slopes.sum(), a, create_graph=True)
    with pytest.raises(tegula.LaunchError, match="has no gradient rule, so it cannot be differentiated"):
        curvatures.sum().backward()


def test_autograd_notices_that_a_saved_tensor_was_overwritten():
    a, saved = leaf(3, 3), torch.ones(3, 3, dtype=torch.float64)
    loss = (a * saved).sum()
    ops.matmul(a.detach(), a.detach(), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
