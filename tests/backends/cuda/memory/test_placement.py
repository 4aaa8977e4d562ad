"""Spaces, buffers and barriers are decided on the IR, before any code is made."""

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tegula.backends.cuda.layout.assignment import assign_layouts
from tegula.backends.cuda.memory.block_barriers import drop_repeated_barriers, group_reductions
from tegula.backends.cuda.memory.buffers import plan_buffers
from tegula.backends.cuda.memory.spaces import Space, assign_spaces
from tegula.backends.cuda.targets import Target
from tegula.passes.analysis.addresses import Addresses
from tests.backends.cuda.kernels import named, scheduled, scheduled_product

AMPERE = Target.named("sm_80")


def layouts_of(kernel):
    return assign_layouts(kernel, Addresses(kernel), AMPERE)


def spaces_of(kernel):
    return assign_spaces(kernel, layouts_of(kernel), AMPERE)


def on_a_row(function):
    return scheduled(function, "sm_80", *(np.zeros(1024, np.float32) for _ in range(2)), binding_hints=True)


def test_only_what_is_loaded_or_named_takes_registers():
    @tegula.jit
    def kernel(source, out):
        at = tl.arange(0, 1024)
        scaled = tl.load(source + at) * 3
        tl.store(out + at, scaled - 1)

    kernel = on_a_row(kernel)
    spaces = spaces_of(kernel)
    found = {name: spaces[named(kernel, name)[0].result] for name in ("offset", "load", "mul", "sub")}
    assert found == {"offset": Space.RECOMPUTED, "load": Space.REGISTERS, "mul": Space.REGISTERS, "sub": Space.FUSED}


def test_a_rings_tiles_lie_in_shared_memory_until_their_loop_ends():
    kernel = scheduled_product("sm_80", num_stages=3)
    (wait,) = named(kernel, "wait")
    ring = wait.operands[0]
    assert {spaces_of(kernel)[tile] for tile in wait.results} == {Space.SHARED}
    buffers = plan_buffers(kernel, layouts_of(kernel))
    assert [member.offset for member in buffers.rings[ring].members] == [0, 8192]
    assert buffers.rings[ring].size == 3 * 16384
    assert buffers.freed_after == {named(kernel, "for")[-1]: [ring]}


def test_a_trips_wait_and_its_refill_share_a_barrier():
    kernel = scheduled_product("sm_80")
    drop_repeated_barriers(kernel, spaces_of(kernel))
    assert [op["follows_barrier"] for op in named(kernel, "acquire")] == [False, True]


@tegula.jit
def with_barriers(source, out, BETWEEN: tl.constexpr):
    at = tl.arange(0, 1024)
    tl.debug_barrier()
    if BETWEEN == "store":
        tl.store(source + at, 1.0)
    for _ in range(tl.program_id(0) if BETWEEN == "loop" else 1):
        tl.debug_barrier()
        tl.store(out + at, 2.0)


@pytest.mark.parametrize(("between", "left"), [("nothing", 1), ("store", 2), ("loop", 2)])
def test_a_barrier_is_dropped_only_straight_after_another(between, left):
    kernel = scheduled(with_barriers, "sm_80", *(np.zeros(1024, np.float32) for _ in range(2)), between)
    drop_repeated_barriers(kernel, spaces_of(kernel))
    assert len(named(kernel, "barrier")) == left


def test_neighbouring_reductions_share_a_barrier():
    @tegula.jit
    def kernel(source, out):
        x = tl.load(source + tl.arange(0, 1024))
        low, high = tl.min(x), tl.max(x)
        tl.store(out, tl.sum(x * low + high))

    kernel = on_a_row(kernel)
    low, high, total = named(kernel, "reduce")
    assert group_reductions(kernel, layouts_of(kernel)) == {low: [low, high], high: [low, high], total: [total]}
