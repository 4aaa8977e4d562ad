"""Every mistake is a CompilationError at the user's line."""

import runpy
import traceback

import pytest

import tegula.language as tl
from tegula.errors import CompilationError, TegulaError
from tegula.language.builtins.directives import StaticAssertionError
from tegula.language.source import SourceFunction
from tests.frontend.translating import kernel_of

PROGRAM = """\
import tegula, tegula.language as tl
from tegula.language.source import SourceFunction as jit
PLAIN = 3
def plain(): pass
@jit
def forever(x): return forever(x)
@jit
def branching(K): return 0 if K == 0 else branching(K - 1) + branching(K - 1)
@jit
def loading(a, b): return tl.arange(0, 2)[0] + a
@jit
def undecided(n):
    if n: return 1.0
    return
@jit
def inner(x): return x + tl.zeros([3], tl.int32)
@tegula.aggregate
class Box: v: tl.tensor; N: tl.constexpr = 1
@tegula.must_use_result("Keep it.")
@jit
def needed(x): return x
def kernel(p, q, n, B: tl.constexpr):
    x = tl.arange(0, 4); f = x.to(tl.float32); h = x.to(tl.float16); t = tl.zeros([2, 4], tl.float32)
    b = tl.make_block_ptr(q, [n], [1], [0], [4], [0]); d = tl.make_tensor_descriptor(p, [n], [1], [4])
"""

# The code, with | between its lines, and then a part of the message.
MISTAKES = """
lenght -> `lenght` is not defined
tl.lod(p) -> Did you mean `load`?
tl.tanh(f) -> Use `tl.extra.libdevice.tanh`
f.astype(tl.float16) -> Convert it with `.to`
p.stride(0) -> Pass its sizes and strides as arguments
p[x] -> Read memory with `tl.load
x < p -> Load from the pointer
p >= n -> Load from the pointer
p > 0 -> Load from the pointer
x.summ() -> has no attribute `summ`
PLAIN -> the global `PLAIN` is not a constexpr
plain() -> is a plain Python function
open("a") -> Python's `open` cannot be used
n() -> cannot call a run-time int32
inner(1, 2) -> cannot call inner: too many positional
tl.load(p, maks=1) -> unexpected keyword argument 'maks'
1 // 0 -> ZeroDivisionError
lambda: 1 -> kind of expression (Lambda)
import os -> kind of statement (Import)
x.shape = 1 -> only names and their items can be assigned to
p[0] = 1 -> cannot assign through a pointer
r = p + x|r[0] = 1 -> cannot assign through a pointer
B[0] = 1 -> cannot assign to an item of 4
x[:2] = x -> cannot broadcast a 4-element tile
x[n] = 1 -> can only be indexed by constants
y = (z := 1) if n else 2|z -> `z` is assigned in an arm
needed(x) -> the result of needed is not used
Box() -> Box needs a value for its field `v`
Box(x, 1, 2) -> Box has 2 fields, and is given 3 values
Box(x, v=x) -> given `v` twice
Box(x, n) -> the field `N` of Box is a tl.constexpr
Box(None) -> the field `v` of Box is a tl.tensor
Box(x).w -> has no attribute `w`
tl.aggregate_replace(Box(x), w=1) -> Box has no field `w`
tl.aggregate_replace(x) -> takes an aggregate
tl.squeeze(x, 0) -> cannot squeeze axis 0
tl.map_elementwise(inner, x) -> can only compute on scalars
tl.map_elementwise(needed, x, pack=3) -> a positive `pack` that divides
tl.fdiv(f, f, True, True) -> not both
tl.atomic_load(q, sem="release") -> sem cannot be 'release'
tl.atomic_poll(p, 1) -> atomic_poll takes integers
tl.dot_scaled(t, None, "e3m2", t, None, "bf16") -> there is no format 'e3m2'
tl.dot_scaled(t, None, "bf16", t, None, "bf16") -> an operand in bf16 is a matrix of bf16 or uint16
u = t.to(tl.uint8)|tl.dot_scaled(u, u, "e2m1", u.T, None, "e2m1") -> cannot have a 2x4 tile of scales
u = t.to(tl.uint8)|tl.dot_scaled(u, t, "e2m1", u.T, None, "e2m1") -> cannot scale e2m1 by
u = t.to(tl.uint8)|tl.dot_scaled(u, None, "e4m3", u.T, None, "e4m3", lhs_k_pack=False) -> only e2m1 can be packed
print(f"{f:^8}") -> cannot print a 4-element tile of fp32 in the format '^8'
a, c = 1, 2, 3 -> cannot unpack 3 values into 2 names
[*x] -> cannot unpack or loop over
f"{n}" -> a string cannot hold
float(n) -> Python cannot convert
raise ValueError("no such mode") -> no such mode
return n -> a kernel cannot return a value
undecided(n) -> the result of undecided is 1.0 on one path and None on another
forever(n) -> nested more than 32 deep
for i in tl.static_range(10**9): pass -> the limit is 4096 iterations
for i in tl.static_range(n): pass -> must be a compile-time constant
10 ** 10 ** 10 -> this constant is too large
(1,) * 10**12 -> this constant is too large
K: tl.constexpr = 3|for i in tl.static_range(99): K: tl.constexpr = K * K -> this constant is too large
tl.zeros([2048, 1024], tl.int8) -> 2,097,152 elements, and the limit is 1,048,576
tl.arange(0, 2048)[:, None] + tl.arange(0, 2048) -> the limit is 1,048,576
tl.static_assert(B == 1, "one") -> static assertion failed: one
tl.static_assert(n == 1) -> a compile-time constant is needed
if x > 0: pass -> a condition must be a scalar
if n: y = 1|y -> `y` is assigned in only one arm
y = 1|if n: y = 1.0|y -> `y` is a run-time fp32 on one path and a run-time int32 on another
x if n else f -> one arm gives a 4-element tile of int32
for i in range(n): y = 1|y -> exists only inside the loop
for i in range(n): pass|i -> the counter of a loop that has ended
y = 0|for i in range(n): y += x -> `y` is a run-time int32 before the loop, but a 4-element tile
y = 0|for i in range(n): y = x|y -> before the loop, but a 4-element tile
while n: B += 1 -> `B` is the constant 4
for i in tl.static_range(2):|    if n: break|    y = i|y -> has no value after a `break`
for i in range(n): pass|else: pass -> cannot have an `else`
for i in range(0, n, 0): pass -> step cannot be 0
for i in range(0.5): pass -> a range takes scalar integers
for i, j in range(n): pass -> needs one name
for i in B: pass -> cannot loop over 4
for i in tl.range(n, num_stages=99): pass -> from 0 to 64
(n, f)[n] -> needs items of one type and shape
(1, 2)[x] -> must be a scalar integer
x + None -> a number or a tile is needed here, not None
p * 2 -> a number is needed here
p + 0.5 -> a pointer moves by an integer
x + 2**31 -> 2147483648 does not fit in int32
x.to(tl.uint8) + -1 -> -1 does not fit in uint8
y = 2**64 -> does not fit in any type
x // x.to(tl.uint32) -> only one of them has a sign
f // 2 -> `//` takes integers
f & x -> bitwise operators take integers
f.to(tl.float8e5) + x -> cannot combine fp8e5 with int32
x ** 2 -> `**` works only on constants
x + tl.arange(0, 3) -> cannot broadcast a 4-element tile with a 3-element tile
tl.broadcast_to(x, 8) -> Only sides of 1 can grow
x.to("float") -> a type such as tl.float32 is needed
f.to(tl.float8e4b8) -> fp8e4b8 is not supported
tl.pointer_type(p.dtype) -> a pointer points to numbers
p.to(tl.float32) -> cannot convert pointer<fp32> to fp32
f.to(tl.int16, bitcast=True) -> cannot bitcast 32 bits
h.to(tl.float32, fp_downcast_rounding="rtz") -> only where a float narrows
f.to(tl.float16, fp_downcast_rounding="up") -> Use one of 'rtne', 'rtz'
tl.exp(h) -> exp takes fp32 or fp64, not fp16
tl.umulhi(f, f) -> takes integers of 32 or 64 bits
tl.fdiv(x, x) -> fdiv takes floats
tl.math.apply("pow", f) -> takes 2 operands
tl.maximum(f, f, True) -> propagate_nan cannot be True
k = 4|tl.arange(0, k) -> the end of arange must be a compile-time constant
tl.arange(0, B / 2) -> must be an integer, not 2.0
tl.arange(4, 4) -> is empty
tl.arange(2**31, 2**31 + 4) -> does not fit in int32
tl.zeros([0], tl.int8) -> sides must be positive
tl.full([4], x, tl.int32) -> filled with one value
tl.program_id(3) -> the grid has axes 0, 1 and 2
x.reshape(3) -> cannot reshape
x.T -> cannot transpose
t.permute(0, 0) -> does not name each axis
tl.expand_dims(x, (0, 0)) -> name one axis twice
tl.cat(t, x) -> cannot concatenate
tl.split(x) -> The last side must be 2
x[n] -> can only be indexed by constants
x[4] -> index 4 is outside an axis of 4
x[2:2] -> is empty
x[0, 0] -> too many indices
x[..., ...] -> only one `...`
tl.sum(x, 1) -> no axis 1 in a tile of rank 1
tl.reduce((x, t), 0, loading) -> need one shape
tl.reduce(x, 0, tl.broadcast) -> the combining function must return int32
tl.reduce(x, 0, loading) -> can only compute on scalars
tl.gather(x, f, 0) -> indices must be integers
tl.gather(t, x, 0) -> cannot gather
tl.dot(t, t) -> cannot multiply a 2x4 tile by a 2x4 tile
tl.dot(x, x) -> two or more
tl.dot(t, t.T.to(tl.float16)) -> cannot multiply fp32 by fp16
tl.dot(x[None], x[:, None]) -> dot takes floats or int8
tl.dot(t, t.T, out_dtype=tl.bfloat16) -> cannot sum in bf16
tl.dot(t, t.T, t) -> the accumulator is a 2x4 tile
tl.dot(t, t.T, input_precision="ieee", allow_tf32=True) -> not both
tl.dot(t, t.T, input_precision="fast") -> input_precision cannot be 'fast'
tl.load(n) -> a pointer is needed here
tl.load(p, other=0) -> `other` needs a mask
tl.load(p + x, f) -> a mask must be boolean
tl.load(p, cache_modifier=".wb") -> cache_modifier cannot be '.wb'
tl.load(p, boundary_check=(0,)) -> are for block pointers
tl.store(p, f) -> Each element needs a pointer
tl.store(p, 0, x > 0) -> under a mask
tl.atomic_and(p, 1) -> atomic_and takes integers
tl.atomic_max(p.to(tl.pointer_type(tl.int16)), 1) -> there is no atomic_max of int16
tl.atomic_cas(p.to(tl.pointer_type(tl.int8)), 0, 1) -> there is no atomic_cas of int8
tl.load(b, x > 0) -> a block pointer takes no mask
tl.load(b, padding_option="nan") -> cannot be padded with NaN
tl.store(b, f) -> cannot store fp32 to a block of int32
b.advance([4]) -> nothing keeps it
tl.advance(p, [1]) -> advance takes a block pointer
tl.make_block_ptr(p, [n], [1], [0], [4], [1]) -> no axis 1
tl.make_block_ptr(p, [n, n], [1, 1], [0, 0], [4, 4], [0, 0]) -> does not name each
tl.make_tensor_descriptor(p + x, [n], [1], [4]) -> the base must be one pointer
tl.make_tensor_descriptor(p, [], [], []) -> at least one axis
d.load([0, 0]) -> the block has 1 axes, but there are 2 offsets
d.load([x]) -> must be scalar integers
d.store([0], t) -> cannot store a 2x4 tile
d.gather(x, 0) -> whose block is one row
tl.load_tensor_descriptor(p, [0]) -> a tensor descriptor is needed
tl.multiple_of(t, 4) -> a positive value for each axis
tl.device_print(x) -> must be a string
tl.inline_asm_elementwise("", "", x, tl.int32, True, 1) -> arguments as a list
tl.inline_asm_elementwise("", "", [x], tl.int32, True, 0) -> a positive `pack`
"""


@pytest.fixture
def error_of(tmp_path):
    def compile(code):
        path = tmp_path / "model.py"
        path.write_text(PROGRAM + "".join(f"    {line}\n" for line in code.split("|")))
        with pytest.raises(CompilationError) as caught:
            kernel_of(runpy.run_path(str(path))["kernel"], B=4)
        return caught.value

    return compile


@pytest.mark.parametrize(("code", "message"), [line.split(" -> ") for line in MISTAKES.strip().splitlines()])
def test_mistake(error_of, code, message):
    text = str(error_of(code))
    assert message in text
    assert "model.py:" in text.splitlines()[0]
    assert "^" in text


def test_a_report_shows_the_line_and_the_calls_and_nothing_of_the_compiler(error_of, tmp_path):
    error = error_of("y = inner(x)")
    assert str(error).replace(f"{tmp_path}/", "").splitlines()[:4] == [
        "model.py:16:22: cannot broadcast a 4-element tile with a 3-element tile",
        "    def inner(x): return x + tl.zeros([3], tl.int32)",
        "                         ^^^^^^^^^^^^^^^^^^^^^^^^^^^",
        "  called from model.py:25, in kernel",
    ]
    assert error.__context__ is None and error.__cause__ is None
    assert [each.name for each in traceback.extract_tb(error.__traceback__)][-2:] == ["kernel_of", "translate"]


def test_a_static_assertion_has_its_own_class(error_of):
    assert isinstance(error_of("tl.static_assert(False)"), StaticAssertionError)


def test_inlining_stops_at_the_limit_on_statements(error_of, monkeypatch):
    monkeypatch.setattr("tegula.frontend.expressions.MOST_STEPS", 1000)
    assert "the limit of 1,000 statements" in str(error_of("branching(30)"))


def test_deep_nesting_is_refused(error_of):
    assert "nested too deeply" in str(error_of("|".join(["if n: return"] * 400)))


def test_builtins_and_functions_refuse_to_run_on_the_host():
    for call in (lambda: tl.program_id(0), lambda: tl.sum(1)):
        with pytest.raises(TegulaError, match="inside a kernel"):
            call()


def test_a_function_needs_a_definition_in_a_file():
    namespace = {}
    exec("def kernel(): pass", namespace)
    for function, message in ((namespace["kernel"], "cannot read the source"), (lambda: 0, "cannot find the `def`")):
        with pytest.raises(CompilationError, match=message):
            kernel_of(function)
    with pytest.raises(CompilationError, match="only a function"):
        SourceFunction(print)
