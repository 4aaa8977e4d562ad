import random
import re

import pytest

from tegula.errors import CompilationError
from tegula.ir.nodes import Value
from tegula.ir.ops import effects_of
from tegula.ir.parser import parse
from tegula.ir.types import I32, Type
from tegula.ir.verifier import InvalidIR, verify
from tests.ir.sample import SAMPLE

HEAD = """tegula 1 tile
kernel "k"
parameter %p : *f32
parameter %bytes : *i8
parameter %n : i32
parameter %c : i1
parameter %s : f32
parameter %b : i8
%i = arange : i32[4]
%f = constant {value=1.0} : f32[4]
%h = constant {value=1.0} : f16[4x4]
%m = constant {value=1.0} : f32[4x4]
"""
PAIR = "region(%u : f32, %v : f32)"

BROKEN = {
    "%r = constant {value=1} : f32": "1 is no f32",
    "%r = constant {value=128} : i8": "does not fit",
    "%r = constant {value=true} : i1": "value cannot be True",
    "%r = constant {value=0} : *f32": "is no *f32",
    "%r = constant : i32": "its attributes are",
    "%r = constant {value=0} : i32[0]": "from 1 to 1048576 elements",
    "%r = constant {value=0} : i32[1024x1025]": "from 1 to 1048576 elements",
    "%r = program_id {axis=3} : i32": "axis cannot be 3",
    "%r = program_id : i64": "must be an i32",
    "%r = arange : f32[4]": "a row of i32 or i64",
    "%r = broadcast %i : i32[8]": "cannot broadcast",
    "%r = broadcast %i : i32[1x4]": "cannot broadcast",
    "%r = reshape %i : i32[5]": "number of elements",
    "%r = reshape %i : f32[4]": "element type must not change",
    "%r = transpose %m {order=[0, 0]} : f32[4x4]": "each axis once",
    "%r = slice %i {starts=[2], steps=[1]} : i32[3]": "leaves the tile",
    "%r = slice %i {starts=[0], steps=[0]} : i32[3]": "leaves the tile",
    "%r = slice %i {starts=[], steps=[1]} : i32[3]": "a start and a step",
    "%r = concat %i, %i {axis=0} : i32[7]": "wrong shape",
    "%r = concat %i, %i {axis=1} : i32[8]": "has no axis 1",
    "%r = add %i : i32[4]": "it takes",
    "%r, %t = add %i, %i : i32[4], i32[4]": "it has 1 results",
    "%r = add %i, %n : i32[4]": "shapes must match",
    "%r = add %i, %f : i32[4]": "types differ",
    "%r = add %p, %p : *f32": "must be numbers",
    "%r = xor %f, %f : f32[4]": "must be integers",
    "%r = compare %i, %i : i32[4]": "gives i1",
    "%r = select %i, %f, %f : f32[4]": "must be i1",
    "%r = cast %p : i64": "converts numbers",
    "%r = bitcast %p : i32": "widths must match",
    '%r = math %h {function="exp"} : f16[4x4]': "does not take these types",
    '%r = math %f {function="pow"} : f32[4]': "takes 2 operands",
    "%r = offset %p, %s : *f32": "by an integer",
    "%r = gather %f, %f {axis=0} : f32[4]": "wrong types",
    "%r = gather %m, %i {axis=0} : f32[4]": "other sides must match",
    "%r = dot %h, %m, %m : f32[4x4]": "cannot add f16 times f32",
    "%r = dot %m, %m, %h : f16[4x4]": "cannot add f32 times f32 to f16",
    "%r = dot %f, %f, %f : f32[4]": "batch sides",
    "%r = load %n, %c, %n : i32": "is no pointer",
    "%r = load %p, %n, %s : f32": "the mask must be i1",
    "store %p, %c, %n": "the values must be f32",
    '%r = atomic %p, %c, %s {kind="max"} : f32': "no atomic max of f32",
    "%r = atomic %bytes, %c, %b : i8": "no atomic add of i8",
    "%r = compare_exchange %bytes, %b, %b : i8": "16 bits or more",
    "%r = block_load %p, %n, %n : f32[4]": "a size, a stride and a start",
    "%r = block_load %p, %n, %n, %b : f32[4]": "i32 or i64",
    '%r = block_load %bytes, %n, %n, %n {padding="nan"} : i8[4]': "only floats",
    "block_store %p, %n, %n, %n, %i": "must hold f32",
    "block_store": "needs operands",
    "%r = hint %i {values=[0]} : i32[4]": "must be positive",
    "assume %n": "must be i1",
    f"%r = reduce %f {{axis=1}} : f32;{PAIR};yield %u": "has no axis 1",
    f"%r = reduce %f {{axis=0}} : f32[1];{PAIR};yield %u": "wrong result types",
    f"%r = reduce %i {{axis=0}} : i32;{PAIR};yield %u": "must take (i32, i32)",
    f"%r = scan %f {{axis=0}} : f32[4];{PAIR};store %p, %c, %u;yield %u": "cannot touch memory",
    f"%r = scan %f {{axis=0}} : f32[4];{PAIR};%t = add %f, %f : f32[4];yield %u": "works on scalars",
    "for %b, %b, %b;region(%k : i8);yield": "bad bounds",
    "%r = for %n, %n, %n, %f : f32[4];region(%k : i32, %t : f32[4]);yield %i": "must yield (f32[4])",
    "while;region();yield %n;region();yield": "must yield (i1)",
    "if %n;region();yield;region();yield": "one i1",
    "%r = if %c : i32;region();yield %n;region();yield": "must yield (i32)",
    "%r = if %c : i32;region();%t = add %n, %n : i32;yield %t;region();yield %t": "yielded value is not defined",
    "%r = if %c : i32;region();yield %r;region();yield %n": "yielded value is not defined",
}


@pytest.mark.parametrize("text", BROKEN)
def test_a_broken_rule_is_named_at_its_op(text):
    line = HEAD.count("\n") + 1
    with pytest.raises(CompilationError, match=f"IR line {line}: .*{re.escape(BROKEN[text])}"):
        parse(HEAD + text.replace(";", "\n"))


def test_a_value_does_not_outlive_its_region():
    with pytest.raises(CompilationError, match="an operand is not defined here"):
        parse(HEAD + "for %n, %n, %n\nregion(%k : i32)\nyield\n%r = add %k, %k : i32")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda kernel: kernel.body.ops.reverse(), "not defined here"),
        (lambda kernel: kernel.facts.pop(), "with its facts"),
        (lambda kernel: kernel.body.results.append(kernel.parameters[0]), "yields nothing"),
        (lambda kernel: kernel.body.ops[0].results.__setitem__(0, Value(Type(I32))), "belongs to another op"),
    ],
)
def test_a_careless_pass_is_an_internal_error(damage, message):
    kernel = parse(SAMPLE)
    damage(kernel)
    with pytest.raises(InvalidIR, match=message):
        verify(kernel)


def test_no_rule_trips_over_operands_or_results_of_the_wrong_kind():
    rng, original, refused = random.Random(0), parse(SAMPLE), 0
    for _ in range(1000):
        kernel = original.copy()
        at = rng.randrange(len(kernel.body.ops))
        op, visible = kernel.body.ops[at], kernel.parameters + [v for op in kernel.body.ops[:at] for v in op.results]
        op.operands = [each if rng.random() < 0.6 else rng.choice(visible) for each in op.operands]
        if rng.random() < 0.2:
            op.operands = op.operands[: rng.randrange(3)]
        for result in op.results[: rng.randrange(2)]:
            result.type = rng.choice(visible).type
        try:
            verify(kernel)
        except InvalidIR:
            refused += 1
    assert refused > 500


def test_effects_include_those_inside_and_those_that_attributes_add():
    effects = {op.name: effects_of(op) for op in parse(SAMPLE).body.ops}
    assert effects["for"] == effects["reduce"] == effects["inline_asm"] == set()
    assert effects["load"] == {"read", "other"}
    assert effects["while"] == {"read", "write", "other"}
