"""A program written for Triton, which never names Tegula. Run it with `tegula run examples/triton_program.py`."""

import numpy as np
import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.autotune(configs=[triton.Config({"BLOCK": 256}), triton.Config({"BLOCK": 2048}, num_warps=8)], key=["n"])
@triton.heuristics({"EVEN": lambda arguments: arguments["n"] % arguments["BLOCK"] == 0})
@triton.jit
def soft_cap(x, out, n, cap, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = None if EVEN else offsets < n
    tl.store(out + offsets, cap * libdevice.tanh(tl.load(x + offsets, mask) / cap), mask)


x = np.linspace(-100, 100, 2560, dtype=np.float32)
out = np.empty_like(x)
soft_cap[lambda meta: (triton.cdiv(x.size, meta["BLOCK"]),)](x, out, x.size, 30.0)

np.testing.assert_allclose(out, 30 * np.tanh(x / 30), rtol=1e-5)
print(f"The soft cap matches NumPy's. The fastest configuration was {soft_cap.best_config}.")
