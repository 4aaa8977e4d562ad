"""The ways that a convolution takes only on a GPU: shared launches, and clusters along K."""

import ml_dtypes
import pytest

from tegula import ops
from tests.library.arrays import H100, kernel_names, planned_for
from tests.library.convolution.cases import Case
from tests.library.costs.test_hopper import compiled_product, unset

BF16 = ml_dtypes.bfloat16
FIRST = ("first",) * 3


def test_a_channels_first_layer_has_one_launch_for_its_copies(copies_pay):
    with planned_for(H100) as record:
        Case(2, 24, 20, (5, 4), (3, 3), padding=1, layouts=FIRST, dtype=BF16).check()
    assert kernel_names(record) == ["copy_each", "window_product"] * 2 + ["copy_each", "filter_product", "add_slices"]


def test_a_copy_turns_whole_vectors_in_registers():
    x, w = unset(8, 256, 56, 56), unset(64, 3, 3, 256).transpose(0, 3, 1, 2)
    explained = compiled_product(lambda: ops.conv(x, w), "copy_each")[0].explain()
    for words in "load: 16 bytes at a time", "store: 16 bytes at a time", " 0 bytes of shared memory":
        assert words in explained


@pytest.mark.parametrize("seed", range(3))
def test_random_layers_in_tf32(copies_pay, seed):
    with planned_for(H100):
        Case.drawn(30 + seed, rank=2).check(precision="tf32")


def test_few_tiles_share_k_in_a_cluster():
    with planned_for(H100) as record:
        Case(1, 128, 16, (6, 6), (3, 3), dtype=BF16).check("features")
        Case(1, 16, 16, (1200,), (2,), dtype=BF16).check("filter")
    assert kernel_names(record) == ["window_product", "filter_product"]
    x, w = (unset(*shape).transpose(0, 3, 1, 2) for shape in ((2, 9, 9, 512), (48, 3, 3, 512)))
    assert "8 blocks share the trips" in compiled_product(lambda: ops.conv(x, w))[0].explain()
