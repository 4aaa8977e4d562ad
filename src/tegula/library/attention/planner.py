"""Plans attention, its gradients and its tangent."""

import math
import operator
from typing import Any

from tegula.library.attention import derivatives, forward
from tegula.library.attention.configurations import MOST_SLICES, Work, ranked_backward, ranked_forward, tangent_tile
from tegula.library.attention.programs import Order
from tegula.library.attention.shapes import AttentionOptions
from tegula.library.planning.arithmetic import arithmetic_of
from tegula.library.planning.copies import is_worth_repacking, plan_copy, pointer_layout, repacked, staged
from tegula.library.planning.operands import Operand, merge_axes, round_up
from tegula.library.planning.plans import Plan
from tegula.runtime.arguments import Int64
from tegula.runtime.arithmetic import cdiv, next_power_of_2

_ROWS = 32  # of a program that only passes over the queries
_HEADS_TOGETHER = 8  # more would push each other's tiles out of L2
_REUSED = 64  # queries that must read a key for a copy of it to pay
_MANY_POSITIONS = 1 << 29  # from here, a position plus a window's side may need 64 bits


class _AttentionPass:
    """What those plans have in common, for queries that are not empty."""

    def __init__(self, plan: Plan, options: AttentionOptions) -> None:
        q, k, v, self.lengths = plan.inputs[:4]
        batches, heads, queries, dim = q.shape
        keys = k.shape[2]
        self.plan = plan
        self.group = heads // k.shape[1]
        self.scale = dim**-0.5 if options.scale is None else float(options.scale)
        self.repacks = is_worth_repacking(plan, batches * heads * queries * keys * dim)

        # A limit that no key reaches is dropped.
        limits = options.window or (None, None)
        integer = Int64 if queries + keys >= _MANY_POSITIONS else operator.index
        left, right = (None if side is None or side >= queries + keys else integer(side) for side in limits)
        right = 0 if options.is_causal else right
        self.reach = left, right
        seen = keys if left is None or right is None else min(keys, left + right + queries)

        unit = 32 if plan.on_gpu else 16
        dims = {"DIM": round_up(dim, unit), "V_DIM": round_up(v.shape[3], unit)}
        sequences = batches * k.shape[1]
        self.work = Work(
            sequences, self.group, queries, seen, dims["DIM"], dims["V_DIM"], q.element.size, bool(self.lengths)
        )
        arithmetic = arithmetic_of(plan, None)
        self.sum = arithmetic.sum
        self.keywords = arithmetic.keywords | dims

    @property
    def masking(self) -> tuple[Any, ...]:
        """The kernels' arguments from `lengths_stride` to `rate`."""
        return self.lengths and self.lengths.strides[0], self.group, self.reach, self.scale * math.log2(math.e)

    def is_masked(self, tile_keys: int) -> bool:
        return bool(self.lengths or self.reach != (None, None) or self.plan.inputs[1].shape[2] % tile_keys)

    def order(self, keywords: dict[str, Any], heads: int, owns_queries: bool) -> Order:
        """Persistent blocks need none, since each pairs a long program with a short one."""
        left, right = self.reach
        if not self.plan.on_gpu or keywords["persistent"] or (left is None) == (right is None):
            return Order()
        return Order(math.gcd(heads, _HEADS_TOGETHER), from_end=owns_queries == (left is None))

    def layouts(self, q: Operand, k: Operand, v: Operand, *others: Operand) -> tuple[Any, ...]:
        keys = (pointer_layout(self.plan, each) if self.lengths else each.layout for each in (k, v))
        return q.layout, *keys, *_layouts(*others)

    def readable(self, operand: Operand) -> Operand:
        operand = _tidied(operand)
        if self.repacks and self.work.queries * self.group >= _REUSED and not operand.whole_vectors:
            return repacked(self.plan, operand, by_columns=False)
        return operand


def _tidied(operand: Operand) -> Operand:
    return operand.broadcast(operand.shape).tidied()


def _layouts(*operands: Operand) -> tuple[Any, ...]:
    return tuple(operand.layout for operand in operands)


def _row_major(plan: Plan, lse: Operand) -> Operand:
    """The kernels take no strides for lse, but vmap broadcasts it, and a hook may hand it back in any layout."""
    if merge_axes(lse.shape, [lse.strides]) == ((math.prod(lse.shape),), [(1,)]):
        return lse
    copy = plan.allocate("the copy of lse", lse.shape, lse.element)
    plan_copy(plan, lse, copy)
    return copy


def _fuses(plan: Plan, scale: float) -> bool:
    """Only fast tensor cores make one instruction count. The scale must be positive, and a normal float32."""
    return plan.on_gpu and plan.inputs[0].element.size == 2 and scale > 2**-100


def plan_attention(plan: Plan, options: AttentionOptions) -> None:
    q, k, v, lengths = plan.inputs
    out, lse = plan.results
    if 0 in q.shape:
        return
    shared = _AttentionPass(plan, options)
    keywords, slices = plan.pick(ranked_forward(shared.work, plan.device), options.config)
    keywords = shared.keywords | keywords
    k = shared.readable(k)
    v = shared.readable(v)
    if slices > 1 or q.shape[2] <= keywords["BLOCK"] // 2:
        _plan_decoding(shared, (q, k, v), min(slices, MOST_SLICES), keywords)
        return
    q = shared.readable(q)
    order = shared.order(keywords, q.shape[1], owns_queries=True)
    grid = order.grid(cdiv(q.shape[2], keywords["BLOCK"]), q.shape[1], q.shape[0])
    keywords |= order.keywords
    keywords["FUSED"] = _fuses(plan, shared.scale)
    keywords["MASKED"] = shared.is_masked(keywords["STEP"])
    with staged(plan, _tidied(out), shared.repacks) as into:
        arrays = q, k, v, lengths, into, lse
        plan.launch(forward.attention, grid, arrays, *shared.layouts(q, k, v, into), *shared.masking, **keywords)


def _plan_decoding(
    shared: _AttentionPass, operands: tuple[Operand, ...], slices: int, keywords: dict[str, Any]
) -> None:
    plan = shared.plan
    q, k, v = operands
    out, lse = plan.results
    batches, heads, queries, _ = q.shape
    into = out
    into_lse = lse
    if slices > 1:
        rows = slices * batches, heads, queries
        into = plan.allocate("the slices' results", (*rows, keywords["V_DIM"]), shared.sum)
        into_lse = plan.allocate("the slices' sums", rows, shared.sum)
    grid = cdiv(queries * shared.group, keywords["BLOCK"]) * slices, k.shape[1], batches
    arrays = q, k, v, shared.lengths, into, into_lse
    plan.launch(forward.decode, grid, arrays, *shared.layouts(q, k, v, into), *shared.masking, slices, **keywords)
    if slices > 1:
        sides = {"SLICES": next_power_of_2(slices), "V_DIM": keywords["V_DIM"]}
        grid = queries, heads, batches
        plan.launch(forward.merge_slices, grid, (into, into_lse, out, lse), out.layout, slices, **sides)


def plan_gradients(plan: Plan, options: AttentionOptions) -> None:
    q, k, v, lengths, out, lse, dout = plan.inputs
    if 0 in q.shape:
        for result in plan.results[1:]:
            plan_copy(plan, q.viewed((*result.shape[:2], 0, 0), [0] * 4), result)  # which fills it with zeros
        return
    shared = _AttentionPass(plan, options)
    tiles = plan.pick(ranked_backward(shared.work, plan.device, options.deterministic), options.config).keywords
    for_keys = shared.keywords | tiles["keys"] | {"MASKED": shared.is_masked(tiles["keys"]["BLOCK"])}
    q, k, v, dout = map(shared.readable, (q, k, v, dout))
    lse = _row_major(plan, lse)
    dq, dk, dv = map(_tidied, plan.results)

    batches, heads, queries, _ = q.shape
    rows = round_up(queries, math.lcm(for_keys["STEP"], _ROWS))
    padded_lse = plan.allocate("the padded lse", (batches, heads, rows), shared.sum)
    delta = plan.allocate("delta", (batches, heads, rows), shared.sum)
    dq_sums = None
    if "queries" not in tiles:
        dq_sums = plan.allocate("the sums of dq", (batches, heads, rows, for_keys["DIM"]), shared.sum)
    sides = {"BLOCK": _ROWS, "DIM": for_keys["DIM"]}
    grid = rows // _ROWS, heads, batches
    arrays = out, dout, lse, padded_lse, delta, dq_sums
    plan.launch(derivatives.prepare, grid, arrays, *_layouts(out, dout), rows, V_DIM=for_keys["V_DIM"], **sides)

    inputs = q, k, v, lengths, dout, padded_lse, delta
    layouts = shared.layouts(q, k, v, dout)
    numbers = *shared.masking, shared.scale, rows
    with staged(plan, dk, shared.repacks) as into_k, staged(plan, dv, shared.repacks) as into_v:
        order = shared.order(for_keys, k.shape[1], owns_queries=False)
        for_keys |= order.keywords
        key_grid = order.grid(cdiv(k.shape[2], for_keys["BLOCK"]), k.shape[1], batches)
        others = *layouts, into_k.layout, into_v.layout, *numbers
        plan.launch(derivatives.key_gradients, key_grid, (*inputs, dq_sums, into_k, into_v), *others, **for_keys)
    if dq_sums:
        plan.launch(derivatives.finish_queries, grid, (dq_sums, dq), dq.layout, shared.scale, rows, **sides)
        return
    for_queries = shared.keywords | tiles["queries"] | {"MASKED": shared.is_masked(tiles["queries"]["STEP"])}
    with staged(plan, dq, shared.repacks) as into:
        order = shared.order(for_queries, heads, owns_queries=True)
        for_queries |= order.keywords
        grid = order.grid(cdiv(queries, for_queries["BLOCK"]), heads, batches)
        plan.launch(derivatives.query_gradients, grid, (*inputs, into), *layouts, into.layout, *numbers, **for_queries)


def plan_tangent(plan: Plan, options: AttentionOptions) -> None:
    q, k, v, lengths, out, lse, *tangents = plan.inputs
    [dout] = plan.results
    if 0 in q.shape:
        return
    shared = _AttentionPass(plan, options)
    keywords = shared.keywords | tangent_tile(shared.work, plan.device)
    grid = cdiv(q.shape[2], keywords["BLOCK"]), q.shape[1], q.shape[0]
    arrays = (q, k, v), tuple(tangents), lengths, out, _row_major(plan, lse), dout
    layouts = _layouts(q, k, v), _layouts(*tangents), out.layout, dout.layout
    plan.launch(derivatives.tangent, grid, arrays, *layouts, *shared.masking, shared.scale, **keywords)
