"""Calls of every op, which each graph framework must compute and differentiate as PyTorch's own functions do."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

import tegula
import tegula.language as tl
from tegula import ops


@tegula.jit
def _power(x, y, size, exponent, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value, product = tl.load(x + at, at < size), tl.full([BLOCK], 1, x.dtype.element_ty)
    for _ in range(exponent):
        product *= value
    tl.store(y + at, product, at < size)


@ops.define("tests.power", results=lambda x, *, exponent: x)
def power(x, y, *, exponent=2):
    if exponent < 0:
        raise ValueError("the exponent is negative")
    _power[(tegula.cdiv(x.size, 16),)](x, y, x.size, exponent, 16)


@power.gradient
def _(x, y, dy, *, exponent):
    return exponent * power(x, exponent=exponent - 1) * dy


class Case(NamedTuple):
    function: Any
    reference: Any
    shapes: list  # the first axis of the first is a batch

    def arrays(self):
        rng = np.random.default_rng(0)
        return [rng.standard_normal(shape).astype(np.float32) for shape in self.shapes]

    def expected(self):
        """The result, and the gradients of the sum of its squares."""
        tensors = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in self.arrays()]
        result = self.reference(*tensors)
        return [each.detach().numpy() for each in (result, *torch.autograd.grad(result.square().sum(), tensors))]

    def expected_tangents(self):
        """Those of the result and of the gradients, where each operand is its own tangent."""
        tensors = tuple(torch.tensor(array, dtype=torch.float64) for array in self.arrays())
        gradients = torch.func.grad(lambda *each: self.reference(*each).square().sum(), tuple(range(len(tensors))))
        _, tangents = torch.func.jvp(lambda *each: (self.reference(*each), *gradients(*each)), tensors, tensors)
        return [each.numpy() for each in tangents]

    def check(self, found, wanted=None):
        for array, expected in zip(found, wanted or self.expected(), strict=True):
            assert tuple(array.shape) == expected.shape
            np.testing.assert_allclose(np.asarray(array), expected, rtol=1e-4, atol=1e-5 * np.abs(expected).max())


_SAMPLED, _SOFTMAX = ops.blocksparse.matmul([[1]], 16, "sdd", trans_b=True), ops.blocksparse.softmax([[1]], 16)

CASES = {
    "matmul": Case(
        lambda a, b, bias: ops.matmul(a, b, bias=bias, activation="gelu"),
        lambda a, b, bias: functional.gelu(a @ b + bias),
        [(2, 3, 5), (5, 7), (7,)],
    ),
    "dot": Case(lambda a, b: ops.dot(a, b, False, True), lambda x, y: x @ y.T, [(6, 5), (7, 5)]),
    "tiled": Case(
        lambda a, b, c: sum(ops.tiled_matmul([[a]], [[b, c]])[0]), lambda x, y, z: x @ (y + z), [(3, 5), (5, 7), (5, 7)]
    ),
    "conv": Case(
        lambda x, w: ops.conv(x, w, stride=[2], padding=1),
        lambda x, w: functional.conv1d(x, w, stride=2, padding=1),
        [(2, 3, 9), (4, 3, 3)],
    ),
    "blocksparse": Case(
        lambda a, b: _SOFTMAX(_SAMPLED(a, b), scale=0.5),
        lambda a, b: (0.5 * a @ b.mT).softmax(-1),
        [(2, 1, 16, 16), (2, 1, 16, 16)],
    ),
    "defined": Case(lambda x: power(x, exponent=3), lambda y: y**3, [(4, 9)]),
}
