"""Products with random tiles, types, orders and options, which reach the rings, roles and clusters that few random
kernels do. TEGULA_TEST_PRODUCTS=A:B makes a longer run."""

import os
import random

import ml_dtypes
import numpy as np
import pytest

from tests.language.test_products import by_descriptors, by_pointers, check_product

SEEDS = range(*map(int, os.environ.get("TEGULA_TEST_PRODUCTS", "0:4").split(":")))
TYPES = [np.float16, np.float16, ml_dtypes.bfloat16, np.float32, np.int8, ml_dtypes.float8_e4m3fn]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_product_is_exact(backend, seed):
    chance = random.Random(seed)
    dtype, warps = chance.choice(TYPES), chance.choice([2, 4, 4, 8, 8, 12])
    options = {"num_warps": warps, "num_stages": chance.randint(1, 5), "num_ctas": chance.choice([1, 1, 2, 2, 4])}
    options |= {"persistent": chance.random() < 0.5, "launch_pdl": chance.random() < 0.5}
    rows = chance.choice([16 * warps, 16 * warps, 64, 72, 80, 128, 208]) * options["num_ctas"]
    depth = chance.choice([32, 64, 96, 128, 256]) // np.dtype(dtype).itemsize
    block = (rows, chance.choice([16, 40, 64, 96, 128, 144, 192]), depth)
    sizes = tuple(chance.choice([chance.randint(1, 3 * side), 2 * side, 16 * chance.randint(1, 20)]) for side in block)
    kernel, order = chance.choice([by_descriptors, by_pointers]), chance.choice(["nn", "nt", "tn", "tt"])
    check_product(kernel, sizes, dtype, order, block, options)
