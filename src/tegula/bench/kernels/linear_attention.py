# mypy: ignore-errors
"""Causal linear attention in chunks: out[t] is the sum over s <= t of (q[t] . k[s]) v[s] / sqrt(K).

Inside a chunk that is a masked product. All earlier chunks are summed up in a K x V state, which stays in registers.
"""

import tegula
import tegula.language as tl

CONFIGS = [{"CHUNK": 64, "BLOCK_V": 64, "num_warps": 4, "num_stages": stages} for stages in (2, 3, 4)]


@tegula.jit
def linear_attention_kernel(
    q_ptr, k_ptr, v_ptr, out_ptr, state_ptr, length, scale,
    K: tl.constexpr, V: tl.constexpr, CHUNK: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(1).to(tl.int64)
    steps = tl.arange(0, CHUNK)
    features = tl.arange(0, K)
    columns = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
    causal = steps[:, None] >= steps[None, :]

    state = tl.zeros((K, BLOCK_V), dtype=tl.float32)
    for chunk in range(tl.cdiv(length, CHUNK)):
        times = chunk * CHUNK + steps
        inside = times[:, None] < length
        key_offsets = (head * length + times[:, None]) * K + features[None, :]
        value_offsets = (head * length + times[:, None]) * V + columns[None, :]
        q = tl.load(q_ptr + key_offsets, mask=inside, other=0.0)
        k = tl.load(k_ptr + key_offsets, mask=inside, other=0.0)
        v = tl.load(v_ptr + value_offsets, mask=inside, other=0.0)
        scores = tl.where(causal, tl.dot(q, tl.trans(k)), 0.0)
        out = tl.dot(q, state.to(q.dtype)) + tl.dot(scores.to(v.dtype), v)
        tl.store(out_ptr + value_offsets, (out * scale).to(out_ptr.dtype.element_ty), mask=inside)
        state += tl.dot(tl.trans(k), v)
    tl.store(state_ptr + (head * K + features[:, None]) * V + columns[None, :], state)


def linear_attention(q, k, v, out, state, config):
    """q and k are [batch, heads, length, K]. v and out end in V. `state` receives float32 [batch, heads, K, V]."""
    (batch, heads, length, K), V = q.shape, v.shape[3]
    if V % config["BLOCK_V"]:
        raise ValueError("BLOCK_V must divide V")
    grid = (V // config["BLOCK_V"], batch * heads)
    return linear_attention_kernel[grid](q, k, v, out, state, length, K**-0.5, K=K, V=V, **config)
