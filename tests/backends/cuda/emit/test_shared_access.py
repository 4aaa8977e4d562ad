import numpy as np
import pytest

import tegula
import tegula.language as tl
from tests.language.tiles import assert_equal, small_integers


@tegula.jit
def product(a, b, c, N: tl.constexpr):
    rows = tl.arange(0, 16)[:, None]
    inner = tl.arange(0, 64)
    columns = tl.arange(0, N)[None, :]
    total = tl.dot(tl.load(a + rows * 64 + inner[None, :]), tl.load(b + inner[:, None] * N + columns))
    tl.store(c + rows * N + columns, total)


@pytest.mark.parametrize("backend", ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize(("columns", "is_long"), [(16, False), (64, True)])
def test_a_long_run_of_stores_is_kept_from_nvrtcs_search_for_dead_ones(backend, columns, is_long):
    a = small_integers(16, 64).astype(np.float16)
    b = small_integers(64, columns).astype(np.float16)
    c = np.zeros((16, columns), np.float32)
    options = {"num_warps": 1, "binding_hints": True}
    source = product.for_target("sm_90a").compile(a, b, c, columns, **options).asm["cuda"]
    assert ("keep_stores();" in source) == is_long
    product[(1,)](a, b, c, columns, **options)
    assert_equal(c, a.astype(np.float32) @ b.astype(np.float32))
