"""The smaller functions and keywords that Triton has added since 3.6."""

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tests.frontend.translating import ops_of
from tests.language.tiles import Record, assert_same, record, shuffled


@tegula.jit
def assorted(x, out, N: tl.constexpr):
    row = tl.load(x + tl.arange(0, N))
    tl.static_assert(N.type == tl.constexpr_type(8))
    tl.static_assert(row.unsqueeze(-1).shape == (8, 1) and tl.cumprod(row).dtype == tl.int32)
    ones = tl.full((16, 16), 1, tl.float16)
    sums = tl.dot(ones, ones, ones)
    tl.static_assert(sums.dtype == tl.float16)
    products = tl.cumprod(row + 1, dtype=tl.float32)
    quotients = tl.fdiv(tl.expect_zero(row, row < 1).to(tl.float32), 2, approx=True)
    record(out, (tl.squeeze(tl.unsqueeze(row, 0), 0), tl.topk(row, 2, descending=False), products, quotients, sums))


def test_new_functions_and_keywords(backend):
    x = shuffled(8, dtype=np.int8)
    results = Record([x, [0, 1], np.cumprod(x + 1), x / 2, np.full((16, 16), 17)], np.float32)
    assorted[(1,)](x, results.out, 8)
    results.check()


def test_expect_zero_is_checked_under_debug(host_backend):
    with pytest.raises(tegula.LaunchError, match="expect_zero"):
        assorted[(1,)](np.full(8, -1, np.int8), np.zeros(512, np.float32), 8, debug=True)


@tegula.constexpr_function
def architecture():
    return tl.target_info.current_target().arch


@tegula.jit
def describe(out):
    cuda: tl.constexpr = tl.extra.cuda
    started = cuda.globaltimer()
    tl.store(out, tl.target_info.is_cuda())
    tl.store(out + 1, architecture())
    tl.store(out + 2, tl.target_info.cuda_capability_geq(8) and not tl.target_info.is_hip())
    tl.store(out + 3, cuda.num_threads() + cuda.num_warps())
    tl.store(out + 4, (cuda.smid() >= 0) & (cuda.globaltimer() >= started))


def test_a_kernel_learns_the_target_of_its_own_launch(backend):
    out = np.zeros(5, np.int32)
    arch = int(backend.target[3:].rstrip("af")) if backend.is_cuda else 0
    describe.for_target("cpu" if backend.is_cuda else "sm_80").compile(out, num_warps=2)
    for _ in range(3):
        describe[(1,)](out, num_warps=2)
        assert out.tolist() == [backend.is_cuda, arch, backend.is_cuda, 66, 1]


@tegula.jit
def padded(x, out, choice):
    if choice:
        descriptor = tl.make_tensor_descriptor(x, [1, 2], [2, 1], [1, 4], "nan")
    else:
        descriptor = tl.make_tensor_descriptor(x, [1, 2], [2, 1], [1, 4])
    record(out, (descriptor.load([0, 0]), descriptor.gather(tl.arange(0, 1), 0)))


@pytest.mark.parametrize(("choice", "padding"), [(0, 0), (2, np.nan)])
def test_a_branch_chooses_a_descriptors_padding(backend, choice, padding):
    results = Record([[1, 1, padding, padding]] * 2, np.float32)
    padded[(1,)](np.ones(2, np.float32), results.out, choice)
    results.check(assert_same)


@tegula.jit
def copy(source: tl.const, destination, BACKWARDS: tl.constexpr = False):
    pointers = (destination, source) if BACKWARDS else (source, destination)
    tl.store(pointers[1] + 1, tl.load(pointers[0]))


def test_nothing_is_written_through_a_const_pointer():
    x, y = np.ones(2, np.float32), np.zeros(2, np.float32)
    copy[(1,)](x, y)
    with pytest.raises(tegula.CompilationError, match=r"test_recent_names\.py.*`source`, which is a tl\.const"):
        copy[(1,)](x, y, True)
    assert x.tolist() == [1, 1] and y.tolist() == [0, 1]


def test_more_warps_than_a_gpu_has_run_on_a_cpu():
    x, y = np.ones(2, np.float32), np.zeros(2, np.float32)
    copy[(1,)](x, y, num_warps=128)
    assert y[1] == 1
    with pytest.raises(tegula.OutOfResources, match="128 warps"):
        copy.for_target("sm_90a").compile(x, y, num_warps=128)
    tuned = tegula.autotune([tegula.Config({}, num_warps=warps) for warps in (128, 4)], key=[])(copy)
    assert tuned.for_target("sm_90a").compile(x, y).metadata.num_warps == 4


@tegula.jit
def square(x):
    tile = tl.load(x + tl.zeros((16, 16), tl.int32))
    tl.store(x, tl.sum(tl.dot(tile, tile)))


@pytest.mark.parametrize("precision", [None, "ieee", "tf32x3"])
def test_a_launch_sets_the_default_precision(precision):
    compiled = square.compile(np.zeros(1, np.float32), default_dot_input_precision=precision)
    assert [op["precision"] for op in ops_of(compiled.program.kernel, "dot")] == [precision or "tf32"]


def test_a_tuple_has_a_type():
    @tegula.jit
    def kernel(out, SHAPE: tl.constexpr):
        mixed = (tl.program_id(0), (out, SHAPE))
        tl.static_assert(SHAPE.type == tl.constexpr_type((2, 3)) and mixed.type[1][0] == out.type)
        tl.store(out, (mixed[0], mixed[0] > 0).type == tl.tuple_type([tl.int32, tl.int1]))

    out = np.zeros(1, np.int32)
    kernel[(1,)](out, (2, 3))
    assert out[0] == 1


def test_a_function_that_is_an_argument_may_be_given_another_text():
    @tegula.jit
    def number():
        return 1

    @tegula.jit
    def kernel(out, FUNCTION: tl.constexpr):
        tl.store(out, FUNCTION())

    out = np.zeros(1, np.int32)
    for wanted in (2, 3):
        number._unsafe_update_src(f"def number():\n    return {wanted}\n")
        for _ in range(3):
            kernel[(1,)](out, number)
            assert out[0] == wanted
