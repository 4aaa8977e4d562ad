"""What kernel packages pass in place of tensors, and write in their combining functions."""

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tegula.compat.wrappers import WrapperAdapter
from tegula.runtime.arrays import BY_METHOD


@tegula.jit
def is_floating(x):
    return (x + tl.zeros((1,), tl.int1)).dtype.is_floating()


@tegula.jit
def larger_or_nan(a, b):
    wins = a > b
    if is_floating(a):
        wins |= a != a
    return tl.where(wins, a, b)


@tegula.jit
def running_max(x, out, stride):
    index = tl.arange(0, 5)
    tl.store(out + index, tl.associative_scan(tl.load(x + index * stride), 0, larger_or_nan))


class Reversed:
    """A view with a negative stride, which PyTorch cannot make."""

    def __init__(self, base):
        self.base, self.dtype, self.shape, self.device = base, base.dtype, base.shape, base.device

    def data_ptr(self):
        return self.base[-1:].data_ptr()

    def stride(self):
        return (-1,)


def test_a_combining_function_may_make_a_tile_to_ask_for_its_type(host_backend):
    out = np.zeros(5, np.float32)
    running_max[(1,)](np.array([1, 3, 2, np.nan, 4], np.float32), out, 1)
    np.testing.assert_array_equal(out, [1, 3, 3, np.nan, np.nan])


def test_an_object_with_data_ptr_is_an_array(host_backend, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setitem(BY_METHOD, "data_ptr", WrapperAdapter())
    view, out = Reversed(torch.tensor([9, 1, 5, 2, 3])), torch.zeros(5, dtype=torch.int64)
    running_max[(1,)](view, out, -1)
    assert out.tolist() == [3, 3, 5, 5, 9]
    del view.shape
    with pytest.raises(tegula.LaunchError, match=r"argument 'x'.*lacks shape"):
        running_max[(1,)](view, out, -1)


def test_a_function_marked_as_tritons_builtin_gets_wrapped_constants():
    def doubled(number):
        return tl.constexpr(2 * number.value)

    doubled.__triton_builtin__ = True

    @tegula.jit
    def kernel(out, DOUBLED: tl.constexpr):
        tl.store(out, tl.sum(tl.arange(0, DOUBLED(3))))

    out = np.zeros(1, np.int32)
    kernel[(1,)](out, doubled)
    assert out[0] == 15
