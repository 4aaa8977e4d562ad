"""Constants are rounded as the types' own library rounds them."""

import ml_dtypes
import numpy as np

from tegula.backends.cuda.emit.arithmetic import literal
from tegula.ir.types import BF16


def test_bfloat16_literals_round_to_nearest_even():
    high = np.array([0, 1, 0x3F80, 0x3F81, 0x7F7F, 0x8000, 0xBF81, 0xFF7F], np.uint32) << 16
    low = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    numbers = np.float32([*(high[:, None] | low).view(np.float32).flat, np.inf, -np.inf, np.nan])
    with np.errstate(over="ignore"):
        expected = numbers.astype(ml_dtypes.bfloat16).view(np.uint16)
    assert [literal(float(number), BF16) for number in numbers] == [f"(bf16){bits:#x}" for bits in expected]
