"""What makes 4096³ in bf16 with a tenth of the 64-blocks fast on Hopper. It is planned and compiled, and never run."""

from unittest import mock

import ml_dtypes
import numpy as np
import pytest

from tegula.ir import recipes
from tegula.library.planning.plans import Plan
from tegula.ops import blocksparse
from tegula.runtime.launch.interface import plan_of
from tests.library.arrays import H100, planned_for
from tests.library.blocksparse.arrays import operand_shapes


def random_layout(count):
    return (np.random.default_rng(0).permutation(64 * 64) < count).reshape(1, 64, 64)


def planned(mode, layout):
    """The op's one launch, and its arguments."""
    found = []

    def run(plan, arrays, addresses):
        [step], [allocate] = plan.steps, plan._allocations
        arrays = [*arrays, allocate(), *plan._tables]
        found.extend([step, step.arguments(arrays)])
        return [None]

    shapes = operand_shapes(layout, 64, mode, (False, False, False), 1, 4096)
    with planned_for(H100), mock.patch.object(Plan, "run", run):
        blocksparse.matmul(layout, 64, mode)(*(np.empty(shape, ml_dtypes.bfloat16) for shape in shapes))
    return found


@pytest.mark.parametrize("mode", ["dsd", "sdd"])
def test_a_producer_follows_the_table_and_tma_feeds_wgmma(mode):
    step, arguments = planned(mode, random_layout(410))
    compiled = step.kernel.for_target("sm_90a").compile(*arguments, **step.keywords)
    numbers = plan_of(step.kernel, step.grid, arguments, step.keywords).arguments.numbers
    assert all(recipes.evaluate(guard.condition, numbers, step.grid) for guard in compiled.artifact.guards)
    notes = {line.strip() for line in compiled.explain().splitlines() if "TMA into" in line or "dot:" in line}
    load = "load: TMA into a ring of 4 stages, by a producer"
    assert notes == {load, "dot: wgmma", load if mode == "dsd" else f"{load}, as one of 4 parts of a tile"}
    assert (compiled.artifact.cuda.persistent, compiled.artifact.cuda.spilled_bytes) == (True, 0)
    assert "serialized" not in compiled.explain()
    assert mode == "sdd" or "st.global" not in compiled.asm["ptx"]


def test_sdd_is_one_wave_of_groups_of_four():
    step, _ = planned("sdd", random_layout(410))
    assert step.keywords["GROUP"] == 4
    assert 0.9 * H100.processors < step.grid[0] <= H100.processors


@pytest.mark.parametrize("count", [410, 820, 1640, 3280])
def test_dsd_shares_steps_in_proportion_to_the_blocks_evenly_and_band_by_band(count):
    step, arguments = planned("dsd", random_layout(count))
    _, strips, _, firsts, lasts = arguments[3].owner.T
    waves, processors = np.divmod(np.arange(len(strips)), H100.processors)
    assert step.keywords["STRIP"] == 256
    assert (lasts - firsts).sum() == 16 * count
    assert np.bincount(processors, lasts - firsts).max() < 1.15 * 16 * count / H100.processors
    assert max(len(set(strips[waves == wave] // 2)) for wave in waves) == 2
