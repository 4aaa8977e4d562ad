"""Routes each token to its best experts, as a mixture-of-experts layer does, and counts each expert's load."""

import numpy as np

import tegula
import tegula.language as tl


@tegula.jit
def route(scores, experts, weights, loads, EXPERTS: tl.constexpr, K: tl.constexpr, TOKENS: tl.constexpr):
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    score = tl.load(scores + tokens * EXPERTS + tl.arange(0, EXPERTS)[None, :])
    best = tl.topk(score, K)
    chosen = tl.argmax(best[:, :, None] == score[:, None, :], axis=2)
    slots = tokens * K + tl.arange(0, K)[None, :]
    tl.store(experts + slots, chosen)
    tl.store(weights + slots, tl.softmax(best, 1))
    tl.atomic_add(loads + tl.arange(0, EXPERTS), tl.histogram(tl.ravel(chosen), EXPERTS))


scores = np.random.default_rng(0).standard_normal((64, 60), np.float32)
experts, weights, loads = np.empty((64, 6), np.int32), np.empty((64, 6), np.float32), np.zeros(60, np.int32)
route[(16,)](scores, experts, weights, loads, EXPERTS=60, K=6, TOKENS=4)

wanted = np.argsort(-scores)[:, :6]
best = np.exp(np.take_along_axis(scores, wanted, 1))
np.testing.assert_array_equal(experts, wanted)
np.testing.assert_allclose(weights, best / best.sum(1, keepdims=True), rtol=1e-5)
np.testing.assert_array_equal(loads, np.bincount(wanted.ravel(), minlength=60))
print(f"The busiest of 60 experts gets {loads.max()} of 64 tokens.")
