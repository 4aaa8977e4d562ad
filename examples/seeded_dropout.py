"""Dropout that stores no mask: the backward pass draws the same random numbers again from the seed."""

import numpy as np

import tegula
import tegula.language as tl


@tegula.jit
def dropout_kernel(x, out, n, rate, seed, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + offsets, mask=offsets < n)
    kept = tl.rand(seed, offsets) >= rate
    tl.store(out + offsets, tl.where(kept, values / (1 - rate), 0), mask=offsets < n)


def dropout(x, rate, seed):
    out = np.empty_like(x)
    dropout_kernel[(tegula.cdiv(x.size, 1024),)](x, out, x.size, rate, seed, BLOCK=1024)
    return out


x = np.random.default_rng(0).uniform(1, 2, 20_000).astype(np.float32)
y = dropout(x, 0.25, seed=7)
gradient = dropout(np.ones_like(x), 0.25, seed=7)

np.testing.assert_allclose(y, gradient * x, rtol=1e-6)
np.testing.assert_allclose(np.mean(y == 0), 0.25, atol=0.01)
print(f"Dropped {np.mean(y == 0):.1%} of the elements, and the same ones from the gradient.")
