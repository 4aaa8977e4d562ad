"""What the address analysis claims is checked against the values themselves."""

import random

import numpy as np
import pytest

import tegula.language as tl
from tegula.frontend.signature import Dynamic
from tegula.ir.builder import Builder
from tegula.ir.nodes import Facts, Kernel, Region, Value
from tegula.ir.recipes import evaluate
from tegula.ir.types import F16, I32, Pointer, Type
from tegula.passes.analysis.addresses import Addresses
from tegula.passes.analysis.polynomials import coordinate
from tegula.passes.pipeline import optimize
from tests.frontend.translating import kernel_of, ops_of

SHAPE = (12, 32)
ALIGNED = {"p": Dynamic(Pointer(F16), Facts(16)), "n": Dynamic(I32, Facts(16)), "m": Dynamic(I32, Facts(16))}
NUMPY = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "min": np.minimum, "max": np.maximum}
NUMPY |= {"and": np.bitwise_and, "shr": np.right_shift, "shl": np.left_shift, "rem": np.fmod}
NUMPY |= {"div": lambda a, b: (a - np.fmod(a, b)) // b}
PREDICATES = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal}


EXTREMES = [2**31 - 16, -(2**31), 2**30, 1103515248, -48, 65536]


def random_tiles(seed):
    """A kernel of random integer tiles, the value of each for random arguments, and those."""
    chance, builder = random.Random(seed), Builder(Region([Value(Type(I32)), Value(Type(I32))]))
    arguments = [16 * chance.randint(-3, 6), chance.randint(-9, 40)]
    if seed % 2:
        arguments = [chance.choice(EXTREMES), chance.choice(EXTREMES) + chance.randint(0, 15)]
    values = {builder.coordinates(SHAPE, axis): np.indices(SHAPE, np.int32)[axis] for axis in (0, 1)}
    for parameter, number in zip(builder.region.arguments, arguments, strict=True):
        values[builder.broadcast(parameter, SHAPE)] = np.full(SHAPE, number, np.int32)
    masks = {}
    for _ in range(12):
        name, (a, b) = chance.choice([*NUMPY, "add", "add", "select"]), chance.choices(list(values), k=2)
        varies = name in ("mul", "div", "rem") and values[b].all() and (values[b] != -1).all() and chance.random() < 0.4
        if not varies and (name in ("mul", "div", "rem", "and", "shr", "shl") or chance.random() < 0.3):
            number = chance.choice([1, 2, 3] if name.startswith("sh") else [1, 3, 4, 7, 8, 15, 16, 32, -4, 3 << 28])
            values[b := builder.constant(number, I32, SHAPE)] = np.full(SHAPE, number, np.int32)
        if name == "select":
            predicate, c = chance.choice(list(PREDICATES)), chance.choice(list(values))
            masks[mask := builder.compare(predicate, a, b)] = PREDICATES[predicate](values[a], values[b])
            values[builder.select(mask, a, c)] = np.where(masks[mask], values[a], values[c])
        else:
            values[builder.binary(name, a, b)] = NUMPY[name](values[a], values[b])
    return Kernel("random", builder.region, [Facts(16), Facts()]), values | masks, arguments


def runs(array, axis, length):
    return np.moveaxis(array.astype(np.int64), axis, -1).reshape(-1, length)


def false_claims(addresses, value, array, arguments):
    """Yields the name of each claim about the value that its elements belie."""
    for axis in (0, 1):
        contiguity, constancy = addresses.contiguity(value, axis), addresses.constancy(value, axis)
        if (np.diff(runs(array, axis, contiguity)) != 1).any():
            yield "contiguity"
        if np.diff(runs(array, axis, constancy)).any():
            yield "constancy"
        for length in (1, 2, 4, contiguity):
            divisor, firsts = addresses.divisor(value, axis, length), runs(array, axis, length)[:, 0]
            if (firsts % divisor if divisor else firsts).any():
                yield "divisor"
    if addresses.is_nonnegative(addresses.form(value)) and array.min() < 0:
        yield "sign"
    low, high = (evaluate(end.recipe, arguments, ()) for end in addresses.range_of(value))
    if not low <= array.min() <= array.max() <= high:
        yield "range"


@pytest.mark.parametrize("guarded", [False, True])
def test_every_claim_about_random_tiles_is_true_where_its_guards_hold(guarded):
    useful = refused = 0
    for seed in range(600):
        kernel, values, arguments = random_tiles(seed)
        kernel.guards = {} if guarded else None
        addresses = Addresses(kernel)
        for value, array in values.items():
            wrong = list(false_claims(addresses, value, array, arguments))
            if not all(evaluate(condition, arguments, ()) for condition in kernel.guards or ()):
                refused += 1
                break
            assert not wrong, seed
            useful += any(1 < addresses.constancy(value, axis) < SHAPE[axis] for axis in (0, 1))
            useful += any(1 < addresses.contiguity(value, axis) < SHAPE[axis] for axis in (0, 1))
    assert useful > 200
    assert (50 < refused < 450) if guarded else not refused


def only_load(function, **arguments):
    kernel = optimize(kernel_of(function, **(ALIGNED | arguments)))
    kernel.guards = {}
    (load,) = ops_of(kernel, "load")
    return kernel, Addresses(kernel), *load.operands[:2]


def wrapped(p, n, m):
    at = (tl.program_id(0) * 64 + tl.arange(0, 64)) % n
    tl.store(p + at, tl.load(p + at, at < m))


def shifted_by_one(p, n, m):
    at = tl.arange(0, 64)
    tl.store(p + at, tl.load(p + at + 1, at < n))


def masked_inclusively(p, n, m):
    at = tl.arange(0, 64)
    tl.store(p + at, tl.load(p + at, at <= n))


def widened(p, n, m):
    at = tl.program_id(0).to(tl.int64) * n + tl.arange(0, 64).to(tl.int64)
    tl.store(p + at, tl.load(p + at, m > at))


def gathered_with_a_promise(p, n, m):
    at = tl.max_contiguous(tl.multiple_of(tl.arange(0, 64) ^ n, 4), 4)
    tl.store(p + at, tl.load(p + at))


def advanced_unevenly(p, n, m):
    p += tl.arange(0, 64)
    for trip in range(n):
        tl.store(p, tl.load(p))
        p += trip * 4


@pytest.mark.parametrize(
    ("function", "width"),
    [
        (wrapped, 8),
        (shifted_by_one, 1),
        (masked_inclusively, 1),
        (widened, 8),
        (gathered_with_a_promise, 4),
        (advanced_unevenly, 4),
    ],
)
def test_vector_width(function, width):
    _, addresses, pointer, mask = only_load(function)
    assert addresses.vector_width(pointer, 0, 8, mask) == width


def test_an_incremented_pointer_is_a_polynomial_in_the_trip():
    def walk(p, n, m):
        rows, columns = tl.arange(0, 16)[:, None], tl.arange(0, 32)[None, :]
        at = p + rows * m + columns
        for done in range(0, n, 32):
            tl.store(at, tl.load(at, columns < n - done) + 1)
            at += 32

    kernel, addresses, pointer, mask = only_load(walk)
    (loop,), (_, n, m) = ops_of(kernel, "for"), map(addresses.form, kernel.parameters)
    trip = addresses.form(loop.regions[0].arguments[0])
    assert not loop.results
    assert (addresses.stride(pointer, 0), addresses.stride(pointer, 1), addresses.advance(pointer, loop)) == (m, 1, 32)
    assert addresses.bounds(mask) == [n - trip * 32 - coordinate(1) - 1]


def test_unsigned_offsets_are_followed_too():
    def shifted(p, n, m):
        at = tl.arange(0, 64) + n.to(tl.uint64)
        tl.store(p + at, tl.load(p + at))

    _, addresses, pointer, _ = only_load(shifted)
    assert addresses.contiguity(pointer, 0) == 64
