"""c = a bᵀ, from float16 to float32, as an op of your own whose programs share out a long K.

It is written twice: with the library's product, which adds the slices' sums in a fixed order, and with a kernel that
adds them under a spin lock for each tile. TensorFlow drives both, or PyTorch if TensorFlow is absent or --torch is
given. K is 65536 on a GPU and 2048 on a CPU.
"""

import argparse
import functools
from importlib.util import find_spec

import numpy as np

import tegula
import tegula.language as tl
from tegula import ops
from tegula.driver import Buffer

LOCKS = 1024


def product_of(a, b, **options):
    return (a.shape[0], b.shape[0]), "float32"


@ops.define("example.ordered_product", product_of)
def ordered_product(a, b, c, *, slices=None):
    ops.matmul(a, b.transpose(), out=c, split_k=slices, config=None if slices else "tune")


@tegula.jit
def locked(a, b, c, locks, M, N, K, TILE: tl.constexpr, SLICES: tl.constexpr):
    tile, across = tl.program_id(0), tl.cdiv(N, TILE)
    rows, columns = tile // across * TILE + tl.arange(0, TILE)[:, None], tile % across * TILE + tl.arange(0, TILE)
    total = tl.zeros([TILE, TILE], tl.float32)
    for start in range(tl.program_id(1) * 64, K, SLICES * 64):
        k = start + tl.arange(0, 64)
        left = tl.load(a + rows * K + k, (rows < M) & (k < K), 0.0)
        right = tl.load(b + columns * K + k[:, None], (columns < N) & (k[:, None] < K), 0.0)
        total = tl.dot(left, right, total)

    # Each tile has a lock and a count of the slices added so far. The last to arrive leaves both at zero.
    lock, count = locks + 2 * tile, locks + 2 * tile + 1
    out, inside = c + rows * N + columns, (rows < M) & (columns < N)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    added = tl.load(count)
    tl.store(out, total + tl.load(out, inside & (added > 0), 0.0), inside)
    tl.debug_barrier()
    tl.store(count, (added + 1) % SLICES)
    tl.atomic_xchg(lock, 0)


CONFIGS = [tegula.Config({"TILE": tile, "SLICES": slices}) for tile in (32, 64) for slices in (4, 32)]
tuned = tegula.autotune(CONFIGS, key=["M", "N", "K"])(locked)


@functools.cache
def locks_on(device):
    return Buffer.from_numpy(np.zeros(2 * LOCKS, np.int32), device)


@ops.define("example.locked_product", product_of)
def locked_product(a, b, c, *, slices=None):
    (m, k), (n, depth) = a.shape, b.shape
    if k != depth or tegula.cdiv(m, 32) * tegula.cdiv(n, 32) > LOCKS:
        raise ValueError(f"a and b must share K, and c have at most {LOCKS} tiles")

    def grid(meta):
        return tegula.cdiv(m, meta["TILE"]) * tegula.cdiv(n, meta["TILE"]), meta["SLICES"]

    kernel, fixed = (locked, {"TILE": 64, "SLICES": slices}) if slices else (tuned, {})
    kernel[grid](a, b, c, locks_on(c.device), m, n, k, **fixed)
    assert not locks_on(c.device).numpy().any()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", action="store_true", default=not find_spec("tensorflow"))
    if parser.parse_args().torch:
        import torch

        on_gpu = torch.cuda.is_available()
        tensor, array = functools.partial(torch.tensor, device="cuda" if on_gpu else "cpu"), lambda x: x.cpu().numpy()
    else:
        import tensorflow as tf

        on_gpu, tensor, array = bool(tf.config.list_physical_devices("GPU")), tf.constant, np.asarray

    k = 65536 if on_gpu else 2048
    a, b = (np.random.default_rng(0).standard_normal((2, 128, k)) / k**0.25).astype(np.float16)
    for name, product in ("In order", ordered_product), ("Under locks", locked_product):
        for slices in None, 8:
            c = array(product(tensor(a), tensor(b), slices=slices))
            np.testing.assert_allclose(c, a.astype(float) @ b.astype(float).T, atol=1e-3)
            print(f"{name}, {slices or 'tuned'} slices of K = {k}: matches float64")
        assert product(tensor(a[:0]), tensor(b)).shape == (0, 128)  # an empty result launches nothing
