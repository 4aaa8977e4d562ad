"""The modelled time moves as a real one must."""

import pytest

from tegula.ir.types import BF16
from tegula.library.costs.engines import WGMMA, processors_for, tiles_for
from tegula.library.costs.model import Tile, clocks, occupancy
from tegula.library.costs.problems import Problem, Storage
from tests.library.arrays import H100

TILE = Tile(128, 256, 64, warps=8, stages=4, width=256)
CUBE = Problem([4096], [4096], 4096, 1, BF16, BF16)
PROCESSORS = processors_for(WGMMA, H100, CUBE)


def time(tile=TILE, slices=1, **changes):
    return clocks(tile, slices, CUBE._replace(**changes), PROCESSORS)


@pytest.mark.parametrize(
    "change",
    [{"ms": [8192]}, {"ns": [8192]}, {"k": 8192}, {"batches": 2}, {"a": Storage(True, 16)}, {"b": Storage(False, 64)}],
    ids=str,
)
def test_more_work_and_rows_that_straddle_cache_lines_take_longer(change):
    assert time(**change) > time()


def test_nothing_beats_the_tensor_cores():
    assert time() > 4096**3 / (WGMMA.multiply_adds * H100.processors)


def test_one_block_past_a_full_wave_costs_most_of_another():
    idle, full, over = (time(ms=[128 * blocks], ns=[256], k=65536) for blocks in (1, 132, 133))
    assert over - full > idle / 2


def test_sharing_loads_and_deeper_rings_save_time():
    assert time(TILE._replace(down=2)) < time() < time(TILE._replace(stages=2))


def test_slices_pay_only_where_processors_would_idle():
    assert time(slices=2) > time()
    assert time(slices=32, ms=[128], ns=[256], k=65536) < time(ms=[128], ns=[256], k=65536) / 4


@pytest.mark.parametrize(
    ("tile", "blocks"),
    [(TILE, 1), (Tile(64, 64, 64, 4, 3), 4), (Tile(16, 16, 16, 1, 2), 32)],
    ids=["ring", "few", "most"],
)
def test_blocks_share_a_multiprocessor_as_far_as_they_fit(tile, blocks):
    assert occupancy(tile, CUBE, PROCESSORS) == blocks


@pytest.mark.parametrize("sides", [(2896, 11184, 2088), (728, 11256, 15256), (5328, 10760, 4400)])
def test_no_cluster_of_four_is_offered_for_several_waves(sides):
    m, n, k = sides
    tiles = tiles_for(WGMMA, H100, CUBE._replace(ms=[m], ns=[n], k=k))
    assert max(tile.down * tile.across for tile in tiles) == 2
