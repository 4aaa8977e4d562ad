"""What makes the benchmark shapes fast on Hopper. They are planned and compiled at full size, and never run."""

import random
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import tegula
from tegula import ops
from tegula.ir import recipes
from tegula.ir.types import BF16
from tegula.library.costs.engines import fine_tiles
from tegula.library.planning.plans import Plan
from tegula.runtime.launch.interface import plan_of
from tests.library.arrays import H100, exact, planned_for, small_integers


def unset(*shape, dtype=ml_dtypes.bfloat16):
    return np.empty(shape, dtype)  # pages that nothing touches take no memory


def compiled_product(call, name="product"):
    """The main kernel of the op that `call` calls, and the guards that its arguments break."""
    found = []

    def run(plan, arrays, addresses):
        arrays = [*arrays, *(allocate() for allocate in plan._allocations)]
        step = next(step for step in plan.steps if name in step.kernel.__name__)
        compiled = step.kernel.for_target("sm_90a").compile(*step.arguments(arrays), **step.keywords)
        numbers = plan_of(step.kernel, step.grid, step.arguments(arrays), step.keywords).arguments.numbers
        guards = compiled.artifact.guards
        found.extend([compiled, [each for each in guards if not recipes.evaluate(each.condition, numbers, step.grid)]])
        return [arrays[result.slot] for result in plan.results]

    with planned_for(H100), mock.patch.object(Plan, "run", run):
        call()
    return found


def planned_steps(call):
    with planned_for(H100), mock.patch.object(Plan, "run", autospec=True) as run:
        call()
    return run.call_args.args[0].steps


FLOAT, FP8 = np.float32, ml_dtypes.float8_e4m3fn
CALLS = {
    "a b": lambda: ops.matmul(unset(4096, 4096), unset(4096, 4096)),
    "aT bT with gelu": lambda: ops.matmul(
        unset(4096, 4096).T, unset(4096, 4096).T, bias=unset(4096), activation="gelu"
    ),
    "broadcast batches": lambda: ops.matmul(unset(8, 1, 1024, 1024), unset(4, 1024, 1024)),
    "unaligned": lambda: ops.matmul(unset(4095, 4095), unset(4095, 4095)),
    "tf32": lambda: ops.matmul(unset(1152, 4096, dtype=FLOAT), unset(4096, 3072, dtype=FLOAT), precision="tf32"),
    "float32": lambda: ops.dot(unset(2048, 2048, dtype=FLOAT), unset(2048, 2048, dtype=FLOAT), True),
    "fp8": lambda: ops.matmul(unset(4096, 4096, dtype=FP8), unset(4096, 4096, dtype=FP8)),
    "tiled": lambda: ops.tiled_matmul([[unset(4096, 1024)] * 2], [[unset(1024, 2048), unset(1024, 2048)]] * 2),
}


@pytest.mark.parametrize("name", CALLS)
def test_tma_feeds_wgmma_in_a_persistent_cluster_with_no_spills(name):
    compiled, broken_guards = compiled_product(CALLS[name])
    resources, ptx = compiled.artifact.cuda, compiled.asm["ptx"]
    assert not broken_guards
    assert (resources.cluster, resources.spilled_bytes) == (2, 0)
    assert resources.persistent == (name != "tf32")  # which is a single wave
    assert resources.threads > 32 * compiled.metadata.num_warps  # the rest are the producer's
    assert "wgmma.mma_async" in ptx
    assert "multicast" in ptx
    assert "st.global" not in ptx


def test_odd_rows_are_stored_in_place_while_tma_loads():
    call = lambda: ops.matmul(unset(4096, 768), unset(50257, 768).T)  # noqa: E731
    compiled, broken_guards = compiled_product(call)
    assert not broken_guards
    for words in "load: TMA", "store: 2 bytes at a time", " 0 bytes spilled":
        assert words in compiled.explain()


@pytest.mark.parametrize(("k", "size"), [(114, 4), (52, 8)])
def test_unaligned_rows_fill_a_ring_in_place_and_break_no_guard(k, size):
    compiled, broken_guards = compiled_product(lambda: ops.matmul(unset(20, k), unset(4482, k).T))
    assert not broken_guards
    assert "cp.async into a ring" in compiled.explain()
    assert f", {size}, %2;" in compiled.asm["cuda"]
    assert "store: 4 bytes at a time" in compiled.explain()
    assert compiled.n_spills == 0


@pytest.mark.parametrize(("k", "stages", "percent"), [(3204, 3, 71), (3204, 7, None), (3200, 3, None)])
def test_narrow_copies_keep_some_of_l1_where_two_blocks_still_fit(k, stages, percent):
    config = tegula.Config({"BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_K": 64}, num_stages=stages, num_warps=4)
    compiled = compiled_product(lambda: ops.matmul(unset(20, k), unset(9000, k).T, config=config))[0]
    assert compiled.artifact.cuda.shared_percent == percent
    assert (".L2::128B" in compiled.asm["cuda"]) == (k == 3204)


@pytest.mark.parametrize(
    ("m", "n", "k", "copied"), [(54, 346, 80612, ""), (4095, 4095, 4095, "ab"), (2818, 122, 14978, "b")]
)
def test_an_unaligned_operand_is_copied_only_if_it_is_read_often(m, n, k, copied):
    steps = planned_steps(lambda: ops.matmul(unset(m, k), unset(n, k).T))
    sources = [step.arrays[0].name for step in steps if step.kernel.__name__ == "copy"]
    assert [name for name in sources if name in "ab"] == list(copied)


@pytest.mark.parametrize(
    ("a", "b"),
    [((10**7, 3), (3, 3)), ((10**6, 3), (3, 64)), ((10**6, 4, 4), (10**6, 4, 4)), ((20000, 1001, 2), (20000, 2, 1))],
)
def test_very_short_rows_are_never_padded_to_many_times_their_size(a, b):
    steps = planned_steps(lambda: ops.matmul(unset(*a), unset(*b)))
    copies = [step.arrays[1] for step in steps if step.kernel.__name__ == "copy"]
    assert sum(np.prod(each.shape) for each in copies) < np.prod(a) / 64


def test_a_result_with_reversed_rows_leaves_the_loads_to_tma():
    a, out = unset(2048, 2048), unset(2048, 2048)[::-1]
    compiled, broken_guards = compiled_product(lambda: ops.matmul(a, a, out=out))
    assert not broken_guards
    assert "load: TMA" in compiled.explain()


def test_tf32_groups_across_k_turn_their_rows_whatever_their_size():
    a, b = unset(1024, 8192, dtype=FLOAT).T, unset(4, 1024, 512, dtype=FLOAT)
    steps = planned_steps(lambda: ops.grouped_matmul(a, b, np.arange(1, 5, dtype=np.int32) * 2048, precision="tf32"))
    assert [step.arrays[0].name for step in steps if step.kernel.__name__ == "copy"] == ["a"]


@pytest.mark.parametrize(("m", "n", "turned"), [(384, 128, "b"), (128, 384, "a")])
def test_tf32_across_k_turns_the_smaller_operand(m, n, turned):
    a, b = unset(8192, m, dtype=FLOAT).T, unset(8192, n, dtype=FLOAT)
    steps = planned_steps(lambda: ops.matmul(a, b, precision="tf32"))
    assert [step.arrays[0].name for step in steps if step.kernel.__name__ == "copy"] == [turned]


def test_long_lines_of_small_blocks_take_wide_strips():
    layout = np.random.default_rng(0).random((1, 96, 96)) < 0.4
    sparse, dense = unset(1, int(layout.sum()), 16, 16), unset(1, 1, 1536, 1536)
    product = ops.blocksparse.matmul(layout, 16, "dsd")
    assert planned_steps(lambda: product(sparse, dense))[-1].keywords["STRIP"] > 64


def test_weights_that_are_read_once_leave_l2_first():
    compiled, _ = compiled_product(lambda: ops.matmul(unset(16, 8192), unset(8192, 8192)))
    loads = [line for line in compiled.asm["ptx"].splitlines() if "cp.async.bulk.tensor.2d.shared" in line]
    assert {"L2::cache_hint" in line for line in loads} == {False, True}


def test_a_copy_to_odd_rows_passes_whole_vectors_through_shared_memory():
    compiled, _ = compiled_product(lambda: ops.matmul(unset(4096, 4096), unset(4095, 4096).T), "copy")
    assert "st.shared.v4" in compiled.asm["ptx"]


def test_an_experts_rows_leave_through_tma_during_the_next_program():
    a, b, ends = unset(16384, 1000), unset(8, 1000, 2040), unset(8, dtype=np.int32)
    compiled, broken_guards = compiled_product(lambda: ops.grouped_matmul(a, b, ends))
    assert not broken_guards
    assert "parts leave during the next program's loop" in compiled.explain()


def test_attention_over_a_cache_takes_turns_and_loads_through_tma():
    q, k, lengths = unset(4, 16, 4096, 72), unset(4, 2, 4096, 72), unset(4, dtype=np.int32)
    compiled, broken_guards = compiled_product(lambda: ops.attention(q, k, k, lengths=lengths), "attention")
    assert not broken_guards
    assert "take turns" in compiled.explain()
    assert "no TMA" not in compiled.explain()


def test_any_number_of_slices_may_be_asked_for():
    a, b = small_integers(16, 512, dtype=np.float16), small_integers(512, 16, dtype=np.float16)
    with planned_for(H100):
        np.testing.assert_array_equal(ops.matmul(a, b, split_k=2**70), exact(a, b))


@pytest.mark.parametrize("seed", range(4))
def test_the_compiler_gives_a_tile_what_the_cost_model_expects(seed):
    chance, turned = random.Random(seed), (seed & 1, seed & 2)
    m, n, depth, warps, _, down, across, *_ = chance.choice(fine_tiles(BF16, not turned[0], turned[1] > 0))
    sides = {"BLOCK_M": m * down, "BLOCK_N": n * across, "BLOCK_K": depth, "persistent": True}
    config = tegula.Config(sides, num_warps=warps, num_stages=3, num_ctas=down * across)
    a, b = (unset(4096, 4096).T if each else unset(4096, 4096) for each in turned)
    compiled, broken_guards = compiled_product(lambda: ops.matmul(a, b, config=config))
    wanted = ["dot: wgmma", "by a producer", " 0 bytes spilled"]
    wanted += [f"share the {'rows' if down > 1 else 'columns'}", "multicast"] * (down * across > 1)
    assert not broken_guards and all(words in compiled.explain() for words in wanted), compiled.explain()
