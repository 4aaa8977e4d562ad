"""How the operands of `mma.sync` reach their registers."""

import re

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tests.language.tiles import positions


@tegula.jit
def product(a, b, c, TURNED: tl.constexpr):
    x, y = tl.load(a + positions((32, 32))), tl.load(b + positions((32, 32)))
    if TURNED:
        x, y = tl.trans(x), tl.trans(y)
    tl.store(c + positions((32, 32)), tl.dot(x, y))


@pytest.mark.parametrize("turned", [False, True])
def test_ldmatrix_fills_registers_in_the_order_that_the_product_takes_them(turned):
    arrays = np.zeros((32, 32), np.float16), np.zeros((32, 32), np.float16), np.zeros((32, 32), np.float32)
    ptx = product.for_target("sm_80").compile(*arrays, turned, num_warps=1).asm["ptx"]
    loaded = " ".join(re.findall(r"ldmatrix\S* \{(.*?)\}", ptx))
    operands = re.findall(r"mma\.sync\S* \{.*?\}, \{(.*?)\}, \{(.*?)\}", ptx)
    assert operands
    assert all(a in loaded and b in loaded for a, b in operands)
