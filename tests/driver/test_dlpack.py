import gc
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch

from tegula.driver import dlpack
from tegula.errors import DtypeError, LaunchError


def test_a_view_keeps_its_address_and_strides():
    view = np.zeros((4, 6), np.int16)[1:, ::-2]
    tensor = dlpack.read_array(view)
    assert tensor[:-1] == (view.ctypes.data, np.int16, (3, 3), (6, -2), dlpack.CPU, 0, False)


def test_a_read_only_array_says_so():
    assert dlpack.read_array(np.broadcast_to(np.float32(1), (3,))).read_only


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_narrow_floats_are_read_from_old_and_new_capsules(name):
    array = torch.zeros(2, 3, dtype=getattr(torch, name)).T
    for tensor in dlpack.read_array(array), dlpack.read_capsule(torch.utils.dlpack.to_dlpack(array)):
        assert tensor[:4] == (array.data_ptr(), getattr(ml_dtypes, name), (3, 2), (1, 3))


def test_a_scalar_has_no_axes():
    assert dlpack.read_array(np.array(True))[1:4] == (bool, (), ())


def test_the_array_lives_as_long_as_what_was_read():
    array = np.zeros(3)
    alive, tensor = weakref.ref(array), dlpack.read_array(array)
    del array
    assert alive() is not None
    del tensor
    gc.collect()
    assert alive() is None


def test_a_capsule_of_ours_names_its_device_and_type():
    tensor = dlpack.Tensor(4096, np.dtype(ml_dtypes.bfloat16), (2, 3), (1, 2), dlpack.CUDA, 5, False, None)
    for versioned in False, True:
        assert dlpack.read_capsule(dlpack.make_capsule(tensor, versioned=versioned))[:-1] == tensor[:-1]


def test_what_cannot_be_read_is_refused():
    with pytest.raises(DtypeError, match="no type for"):
        dlpack.read_array(np.zeros(2, np.complex64))
    with pytest.raises(LaunchError, match="cannot be shared"):
        dlpack.read_array(torch.zeros(2, requires_grad=True))
    capsule = torch.utils.dlpack.to_dlpack(torch.zeros(2))
    torch.from_dlpack(capsule)
    with pytest.raises(LaunchError, match="not been consumed"):
        dlpack.read_capsule(capsule)
