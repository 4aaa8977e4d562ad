"""The work that the cost model is fitted to, and the configurations in which it is timed."""

import functools
import itertools
import math
import random
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import tegula
from tegula import ops
from tegula.bench.suites import tiled
from tegula.bench.suites.convolutions import PASSES, RESNET
from tegula.bench.suites.products import random_sides
from tegula.library.costs.problems import Problem, Storage
from tegula.runtime.arrays import BY_NUMPY_NAME

# A kind's operands and its result.
KINDS = {
    "bf16": ("bfloat16", "bfloat16"),
    "float16 to float32": ("float16", "float32"),
    "fp8": ("float8_e4m3fn", "bfloat16"),
    "tf32": ("float32", "float32"),
    "float32": ("float32", "float32"),
    "float64": ("float64", "float64"),
}
_MOST_ELEMENTS = 1 << 25  # of an operand

Take = Callable[..., Any]  # gives a new row-major array of a shape


class Product(NamedTuple):
    """A tiled product if a side has several parts. T marks an operand that is stored by columns."""

    kind: str
    order: str
    batches: int
    ms: tuple[int, ...]
    ns: tuple[int, ...]
    ks: tuple[int, ...]

    @property
    def is_tiled(self) -> bool:
        return len(self.ms) * len(self.ns) * len(self.ks) > 1

    def problem(self) -> Problem:
        element, result = (BY_NUMPY_NAME[name] for name in KINDS[self.kind])

        def storage(along_k: bool, sides: tuple[int, ...]) -> Storage:
            return Storage(along_k, math.gcd(128, *(side * element.size for side in (self.ks if along_k else sides))))

        a = storage("aT" not in self.order, self.ms)
        b = storage("bT" in self.order, self.ns)
        return Problem(self.ms, self.ns, sum(self.ks), self.batches, element, result, self.kind == "tf32", a, b)

    def call(self, take: Take) -> Callable[..., Any]:
        def matrix(rows: int, columns: int, name: str) -> Any:
            batch = (self.batches,) if self.batches > 1 else ()
            return take(*batch, columns, rows).mT if f"{name}T" in self.order else take(*batch, rows, columns)

        a = [[matrix(m, k, "a") for k in self.ks] for m in self.ms]
        b = [[matrix(k, n, "b") for n in self.ns] for k in self.ks]
        precision = "tf32" if self.kind == "tf32" else "highest"
        if self.is_tiled:
            return functools.partial(ops.tiled_matmul, a, b, precision=precision)
        return functools.partial(ops.matmul, a[0][0], b[0][0], out_dtype=KINDS[self.kind][1], precision=precision)


class Convolution(NamedTuple):
    """One pass of a square layer with its channels last, padded by half the filter."""

    kind: str
    which: str  # "forward", "input" or "filter"
    batch: int
    channels: int
    features: int
    size: int
    taps: int
    stride: int

    @property
    def side(self) -> int:
        return (self.size - 1) // self.stride + 1

    def problem(self) -> Problem:
        """As the planners pose it. A stride cuts the input's gradient into phases, which threads store."""
        element, result = (BY_NUMPY_NAME[name] for name in KINDS[self.kind])
        pixels = self.batch * self.side**2
        taps = self.taps**2
        phases = self.stride**2
        m, n, k, batches = {
            "forward": (pixels, self.features, taps * self.channels, 1),
            "input": (pixels, self.channels, tegula.cdiv(taps, phases) * self.features, phases),
            "filter": (self.features, self.channels, pixels, taps),
        }[self.which]
        scattered = self.which == "filter" or (self.which == "input" and phases > 1)
        b = Storage(along_k=self.which != "input")
        return Problem([m], [n], k, batches, element, result, b=b, scattered=scattered, windowed=True)

    def call(self, take: Take) -> Callable[..., Any]:
        x = take(self.batch, self.size, self.size, self.channels).permute(0, 3, 1, 2)
        w = take(self.features, self.taps, self.taps, self.channels).permute(0, 3, 1, 2)
        dy = take(self.batch, self.side, self.side, self.features).permute(0, 3, 1, 2)
        op = {
            "forward": functools.partial(ops.conv, x, w),
            "input": functools.partial(ops.conv_bprop, dy, w, tuple(x.shape)),
            "filter": functools.partial(ops.conv_wgrad, x, dy, tuple(w.shape)),
        }[self.which]
        return functools.partial(op, stride=self.stride, padding=self.taps // 2, precision="highest")


Case = Product | Convolution


class Setting(NamedTuple):
    """A configuration, in a form that can be stored."""

    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    blocks: int  # in a cluster
    persistent: bool
    slices: int
    group_m: int = 0  # for the ops that have it

    def config(self) -> tegula.Config:
        constants = {"BLOCK_M": self.block_m, "BLOCK_N": self.block_n, "BLOCK_K": self.block_k}
        if self.group_m:
            constants["GROUP_M"] = self.group_m
        if self.slices > 1:
            constants["SPLIT_K"] = self.slices
        return tegula.Config(constants, self.warps, self.stages, self.blocks, persistent=self.persistent)


# For each form of product: the ranges of its batches, M, N and K.
_FORMS = {
    "plain": ((1, 1), (128, 16384), (128, 16384), (64, 16384)),
    "thin": ((1, 1), (1, 96), (512, 32768), (512, 16384)),
    "narrow": ((1, 1), (2048, 262144), (16, 128), (16, 2048)),
    "deep": ((1, 1), (16, 768), (16, 768), (4096, 131072)),
    "batched": ((2, 256), (32, 1024), (32, 1024), (32, 1024)),
    "tiny": ((256, 65536), (16, 64), (16, 64), (16, 64)),
}
# For each kind: its orders, the most multiply-adds, and how many products of each form are drawn.
_DRAWS = {
    "bf16": (("a b", "a b", "a bT", "aT b"), 1 << 38, (170, 40, 20, 30, 30, 14)),
    "fp8": (("a bT",), 1 << 38, (20, 6, 0, 3, 3, 0)),
    "tf32": (("a b", "a bT"), 1 << 37, (30, 8, 4, 4, 6, 3)),
    "float32": (("a b", "a bT"), 1 << 33, (14, 14, 6, 6, 8, 4)),
    "float64": (("a b",), 1 << 34, (14, 6, 3, 4, 5, 3)),
}


def _between(chance: random.Random, low: int, high: int) -> int:
    """The logarithms are spread evenly."""
    return round(low * (high / low) ** chance.random())


def _product(chance: random.Random, kind: str, form: str) -> Product:
    orders, most_work, _ = _DRAWS[kind]
    while True:
        order = "a bT" if form == "thin" and "a bT" in orders and chance.random() < 0.5 else chance.choice(orders)
        batches, *sides = (_between(chance, *limits) for limits in _FORMS[form])
        # A kernel is compiled again for each pattern of sides that 16 divides, so all of a product's sides are alike.
        unit = chance.choice((16, 64, 64, 128)) if form == "plain" else 16
        is_ragged = form == "plain" and (kind, order) == ("bf16", "a b") and chance.random() < 0.4
        m, n, k = (side // 16 * 16 + 8 if is_ragged else max(round(side / unit), 1) * unit for side in sides)
        if form == "thin" and sides[0] < 12 and "aT" not in order:
            m = max(sides[0], 2)
        is_quick = batches * m * n * k <= most_work and batches * max(m * k, k * n, m * n) <= 4 * _MOST_ELEMENTS
        if is_quick and (kind == "bf16" or batches * (m + n) * k <= _MOST_ELEMENTS):
            return Product(kind, order, batches, (m,), (n,), (k,))


def _layer(chance: random.Random) -> tuple[int, ...]:
    while True:
        channels, features = (64 * _between(chance, 1, 12) for _ in range(2))
        batch = 16 * _between(chance, 1, 16)
        size = chance.choice((7, 14, 20, 28, 40, 56))
        taps, stride = chance.choice(((1, 1), (3, 1), (3, 1), (3, 1), (3, 2)))
        pixels = batch * size * size
        if pixels * max(channels, features) <= _MOST_ELEMENTS and pixels * channels * features * taps**2 <= 1 << 37:
            return batch, channels, features, size, taps, stride


def _plain(kind: str, m: int, n: int, k: int, order: str = "a b") -> Product:
    return Product(kind, order, 1, (m,), (n,), (k,))


def common() -> Iterator[Case]:
    """Work that `tegula bench` times."""
    yield from (_plain("bf16", 4096, 4096, 4096, order) for order in ("a b", "a bT", "aT b", "aT bT"))
    yield from (_plain("bf16", side, side, side) for side in (1024, 2048, 8192))
    yield _plain("bf16", 4096, 50304, 768)
    yield _plain("bf16", 16, 8192, 8192)
    yield _plain("float16 to float32", 128, 128, 65536, "a bT")
    yield _plain("fp8", 8192, 8192, 8192, "a bT")
    yield _plain("tf32", 1152, 3072, 4096)
    yield _plain("float32", 1, 4096, 4096)
    yield _plain("float64", 2048, 2048, 2048)
    yield Product("bf16", "a b", 65536, (16,), (16,), (16,))
    for width, parts in tiled.LAYERS.values():
        yield Product("bf16", "a b", 1, (tiled.TOKENS,), parts, (width,))
        yield Product("bf16", "a b", 1, (tiled.TOKENS,), (width,), parts)
        yield Product("bf16", "a b", 1, (width,), parts, (tiled.TOKENS,))
    for layer, which in itertools.product(RESNET[:4], PASSES):
        yield Convolution("bf16", which, 128, *layer)


@functools.cache
def suite_shapes() -> list[Case]:
    return [_plain("bf16", m, n, k) for m, n, k in random_sides(on_gpu=True)]


def is_held_out(case: Case) -> bool:
    """The suite `shapes` and a fifth of the rest are never fitted to, so that they can check the fit."""
    return case in suite_shapes() or (zlib.crc32(repr(tuple(case)).encode()) % 5 == 0 and case not in common())


def drawn(seed: int) -> Iterator[Case]:
    chance = random.Random(seed)
    for kind, (_, _, counts) in _DRAWS.items():
        for form, count in zip(_FORMS, counts, strict=True):
            yield from (_product(chance, kind, form) for _ in range(count))
    for layer, which in itertools.product([_layer(chance) for _ in range(16)], PASSES):
        yield Convolution("bf16", which, *layer)


def elements_of(case: Case) -> int:
    """That its operands take together."""
    if isinstance(case, Product):
        return case.batches * (sum(case.ms) + sum(case.ns)) * sum(case.ks)
    image = case.size**2 * case.channels + case.side**2 * case.features
    return case.batch * image + math.prod((case.features, case.channels, case.taps, case.taps))
