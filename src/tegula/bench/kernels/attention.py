# mypy: ignore-errors
"""Flash attention, forward and backward, on arrays of [batch, heads, length, dim].

The scores never reach memory. The forward pass keeps each query's running maximum and sum, and saves their logarithm.
The backward pass recomputes the probabilities from that. Exponentials are in base 2, which the hardware has.
Causal attention masks only the blocks on the diagonal and skips those above it.
"""

import tegula
import tegula.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)

# A program owns BLOCK positions and goes over the others STEP at a time.
CONFIGS = [
    {"BLOCK": 128, "STEP": 128, "num_warps": 8, "num_stages": 2},
    {"BLOCK": 128, "STEP": 64, "num_warps": 8, "num_stages": 3},
    {"BLOCK": 64, "STEP": 64, "num_warps": 4, "num_stages": 3},
]
BACKWARD_CONFIGS = [
    {"BLOCK": 128, "STEP": 64, "num_warps": 8, "num_stages": 3},
    {"BLOCK": 128, "STEP": 32, "num_warps": 8, "num_stages": 3},
    {"BLOCK": 64, "STEP": 64, "num_warps": 4, "num_stages": 2},
]


@tegula.jit
def attend(
    acc, total, largest, q, k_ptr, v_ptr, queries, begin, end, scale,
    DIM: tl.constexpr, STEP: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    features = tl.arange(0, DIM)
    for start in range(begin, end, STEP):
        keys = start + tl.arange(0, STEP)
        k = tl.load(k_ptr + keys[:, None] * DIM + features[None, :])
        scores = tl.dot(q, tl.trans(k))
        if MASKED:
            scores = tl.where(queries[:, None] >= keys[None, :], scores, -float("inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1) * scale)
        p = tl.exp2(scores * scale - new_largest[:, None])
        correction = tl.exp2(largest - new_largest)
        total = total * correction + tl.sum(p, 1)
        v = tl.load(v_ptr + keys[:, None] * DIM + features[None, :])
        acc = tl.dot(p.to(v.dtype), v, acc * correction[:, None])
        largest = new_largest
    return acc, total, largest


@tegula.jit
def forward_kernel(
    q_ptr, k_ptr, v_ptr, out_ptr, lse_ptr, length, scale,
    DIM: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr, CAUSAL: tl.constexpr,
):  # fmt: skip
    first = tl.program_id(0) * BLOCK
    head = tl.program_id(1).to(tl.int64) * length
    queries = first + tl.arange(0, BLOCK)
    offsets = queries[:, None] * DIM + tl.arange(0, DIM)[None, :]
    q = tl.load(q_ptr + head * DIM + offsets)
    k_ptr += head * DIM
    v_ptr += head * DIM
    scale *= LOG2_E

    acc = tl.zeros((BLOCK, DIM), dtype=tl.float32)
    total = tl.zeros((BLOCK,), dtype=tl.float32)
    largest = tl.full((BLOCK,), -float("inf"), dtype=tl.float32)
    end = first if CAUSAL else length
    acc, total, largest = attend(acc, total, largest, q, k_ptr, v_ptr, queries, 0, end, scale, DIM, STEP, False)
    if CAUSAL:
        acc, total, largest = attend(
            acc, total, largest, q, k_ptr, v_ptr, queries, first, first + BLOCK, scale, DIM, STEP, True
        )
    tl.store(lse_ptr + head + queries, largest + tl.log2(total))
    tl.store(out_ptr + head * DIM + offsets, (acc / total[:, None]).to(out_ptr.dtype.element_ty))


@tegula.jit
def delta_kernel(out_ptr, dout_ptr, delta_ptr, DIM: tl.constexpr, BLOCK: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    offsets = rows[:, None] * DIM + tl.arange(0, DIM)[None, :]
    out = tl.load(out_ptr + offsets).to(tl.float32)
    dout = tl.load(dout_ptr + offsets).to(tl.float32)
    tl.store(delta_ptr + rows, tl.sum(out * dout, 1))


@tegula.jit
def gather_dk_dv(
    dk, dv, k, v, q_ptr, dout_ptr, lse_ptr, delta_ptr, keys, begin, end, scale,
    DIM: tl.constexpr, STEP: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    features = tl.arange(0, DIM)
    for start in range(begin, end, STEP):
        queries = start + tl.arange(0, STEP)
        q = tl.load(q_ptr + queries[:, None] * DIM + features[None, :])
        dout = tl.load(dout_ptr + queries[:, None] * DIM + features[None, :])
        # Keys are the rows here, so each product feeds the next without a transpose.
        p = tl.exp2(tl.dot(k, tl.trans(q)) * scale - tl.load(lse_ptr + queries)[None, :])
        if MASKED:
            p = tl.where(queries[None, :] >= keys[:, None], p, 0.0)
        dv = tl.dot(p.to(dout.dtype), dout, dv)
        dscores = p * (tl.dot(v, tl.trans(dout)) - tl.load(delta_ptr + queries)[None, :])
        dk = tl.dot(dscores.to(q.dtype), q, dk)
    return dk, dv


@tegula.jit
def dk_dv_kernel(
    q_ptr, k_ptr, v_ptr, dout_ptr, lse_ptr, delta_ptr, dk_ptr, dv_ptr, length, scale,
    DIM: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr, CAUSAL: tl.constexpr,
):  # fmt: skip
    first = tl.program_id(0) * BLOCK
    head = tl.program_id(1).to(tl.int64) * length
    keys = first + tl.arange(0, BLOCK)
    offsets = head * DIM + keys[:, None] * DIM + tl.arange(0, DIM)[None, :]
    k = tl.load(k_ptr + offsets)
    v = tl.load(v_ptr + offsets)
    q_ptr += head * DIM
    dout_ptr += head * DIM
    lse_ptr += head
    delta_ptr += head

    dk = tl.zeros((BLOCK, DIM), dtype=tl.float32)
    dv = tl.zeros((BLOCK, DIM), dtype=tl.float32)
    begin = 0
    if CAUSAL:
        begin = first + BLOCK
        dk, dv = gather_dk_dv(
            dk, dv, k, v, q_ptr, dout_ptr, lse_ptr, delta_ptr, keys, first, begin, scale * LOG2_E, DIM, STEP, True
        )
    dk, dv = gather_dk_dv(
        dk, dv, k, v, q_ptr, dout_ptr, lse_ptr, delta_ptr, keys, begin, length, scale * LOG2_E, DIM, STEP, False
    )
    tl.store(dk_ptr + offsets, (dk * scale).to(dk_ptr.dtype.element_ty))
    tl.store(dv_ptr + offsets, dv.to(dv_ptr.dtype.element_ty))


@tegula.jit
def gather_dq(
    dq, q, dout, lse, delta, k_ptr, v_ptr, queries, begin, end, scale,
    DIM: tl.constexpr, STEP: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    features = tl.arange(0, DIM)
    for start in range(begin, end, STEP):
        keys = start + tl.arange(0, STEP)
        k = tl.load(k_ptr + keys[:, None] * DIM + features[None, :])
        v = tl.load(v_ptr + keys[:, None] * DIM + features[None, :])
        p = tl.exp2(tl.dot(q, tl.trans(k)) * scale - lse[:, None])
        if MASKED:
            p = tl.where(queries[:, None] >= keys[None, :], p, 0.0)
        dscores = p * (tl.dot(dout, tl.trans(v)) - delta[:, None])
        dq = tl.dot(dscores.to(k.dtype), k, dq)
    return dq


@tegula.jit
def dq_kernel(
    q_ptr, k_ptr, v_ptr, dout_ptr, lse_ptr, delta_ptr, dq_ptr, length, scale,
    DIM: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr, CAUSAL: tl.constexpr,
):  # fmt: skip
    first = tl.program_id(0) * BLOCK
    head = tl.program_id(1).to(tl.int64) * length
    queries = first + tl.arange(0, BLOCK)
    offsets = head * DIM + queries[:, None] * DIM + tl.arange(0, DIM)[None, :]
    q = tl.load(q_ptr + offsets)
    dout = tl.load(dout_ptr + offsets)
    lse = tl.load(lse_ptr + head + queries)
    delta = tl.load(delta_ptr + head + queries)
    k_ptr += head * DIM
    v_ptr += head * DIM

    dq = tl.zeros((BLOCK, DIM), dtype=tl.float32)
    end = first if CAUSAL else length
    dq = gather_dq(dq, q, dout, lse, delta, k_ptr, v_ptr, queries, 0, end, scale * LOG2_E, DIM, STEP, False)
    if CAUSAL:
        dq = gather_dq(
            dq, q, dout, lse, delta, k_ptr, v_ptr, queries, first, first + BLOCK, scale * LOG2_E, DIM, STEP, True
        )
    tl.store(dq_ptr + offsets, (dq * scale).to(dq_ptr.dtype.element_ty))


def _grid(q, config):
    batch, heads, length, _ = q.shape
    if length % config["BLOCK"] or config["BLOCK"] % config["STEP"]:
        raise ValueError("STEP must divide BLOCK, and BLOCK must divide the length")
    return (length // config["BLOCK"], batch * heads)


def attention(q, k, v, out, lse, config, causal=False):
    """`lse` is float32 [batch, heads, length], and receives what the backward pass needs."""
    length, dim = q.shape[2:]
    return forward_kernel[_grid(q, config)](q, k, v, out, lse, length, dim**-0.5, DIM=dim, CAUSAL=causal, **config)


def attention_backward(q, k, v, out, lse, dout, dq, dk, dv, delta, config, causal=False):
    """`delta` is a workspace like `lse`."""
    grid, (length, dim) = _grid(q, config), q.shape[2:]
    delta_kernel[(grid[0] * grid[1],)](out, dout, delta, DIM=dim, BLOCK=config["BLOCK"])
    dq_kernel[grid](q, k, v, dout, lse, delta, dq, length, dim**-0.5, DIM=dim, CAUSAL=causal, **config)
    return dk_dv_kernel[grid](q, k, v, dout, lse, delta, dk, dv, length, dim**-0.5, DIM=dim, CAUSAL=causal, **config)
