"""Facts about the IR that later stages rely on."""

from typing import NamedTuple

import pytest

import tegula.language as tl
from tegula.frontend.operators import METHODS
from tegula.frontend.signature import Constant, Tuple
from tegula.ir.types import I32, I64, Pointer
from tegula.language.source import SourceFunction
from tests.frontend.translating import descriptor, kernel_of, ops_of, specialise

SCALE = tl.constexpr(3)


@SourceFunction
def doubled(x, FACTOR: tl.constexpr = 2):
    return x * FACTOR


@tl.constexpr_function
def halved(n):
    return n // 2


class Pair(NamedTuple):
    low: tl.tensor
    high: tl.tensor


def names(region):
    return [op.name for op in region.ops if op.name != "constant"]


def test_annotations_are_read_as_objects_and_as_text():
    def kernel(a: tl.constexpr, b: "tl.constexpr", c: tl.int64, d: "tl.int64", e: int, f: tl.pi32_t, g: tl.tensor, h):
        pass

    parameters = SourceFunction(kernel).parameters
    assert [each.is_constexpr for each in parameters] == [True, True] + [False] * 6
    assert [each.element for each in parameters] == [None, None, I64, I64, I32, Pointer(I32), None, None]


def test_arguments_flatten_in_order():
    def kernel(skipped, block, pair, n):
        tl.store(pair.high, pair.low + block.shape[0])

    pair = Tuple((specialise("i64"), specialise("*f16")), ("low", "high"))
    parameters = kernel_of(kernel, skipped=None, block=descriptor("*f32", (4,)), pair=pair).parameters
    assert [each.name for each in parameters] == ["block", "block_size0", "block_stride0", "pair_low", "pair_high", "n"]


def test_ops_know_their_names_and_their_callers():
    def kernel(p):
        größe = doubled(tl.load(p))
        tl.store(p, größe)

    (product,) = ops_of(kernel_of(kernel), "mul")
    place, caller = product.location, product.location.caller
    assert product.result.name == "größe"
    assert (place.function, place.text[place.column : place.end_column]) == ("doubled", "x * FACTOR")
    assert caller.text[caller.column : caller.end_column] == "doubled(tl.load(p))"
    assert (caller.file, caller.line) == (__file__, kernel.__code__.co_firstlineno + 1)


def test_python_runs_at_compile_time():
    offset = tl.constexpr(1)

    def kernel(q, SHAPE: tl.constexpr, MODE: tl.constexpr):
        sides: tl.constexpr = [halved(side) for side in SHAPE if side > 2] + [offset] * 2
        if MODE in ("a", "b") and 0 < len(sides) < 5 and isinstance(MODE, tl.constexpr):
            tl.static_assert(f"{MODE}{sides[0].value}" == "a4")
            tl.store(q, tl.zeros((*sides,), tl.int32).numel * SCALE + max(1, 2))
        else:
            raise NotImplementedError(unknown)  # noqa: F821

    (store,) = ops_of(kernel_of(kernel, SHAPE=Constant([8, 2, 6]), MODE=Constant("a")), "store")
    assert store.operands[2].constant == 4 * 3 * 3 + 2


def test_every_method_is_a_function_of_the_language():
    assert set(tl.__all__) >= METHODS


def test_a_loop_carries_only_what_it_changes():
    def kernel(p, n, NEVER: tl.constexpr):
        block = tl.make_block_ptr(p, (n, n), (n, 1), (0, 0), (4, 4), (1, 0))
        state = Pair(tl.zeros((4, 4), tl.float32), n)
        for _ in tl.range(n, num_stages=2):
            state = Pair(state.low + tl.load(block, boundary_check=(0, 1)), state.high)
            block = block.advance((0, 4))
            if NEVER:
                n += 1

    (loop,) = ops_of(kernel_of(kernel, NEVER=False), "for")
    assert sorted(str(each.type) for each in loop.results) == ["f32[4x4]", "i32"]
    assert names(loop.regions[0]) == ["block_load", "add", "add"]
    assert loop["num_stages"] == 2


def test_only_a_loop_that_can_break_becomes_a_while():
    def kernel(q, n, BREAK: tl.constexpr):
        for i in range(n):
            if i == 2:
                continue
            if BREAK and i == 4:
                break
            tl.store(q + i, i)

    assert [op.name for op in ops_of(kernel_of(kernel, BREAK=False), "for", "while")] == ["for"]
    assert [op.name for op in ops_of(kernel_of(kernel, BREAK=True), "for", "while")] == ["while"]


def test_an_early_return_puts_the_rest_in_the_other_arm():
    def kernel(q, n, GUARD: tl.constexpr):
        if GUARD:  # noqa: SIM102
            if n == 0:
                return
        value = tl.load(q)
        tl.store(q, value)

    body = kernel_of(kernel, GUARD=True).body
    branch = body.ops[-1]
    assert names(body) == ["compare", "if"] and not branch.results
    assert [names(region) for region in branch.regions] == [[], ["load", "store"]]


def test_a_loop_that_counts_down_counts_up_in_the_ir():
    def kernel(q, wide):
        for i in range(wide, 0, -2):
            tl.store(q, i)

    (loop,) = ops_of(kernel_of(kernel), "for")
    start, stop, step = loop.operands
    assert (start.constant, stop.name, step.constant, step.element) == (0, "wide", 2, I64)


def test_block_accesses_keep_their_integers_and_only_partly_checked_ones_use_pointers():
    def kernel(p, n, wide):
        tile = tl.make_tensor_descriptor(p, [n, n], [wide, 3], [3, 5]).load([n, 0])
        block = tl.make_block_ptr(p, (n, n), (n, 1), (0, 0), (3, 5), (1, 0))
        tl.store(block, tile, boundary_check=(0, 1))
        tl.store(block, tile, boundary_check=(0,))

    load, *stores = ops_of(kernel_of(kernel), "block_load", "block_store", "store")
    assert [each.element.name for each in load.operands] == ["*f32", "i32", "i32", "i64", "i32", "i32", "i32"]
    assert [each.name for each in stores] == ["block_store", "store"]


def test_a_tuple_of_descriptors_is_indexed_by_selecting_scalars():
    def kernel(blocks, n):
        blocks[n].load([0])

    blocks = [descriptor("*f16", (8,)), descriptor("*f16", (8,), "i64"), descriptor("*f16", (8,))]
    (load,) = ops_of(kernel_of(kernel, blocks=blocks), "block_load")
    assert [(each.op.name, each.element.name) for each in load.operands[:3]] == [
        ("select", "*f16"), ("select", "i64"), ("select", "i64"),
    ]  # fmt: skip


def test_a_hint_on_its_own_line_applies_to_the_variable():
    def kernel(q, n):
        tl.multiple_of(n, 16)
        tl.store(q, n)

    assert ops_of(kernel_of(kernel), "store")[0].operands[2].op["values"] == (16,)


def test_a_float_maximum_is_two_integer_atomics():
    def kernel(p):
        tl.atomic_max(p, 1.5, sem="relaxed")

    atomics = [(op["kind"], op.result.element.name, op["order"]) for op in ops_of(kernel_of(kernel), "atomic")]
    assert atomics == [("max", "i32", "relaxed"), ("min", "u32", "relaxed")]


@pytest.mark.parametrize(("debug", "messages"), [(False, []), (True, ["small", "large"])])
def test_assertions_are_kept_only_for_debugging(debug, messages):
    def kernel(n):
        assert n < 9, "small"
        tl.device_assert(n > 0, "large", mask=n != 3)

    assert [op["message"] for op in ops_of(kernel_of(kernel, debug=debug), "assert")] == messages


def test_static_print_runs_at_compile_time(capsys):
    def kernel(n):
        tl.static_print("tile", tl.arange(0, 4), SCALE)

    kernel_of(kernel)
    assert capsys.readouterr().out == "tile int32[4] 3\n"
