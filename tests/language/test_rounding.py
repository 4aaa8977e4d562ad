"""A number next to a tie of a narrow float becomes that tie in float32, so a conversion must not stop there."""

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tests.language.tiles import Record, assert_same, bf16, e4m3, e5m2, named, record

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@tegula.jit
def convert(sources, targets, count):
    offsets = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    for i in tl.static_range(len(sources)):
        x = tl.load(sources[i] + offsets, offsets < count[i])
        tl.store(targets[i] + offsets, x.to(targets[i].dtype.element_ty), offsets < count[i])


def check(cases):
    """Each case is the numbers, and what they round to."""
    sources = tuple(numbers for numbers, _ in cases)
    targets = tuple(np.zeros_like(expected) for _, expected in cases)
    counts = tuple(map(len, sources))
    convert[(tegula.cdiv(max(counts), 1024),)](sources, targets, counts)
    for target, (numbers, expected) in zip(targets, cases, strict=True):
        assert_same(target, expected, f"{numbers.dtype} to {target.dtype}")


def neighbours(dtype):
    """Each finite value from zero up and the next one, as float64, and the even one of the two."""
    size = np.dtype(dtype).itemsize
    values = np.arange(1 << 8 * size - 1).astype(f"u{size}").view(dtype).astype(np.float64)
    values = values[np.isfinite(values)]
    lower, upper = values[:-1], values[1:]
    return lower, upper, np.where(np.arange(len(lower)) % 2, upper, lower)


def test_float64_rounds_once_beside_every_tie(backend):
    cases = []
    for dtype in e4m3, e5m2, bf16, np.float16:
        lower, upper, even = neighbours(dtype)
        ties = (lower + upper) / 2
        largest = upper[-1] if dtype in (e4m3, e5m2) else np.inf
        numbers = np.concatenate([np.nextafter(ties, 0), ties, np.nextafter(ties, np.inf), [1e-300, 1e300, np.nan]])
        expected = np.concatenate([lower, even, upper, [0, largest, np.nan]])
        cases.append((np.concatenate([numbers, -numbers]), np.concatenate([expected, -expected]).astype(dtype)))
    check(cases)


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64], ids=named)
def test_integers_round_once_beside_every_tie(backend, dtype):
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    cases = []
    for target in e4m3, e5m2, bf16, np.float16:
        pairs = []
        for lower, upper, even in zip(*neighbours(target), strict=True):
            tie = int((lower + upper) / 2)
            if upper - lower >= 2 and tie < most:
                pairs += [(tie - 1, lower), (tie, even), (tie + 1, upper)]
        pairs += [(-number, -rounded) for number, rounded in pairs if least]
        pairs += [(least, float(least)), (most, float(most + 1))] if target is bf16 else []
        numbers, expected = zip(*pairs, strict=True)
        cases.append((np.array(numbers, dtype), np.array(expected).astype(target)))
    check(cases)


@tegula.jit
def constant(VALUE: tl.constexpr, DTYPE: tl.constexpr):
    zero = tl.zeros((2,), DTYPE)
    return tl.full((2,), VALUE, DTYPE), tl.cast(VALUE, DTYPE), tl.where(tl.arange(0, 2) < 2, VALUE, zero)


@tegula.jit
def constants(out, VALUES: tl.constexpr, DTYPE: tl.constexpr):
    for i in tl.static_range(len(VALUES)):
        record(out + 5 * i, constant(VALUES[i], DTYPE))


@pytest.mark.parametrize(
    ("dtype", "rounded"),
    [
        (tl.float8e4nv, {1.0625 + 2**-40: 1.125, 1.1875 - 2**-40: 1.125, 1.0625: 1, 1e-60: 0, -1e300: -448}),
        (tl.float8e5, {1.125 + 2**-40: 1.25, -1.375 + 2**-40: -1.25}),
        (tl.float16, {1 + 2**-11 + 2**-40: 1 + 2**-10, 65520 - 2**-30: 65504, 1e300: np.inf}),
        (
            tl.bfloat16,
            {1 + 2**-8 + 2**-40: 1 + 2**-7, 2**30 + 2**22 + 1: 2**30 + 2**23, 2**62 + 2**54 + 1: 2**62 + 2**55},
        ),
        (tl.float32, {2**62 + 2**38 + 1: 2**62 + 2**39}),
    ],
    ids=lambda value: "" if isinstance(value, dict) else str(value),
)
def test_constants_round_once(backend, dtype, rounded):
    expected = Record([[float(value)] * 5 for value in rounded.values()], np.float64)
    constants[(1,)](expected.out, tuple(rounded), dtype)
    expected.check(assert_same)
