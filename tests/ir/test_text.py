import random
import re

import pytest

from tegula.errors import CompilationError
from tegula.ir.builder import Builder
from tegula.ir.nodes import Facts, Kernel, Region, Value
from tegula.ir.ops import OPS
from tegula.ir.parser import parse
from tegula.ir.printer import to_text
from tegula.ir.types import F32, F64, I32, U64, Type
from tests.ir.sample import SAMPLE

HEAD = 'tegula 1 tile\nkernel "k"\n'


def test_printing_what_was_parsed_gives_the_same_text():
    assert to_text(parse(SAMPLE)) == SAMPLE


def test_the_sample_has_every_op():
    declared = {name for name, declaration in OPS.items() if declaration.check.__module__ == "tegula.ir.ops"}
    assert {op.name for op in parse(SAMPLE).body.walk()} == declared


def test_a_copy_prints_the_same_and_shares_no_value():
    kernel = parse(SAMPLE)
    copy = kernel.copy()
    assert to_text(copy) == SAMPLE
    used = [{value for op in each.body.ops for value in op.reads()} for each in (kernel, copy)]
    assert used[0].isdisjoint(used[1])


def test_comments_indentation_and_blank_lines_mean_nothing():
    assert to_text(parse("# first\n" + SAMPLE.replace("\n", "  # a remark\n\n\t "))) == SAMPLE


def test_a_location_keeps_its_callers_and_hides_the_library():
    (op,) = (op for op in parse(SAMPLE).body.ops if op.name == "program_id")
    assert op.location.report("wrong", "Do this.") == 'a b.py:7:5: wrong\n    g("x")\n    ^^^^^\nDo this.'


@pytest.mark.parametrize(
    ("number", "element"),
    [(-0.0, F32), (0.1, F32), (0.1, F64), (5e-324, F64), (1e39, F32), (2**64 - 1, U64), (-5, I32)],
)
def test_constants_keep_every_bit(number, element):
    builder = Builder()
    made = builder.constant(number, element)
    (op,) = parse(to_text(Kernel("k", builder.region, []))).body.ops
    assert repr(op["value"]) == repr(made.constant)


def test_any_names_print_as_distinct_values():
    names = ["x", "x", "x.1", "0", "", "", "é", "è", "a b", '"', "#", "yield", "x_1", "²"]
    kernel = Kernel("k", Region([Value(Type(I32), name) for name in names]), [Facts()] * len(names))
    text = to_text(kernel)
    assert len(parse(text).parameters) == len(names)
    assert to_text(parse(text)) == text


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("", 1, "not Tegula's IR"),
        ("tegula 2 tile", 1, "format version 2"),
        ("tegula 1 cooked", 1, "the stage must be"),
        ('tegula 1 tile\nkernel "k" {num_warps=3}', 2, "num_warps must be"),
        ('tegula 1 tile\nkernel "k" {warps=4}', 2, "'warps' is not one of"),
        (HEAD + "parameter %x : f33", 3, "f33 is no type"),
        (HEAD + "parameter %x : f32[4]", 3, "a scalar or a pointer"),
        (HEAD + "parameter %x : i8 {equals=300}", 3, "cannot equal 300"),
        (HEAD + "parameter %x : i8\nparameter %x : i8", 4, "defined twice"),
        (HEAD + "%y = add %x, %x : i32", 3, "%x is not defined"),
        (HEAD + "%y = frobnicate : i32", 3, "there is no op"),
        (HEAD + "%y = arange", 3, "each result needs one type"),
        (HEAD + "barrier @4", 3, "there is no location 4"),
        (HEAD + "location 0 {caller=0}", 3, "its caller must come first"),
        (HEAD + "barrier barrier", 3, "unexpected 'barrier'"),
        (HEAD + "while\nregion()", 4, "ends inside a region"),
        (HEAD + "while\nregion()\n" * 5000, 203, "nest more than"),
    ],
    ids=lambda each: each[-30:] if isinstance(each, str) else None,
)
def test_a_mistake_in_the_text_names_its_line(text, line, message):
    with pytest.raises(CompilationError, match=f"IR line {line}: .*{re.escape(message)}"):
        parse(text)


TOKENS = re.findall(r'"(?:[^"\\]|\\.)*"|[%*]?[\w.+-]+|\s+|.', SAMPLE)
STRANGERS = [
    "",
    "-1",
    "1e999",
    "9" * 5000,
    "0x0",
    "[]",
    "[-1]",
    "null",
    '"',
    '"\\q"',
    "²",
    "\0",
    "*",
    "%",
    "*i1",
    "1x0",
]


def damaged(rng):
    """The sample with a few tokens or lines changed. A new token is often of the same kind, to pass the syntax."""
    tokens = list(TOKENS)
    for _ in range(rng.choice([1, 1, 2, 3])):
        at = rng.choice([index for index, token in enumerate(tokens) if token.strip(" ")])
        first = tokens[at][0]
        alike = [each for each in TOKENS if each[0] == first or (each[0].isdigit() and first.isdigit())]
        tokens[at] = rng.choice(rng.choice([alike, alike, TOKENS, STRANGERS]))
    lines = "".join(tokens).split("\n")
    if rng.random() < 0.2:
        lines.insert(rng.randrange(len(lines)), lines.pop(rng.randrange(len(lines))))
    return "\n".join(lines)


def test_damaged_text_is_refused_with_a_line_or_is_a_valid_kernel():
    rng, refused = random.Random(0), 0
    for _ in range(600):
        text = damaged(rng)
        try:
            printed = to_text(parse(text))
        except CompilationError as error:
            refused += 1
            assert 1 <= int(re.match(r"IR line (\d+): ", str(error))[1]) <= text.count("\n") + 1
        else:
            assert to_text(parse(printed)) == printed
    assert 300 < refused < 600
