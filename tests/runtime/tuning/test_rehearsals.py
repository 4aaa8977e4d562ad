"""Trials leave the caller's memory alone."""

import copy
import ctypes
from collections import namedtuple

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import tegula
import tegula.language as tl
from tegula import Config
from tegula.driver import Buffer
from tegula.driver.cpu.device import cpu_device
from tegula.runtime.arrays import view_of
from tegula.runtime.tuning import copies
from tegula.runtime.tuning.footprints import footprint_of
from tests.runtime.kernels import increment

pytestmark = [pytest.mark.usefixtures("empty_cache"), pytest.mark.filterwarnings("error::RuntimeWarning")]
KINDS = {
    "numpy": lambda values: values.copy(),
    "torch": torch.tensor,
    "buffer": lambda values: Buffer.from_numpy(values, cpu_device()),
}


def part(array, shape, strides, offset):
    if isinstance(array, np.ndarray):
        return np.lib.stride_tricks.as_strided(array[offset:], shape, [step * array.itemsize for step in strides])
    return array.as_strided(shape, strides, offset)


def on_host(array):
    return array if isinstance(array, np.ndarray) else array.numpy()


class Timer:
    """Runs each trial three times, and then `between`. The last configuration wins."""

    def __init__(self, between=lambda: None):
        self.between = between
        self.calls = 0

    def __call__(self, trial, quantiles):
        for _ in range(3):
            trial()
        self.between()
        self.calls += 1
        return 1 / self.calls


def tuned(kernel, timer, hook=None, **settings):
    configs = [Config({"BLOCK": size}, pre_hook=hook) for size in (8, 16)]
    return tegula.autotune(configs, [], do_bench=timer, **settings)(tegula.jit(kernel))


def grid(meta):
    return (16 // meta["BLOCK"],)


def add_to_rows(x, stride, BLOCK: tl.constexpr):
    places = x + tl.arange(0, 2)[:, None] * stride + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(places, tl.load(places) + 1)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("settings", [{}, {"restore_value": ["x"]}, {"hook": lambda named: None}])
def test_trials_are_never_seen_and_others_writes_between_the_rows_stay(kind, settings):
    whole = KINDS[kind](np.zeros(64, np.float32))
    gap = part(whole, (16,), (1,), 16)

    def meanwhile():
        assert not on_host(whole)[:16].any()
        gap.write(7) if kind == "buffer" else on_host(gap).fill(7)

    tuned(add_to_rows, timer := Timer(meanwhile), **settings)[grid](part(whole, (2, 16), (32, 1), 0), 32)
    assert_array_equal(on_host(whole), np.repeat([1, 7, 1, 0], 16))
    assert timer.calls == 2


@pytest.mark.parametrize("kind", [*KINDS, "tensor's numpy", "bytes"])
def test_a_view_may_be_a_base_pointer_for_its_whole_storage(kind):
    makers = KINDS | {
        "tensor's numpy": lambda values: torch.tensor(values)[:1].numpy(),
        "bytes": lambda values: np.frombuffer(bytearray(values), values.dtype, 1),
    }
    whole = makers[kind](np.zeros(1 << 22, np.float32))
    seen = []

    def far_element(array):
        return ctypes.c_float.from_address(view_of(array, "x").address + (4 << 21)).value

    kernel = tuned(add_to_rows, Timer(), post_hook=lambda named, exception: seen.append(far_element(named["x"])))
    kernel[grid](part(whole, (1,), (1,), 0), 1 << 21)
    assert set(seen) == {far_element(whole)} == {1}


def shift(source, target, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + offsets, tl.load(source + offsets) + 1)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("offset", [0, 1, 4])
def test_copies_keep_alignment_and_overlaps_so_the_timed_code_is_the_code_that_runs(kind, offset, work):
    whole = KINDS[kind](np.zeros(32, np.float32))
    view = part(whole, (16,), (1,), offset)
    seen = []
    kernel = tuned(shift, Timer(), hook=lambda named: seen.append((named["source"], named["target"])))
    kernel[grid](view, view)
    source, target, given = (view_of(array, "x") for array in (*seen[0], view))
    assert type(seen[0][0]) is type(view)
    assert source.address == target.address != given.address
    assert source.address % 4096 == given.address % 4096
    assert work.count("compile") == 2
    assert_array_equal(on_host(view), 1)


def test_descriptors_and_tuples_are_copied_too():
    def both(pair, block, BLOCK: tl.constexpr):
        tl.atomic_add(pair.second[0], tl.load(pair.first))
        block.store([0], block.load([0]) + 1)

    for hook in None, lambda named: named["pair"].first.__imul__(2):
        first, second, third = np.ones(1), np.zeros(1), np.zeros(4)
        pair = namedtuple("Pair", "first second")(first, (second,))
        tegula.cache.clear()
        tuned(both, Timer(), hook)[(1,)](pair, tegula.TensorDescriptor.from_tensor(third, [4]))
        assert first[0] == second[0] == (2 if hook else 1)
        assert_array_equal(third, 1)


def test_an_array_that_a_heuristic_supplies_is_copied_too():
    x = np.zeros(16)
    inner = tegula.heuristics({"x": lambda named: x})(tegula.jit(increment))
    tegula.autotune([Config({"BLOCK": 8}), Config({"BLOCK": 16})], [], do_bench=Timer())(inner)[grid](n=16)
    assert_array_equal(x, 1)


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("settings", [{"hook": lambda named: None}, {"restore_value": ["source"]}])
def test_an_input_in_read_only_pages_is_never_written(tmp_path, settings):
    np.save(tmp_path / "weights.npy", np.ones(16, np.float32))
    weights = torch.from_numpy(np.load(tmp_path / "weights.npy", mmap_mode="r"))
    tuned(shift, Timer(), **settings)[grid](weights, out := torch.zeros(16))
    assert out.sum() == 32


def test_a_hook_that_holds_on_to_an_argument_prepares_every_trial():
    x = np.full(16, 1e9)
    seen = []
    hooks = {
        "pre_hook": lambda named, reset_only=False: x.fill(0),
        "post_hook": lambda named, exception: seen.append(named["x"].max()),
    }
    tuned(increment, Timer(), **hooks)[grid](x, 16)
    assert set(seen) == set(x) == {1}


def test_without_room_for_a_copy_the_first_configuration_runs_untimed(monkeypatch):
    monkeypatch.setattr(copies, "_room_on_host", lambda: 100)
    kernel = tuned(increment, timer := Timer())
    kernel[grid](x := np.zeros(16), 16)
    assert_array_equal(x, 1)
    assert (timer.calls, kernel.cache) == (0, {(str(x.dtype),): Config({"BLOCK": 8})})


def through_table(table, x, BLOCK: tl.constexpr):
    places = tl.load(table).to(tl.pointer_type(tl.float64)) + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(places, tl.load(places) + 1)


def through_number(table, x, BLOCK: tl.constexpr):
    tl.atomic_add(table.to(tl.pointer_type(tl.float64)) + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), 1.0)


@pytest.mark.parametrize("kernel", [through_table, through_number])
@pytest.mark.parametrize(
    ("settings", "passed", "timed"),
    [
        ({}, slice(16), 0),
        ({"hook": lambda named: None}, slice(16), 0),
        ({"restore_value": ["x"]}, slice(16), 2),
        ({"reset_to_zero": ["x"]}, slice(16), 2),
        ({"restore_value": ["x"]}, slice(16, 32), 0),  # another array than the one that is written
        ({"restore_value": ["x"]}, slice(0, 32, 2), 0),
        ({"pre_hook": lambda named, reset_only=False: None}, slice(16), 0),  # as a hook that only logs
        ({"post_hook": lambda named, exception: None}, slice(16), 0),
        ({"post_hook": lambda named, exception: None, "restore_value": ["x"]}, slice(16), 2),
    ],
)
def test_writes_through_a_loaded_address_are_timed_only_if_they_can_be_undone(kernel, settings, passed, timed):
    x = np.zeros(32)
    table = np.array([x.ctypes.data]) if kernel is through_table else x.ctypes.data
    tuner = copy.copy(tuned(kernel, timer := Timer(), **settings))
    for launches in 1, 2:
        tuner[grid](table, x[passed])
        assert_array_equal(x, np.repeat([launches, 0], 16))
    assert timer.calls == timed


def test_reading_through_a_loaded_address_is_timed():
    def gather(table, out, BLOCK: tl.constexpr):
        offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + offsets, tl.load(tl.load(table).to(tl.pointer_type(tl.float64)) + offsets))

    x, out = np.arange(16.0), np.zeros(16)
    tuned(gather, timer := Timer())[grid](np.array([x.ctypes.data]), out)
    assert (timer.calls, out.tolist()) == (2, x.tolist())


def test_ptx_with_side_effects_counts_as_writing_what_it_is_given():
    @tegula.jit
    def bump(x, y):
        text = "red.global.add.f32 [$1], $2; mov.u32 $0, 0;"
        tl.inline_asm_elementwise(text, "=r,l,f", [x.to(tl.int64), tl.load(y)], tl.int32, is_pure=False, pack=1)

    compiled = bump.for_target("interpreter").compile(np.zeros(1, np.float32), np.zeros(1, np.float32))
    assert footprint_of(compiled.program.kernel).written == {0}
