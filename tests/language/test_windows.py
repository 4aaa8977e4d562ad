"""Window descriptors, against loops over the pixels."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tegula
import tegula.language as tl
from tegula.errors import CompilationError
from tests.library.arrays import small_integers

ROWS, COLUMNS = 64, 16


def places(shape, sides, extents, steps, padding, pixel, tap):
    """For each row of a tile, its pixel's index in the image, or None."""
    for number in range(pixel, pixel + ROWS):
        if not (0 <= number < shape[0] * np.prod(sides) and all(0 <= t < e for t, e in zip(tap, extents, strict=True))):
            yield None
            continue
        image, *position = np.unravel_index(number, (shape[0], *sides))
        at = np.array(position) * steps - padding + np.array(tap)
        yield (image, *at) if ((at >= 0) & (at < shape[1:-1])).all() else None


def gathered(x, window, pixel, channel, tap):
    wide = np.pad(x.astype(np.float32), [(0, 0)] * (x.ndim - 1) + [(32, 32)])[..., 32 + channel :][..., :COLUMNS]
    return np.array([np.zeros(COLUMNS) if at is None else wide[at] for at in places(x.shape, *window, pixel, tap)])


def layout(x):
    return x.shape, tuple(stride // x.itemsize for stride in x.strides)


@tegula.jit(do_not_specialize=["layout", "window", "starts", "tap"])
def through(x, tile, y, layout, window, starts, tap):
    source = tl.make_window_descriptor(x, *layout, (64, 16), *window)
    loaded = source.load(starts, tap)
    tl.store(tile + tl.arange(0, 64)[:, None] * 16 + tl.arange(0, 16), loaded)
    tl.make_window_descriptor(y, *layout, source.block_shape, *window).store(starts, tap, loaded + 10)


def test_loads_read_zeros_outside_and_stores_drop_what_is_there(backend):
    random = np.random.default_rng(0)
    for _ in range(30):
        x = small_integers(19, 6, 3, 5).transpose(2, 1, 3, 0)[:, ::-1]
        window = tuple(tuple(random.integers(*limits, 2).tolist()) for limits in ((0, 7), (2, 5), (1, 3), (-1, 3)))
        pixel, channel, *tap = random.integers([-5, -3, 0, -1], [20, 9, 3, 3]).tolist()
        tile, y = (
            np.ones((ROWS, COLUMNS), np.float32),
            np.zeros((19, 6, 3, 5), np.float32).transpose(2, 1, 3, 0)[:, ::-1],
        )
        through[(1,)](x, tile, y, layout(x), window, (pixel, channel), tuple(tap))
        assert_array_equal(tile, gathered(x, window, pixel, channel, tap))
        expected, columns = np.zeros(x.shape), slice(max(channel, 0), channel + COLUMNS)
        for at in filter(None, places(x.shape, *window, pixel, tap)):
            expected[at][columns] = x[at][columns] + 10
        assert_array_equal(y, expected)


@tegula.jit(do_not_specialize=["window"])
def summed(x, w, out, layout, window):
    """The taps go diagonally, from before the window to past it."""
    image = tl.make_window_descriptor(x, *layout, (64, 16), *window)
    weights = tl.make_tensor_descriptor(w, (80, 16), (16, 1), (16, 16))
    total = tl.zeros((64, 16), tl.float32)
    for step in range(5):
        total = tl.dot(image.load((tl.program_id(0) * 64, 16), step - 1), weights.load((step * 16, 0)), total)
    tl.store(out + (tl.program_id(0) * 64 + tl.arange(0, 64))[:, None] * 16 + tl.arange(0, 16), total)


def check_sum(launch, window):
    x, w = small_integers(2, 7, 9, 32, dtype=np.float16)[..., :24], small_integers(5, 16, 16, dtype=np.float16)
    out = np.ones((3, ROWS, COLUMNS), np.float32)
    launch[(3,)](x, w, out, layout(x), window)
    tiles = [sum(gathered(x, window, top, 16, (t - 1, t - 1)) @ w[t] for t in range(5)) for top in (0, 64, 128)]
    assert_array_equal(out, tiles)


WITHIN_LIMITS = [
    ((7, 9), (3, 3), (1, 1), (1, 1)),
    ((3, 6), (2, 3), (8, 2), (-1, 4)),
    ((2, 137), (256, 2), (1, 1), (0, 128)),
]
PAST_LIMITS = [((2, 2), (3, 3), (1, 9), (1, 1)), ((2, 138), (3, 3), (1, 1), (0, 129)), ((0, 3), (3, 3), (1, 1), (0, 0))]


@pytest.mark.parametrize("window", WITHIN_LIMITS + PAST_LIMITS)
def test_a_window_feeds_a_dot_within_the_limits_of_tma_and_past_them(backend, window):
    before = backend.name == "emulator" and backend.device.driver.encodings
    check_sum(summed, window)
    if backend.name == "emulator":
        assert (backend.device.driver.encodings > before) == (window in WITHIN_LIMITS)


def compiled_for(target, x=None):
    x = np.zeros((2, 7, 9, 32), np.float16)[..., :24] if x is None else x
    arrays = x, np.zeros(1280, np.float16), np.zeros(3072, np.float32)
    return summed.for_target(target).compile(*arrays, layout(x), WITHIN_LIMITS[0])


def test_each_target_loads_a_window_in_its_best_way():
    assert "TMA in im2col mode into a ring of 3 stages, by a producer" in compiled_for("sm_90a").explain()
    assert "cp.async.cg" in compiled_for("sm_80", np.zeros((2, 7, 9, 32), np.float16)).asm["cuda"]
    stepped = compiled_for("sm_90a", np.zeros((2, 7, 9, 64), np.float16)[..., ::2])
    assert "no TMA, because its channels do not have a stride of 1" in stepped.explain()


def test_im2col_mode_survives_saving_and_printing(tmp_path):
    compiled = compiled_for("sm_90a")
    maps = compiled.artifact.cuda.tensor_maps
    assert [len(each.window) for each in maps] == [6, 0, 0]
    compiled.save(tmp_path / "kernel")
    assert tegula.load(tmp_path / "kernel").artifact.cuda.tensor_maps == maps
    assert tegula.compile(compiled.asm["scheduled"], target="sm_90a").artifact.cuda.tensor_maps == maps


@tegula.jit
def misused(x, SHAPE: tl.constexpr, BLOCK: tl.constexpr, SIDES: tl.constexpr, TAP: tl.constexpr):
    tl.make_window_descriptor(x, SHAPE, (1, 1, 1, 1), BLOCK, SIDES, 3).load((0, 0), TAP)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (((1, 2), (4, 4), 1, 0), "one or more spatial sizes"),
        (((1, 2, 3), (4, 4), 1, 0), "the image has 3 axes, but there are 4 strides"),
        (((1, 2, 3, 4), (4, 4, 4), 1, 0), "pixels by channels, but this one has 3 axes"),
        (((1, 2, 3, 4), (4, 4), (1, 2, 3), 0), "2 spatial axes, but there are 3 output sides"),
        (((1, 2, 3, 4), (4, 4), 1, 0.5), "tap offsets must be scalar integers"),
    ],
)
def test_mistakes_are_named(arguments, words):
    with pytest.raises(CompilationError, match=words):
        misused.for_target("cpu").compile(np.zeros(1, np.float32), *arguments)
