"""What must hold of the choices whatever the rates. tests/benchmarks checks them against measured times."""

import random
from types import SimpleNamespace

import pytest

from tegula.ir.types import BF16, F8E4, F32, F64, I8
from tegula.library.costs.configurations import ranked
from tegula.library.costs.engines import fine_tiles
from tegula.library.costs.problems import Problem
from tegula.runtime.arithmetic import cdiv
from tests.library.arrays import H100

A100 = SimpleNamespace(target="sm_80", processors=108, shared_bytes=163 << 10)
ADA = SimpleNamespace(target="sm_89", processors=128, shared_bytes=99 << 10)


def best(m, n, k, device=H100, element=BF16, batches=1, **more):
    """The keywords, and the number of blocks."""
    keywords, slices = ranked(Problem([m], [n], k, batches, element, element, **more), device)[0]
    programs = batches * slices * cdiv(m, keywords["BLOCK_M"]) * cdiv(n, keywords["BLOCK_N"])
    return keywords, programs * keywords.get("num_ctas", 1)


def random_shapes(count):
    chance = random.Random(0)
    return [[int(2 ** chance.uniform(0, 15)) for _ in range(3)] for _ in range(count)]


@pytest.mark.parametrize("side", [2048, 4096, 8192])
def test_large_products_get_large_tiles_that_share_their_loads(side):
    keywords, blocks = best(side, side, side)
    assert keywords["num_ctas"] > 1
    assert keywords["BLOCK_M"] * keywords["BLOCK_N"] >= 128 * 192 * keywords["num_ctas"]
    assert keywords["persistent"] == (blocks > H100.processors)


@pytest.mark.parametrize("shape", [(1024, 1024, 1024), (16, 8192, 8192), (128, 128, 65536)])
def test_small_results_still_fill_a_wave(shape):
    assert 120 <= best(*shape)[1] <= H100.processors


def test_tiles_that_divide_every_part_win_over_wider_ones():
    keywords, _ = ranked(Problem([16384], [1536, 128, 128], 12288, 1, BF16, BF16), H100)[0]
    assert 128 % keywords["BLOCK_N"] == 0


@pytest.mark.parametrize(
    "device", [H100, A100, SimpleNamespace(target="cpu", processors=8)], ids=["h100", "a100", "cpu"]
)
@pytest.mark.parametrize(("ms", "ns"), [([], [8]), ([8], []), ([], [])])
def test_a_result_with_no_parts_still_gets_a_tile(device, ms, ns):
    assert all(ranked(Problem(ms, ns, k, 1, element, element), device) for k in (16, 4096) for element in (BF16, F32))


def test_a_tile_has_an_odd_height_only_where_its_rows_lie_along_k():
    plain, turned = ({tile.m for tile in fine_tiles(BF16, along_k, False)} for along_k in (True, False))
    assert set(range(16, 289, 16)) <= plain
    assert all(height % 32 == 0 for height in turned - {16})


def test_row_major_tf32_gets_one_full_wave_of_tiles_that_divide_it():
    keywords, blocks = best(1152, 3072, 4096, element=F32, tf32=True)
    assert 1152 % keywords["BLOCK_M"] == 3072 % keywords["BLOCK_N"] == 0
    assert 120 <= blocks <= H100.processors


@pytest.mark.parametrize("device", [H100, A100])
@pytest.mark.parametrize("element", [BF16, F32, F64])
def test_many_tiny_products_get_tiny_tiles(device, element):
    keywords, _ = best(16, 16, 16, device, element, batches=65536)
    assert (keywords["BLOCK_M"], keywords["BLOCK_N"], keywords["persistent"]) == (16, 16, False)


def test_one_row_of_float32_gets_a_thin_tile_and_enough_blocks_to_stream_b():
    keywords, blocks = best(1, 4096, 4096, element=F32)
    assert keywords["BLOCK_M"] <= 8
    assert blocks >= H100.processors


@pytest.mark.parametrize("threads", [1, 2, 16, 64])
def test_every_thread_has_work(threads):
    keywords, programs = best(1024, 1024, 1024, SimpleNamespace(target="cpu", processors=threads), F32)
    assert programs >= threads
    assert keywords["BLOCK_N"] >= 128


@pytest.mark.parametrize("device", [H100, A100, ADA], ids=lambda device: device.target)
@pytest.mark.parametrize("element", [F8E4, BF16, F32, F64], ids=str)
def test_all_shapes_share_a_few_variants_that_fit(element, device):
    found = {tuple(best(*shape, device, element)[0].items()) for shape in random_shapes(200)}
    assert len(found) <= (80 if device is H100 and element.size <= 2 else 12)
    for keywords in map(dict, found):
        m, n, blocks = keywords["BLOCK_M"], keywords["BLOCK_N"], keywords["num_ctas"]
        stage = min(m // blocks + n, m + n // blocks) * keywords["BLOCK_K"] * element.size
        assert stage * keywords["num_stages"] + (16 << 10) <= device.shared_bytes


@pytest.mark.parametrize(
    "device", [H100, A100, SimpleNamespace(target="cpu", processors=8)], ids=["h100", "a100", "cpu"]
)
@pytest.mark.parametrize("element", [I8, BF16, F32], ids=str)
def test_candidates_are_distinct_and_leave_no_slice_empty(element, device):
    for m, n, k in [(0, 5, 7), (5, 7, 0), (2**31, 2**31, 2**31), *random_shapes(20)]:
        choices = ranked(Problem([m], [n], k, 1, element, F32), device)
        assert len(set(map(str, choices))) == len(choices) > 0
        for keywords, slices in choices:
            steps = max(cdiv(k, keywords["BLOCK_K"]), 1)
            assert (slices - 1) * cdiv(steps, slices) < steps
            assert {type(value) for value in (slices, *keywords.values())} <= {int, bool}
