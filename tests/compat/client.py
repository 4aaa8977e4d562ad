"""A program that uses Triton's insides as kernel packages do. It is run under the alias."""

import importlib
import inspect
import multiprocessing
import os
import subprocess
import sys
from importlib.util import find_spec, module_from_spec

import numpy as np
import triton
import triton.language as tl
from triton.language.core import CONSTEXPR_0, _unwrap_if_constexpr, get_int_dtype
from triton.language.extra.cuda.libdevice import rsqrt
from triton.language.standard import _log2, zeros_like
from triton.runtime import driver
from triton.runtime.autotuner import Autotuner
from triton.runtime.cache import FileCacheManager
from triton.tools.tensor_descriptor import TensorDescriptor

import tegula

CONFIGS = [triton.Config({"BLOCK": 4}), triton.Config({"BLOCK": 8}, num_warps=2)]


@triton.jit(do_not_specialize=["n"])
def bump(x, n, EVEN: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + index, tl.load(x + index, index < n) + 1, None if EVEN else index < n)


@triton.jit
def oddities(block, WIDTH: tl.constexpr, ZERO: tl.constexpr = CONSTEXPR_0):
    x = block.load([0])
    steps: tl.constexpr = _log2(triton.next_power_of_2(_unwrap_if_constexpr(WIDTH)))
    bits = zeros_like(x).to(get_int_dtype(x.dtype.primitive_bitwidth, signed=True), bitcast=True)
    block.store([0], rsqrt(x) + tl.math.exp2(bits + 0.0) + steps + ZERO)


def grid(meta):
    return (triton.cdiv(meta["n"], meta["BLOCK"]),)


def check_names():
    assert triton.__version__ == "3.9.0" and find_spec("triton").name == "triton"
    assert not find_spec("triton.experimental") and not hasattr(tl, "_experimental_make_tensor_descriptor")
    spec = find_spec("triton.language.extra.libdevice")
    spec.loader.exec_module(copy := module_from_spec(spec))
    assert copy.rsqrt is rsqrt
    assert all(getattr(tl, name).__doc__ for name in tegula.language.__all__)
    assert {"do_bench", "cache_results"} <= inspect.signature(triton.autotune).parameters.keys()
    assert inspect.signature(tl.core.view).parameters and "cpu" in triton.backends.backends
    assert driver.active.get_current_target().backend in ("cpu", "cuda")
    properties = triton.runtime.driver.active.utils.get_device_properties(0)
    assert properties["multiprocessor_count"] >= 1 and properties["max_shared_mem"] >= 49152
    assert driver.active.get_benchmarker() is triton.testing.do_bench
    tl.math.pow = triton.autotune_patched = None
    assert not hasattr(tegula.language.math, "pow") and not hasattr(tegula, "autotune_patched")

    x = np.full(4, 4, np.float32)
    oddities[(1,)](TensorDescriptor.from_tensor(x, [4]), 5)
    assert x.tolist() == [4.5] * 4
    assert triton.reinterpret(x, tl.int32)[0] == 0x40900000


def check_wrappers():
    launches, run = [], Autotuner.run
    Autotuner.run = lambda self, *args, **kwargs: launches.append(kwargs["warmup"]) or run(self, *args, **kwargs)
    inner = triton.heuristics({"EVEN": lambda named: named["n"] % named["BLOCK"] == 0})(bump)
    kernel, x = triton.autotune(CONFIGS, ["n"])(inner), np.zeros(10, np.int32)
    assert min(kernel._bench(x, 10, config=CONFIGS[0], grid=grid, warmup=False)) > 0
    compiled = kernel[grid](x, 10)
    compiled[(3, 1, 1)](x, 10)
    assert x.tolist() == [2] * 10 and launches == [False]
    assert isinstance(kernel, triton.runtime.Autotuner) and isinstance(kernel.fn, triton.runtime.Heuristics)
    assert isinstance(kernel.fn.fn, triton.runtime.jit.JITFunction) and isinstance(kernel, triton.KernelInterface)
    assert bump.__globals__ is globals()
    flags = [(each.num, each.is_constexpr, each.do_not_specialize) for each in bump.params]
    assert flags == [(0, False, False), (1, False, True), (2, True, False), (3, True, False)]


def check_settings():
    triton.knobs.runtime.interpret = True
    try:
        bump[(1,)](np.zeros(3, np.int32), 3, True, 4)
        raise AssertionError("the interpreter would have stopped that store")
    except triton.TritonError as error:
        assert "client.py" in str(error)
    triton.knobs.runtime.interpret = False
    assert "TEGULA_INTERPRET" not in os.environ

    files = FileCacheManager("key")
    assert files.put("text", "name") == files.get_file("name") and files.get_file("other") is None
    assert files.cache_dir.startswith(triton.knobs.cache.dir)


def check_what_is_missing():
    statements = {
        "from triton.knobs import CompileTimes": ImportError,
        "from triton import experimental": ImportError,
        "triton.runtime.driver.set_active": AttributeError,
        "triton.backends.backends['nvidia'].compiler": AttributeError,
        "triton.knobs.nvidia.ptxas": AttributeError,
        "triton.runtime.driver.active.launcher_cls": AttributeError,
    }
    for statement, kind in statements.items():
        try:
            exec(statement)
            raise AssertionError(statement)
        except kind as error:
            assert isinstance(error, tegula.TegulaError) and statement.replace(".", " ").split()[-1] in str(error)
    assert importlib.reload(triton.testing) is triton.testing
    assert tl.str_to_ty("*kfp16", None) == tl.pointer_type(tl.float16) and tl.str_to_ty("u8", None) == tl.uint8


def version():
    return triton.__version__


def check_children():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(version) == "3.9.0"
    program = "from triton.language.extra import libdevice; import triton; print(triton.__version__)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "3.9.0\n"


if __name__ == "__main__":
    check_names()
    check_wrappers()
    check_settings()
    check_what_is_missing()
    check_children()
    print(os.path.basename(sys.argv[0]), *sys.argv[1:], os.path.dirname(os.path.realpath(__file__)) in sys.path)
