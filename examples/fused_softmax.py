"""A softmax that reads each row once. Tiles may have any size, so a row of 781 needs no padding and no mask."""

import numpy as np

import tegula
import tegula.language as tl


@tegula.jit
def softmax(x, out, COLUMNS: tl.constexpr):
    offsets = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    row = tl.load(x + offsets)
    weights = tl.exp(row - tl.max(row))
    tl.store(out + offsets, weights / tl.sum(weights))


x = np.random.default_rng(0).standard_normal((100, 781), np.float32)
out = np.empty_like(x)
softmax[(100,)](x, out, COLUMNS=781)

np.testing.assert_allclose(out, np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)
print("The softmax matches NumPy's.")
