import math

import numpy as np
import pytest

from tegula.backends.interpreter.functions import function_named
from tegula.ir.functions import SIGNATURES
from tegula.ir.types import F32, F64, I32, I64, U64

inf, nan = math.inf, math.nan


def call(name, element, *numbers):
    with np.errstate(all="ignore"):
        return function_named(name, element)(*(np.dtype(element.numpy).type(each) for each in numbers))


@pytest.mark.parametrize("element", [F32, F64], ids=str)
def test_every_function_takes_any_number_and_keeps_its_shape(element):
    x = np.array([[0, -0.0, 1, -1, 0.5], [-3, 1e38, inf, -inf, nan]], element.numpy)
    for name, signature in SIGNATURES.items():
        if signature[0] != "w":
            operands = [x if letter != "i" else np.ones(x.shape, np.int32) for letter in signature[:-2]]
            with np.errstate(all="ignore"):
                function = function_named(name, element)
                tile, one = function(*operands), function(*(each[0, 4] for each in operands))
            assert (tile.shape, tile.dtype) == (x.shape, np.int32 if signature[-1] == "i" else x.dtype), name
            np.testing.assert_allclose(one, tile[0, 4], 1e-15, err_msg=name)


@pytest.mark.parametrize(
    ("name", "numbers", "expected"),
    [
        ("cyl_bessel_i0", [1], 1.2660658777520084),
        ("cyl_bessel_i1", [-10], -2670.988303701255),
        ("erfcx", [30], 0.018795888861416751),
        ("erfinv", [1e-20], 1e-20 * math.sqrt(math.pi) / 2),
        ("erfinv", [-1], -inf),
        ("erfcinv", [math.erfc(6)], 6),
        ("normcdfinv", [0.975], 1.959963984540054),
        ("sinpi", [1e15 + 1.5], -1),
        ("cospi", [7.5], 0),
        ("round", [0.49999999999999994], 0),
        ("round", [-2.5], -3),
        ("rint", [-2.5], -2),
        ("remainder", [7, 2], -1),
        ("lgamma", [-1], inf),
        ("logb", [5e-324], -1074),
        ("ilogb", [inf], 2**31 - 1),
        ("ilogb", [nan], -(2**31)),
        ("fma", [1e308, 2, -1e308], 1e308),
    ],
)
def test_functions_that_numpy_lacks(name, numbers, expected):
    assert call(name, F64, *numbers) == pytest.approx(expected, rel=1e-14, abs=0)


def test_a_float32_fma_rounds_once():
    # The product is a tie between two floats, and the sum is off the tie by less than a float64 can show.
    tie = 1 + 2.0**-12
    assert call("fma", F32, tie, tie, 2.0**-80) == 1 + 2.0**-11 + 2.0**-23
    assert call("fma", F32, tie, tie, -(2.0**-80)) == 1 + 2.0**-11


def test_functions_of_bits():
    assert [call(name, I32, 1) for name in ("brev", "clz", "popc")] == [-(2**31), 31, 1]
    assert [call(name, I64, -1) for name in ("brev", "clz", "popc")] == [-1, 0, 64]
    assert (call("mulhi", I32, -1, 1), call("mulhi", U64, 2**64 - 1, 2**64 - 1)) == (-1, 2**64 - 2)
