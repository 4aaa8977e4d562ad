import random
from types import SimpleNamespace

import pytest

from tegula.ir.types import BF16, F8E4, F32, F64
from tegula.library.costs.configurations import ranked
from tegula.library.costs.problems import Problem, Storage
from tegula.runtime.arithmetic import cdiv
from tests.library.arrays import H100


def best(m, n, k, device=H100, element=BF16, **more):
    keywords, slices = ranked(Problem([m], [n], k, 1, element, element, **more), device)[0]
    return keywords, slices * cdiv(m, keywords["BLOCK_M"]) * cdiv(n, keywords["BLOCK_N"]) * keywords.get("num_ctas", 1)


@pytest.mark.parametrize("side", [2048, 4096, 8192])
def test_large_products_get_the_widest_tile_in_clusters(side):
    tile = {"BLOCK_M": 256, "BLOCK_N": 256, "BLOCK_K": 64, "GROUP_M": 8}
    options = {"num_warps": 8, "num_stages": 4, "num_ctas": 2, "persistent": side > 2048}  # which is one wave
    assert best(side, side, side)[0] == tile | options


@pytest.mark.parametrize("shape", [(1024, 1024, 1024), (16, 8192, 8192), (128, 128, 65536)])
def test_small_results_still_fill_a_wave(shape):
    assert 120 <= best(*shape)[1] <= H100.processors


def test_tiles_that_divide_every_part_win_over_wider_ones():
    keywords, _ = ranked(Problem([16384], [1536, 128, 128], 12288, 1, BF16, BF16), H100)[0]
    assert (keywords["BLOCK_M"], keywords["BLOCK_N"]) == (512, 128)


def test_a_tile_has_an_odd_height_only_where_its_rows_lie_along_k():
    plain, turned = (best(832, 5952, 3392, a=Storage(along_k))[0]["BLOCK_M"] for along_k in (True, False))
    assert (plain % 208, turned % 64) == (0, 0)


def test_row_major_tf32_gets_a_tile_that_divides_it():
    keywords, blocks = best(1152, 3072, 4096, element=F32, tf32=True)
    assert (keywords["BLOCK_M"], keywords["BLOCK_N"], keywords["num_warps"], blocks) == (288, 192, 12, 128)


@pytest.mark.parametrize("threads", [1, 2, 16, 64])
def test_every_thread_has_work(threads):
    keywords, programs = best(1024, 1024, 1024, SimpleNamespace(target="cpu", processors=threads), F32)
    assert programs >= threads
    assert keywords["BLOCK_N"] >= 128


@pytest.mark.parametrize("element", [F8E4, BF16, F32, F64])
def test_all_shapes_share_a_few_variants_that_fit(element):
    rng = random.Random(0)
    found = {
        tuple(best(*(int(2 ** rng.uniform(0, 15)) for _ in range(3)), element=element)[0].items()) for _ in range(200)
    }
    assert len(found) <= {1: 80, 2: 80, 4: 4, 8: 5}[element.size]
    for keywords in map(dict, found):
        m, n, blocks = keywords["BLOCK_M"], keywords["BLOCK_N"], keywords["num_ctas"]
        stage = min(m // blocks + n, m + n // blocks) * keywords["BLOCK_K"] * element.size
        assert stage * keywords["num_stages"] + (16 << 10) <= H100.shared_bytes
