"""vLLM: mixtures of experts, quantised products, paged attention and LoRA."""

import importlib
from typing import Any

import torch
from torch.nn.functional import pad

from benchmarks.packages.workloads.inputs import (
    Call,
    awq_weights,
    bounds,
    filled,
    fp8,
    imported,
    integers,
    into,
    rand,
    randn,
    shuffled,
    zeros,
)

QUANTIZATION = "vllm.model_executor.layers.quantization"
PAGE = 16


def _moe(rows: int, experts: int, top: int, n: int, k: int, kind: str | None = None) -> Call:
    """The first product of a layer, with vLLM's own choice of tiles. Its C++ sorting of tokens is done in PyTorch."""
    module = importlib.import_module("vllm.model_executor.layers.fused_moe.fused_moe")
    block = [128, 128] if kind == "fp8_w8a8" else None
    if tuned := module.get_moe_configs(experts, n // 2, kind, *(block or ())):
        config = tuned[min(tuned, key=lambda tuned_rows: abs(tuned_rows - rows))]
    else:
        config = module.get_default_config(rows, experts, n // 2, k, top, kind, block)
    tile = config["BLOCK_SIZE_M"]
    weights, chosen = rand(rows, experts).topk(top)
    groups = [(chosen.flatten() == expert).nonzero()[:, 0] for expert in range(experts)]
    groups = [pad(group, (0, -len(group) % tile), value=rows * top) for group in groups]
    order = torch.cat(groups).int()
    owners = torch.cat([filled(len(group) // tile, expert) for expert, group in enumerate(groups)])
    out = zeros(rows, top, n)
    scales = (rand(rows, k // 128), rand(experts, n // 128, k // 128)) if block else (None, None)
    operands = (fp8(rows, k), fp8(experts, n, k)) if block else (randn(rows, k), randn(experts, n, k))
    routing = weights, order, owners, filled(1, len(order))
    flags = False, top, config, module.tl.bfloat16, bool(block), False, False, False, False, block
    return into(out, module.invoke_fused_moe_kernel, *operands, out, *scales, None, *routing, *flags)


def vllm_moe_prefill() -> Call:
    return _moe(rows=4096, experts=8, top=2, n=7168, k=4096)


def vllm_moe_block_fp8() -> Call:
    return _moe(rows=4096, experts=64, top=8, n=512, k=7168, kind="fp8_w8a8")


def _block_fp8(m: int, n: int = 4096, k: int = 7168) -> Call:
    op = imported(f"{QUANTIZATION}.utils.fp8_utils.w8a8_block_fp8_matmul")
    arrays = fp8(m, k), fp8(n, k), rand(m, k // 128), rand(n // 128, k // 128)
    return lambda: op(*arrays, [128, 128], torch.bfloat16)


def vllm_block_fp8_prefill() -> Call:
    return _block_fp8(4096)


def vllm_block_fp8_decode() -> Call:
    return _block_fp8(32)


def vllm_group_quant_fp8() -> Call:
    op = imported(f"{QUANTIZATION}.utils.fp8_utils.per_token_group_quant_fp8")
    x = randn(4096, 7168)
    return lambda: op(x, 128, use_ue8m0=False)


def vllm_scaled_mm_int8() -> Call:
    op = imported(f"{QUANTIZATION}.compressed_tensors.triton_scaled_mm.triton_scaled_mm")
    a, b = (integers(-127, 128, 4096, 4096, dtype=torch.int8) for _ in range(2))
    scales = rand(4096, 1), rand(4096, 1)
    return lambda: op(a, b.T, *scales, torch.bfloat16)


def vllm_awq_dequantize() -> Call:
    op = imported(f"{QUANTIZATION}.awq_triton.awq_dequantize_triton")
    weights = awq_weights()
    return lambda: op(*weights)


def _unified(batch: int, new: int, length: int) -> Call:
    """Llama-3 8B's heads, over shuffled pages."""
    op = imported("vllm.attention.ops.triton_unified_attention.unified_attention")
    k, v = (randn(batch * length // PAGE, PAGE, 8, 128) for _ in range(2))
    q = randn(batch * new, 32, 128)
    out = zeros(batch * new, 32, 128)
    pages = shuffled(len(k)).view(batch, -1)
    lengths = bounds(batch, new), new, filled(batch, length), length
    return into(out, op, q, k, v, out, *lengths, 128**-0.5, True, (-1, -1), pages, 0, None, None, None)


def vllm_unified_prefill() -> Call:
    return _unified(batch=4, new=2048, length=2048)


def vllm_unified_decode() -> Call:
    return _unified(batch=64, new=1, length=2048)


def vllm_prefix_prefill(batch: int = 4, new: int = 1024, old: int = 2048) -> Call:
    op = imported("vllm.attention.ops.prefix_prefill.context_attention_fwd")
    q, k, v = (randn(batch * new, heads, 128) for heads in (32, 8, 8))
    out = zeros(batch * new, 32, 128)
    scale = rand(1).fill_(1)
    pages = batch * (old + new) // PAGE
    cache = randn(pages, 8, 16, PAGE, 8), randn(pages, 8, 128, PAGE), shuffled(pages).view(batch, -1)
    lengths = bounds(batch, new), filled(batch, old + new), old + new, new
    return into(out, op, q, k, v, out, "auto", *cache, *lengths, scale, scale)


def vllm_mla_decode(batch: int = 64, length: int = 4096, splits: int = 4) -> Call:
    """DeepSeek's latent attention: keys of 576 and values of 512, shared by 16 heads."""
    op = imported("vllm.attention.ops.triton_decode_attention.decode_attention_fwd")
    cache = randn(batch * length // PAGE, PAGE, 1, 576)
    q = randn(batch, 16, 576)
    out = zeros(batch, 16, 512)
    pages = shuffled(len(cache)).view(batch, -1)
    parts = zeros(batch, 16, splits, 513, dtype=torch.float32)
    arrays = q, cache, cache[..., :512], out, zeros(batch, 16), pages, filled(batch, length), parts
    return into(out, op, *arrays, splits, 576**-0.5, PAGE)


def vllm_merge_states() -> Call:
    op = imported("vllm.attention.ops.triton_merge_attn_states.merge_attn_states")
    out = zeros(4096, 32, 128)
    return into(out, op, out, randn(4096, 32, 128), rand(32, 4096), randn(4096, 32, 128), rand(32, 4096))


def vllm_lora(rows: int = 4096, hidden: int = 4096) -> Call:
    """Eight adapters of rank 16 on three projections, whose weights are reached through a table of addresses."""
    shrink = imported("vllm.lora.ops.triton_ops.lora_shrink_op._lora_shrink")
    expand = imported("vllm.lora.ops.triton_ops.lora_expand_op._lora_expand")
    owner = integers(0, 8, rows, dtype=torch.int32)
    counts = owner.bincount(minlength=8).int()
    starts = pad(counts.cumsum(0), (1, 0)).int()
    routing = owner, owner.argsort(stable=True).int(), counts, starts, bounds(7, 1), torch.tensor([False])
    down = [randn(8, 16, hidden) for _ in range(3)]
    up = [randn(8, hidden, 16) for _ in range(3)]
    x = randn(rows, hidden)
    middle = zeros(3, rows, 16, dtype=torch.float32)
    out = zeros(rows, 3 * hidden)

    def call() -> Any:
        shrink(x, down, middle.zero_(), *routing, 0.01)
        expand(middle, up, out, *routing, add_inputs=True)
        return middle, out

    return call
