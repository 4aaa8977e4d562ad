"""A product's gradient rule is traced once for its shapes, and its tape serves other values and layouts."""

from unittest import mock

import pytest
import torch

from tegula import ops
from tegula.frameworks.torch.tapes import tape_for
from tegula.library.matmul import MATMUL
from tegula.runtime.devices import host_arrays_on, interpreter


@pytest.fixture(autouse=True)
def fresh():
    tape_for.cache_clear()
    with host_arrays_on(interpreter(None)):
        yield


def check(rows, seed, frozen=(), by_columns=False):
    generator = torch.Generator().manual_seed(seed)
    a, b, bias = (torch.randint(-3, 4, shape, generator=generator).float() for shape in ((2, rows, 4), (4, 5), (5,)))
    inputs = a, b.T.contiguous().T if by_columns else b, bias
    wanted = [each.requires_grad_() for place, each in enumerate(inputs) if place not in frozen]
    results = ops.matmul(*inputs[:2], bias=bias), a @ inputs[1] + bias
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), wanted) for each in results), rtol=0, atol=0)


def test_a_rule_runs_once_for_its_shapes_and_the_gradients_that_are_wanted():
    with mock.patch.object(MATMUL, "gradient", wraps=MATMUL.gradient) as rule:
        check(3, seed=0)
        check(3, seed=1, by_columns=True)
        assert rule.call_count == 1
        check(2, seed=2)
        check(3, seed=3, frozen=[1])
        assert rule.call_count == 3
