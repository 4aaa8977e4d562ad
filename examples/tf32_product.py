"""A row-major tf32 product beside the vendor's: as an op, as a kernel, and as that kernel's printed IR.

It is 1152x3072x4096 on a GPU and smaller on a CPU. CUTLASS takes part if the `nvidia-cutlass` wheel and nvcc are there.
"""

import argparse
import contextlib
import ctypes
import functools
import importlib.util
import shutil
import subprocess
import tempfile
import types
from pathlib import Path

import torch

import tegula
import tegula.language as tl
from tegula.driver import devices
from tegula.testing import do_bench


@tegula.jit
def product(a, b, c, N, K, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):
    """c = a b, where the tiles divide the sides."""
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        depths = start + tl.arange(0, BLOCK_K)
        x, y = tl.load(a + rows * K + depths[None, :]), tl.load(b + depths[:, None] * N + columns)
        total = tl.dot(x, y, total, input_precision="tf32")
    tl.store(c + rows * N + columns, total)


def tile(m, n, k, **options):
    return {"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k, **options}


# On Hopper two blocks share a tile, and 128 blocks of 144x192 fill 132 multiprocessors in one wave.
TILES = {"sm_90a": tile(288, 192, 32, num_warps=12, num_stages=4, num_ctas=2), "cpu": tile(144, 192, 128)}
OTHER_TILES = [tile(128, 128, 32, num_warps=4), tile(128, 256, 32, num_warps=8), tile(128, 64, 32, num_warps=4)]


class Absent(Exception):
    """Why a peer cannot take part."""


def launch(kernel, config, a, b, c, constexprs=True):
    (m, k), n = a.shape, b.shape[1]
    grid = m // config["BLOCK_M"], n // config["BLOCK_N"]
    return functools.partial(kernel[grid], a, b, c, n, k, **(config if constexprs else {}))


def precompiled(target, config, a, b, c):
    text = launch(product, config, a, b, c)().asm["ir"]  # this could be written to a file and edited
    return launch(tegula.compile(text, target=target), config, a, b, c, constexprs=False)


def under_triton(kernel):
    """The same function, with `tl` standing for Triton's language."""
    import triton

    twin = types.FunctionType(kernel.fn.__code__, {"tl": triton.language, "__name__": __name__})
    twin.__annotations__ = dict.fromkeys(kernel.fn.__annotations__, triton.language.constexpr)
    return triton.jit(twin)


def triton_product(a, b, c):
    if not importlib.util.find_spec("triton"):
        raise Absent("it is not installed")
    if not a.is_cuda:
        raise Absent("it needs a GPU")
    kernel = under_triton(product)
    return min((launch(kernel, config, a, b, c) for config in OTHER_TILES), key=do_bench)


def build_cutlass(folder):
    if not (wheel := importlib.util.find_spec("cutlass_library")):
        raise Absent("the nvidia-cutlass wheel is not installed")
    if not (nvcc := shutil.which("nvcc")):
        raise Absent("nvcc is not installed")
    headers, library = Path(wheel.origin).parent / "source" / "include", Path(folder, "libproduct.so")
    flags = "-std=c++17 -O3 -DNDEBUG -gencode=arch=compute_90a,code=sm_90a --expt-relaxed-constexpr"
    source = Path(__file__).with_name("tf32_cutlass.cu")
    command = [nvcc, *flags.split(), "-shared", "-Xcompiler=-fPIC", "-I", headers, "-o", library, source]
    if (built := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise Absent(f"nvcc failed:\n{built.stderr[-2000:]}")
    return ctypes.CDLL(str(library))


def cutlass_product(target, a, b, c):
    if target != "sm_90a":
        raise Absent("it needs a Hopper GPU")
    with tempfile.TemporaryDirectory() as folder:
        library = build_cutlass(folder)
    pointers = [ctypes.c_void_p(each.data_ptr()) for each in (a, b, c)]
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)

    def run():
        if status := library.product(*pointers, *c.shape, len(b), stream):
            raise RuntimeError(f"CUTLASS failed with status {status}")

    return run


def compare():
    gpu = torch.cuda.is_available()
    target, (m, n, k) = (devices()[0].target, (1152, 3072, 4096)) if gpu else ("cpu", (288, 384, 1024))
    torch.manual_seed(0)
    a, b = (torch.randn(shape, device="cuda" if gpu else "cpu") / k**0.5 for shape in ((m, k), (k, n)))
    c, exact, config = a.new_empty(m, n), (a.double() @ b.double()).float(), TILES.get(target, OTHER_TILES[0])
    entrants = {
        "cuBLAS" if gpu else "torch.mm": lambda: functools.partial(torch.mm, a, b, out=c),
        "CUTLASS": lambda: cutlass_product(target, a, b, c),
        "Triton": lambda: triton_product(a, b, c),
        "Tegula's op": lambda: functools.partial(tegula.ops.matmul, a, b, out=c),  # it follows PyTorch's precision
        "Tegula's JIT": lambda: launch(product, config, a, b, c),
        "Tegula precompiled": lambda: precompiled(target, config, a, b, c),
    }
    print(f"{m}x{n}x{k} on {target}")
    for name, prepare in entrants.items():
        try:
            run = prepare()
        except Absent as reason:
            print(f"{name:20} absent: {reason}")
            continue
        c.fill_(torch.nan)
        run()
        torch.testing.assert_close(c, exact, atol=1e-4, rtol=1e-4, msg=lambda text, name=name: f"{name}: {text}")
        print(f"{name:20} {2e-9 * m * n * k / do_bench(run, return_mode='median'):8.3f} TFLOP/s")
    print("Every product matches float64.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", nargs="?", const="tf32_product.json", metavar="PATH", help="write a Chrome trace")
    trace = parser.parse_args().profile
    torch.set_float32_matmul_precision("high")
    with tegula.profile(trace) if trace else contextlib.nullcontext():
        compare()
