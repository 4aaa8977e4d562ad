import copy
import pickle

import pytest
import torch

from tegula import ops


@ops.define("tests.squared", results=lambda x: (x.shape, x.dtype))
def squared(x, y):
    y.write(x.numpy() ** 2)


@squared.gradient
def _(x, y, gradient):
    return 2 * x * gradient


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda op: pickle.loads(pickle.dumps(op))])
def test_a_copy_of_an_op_keeps_its_gradient(duplicate):
    x = torch.tensor([3.0], requires_grad=True)
    duplicate(squared)(x).backward()
    assert x.grad == 6
