"""Launches the reference kernels in kernels/, which are written directly in CUDA C++ and were proved right on an H100.

They fix the descriptor fields, barrier phases and fragment orders that the emulator must reproduce.
Each launcher takes an `edit` of the source, so that a test can break the kernel.
"""

import struct
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16

from tests.emulator import build, encode_im2col, encode_tiled

KERNELS = Path(__file__).with_name("kernels")
FLOAT32, BFLOAT16, TFLOAT32 = 7, 9, 11
NO_CONVOLUTION = {"TAPS": 0, "CHANNELS": 1, "SIDE": 1, "STRIDE": 1, "PAD": 0}


def launch(module, grid, threads, shared_bytes, *arguments, arrays=(), **options):
    """Packs arrays, integers and tensor maps. The kernel may touch only those arrays and `arrays`."""
    block = bytearray(module.parameter_bytes)
    for (offset, size), argument in zip(module.parameters, arguments, strict=True):
        value = argument.ctypes.data if isinstance(argument, np.ndarray) else argument
        block[offset : offset + size] = value if isinstance(value, bytes) else struct.pack("<q", value)[:size]
    ranges = [(x.ctypes.data, x.nbytes) for x in (*arguments, *arrays) if isinstance(x, np.ndarray)]
    module.launch(grid, threads, shared_bytes, bytes(block), **{"ranges": ranges, **options})


def _wgmma(n, tf32):
    count = n // 2
    registers = ", ".join(f"%{i}" for i in range(count))
    outputs = ", ".join(f'"+f"(d[{i}])' for i in range(count))
    keep, *x = (f"%{count + i}" for i in range(6))
    if tf32:
        parameters, inputs = "u32 a0, u32 a1, u32 a2, u32 a3", '"r"(a0), "r"(a1), "r"(a2), "r"(a3), "l"(b)'
        form = f"k8.f32.tf32.tf32 {{{registers}}}, {{{', '.join(x[:4])}}}, {x[4]}, p, 1, 1"
    else:
        parameters, inputs = "u64 a", '"l"(a), "l"(b), "n"(A_MN), "n"(B_MN)'
        form = f"k16.f32.bf16.bf16 {{{registers}}}, {x[0]}, {x[1]}, p, 1, 1, {x[2]}, {x[3]}"
    ptx = f"{{ .reg .pred p; setp.ne.b32 p, {keep}, 0; wgmma.mma_async.sync.aligned.m64n{n}{form}; }}"
    body = f'asm volatile("{ptx}" : {outputs} : "r"(keep), {inputs});'
    return f"DEV void wgmma(float (&d)[{count}], {parameters}, u64 b, int keep) {{ {body} }}\n"


def _build(name, n, edit, **constants):
    kernel = (KERNELS / name).read_text()
    if edit:
        assert edit[0] in kernel
        kernel = kernel.replace(*edit)
    source = "".join(f"constexpr int {key} = {value:d};\n" for key, value in constants.items())
    source += f'#line 1 "primitives.cuh"\n{(KERNELS / "primitives.cuh").read_text()}{_wgmma(n, "tf32" in name)}'
    return build(f'{source}#line 1 "{name}"\n{kernel}', "gemm")


def _map(x, rows, dtype):
    box = 128 // x.itemsize, rows
    return encode_tiled(dtype, x.ctypes.data, x.shape[::-1], x.strides[:1], box, (1, 1), 128, False)


def swizzles(a, b, width, mn, edit=None, seed=0):
    c = np.full((64, 64), np.nan, np.float32)
    stored = (a.T.copy(), b) if mn else (a, b.T.copy())
    launch(_build("swizzles.cu", 64, edit, WIDTH=width, A_MN=mn, B_MN=mn), (1,), 128, 16384, *stored, c, seed=seed)
    return c


def gemm_bf16(a, b, bn=128, stages=2, cluster=2, blocks=2, convolution=NO_CONVOLUTION, edit=None, seed=0):
    """With a convolution, `a` is an NHWC image and `b` has a row for each tap and channel."""
    taps, stride, pad = (convolution[key] for key in ("TAPS", "STRIDE", "PAD"))
    a_mn, b_mn = not a.flags.c_contiguous, b.flags.c_contiguous
    c = np.full((len(a) * convolution["SIDE"] ** 2, b.shape[1]), np.nan, bfloat16)
    if taps:
        window = [-pad] * 2, [pad - (taps - 1)] * 2, 64, 128, (1, stride, stride, 1)
        first = encode_im2col(BFLOAT16, a.ctypes.data, a.shape[::-1], a.strides[2::-1], *window, 128, False)
    else:
        first = _map(a.T if a_mn else a, 64, BFLOAT16)
    maps = first, _map(b if b_mn else b.T, 64, BFLOAT16), _map(c, 64, BFLOAT16)
    constants = {"BN": bn, "STAGES": stages, "CLUSTER": cluster, "GROUP": 8, "A_MN": a_mn, "B_MN": b_mn}
    module = _build("gemm_bf16.cu", bn, edit, **constants, **convolution)
    shared_bytes = stages * ((128 + bn) * 128 + 16) + 32768
    launch(module, (blocks,), 384, shared_bytes, *maps, *c.shape, len(b), arrays=(a, b, c), seed=seed)
    return c


def gemm_tf32(a, b, bm=144, consumers=3, stages=2, cluster=2, dtype=TFLOAT32, edit=None, seed=0):
    c, bn = np.full((len(a), b.shape[1]), np.nan, np.float32), 64 * consumers
    module = _build("gemm_tf32.cu", bm, edit, BM=bm, CONSUMERS=consumers, STAGES=stages, CLUSTER=cluster)
    grid = -(-len(c) // (bm * cluster)) * cluster, -(-c.shape[1] // bn)
    arguments = _map(a, bm, dtype), _map(b, 32, dtype), c, *c.shape, len(b)
    launch(module, grid, 128 * (consumers + 1), stages * ((bm + bn) * 128 + 16), *arguments, arrays=(a, b), seed=seed)
    return c


def gemm_async(a, b, bn=64, wgmma=True, edit=None, seed=0):
    c = np.full((len(a), b.shape[1]), np.nan, bfloat16)
    module = _build("gemm_async.cu", bn, edit, BN=bn, STAGES=4, WGMMA=wgmma, A_MN=0, B_MN=1)
    grid = -(-len(c) // 128), -(-c.shape[1] // bn)
    launch(module, grid, 256, 4 * (128 + bn) * 128, a, b, c, *c.shape, len(b), seed=seed)
    return c
