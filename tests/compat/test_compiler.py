"""`triton.compile` takes the names of types, and its kernels launch as Inductor launches them."""

import pickle
import weakref

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import tegula
import tegula.language as tl
from tegula.compat.compiler import SHARES_STORAGE, ASTSource, CompiledKernel, compile
from tegula.driver import Buffer, Stream
from tegula.language.target_info import GPUTarget
from tegula.runtime.launch.plan import ReadyLaunch
from tests.runtime.test_cuda_paths import Gpu

CPU = GPUTarget("cpu", 0, 1)
TYPES = {"x": "*fp64", "BLOCK": "constexpr", "out": "*fp64", "factor": "fp64"}


@tegula.jit
def scale(x, BLOCK: tl.constexpr, out, factor):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at) * factor)


def compiled_scale(target=CPU, attrs=None, **options):
    return compile(ASTSource(scale, TYPES, {"BLOCK": 8}, attrs), target, options)


def test_numbers_take_their_declared_types():
    kernel, out = compiled_scale(), np.zeros(8)
    for factor in (0.1, 3, 0.1):
        kernel[(1,)](np.ones(8), 8, out, factor)
        assert_array_equal(out, factor)
    assert "f64" in kernel.asm["ir"] and kernel.written == {"out"}
    assert isinstance(scale.compile(out, 8, out, 1.0), CompiledKernel)


def test_a_stage_of_tritons_is_named():
    stages = compiled_scale().asm
    with pytest.raises(tegula.TegulaError, match="no stage 'ttgir'"):
        stages["ttgir"]
    assert stages.get("ttgir") is None


def test_tuples_and_constants_are_found_by_their_paths():
    @tegula.jit
    def fill(parts):
        tl.store(parts[0] + tl.arange(0, parts[1]), parts[2])

    out = np.zeros(6, np.int64)
    compile(ASTSource(fill, {"parts": ("*i64", "constexpr", "i64")}, {(0, 1): 4}), CPU)[(1,)]((out, tl.constexpr(4), 7))
    assert_array_equal(out, [7, 7, 7, 7, 0, 0])


def test_arrays_may_overlap_after_a_trip_through_pickle():
    kernel, x = compiled_scale(), np.arange(9.0)
    kernel.outcome = pickle.loads(pickle.dumps(kernel.outcome))
    kernel[(1,)](x[:8], 8, x[1:], 2.0)
    assert_array_equal(x, [0, *range(0, 16, 2)])


@pytest.mark.usefixtures("without_collector")
def test_a_launch_neither_counts_as_a_write_nor_keeps_a_tensor():
    kernel = compiled_scale()
    for _ in range(4):
        out = torch.zeros(8, dtype=torch.float64)
        kernel[(1,)](out, 8, out, 2.0)
        assert out._version == 0
        reference = weakref.ref(out)
        del out
        assert reference() is None


def test_debug_checks_bounds_only_where_the_user_asks(monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(ReadyLaunch, "_limits")
        compiled_scale(debug=True)[(1,)](np.ones(8), 8, np.ones(8), 2.0)
    monkeypatch.setenv("TRITON_DEBUG", "1")
    with pytest.raises(tegula.LaunchError, match="bounds"):
        compiled_scale(debug=True)[(1,)](np.ones(4), 8, np.ones(8), 2.0)


def test_a_gpus_kernel_runs_in_the_stream_that_it_is_given():
    gpu, kernel = Gpu("sm_90a"), compiled_scale(GPUTarget("cuda", 90, 32))
    x = Buffer.from_numpy(np.ones(8), gpu)
    out = Buffer.from_numpy(np.zeros(8), gpu)
    streams = [Stream(gpu), Stream(gpu)]
    for factor, handle in enumerate([streams[0].handle, 0, streams[1].handle] * 2):
        kernel.run(1, 1, 1, handle, None, None, None, None, None, x, 8, out, factor)
        assert gpu.driver.latest_stream == handle
        assert_array_equal(out.numpy(), factor)
    assert kernel.n_regs > 1 and kernel.hash != compiled_scale().hash


def test_a_kernel_that_does_not_fit_says_so_when_it_is_loaded():
    kernel = compiled_scale(GPUTarget("cuda", 90, 32), num_warps=64)
    with pytest.raises(tegula.OutOfResources, match="64 warps"):
        kernel._init_handles()


def test_arrays_that_are_declared_to_share_a_storage_need_no_variant(monkeypatch):
    kernel = compiled_scale(attrs={(2,): [[SHARES_STORAGE, 0]]})
    assert kernel.kernel.groups == (0, 0)
    monkeypatch.delattr(tegula.CompiledKernel, "variant")
    x = torch.arange(12, dtype=torch.float64)
    kernel[(1,)](x[4:], 8, x, 2.0)
    assert x[:8].tolist() == list(range(8, 24, 2))


def test_arguments_that_break_the_declaration_are_refused():
    kernel = compiled_scale(attrs={(0,): [["tt.divisibility", 16]]})
    x = torch.ones(9, dtype=torch.float64)
    with pytest.raises(tegula.LaunchError, match=r"'x'.*aligned to 16"):
        kernel[(1,)](x[1:], 8, x.clone(), 1.0)
    with pytest.raises(tegula.LaunchError, match=r"'out'.*compiled as \*f64"):
        kernel[(1,)](x, 8, x.float(), 1.0)
    with pytest.raises(tegula.LaunchError, match="takes 4 arguments"):
        kernel[(1,)](x, x, 1.0)


@pytest.mark.parametrize(
    ("changes", "target", "message"),
    [
        ({"x": "nvTmaDesc"}, CPU, "parameter 'x' of scale: there is no type 'nvTmaDesc'"),
        ({"factor": "constexpr"}, CPU, "parameter 'factor' of scale: it has neither a type"),
        ({}, GPUTarget("hip", "gfx942", 64), "not for 'hip'"),
    ],
)
def test_a_bad_declaration_is_named(changes, target, message):
    with pytest.raises(tegula.CompilationError, match=message):
        compile(ASTSource(scale, TYPES | changes, {"BLOCK": 8}), target)
