"""The ops that take integers or scales beside their operands, in each framework's graphs."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch

from tegula import ops
from tegula.errors import LaunchError
from tests.frameworks.cases import Case
from tests.library import references


class Indexed(NamedTuple):
    """Both functions take the integers first."""

    function: Any
    reference: Any
    shapes: list
    integers: list

    def case(self, as_array):
        reference = partial(self.reference, torch.tensor(self.integers))
        return Case(partial(self.function, as_array(np.array(self.integers, np.int32))), reference, self.shapes)


CASES = {
    "attention": Indexed(
        lambda n, q, k, v: ops.attention(q, k, v, is_causal=True, scale=0.5, window=(2, None), lengths=n),
        lambda n, q, k, v: references.attention(q, k, v, True, 0.5, (2, None), n),
        [(2, 4, 3, 8), (2, 2, 6, 8), (2, 2, 6, 5)],
        [5, 2],
    ),
    "grouped": Indexed(
        lambda ends, a, b: ops.grouped_matmul(a, b, ends),
        lambda ends, a, b: references.grouped_matmul(a, b, ends),
        [(7, 4), (2, 4, 3)],
        [2, 6],
    ),
    "scaled": Indexed(
        lambda _, a, b, scales: ops.matmul(a, b, scale_a=scales, scale_b=0.5),
        lambda _, a, b, scales: references.scaled(a, scales) @ b / 2,
        [(6, 4), (4, 3), (3, 1)],
        [0],
    ),
}
each_op = pytest.mark.parametrize("name", CASES)


@each_op
def test_torch_compile_with_symbolic_sizes(name):
    case = CASES[name].case(torch.tensor)
    tensors = [torch.tensor(array, requires_grad=True) for array in case.arrays()]
    torch.compiler.reset()
    result = torch.compile(case.function, fullgraph=True, dynamic=True, backend="aot_eager")(*tensors)
    case.check([result.detach(), *torch.autograd.grad(result.square().sum(), tensors)])


def test_torch_compile_with_a_flag_that_depends_on_a_size():
    def attend(q, k):
        return ops.attention(q, k, k, is_causal=q.shape[2] > 2)

    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    k = torch.linspace(-1, 1, 48).reshape(1, 1, 6, 8)
    for queries in 3, 2:
        q = torch.ones(1, 1, queries, 8)
        torch.testing.assert_close(compiled(q, k), references.attention(q, k, k, queries > 2))


@each_op
def test_jax_under_jit_grad_and_vmap(name):
    jax = pytest.importorskip("jax")
    case = CASES[name].case(jax.numpy.asarray)
    first, *others = map(jax.numpy.asarray, case.arrays())
    gradients = jax.grad(lambda *arrays: (case.function(*arrays) ** 2).sum(), range(len(case.shapes)))
    both = jax.vmap(lambda x: (case.function(x, *others), *gradients(x, *others)))
    case.check([stack[1] for stack in jax.jit(both)(jax.numpy.stack([-first, first]))])


@each_op
def test_tensorflow_with_unknown_sizes(name):
    tf = pytest.importorskip("tensorflow")
    case = CASES[name].case(tf.constant)

    @tf.function(input_signature=[tf.TensorSpec([None] * len(shape)) for shape in case.shapes])
    def with_gradients(*tensors):
        result = case.function(*tensors)
        return [result, *tf.gradients(tf.reduce_sum(result**2), list(tensors))]

    case.check(with_gradients(*case.arrays()))


@pytest.mark.parametrize("name", ["grouped", "scaled"])
def test_forward_mode_and_second_derivatives(name):
    case = CASES[name].case(torch.tensor)
    tensors = tuple(map(torch.tensor, case.arrays()))
    gradients = torch.func.grad(lambda *each: case.function(*each).square().sum(), tuple(range(len(tensors))))
    _, tangents = torch.func.jvp(lambda *each: (case.function(*each), *gradients(*each)), tensors, tensors)
    case.check(tangents, case.expected_tangents())


def test_forward_mode_through_attention():
    jax = pytest.importorskip("jax")
    case = CASES["attention"].case(jax.numpy.asarray)
    arrays = tuple(map(jax.numpy.asarray, case.arrays()))
    case.check([jax.jvp(case.function, arrays, arrays)[1]], case.expected_tangents()[:1])


def test_tensorflows_forward_mode_through_attention():
    tf = pytest.importorskip("tensorflow")
    case = CASES["attention"].case(tf.constant)
    tensors = list(map(tf.constant, case.arrays()))
    with tf.autodiff.ForwardAccumulator(tensors, tensors) as accumulator:
        result = case.function(*tensors)
    case.check([accumulator.jvp(result)], case.expected_tangents()[:1])


def test_a_second_derivative_through_attention_is_refused():
    q = torch.ones(1, 1, 2, 8, requires_grad=True)
    [gradient] = torch.autograd.grad(ops.attention(q, q, q).sum(), q, create_graph=True)
    with pytest.raises(LaunchError, match="attention has no second derivative"):
        gradient.sum().backward()
