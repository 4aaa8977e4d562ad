"""The products of LLaMA's layers, whose weights are separate arrays, in one launch each and with nothing joined.

Each is checked, and timed in bf16 beside one `torch.mm` on the joined matrices and beside a loop over the tiles. A GPU
runs them at full size, and a CPU at a 32nd of each side. Name some layers to run only those.
"""

import argparse
import functools

import torch

from tegula.ops import tiled_matmul
from tegula.testing import do_bench

TOKENS = 16384
# The layer's width, and the widths of the parts that one product computes together.
LAYERS = {
    "llama1_65b_mha": (8192, (1024, 1024, 1024)),
    "llama1_65b_ffn": (8192, (2752, 2752)),
    "llama2_150b_mha": (12288, (1536, 128, 128)),
    "llama2_150b_ffn": (12288, (4096, 4096)),
}
DEVICE, DIVISOR = ("cuda", 1) if torch.cuda.is_available() else ("cpu", 32)


def normal(rows, columns):
    return torch.randn(rows // DIVISOR, columns // DIVISOR, dtype=torch.bfloat16, device=DEVICE)


def transposed(tiles):
    return [[tile.T for tile in column] for column in zip(*tiles, strict=True)]


def joined(tiles):
    return torch.vstack([torch.hstack(row) for row in tiles])


def by_tiles(a, b):
    results = [[row[0] @ tile for tile in b[0]] for row in a]
    for row, sums in zip(a, results, strict=True):
        for left, rights in zip(row[1:], b[1:], strict=True):
            for total, right in zip(sums, rights, strict=True):
                total.addmm_(left, right)
    return results


def compare(name, a, b):
    whole_a, whole_b = joined(a), joined(b)
    (m, k), n = whole_a.shape, whole_b.shape[1]
    exact = whole_a.double() @ whole_b.double()
    torch.testing.assert_close(joined(tiled_matmul(a, b)).double(), exact, rtol=2**-8, atol=1e-3 * k**0.5)
    entrants = (tiled_matmul, a, b), (torch.mm, whole_a, whole_b), (by_tiles, a, b)
    rates = (2e-9 * m * n * k / do_bench(functools.partial(*each), return_mode="median") for each in entrants)
    print(f"{name:32}", *(f"{rate:10.3f}" for rate in rates))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", nargs="*", default=LAYERS, metavar="LAYER", help=", ".join(LAYERS))
    layers = parser.parse_args().layers
    if unknown := set(layers) - set(LAYERS):
        parser.error(f"the layers are {', '.join(LAYERS)}, not {min(unknown)}")
    torch.manual_seed(0)
    print(f"{'TFLOP/s on ' + DEVICE:32}", *(f"{name:>10}" for name in ("Tegula", "joined", "by tiles")))
    for layer in layers:
        width, parts = LAYERS[layer]
        x = [[normal(TOKENS, width)]]
        w, dy = ([[normal(rows, part) for part in parts]] for rows in (width, TOKENS))
        compare(f"{layer} forward", x, w)
        compare(f"{layer} input gradient", dy, transposed(w))
        compare(f"{layer} weight gradient", transposed(x), dy)
    print("Every product matches float64.")
