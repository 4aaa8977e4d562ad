"""Launching: grids, keywords, specialisation and aliasing. A third launch is warm, so many tests repeat thrice."""

import collections
import gc
import weakref

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tegula
import tegula.language as tl
from tegula.driver import Buffer
from tegula.driver.cpu.device import cpu_device
from tegula.ir.nodes import Facts
from tegula.runtime.devices import interpreter
from tests.runtime.kernels import add, copy_block, put, put_constant, store_then_load


def aligned(count, dtype=np.float32, offset=0):
    block = np.zeros(count + offset + 64, dtype)
    return block[-block.ctypes.data % 64 // block.itemsize + offset :][:count]


def facts_of(compiled):
    kernel = compiled.program.kernel
    return [(str(value.type), facts) for value, facts in zip(kernel.parameters, kernel.facts, strict=True)]


def test_arguments_bind_by_position_name_and_default(backend):
    kernel, x = tegula.jit(add), np.arange(40, dtype=np.float32)
    for launch in (
        lambda out: kernel[(3,)](x, x, out, 40),
        lambda out: kernel[[3, 1, 1]](n=40, out=out, x=x, y=x, BLOCK=16, num_warps=4, launch_pdl=False),
        lambda out: kernel[lambda meta: (tegula.cdiv(meta["n"], meta["BLOCK"]),)](x, x, out, 40),
        lambda out: kernel.run(x, x, out, 40, grid=(np.int64(3),), warmup=False),
    ):
        for _ in range(3):
            launch(out := np.zeros_like(x))
            assert_array_equal(out, 2 * x)


@pytest.mark.usefixtures("route")
def test_further_sides_of_one_mean_nothing():
    kernel, x = tegula.jit(add), np.ones(64, np.float32)
    for grid in [(4, 1, 1, 1), [4, 1, 1, 1, 1], lambda meta: (4, 1, 1, 1)] * 3:
        kernel[grid](x, x, out := np.zeros_like(x), 64)
        assert (out == 2).all()


def test_an_override_of_the_code_is_refused():
    kernel, x = tegula.jit(add), np.ones(16, np.float32)
    kernel[(1,)](x, x, x, 16, ir_override=None)
    with pytest.raises(tegula.LaunchError, match="ir_override"):
        kernel[(1,)](x, x, x, 16, ir_override="other.ptx")
    assert (x == 2).all()


def test_an_empty_grid_does_nothing(backend):
    kernel, out = tegula.jit(put), np.zeros(1, np.int32)
    for _ in range(3):
        kernel[(1,)](np.zeros(1, np.int32), 7)
        kernel[(0,)](out, 7)
        kernel[(5, 0)](out, 7)
    assert out[0] == 0


def test_every_program_of_a_long_second_axis_runs(backend):
    @tegula.jit
    def mark(out):
        tl.store(out + tl.program_id(1), tl.num_programs(1))

    count = 70000 if backend.name in ("cpu", "avx2", "gpu", "gpu80") else 70
    mark[(1, count)](out := np.zeros(count, np.int32))
    assert_array_equal(out, count)


@pytest.mark.parametrize(
    "grid", [(), (1, 1, 1, 2), (1, 1, 1, 0), 4, (1.0,), (-1,), (2**31,), None, "1", lambda meta: 3]
)
@pytest.mark.usefixtures("route")
def test_a_bad_grid_is_refused_cold_and_warm(grid):
    kernel, out = tegula.jit(put), np.zeros(1, np.int32)
    for _ in range(3):
        with pytest.raises(tegula.LaunchError, match="grid"):
            kernel[grid](out, 7)
        kernel[(1,)](out, 7)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (1, ("i32", Facts(equals=1))),
        (0, ("i32", Facts(divisor=16))),
        (-(2**31), ("i32", Facts(divisor=16))),
        (2**31 + 1, ("i64", Facts())),
        (2**63, ("u64", Facts(divisor=16))),
        (np.int64(3), ("i32", Facts())),
        (True, ("i1", Facts())),
        (1.0, ("f32", Facts())),
    ],
)
def test_numbers_are_typed_and_specialised(value, expected):
    assert facts_of(tegula.jit(put).for_target("interpreter").compile(aligned(1), value))[1] == expected


def test_specialisation_can_be_turned_off():
    def facts(value, **settings):
        compiled = tegula.jit(**settings)(put).for_target("interpreter").compile(aligned(1), value)
        return [each for _, each in facts_of(compiled)]

    assert facts(1, do_not_specialize=["value"]) == [Facts(divisor=16), Facts()]
    assert facts(32, do_not_specialize=[0, 1]) == [Facts(), Facts()]
    assert facts(32, do_not_specialize_on_alignment=["out", "value"]) == [Facts(), Facts()]
    assert facts(1, do_not_specialize_on_alignment=["value"])[1] == Facts(equals=1)


@pytest.mark.usefixtures("route")
def test_annotations_fix_types(host_backend):
    @tegula.jit
    def annotated(out, wide: tl.int64, real: tl.float64, small: tl.int8):
        tl.store(out, (wide << 40) + real + small)

    out = np.zeros(1)
    for _ in range(3):
        annotated[(1,)](out, 1, 0.125, -3)
    assert out[0] == 2**40 - 2.875
    with pytest.raises(tegula.LaunchError, match="'small' is 131, which its type i8 cannot hold"):
        annotated[(1,)](out, 1, 0.125, 131)


@pytest.mark.usefixtures("route")
def test_a_warm_launch_always_runs_the_variant_that_reflection_would_choose():
    random, kernel = np.random.default_rng(0), tegula.jit(store_then_load)
    block = aligned(64, np.int32)
    views = [block[:4], block[2:6], block[4:8], block[8:24:4], block[15:7:-1], block[32:36]]
    for _ in range(400):
        arrays = [views[index] for index in random.integers(len(views), size=3)]
        arrays[2] = views[-1]
        assert kernel[(1,)](*arrays) is kernel.compile(*arrays)
    kernel, out = tegula.jit(put), np.zeros(1)
    values = [0, 1, 2, 16, -16, 2**31 - 1, 2**31, 2**31 + 1, -(2**31) - 1, 2**63, True, 1.0, np.int8(1), np.float64(2)]
    for index in random.integers(len(values), size=200):
        assert kernel[(1,)](out, values[index]) is kernel.compile(out, values[index])
        assert out[0] == values[index]


@pytest.mark.usefixtures("route")
def test_constexprs_that_python_holds_equal_are_told_apart():
    kernel, out = tegula.jit(put_constant), np.zeros(1, np.float32)
    values = [1, 1.0, True, 0.0, -0.0, float("nan"), tl.constexpr(2)]
    compiled = set()
    for value in values * 3:
        compiled.add(kernel[(1,)](out, value))
        assert out.tobytes() == np.float32(float(value)).tobytes()
    assert len(compiled) == len(values)


def test_overlapping_arguments_see_each_others_stores(backend):
    kernel = tegula.jit(store_then_load)
    for _ in range(3):
        first, second, seen = (np.zeros(4, np.int32) for _ in range(3))
        kernel[(1,)](first, second, seen)
        assert seen[0] == 0
        kernel[(1,)](second, second, seen)
        assert seen[0] == 1


def test_only_written_overlaps_join_alias_groups():
    kernel, x, y = tegula.jit(add).for_target("interpreter"), aligned(16), aligned(16)
    assert kernel.compile(x, x, y, 16).groups == (0, 1, 2)
    assert kernel.compile(x, y, y, 16).groups == (0, 1, 1)
    assert kernel.compile(x[:8], y, x[8:], 8).groups == (0, 1, 0)
    assert kernel.compile(x[:8], x[8:], y, 8).groups == (0, 1, 2)


@pytest.mark.usefixtures("route")
def test_overlaps_are_found_among_many_arrays():
    @tegula.jit
    def chain(arrays):
        before = tl.load(arrays[12])
        for index in tl.static_range(12):
            tl.store(arrays[index], before + 1)
        tl.store(arrays[13], tl.load(arrays[12]))

    for _ in range(3):
        rows = [np.zeros(4, np.int32) for _ in range(14)]
        chain[(1,)](tuple(rows))
        assert rows[13][0] == 0
        rows[12][0], rows[5] = 4, rows[12]
        chain[(1,)](tuple(rows))
        assert rows[13][0] == 5


@pytest.mark.usefixtures("route")
def test_offsets_widen_when_an_array_spans_two_billion_elements():
    @tegula.jit
    def poke(x, row, stride):
        tl.store(x + row * stride, 7)

    for _ in range(3):
        assert not poke[(1,)](np.zeros(16, np.int8), 0, 2**30).metadata.wide_offsets
    huge = np.zeros(2**31 + 1, np.int8)  # only the page that is touched is ever mapped
    assert poke[(1,)](huge[:1].copy(), 0, 2**30).metadata.wide_offsets is False
    assert poke[(1,)](huge[:: 2**31], 0, 2**30).metadata.wide_offsets
    poke[(1,)](huge, 2, 2**30)
    assert huge[-1] == 7


def test_tuples_nest_and_have_names(backend):
    @tegula.jit
    def combine(out, pair, nested, nothing, absent):
        tl.static_assert(absent is None and len(nothing) == 0)
        tl.store(out, tl.load(pair.array) * pair.scale + nested[1][0] + nested[0])

    pair = collections.namedtuple("Pair", "array scale")
    for step in range(2, 5):
        combine[(1,)](out := np.zeros(1, np.int32), pair(np.full(1, 10, np.int32), step), (3, (200, None)), (), None)
        assert out[0] == 10 * step + 203


def test_descriptors_follow_their_fields(backend):
    kernel, source = tegula.jit(copy_block), np.arange(32 * 32, dtype=np.float32).reshape(32, 32)
    for block, rows in ((16, 16), 32), ((16, 16), 32), ((16, 16), 32), ((8, 32), 32), ((16, 16), 3):
        target = np.full_like(source, -1)
        reader = tegula.TensorDescriptor(source, [rows, 32], [32, 1], [1, 1])
        reader.block_shape = block
        kernel[(1,)](reader, tegula.TensorDescriptor.from_tensor(target, block))
        expected = np.full_like(source, -1)
        expected[: block[0], : block[1]] = np.where(np.arange(32)[:, None] < rows, source, 0)[: block[0], : block[1]]
        assert_array_equal(target, expected)


@pytest.mark.parametrize("fields", [([4], [1, 1], [4]), ([-1], [1], [4]), ([4.0], [1], [4]), ([4], [1], [4], "one")])
def test_a_malformed_descriptor_is_refused(fields):
    with pytest.raises(tegula.ShapeError, match="descriptor"):
        tegula.TensorDescriptor(np.zeros(4), *fields)


class Lent:
    def __init__(self, array):
        self.__dict__.update(__dlpack__=array.__dlpack__, __dlpack_device__=array.__dlpack_device__)

    __dlpack__ = None


def test_buffers_dlpack_and_bfloat16_mix():
    kernel = tegula.jit(add)
    for value in range(3):
        out = Buffer(16, np.float32, cpu_device())
        kernel[(1,)](Lent(np.full(16, value, np.float32)), np.ones(16, ml_dtypes.bfloat16), out, 16)
        assert_array_equal(out.numpy(), value + 1)


def read_only(array):
    array.flags.writeable = False
    return array


ONES = np.ones(16, np.float32)


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ((ONES, [1.0] * 16, ONES, 16), {}, "'y' is a list"),
        ((ONES, ONES, ONES, "16"), {}, "'n' is a str.*constexpr"),
        ((ONES, ONES, ONES), {}, "add is missing its argument 'n'"),
        ((ONES, ONES, ONES, 16, 16, 16), {}, "takes 5 arguments, and was given 6"),
        ((ONES, ONES, ONES, 2**64), {}, "'n' does not fit in 64 bits"),
        ((ONES, ONES, ONES, 16), {"BLOCK": ONES}, "'BLOCK' is an array"),
        ((ONES, ONES, ONES, 16), {"num_wraps": 4}, "no parameter 'num_wraps'"),
        ((ONES, ONES, ONES, 16), {"num_warps": 3}, "num_warps must be"),
        ((ONES, ONES, read_only(ONES.copy()), 16), {}, "'out' is read-only"),
        ((ONES.astype(ONES.dtype.newbyteorder()), ONES, ONES, 16), {}, "'x'.*not in this machine's order"),
        ((ONES, ONES.astype(np.complex64), ONES, 16), {}, "'y'.*no type for complex64"),
        ((np.zeros(65, np.uint8)[1:].view(np.float32), ONES, ONES, 16), {}, "'x'.*multiples of 4 bytes"),
    ],
)
@pytest.mark.usefixtures("route")
def test_bad_arguments_are_refused_by_name_cold_and_warm(arguments, keywords, message):
    kernel = tegula.jit(add)
    for _ in range(3):
        with pytest.raises(tegula.TegulaError, match=message):
            kernel[(1,)](*arguments, **keywords)
        kernel[(1,)](read_only(ONES.copy()), ONES, ONES.copy(), 16)


def test_arguments_on_different_devices_are_named():
    elsewhere = Buffer(16, np.float32, interpreter(None))
    with pytest.raises(tegula.LaunchError, match="'y' is on interpreter, but 'x' is on the CPU"):
        tegula.jit(add)[(1,)](ONES, elsewhere, ONES.copy(), 16)


@pytest.mark.usefixtures("route")
def test_parameters_may_have_any_name():
    @tegula.jit
    def awkward(type, key, x, grid, options, num_warps: tl.constexpr):
        tl.store(type, key + x + grid + options + num_warps)

    for _ in range(3):
        compiled = awkward[(1,)](out := np.zeros(1, np.int32), 2, x=3, grid=4, options=5, num_warps=8)
        assert (out[0], compiled.metadata.num_warps) == (22, 8)


def test_a_replaced_run_sees_every_launch():
    kernel, grids = tegula.jit(put), []
    kernel[(1,)](np.zeros(1), 2)
    kernel.run = lambda *args, grid, warmup: grids.append(grid)
    kernel[(4,)](np.zeros(1), 2)
    assert grids == [(4,)]


@pytest.mark.usefixtures("route")
def test_the_environment_selects_the_interpreter_at_any_time(monkeypatch):
    kernel, out = tegula.jit(add), np.zeros(16, np.float32)
    for _ in range(3):
        assert kernel[(1,)](ONES, ONES, out, 16).target == "cpu"
    monkeypatch.setenv("TEGULA_INTERPRET", "1")
    with pytest.raises(tegula.LaunchError, match=r"\bout\b"):
        kernel[(1,)](ONES, ONES, out[:8], 16)
    monkeypatch.setenv("TEGULA_INTERPRET", "0")
    assert kernel[(1,)](ONES, ONES, out, 16).target == "cpu"


def test_the_environments_interpreter_keeps_assertions(monkeypatch):
    @tegula.jit
    def doubt(n):
        tl.device_assert(n < 3, "too many")

    assert not doubt[(1,)](5).metadata.debug
    monkeypatch.setenv("TEGULA_INTERPRET", "1")
    with pytest.raises(tegula.LaunchError, match="too many"):
        doubt[(1,)](5)


def test_the_interpreter_reaches_another_devices_memory_by_copies(monkeypatch):
    monkeypatch.setenv("TEGULA_INTERPRET", "1")
    values = Buffer.from_numpy(np.arange(32, dtype=np.float32), interpreter(None))
    tegula.jit(add)[(1,)](values, values.as_strided([8], [1], 9), values.as_strided([8], [1], 20), 8)
    assert_array_equal(values.numpy(), [*range(20), *range(9, 25, 2), *range(28, 32)])


@pytest.mark.usefixtures("route")
def test_launches_keep_no_array_alive_and_memory_stays_flat():
    kernel, block = tegula.jit(add), np.zeros(1 << 14, np.float32)

    def launch_many(start):
        for step in range(start, start + 6000):
            kernel[(1,)](block[4 * (step % 3000) :], block[: 16 + step], np.empty(16, np.float32), step * 2 + 3)
        gc.collect()
        return len(gc.get_objects())

    assert -launch_many(0) + launch_many(6000) < 50
    for _ in range(3):
        kernel[(1,)](ONES, ONES, out := np.zeros(16, np.float32), 16)
        watcher = weakref.ref(out)
        del out
        assert watcher() is None


def test_importing_loads_no_framework_and_a_child_can_launch_after_a_fork(run_script):
    printed = run_script("""
        import os, sys
        import numpy as np
        import tegula

        print(sorted({"torch", "jax", "llvmlite", "cuda", "triton", "rich", "ml_dtypes"} & set(sys.modules)))
        from tests.runtime.kernels import increment

        assert all(device.name for device in tegula.driver.devices())
        kernel, x = tegula.jit(increment), np.zeros(1 << 20, np.int32)
        for _ in range(2):  # before the parent has threads, and after
            if not (child := os.fork()):
                kernel[(1024,)](x, x.size, 1024)
                os._exit(int(x.min()) + 10)
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            kernel[(1024,)](x, x.size, 1024)
    """)
    assert printed.split() == ["[]", "11", "12"]


def test_grid_arithmetic():
    assert [tegula.next_power_of_2(n) for n in (0, 1, 2, 3, 1024, 1025)] == [0, 1, 2, 4, 1024, 2048]
    assert [tegula.cdiv(n, 4) for n in (0, 1, 4, 5)] == [0, 1, 1, 2]


def test_a_descriptor_refuses_strides_in_bytes():
    x = np.ones((8, 8), np.float32)
    with pytest.raises(tegula.ShapeError, match="strides in bytes"):
        tegula.TensorDescriptor(x, x.shape, x.strides, [8, 8])
    narrow = x.astype(np.int8)
    assert tegula.TensorDescriptor(narrow, narrow.shape, narrow.strides, [8, 8]).strides == [8, 1]
