"""The host side of Triton 3.9: `triton.tools`, `triton.ops`, knobs, hooks and compiling without arrays."""

import os
import types
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import tegula
import tegula.language as tl
from tegula.compat import ragged
from tegula.compat.background import AsyncCompileMode, FutureKernel
from tegula.compat.knobs import KNOBS
from tegula.compat.wrappers import reinterpret
from tegula.runtime import observers
from tegula.runtime.jit import JITFunction
from tegula.runtime.stand_ins import MockTensor
from tests.compat.processes import python
from tests.language.tiles import assert_equal, positions, shuffled


def fill(x, VALUE: tl.constexpr = 1):
    tl.static_assert(VALUE > 0)
    tl.store(x, VALUE)


@tegula.jit
def ragged_copy(source, target, out, start, count):
    block = ragged.load_ragged(source, start, count, [0, 0])
    tl.store(out + positions((8, 16)), block)
    ragged.store_ragged(target, start + 1, count, [0, 0], block)
    ragged.atomic_add_ragged(target, 0, 2, [1, 0], block)


def test_ragged_descriptors_stay_inside_their_slice(backend):
    x, y, out = shuffled(12, 16, dtype=np.float32), np.zeros((12, 16), np.float32), np.ones((8, 16), np.float32)
    ragged_copy[(1,)](*(ragged.create_ragged_descriptor(each, [8, 16]) for each in (x, y)), out, 3, 5)
    assert_equal(out, np.pad(x[3:8], ((0, 3), (0, 0))))
    expected = np.pad(x[3:8], ((4, 3), (0, 0)))
    expected[1] = x[3]
    assert_equal(y, expected)


def test_microscaling_tensors_agree_with_ml_dtypes():
    torch = pytest.importorskip("torch")
    from tegula.compat.mxfp import MXFP4Tensor, MXScaleTensor

    values = torch.arange(-28, 28).reshape(7, 8) / 4
    fp4 = MXFP4Tensor(values)
    assert_equal(fp4.to(torch.float32).numpy(), values.numpy().astype(ml_dtypes.float4_e2m1fn))
    packed = fp4.to_packed_tensor(0)
    assert packed.shape == (4, 8) and packed[0, 0] == fp4.data[0, 0] + 16 * fp4.data[1, 0]
    assert torch.equal(fp4.unpack_packed_tensor(packed, 0, (7, 8)), fp4.data)
    scales = MXScaleTensor(torch.tensor([2.0**-127, 0.75, 1, 7, 0]))
    assert_equal(scales.to(torch.float32).tolist(), [2.0**-127, 0.5, 1, 4, np.nan])
    assert set(MXScaleTensor(size=200).random(0.5, 2).to(torch.float32).tolist()) == {0.5, 1, 2}


def test_a_type_stands_for_an_array_in_warmup():
    torch = pytest.importorskip("torch")
    kernel = tegula.jit(fill)
    for stand_in in (torch.float16, MockTensor(torch.float16), np.dtype(np.float16), tl.float16):
        assert kernel.warmup(stand_in, grid=(1,)).artifact.arguments[0].type == "*f16"


def test_occupancy_can_be_worked_out_on_a_cpu():
    compiled = tegula.jit(fill).warmup(np.zeros(1, np.int32), grid=(1,))
    assert min(65536 // compiled.n_regs, 49152 // compiled.metadata.shared) >= 1


def test_reinterpret_takes_any_librarys_type_and_names_one_that_it_lacks():
    torch = pytest.importorskip("torch")
    assert reinterpret(torch.tensor([0x3F800000], dtype=torch.int32), torch.float32).item() == 1
    with pytest.raises(tegula.DtypeError, match="fp8e4b15"):
        reinterpret(torch.zeros(4, dtype=torch.int8), tl.float8e4b15)


def test_kernels_compile_in_the_background():
    kernel, x = tegula.jit(fill), np.zeros(1, np.int32)
    with ThreadPoolExecutor(1) as pool:
        with AsyncCompileMode(pool):
            future = kernel.warmup(x, 5, grid=(1,))
        assert isinstance(future, FutureKernel) and future.result() is kernel.warmup(x, 5, grid=(1,))
        future[(1,)](x)
        assert x[0] == 5
        with pytest.raises(tegula.CompilationError, match="static assertion"), AsyncCompileMode(pool):
            kernel.warmup(x, 0, grid=(1,))


def test_hooks_run_around_every_launch_until_their_scope_ends():
    kernel, x, seen = tegula.jit(fill), np.zeros(1, np.int32), []
    for _ in range(3):
        kernel[(1,)](x, VALUE=2)
    kernel.add_pre_run_hook(lambda array, VALUE: seen.append(VALUE))
    with KNOBS["runtime"].scope():
        KNOBS["runtime"].launch_enter_hook = lambda metadata: seen.append(metadata.get()["name"])
        KNOBS["runtime"].debug = True
        kernel[(1,)](x, VALUE=2)
    kernel[(1,)](x, VALUE=3)
    assert seen == [2, "fill", 3]
    assert "TRITON_DEBUG" not in os.environ and not observers.active()


def test_a_kernel_takes_generated_text():
    blank = types.FunctionType(fill.__code__, globals(), argdefs=(1,))
    kernel, x = JITFunction(blank), np.zeros(1, np.int32)
    for number in (7, 8):
        kernel._unsafe_update_src(f"def fill(x, VALUE):\n    tl.store(x, {number})\n")
        kernel[(1,)](x)
        assert x[0] == number and str(number) in kernel.src


PROGRAM = """
import tegula.compat
tegula.compat.install()
import numpy as np, triton, triton.language as tl
from triton.language.target_info import is_hip
from triton.ops.blocksparse import matmul, softmax
from triton.runtime.errors import AutotunerError, PTXASError
from triton.tools.ragged_tma import create_ragged_descriptor
from triton import AsyncCompileMode, FutureKernel, MockTensor, TensorWrapper, aggregate, must_use_result

a = np.arange(12, dtype=np.float32).reshape(3, 4)
c = triton.ops.dot(a, a, False, True, 1)
assert (c == a @ a.T).all() and triton.bench_registry[c] > 0
assert (triton.ops.matmul(a, a.T) == c).all()
assert tl.target_info.current_target() == triton.runtime.driver.active.get_current_target()
assert not hasattr(tl, "extern_elementwise")
try:
    triton.ops.cross_entropy
except triton.TritonError as error:
    print(error)
try:
    from triton.experimental import gluon
except ImportError as error:
    print(error)
"""


def test_the_alias_has_tritons_ops_and_names_what_it_lacks():
    name, module = python("-c", PROGRAM).splitlines()
    assert name.startswith("Tegula has no triton.ops.cross_entropy")
    assert module.startswith("Tegula has no triton.experimental")
