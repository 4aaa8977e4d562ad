"""Seeded random work for every op, to find the corners that no list of well-known shapes reaches.

Sizes are spread evenly in their logarithms. Most are round, as in real models, and some are not.
"""

import functools
import importlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np

from tegula import ops
from tegula.bench.contest import Contest, Entrant, Row
from tegula.bench.machine import BenchMachine
from tegula.bench.suites import blocksparse, experts, tiled
from tegula.bench.suites.attention import Attention
from tegula.bench.suites.convolutions import Layer
from tegula.bench.suites.products import ORDERS, TYPES, ProductCase
from tegula.ir.dtypes import dtype_named

# For each form of product: how often it is drawn, and the ranges of its batch, M, N and K.
_FORMS = {
    "plain": (5, (1, 1), (64, 16384), (64, 16384), (64, 16384)),
    "thin": (2, (1, 1), (1, 64), (512, 32768), (512, 16384)),
    "narrow": (1, (1, 1), (2048, 262144), (8, 128), (8, 1024)),
    "deep": (1, (1, 1), (16, 512), (16, 512), (4096, 131072)),
    "batched": (2, (2, 256), (16, 1024), (16, 1024), (16, 1024)),
    "tiny": (1, (256, 65536), (4, 64), (4, 64), (4, 64)),
}
# How often each kind is drawn.
_GPU_KINDS = {"bf16": 8, "float16": 3, "tf32": 3, "float32": 3, "float64": 1, "fp8": 1, "int8": 1}
_CPU_KINDS = {"float32": 6, "bf16": 2, "float64": 1, "int8": 1}
_GPU_LAYER_KINDS = {"bf16": 5, "float16": 1, "tf32": 2, "float32": 1}
_SIZES = {1: (64, 16384), 2: (7, 224), 3: (4, 48)}  # of an image, by its number of axes
_QUICK_ROWS = 3


class _Dice(random.Random):
    """Each op has its own, so that a new op or another count leaves the others' work as it is."""

    def __init__(self, op: str, machine: BenchMachine) -> None:
        super().__init__(f"{op} {machine.seed}")
        self.gpu = machine.gpu
        # About two milliseconds of a GPU's tensor cores, or twenty of a CPU.
        self.most_operations = 1 << (40 if machine.gpu else 31)
        self.most_elements = 1 << (27 if machine.gpu else 24)  # of an array

    def between(self, low: int, high: int, unit: int = 1) -> int:
        """A multiple of the unit, unless it is smaller than one."""
        size = round(low * (high / low) ** self.random())
        return size // unit * unit or size

    def among(self, weights: dict[Any, int]) -> Any:
        return self.choices(list(weights), list(weights.values()))[0]

    def allows(self, kind: str, operations: int, *elements: int) -> bool:
        slowness = 16 if self.gpu and kind in ("float32", "float64") else 1
        return operations * slowness <= self.most_operations and max(elements) <= self.most_elements


def _product(dice: _Dice, on_tensors: bool = False) -> ProductCase:
    kind = dice.among(_GPU_KINDS if dice.gpu else _CPU_KINDS)
    if kind in ("fp8", "int8"):  # PyTorch takes these only as single, aligned matrices with K contiguous
        form = "plain"
        unit = 16
        order = "a bᵀ"
        gap = 0
    else:
        form = dice.among({name: each[0] for name, each in _FORMS.items()})
        unit = dice.among({128: 2, 64: 3, 8: 3, 1: 1})
        order = dice.among(dict(zip(ORDERS, (4, 4, 2, 1), strict=True)))
        gap = dice.among({0: 12, 64: 1, 8: 1})
    _, counts, *sides = _FORMS[form]
    while True:
        count = dice.between(*counts)
        m, n, k = (dice.between(*limits, unit) for limits in sides)
        if dice.allows(kind, 2 * count * m * n * k, count * m * k, count * k * n, count * m * n):
            break
    batch: tuple[int, ...] = (count,) if count > 1 else ()
    if count > 4 and count % 4 == 0:
        batch = count // 4, 4
    shares_b = count > 1 and dice.random() < 0.2
    return ProductCase(kind, m, n, k, order, False, batch, shares_b, gap, with_triton=False, on_tensors=on_tensors)


def _channels(dice: _Dice) -> tuple[int, int, int]:
    """The channels, the features and the groups."""
    form = dice.among({"plain": 7, "grouped": 2, "depthwise": 2, "first": 1})
    if form == "plain":
        unit = dice.among({64: 4, 8: 3, 1: 1})
        return dice.between(16, 1024, unit), dice.between(16, 1024, unit), 1
    if form == "grouped":
        groups = 1 << dice.randint(1, 5)
        channels = 1 << dice.randint(2, 6)
        return groups * channels, groups * channels * dice.among({1: 3, 2: 1}), groups
    if form == "depthwise":
        groups = dice.between(16, 1024, 8)
        return groups, groups, groups
    return dice.randint(1, 4), dice.between(16, 128, 8), 1


def _layer(dice: _Dice) -> Layer:
    kind = dice.among(_GPU_LAYER_KINDS if dice.gpu else {"float32": 1})
    rank = dice.among({1: 2, 2: 7, 3: 1})
    channels, features, groups = _channels(dice)
    taps = dice.among({1: 2, 3: 6, 5: 1, 7: 1} if rank < 3 else {1: 1, 3: 4})
    if taps == 1 and groups == channels:  # which would only scale the image
        taps = 3
    stride = dice.among({1: 4, 2: 1})
    dilation = dice.among({1: 9, 2: 1}) if stride == 1 < taps else 1
    channels_last = dice.random() < 0.6
    while True:
        batch = dice.between(1, 256 if dice.gpu else 32, 8)
        size = dice.between(*_SIZES[rank])
        shape = batch, channels, features, size, taps, stride
        layer = Layer(kind, *shape, True, channels_last, rank, groups, dilation, is_described=True)
        is_smallest = batch == 1 and size == _SIZES[rank][0]
        if is_smallest or dice.allows(kind, layer.operations, 2 * batch * max(channels, features) * size**rank):
            return layer


def under_jax(product: ProductCase, machine: BenchMachine) -> Contest:
    """Both products inside `jax.jit`. XLA has streams of its own, so the host times each call until it is ready."""
    jax: Any = importlib.import_module("jax")
    dtype, _, tolerance = TYPES[product.kind]
    chance = np.random.default_rng(machine.seed)
    shapes = (*product.batch, product.m, product.k), (*product.batch, product.k, product.n)
    arrays = [chance.standard_normal(shape, np.float32).astype(dtype_named(dtype)) for shape in shapes]
    a, b = jax.device_put(arrays, machine.jax_device)

    def entrant(matmul: Any) -> Entrant:
        compiled = jax.jit(functools.partial(matmul, precision="highest"))
        return lambda: compiled(a, b).block_until_ready()

    entrants = {"Tegula": entrant(ops.matmul), "XLA": entrant(jax.numpy.matmul)}
    exact = machine.exact(arrays[0]) @ machine.exact(arrays[1])
    returning = dict.fromkeys(entrants, "")
    return Contest(entrants, (), [exact], tolerance, None, product.operations, clock="host", returning=returning)


def _product_rows(machine: BenchMachine) -> Iterator[Row]:
    dice = _Dice("matmul", machine)
    for index in range(100 if machine.gpu else 40):
        on_tensors = index % 2 == 1 and not machine.gpu and machine.torch is not None
        product = _product(dice, on_tensors)
        if machine.tensors or not machine.gpu or not product.gap:  # a Buffer cannot be sliced
            yield Row(f"matmul {product.name}", product.contest, quick=index < _QUICK_ROWS)


def _layer_rows(machine: BenchMachine) -> Iterator[Row]:
    dice = _Dice("conv", machine)
    for index in range(60 if machine.gpu else 16):
        for row in _layer(dice).rows():
            yield Row(f"conv {row.name}", row.build, quick=index == 0)


def _tiled_rows(machine: BenchMachine) -> Iterator[Row]:
    dice = _Dice("tiled_matmul", machine)
    largest = 4096 if machine.gpu else 512
    for _ in range(6):
        ms, ns, ks = ([dice.between(largest // 32, largest, 8) for _ in range(dice.randint(1, 3))] for _ in range(3))
        name = " x ".join("+".join(map(str, parts)) for parts in (ms, ns, ks))
        yield Row(f"tiled {name}", functools.partial(tiled.contest, ms, ns, ks))


def _sparse_rows(machine: BenchMachine) -> Iterator[Row]:
    dice = _Dice("blocksparse", machine)
    for _ in range(6):
        mode = dice.choice(("dsd", "sdd", "dds"))
        side = dice.between(512, 8192 if machine.gpu else 2048, 128)
        block = dice.choice((16, 32, 64, 128))
        percent = dice.between(10, 50)
        name = f"blocksparse {mode} {side}³, {percent}% of the {block}-blocks"
        yield Row(name, functools.partial(blocksparse.product, mode, side, block, percent))


def _attention_rows(machine: BenchMachine) -> Iterator[Row]:
    dice = _Dice("attention", machine)
    for _ in range(9 if machine.torch else 0):  # which takes the gradients
        which = dice.choice(("forward", "backward", "decoding"))
        dim = dice.among({64: 3, 128: 4, 80: 1, 96: 1})
        length = dice.between(128, 8192 if machine.gpu else 1024, dice.choice((8, 128)))
        batches = dice.between(1, (32768 if machine.gpu else 2048) // length)
        heads = 4 * dice.between(1, 8 if machine.gpu else 2)
        if which == "decoding":
            work = Attention(batches, heads, 1, dim, cache=(heads // 4, 4 * length))
        else:
            work = Attention(batches, heads, length, dim, causal=dice.random() < 0.5, backward=which == "backward")
        yield Row(f"attention {work.row().name}", work.contest)


def _expert_rows(machine: BenchMachine) -> Iterator[Row]:
    if machine.gpu and not machine.tensors:  # a Buffer has no views of a group
        return
    dice = _Dice("experts", machine)
    largest = 4096 if machine.gpu else 512
    for _ in range(6):
        groups = dice.between(2, 128)
        m = groups * dice.between(4, 8 * largest // groups)
        n, k = (dice.between(largest // 16, largest, 16) for _ in range(2))
        yield Row(f"grouped {groups} groups, {m}x{n}x{k}", functools.partial(experts.grouped_contest, groups, m, n, k))
    for index in range(4 if machine.gpu else 0):
        m, n, k = (dice.between(256, 8192, 128) for _ in range(3))
        name = f"scaled fp8 {m}x{n}x{k}, by {'block' if index % 2 else 'row and column'}"
        yield Row(name, functools.partial(experts.scaled_contest, m, n, k, index % 2 == 1))


def _jax_rows(machine: BenchMachine) -> Iterator[Row]:
    dice = _Dice("jax", machine)
    largest = 8192 if machine.gpu else 1024
    for _ in range(6 if machine.jax_device else 0):
        kind = dice.among({"bf16": 2, "float32": 1}) if machine.gpu else "float32"
        m, n, k = (dice.between(largest // 32, largest, 8) for _ in range(3))
        product = ProductCase(kind, m, n, k)
        yield Row(f"jax {product.name}", functools.partial(under_jax, product))


def rows(machine: BenchMachine) -> Iterator[Row]:
    """Each name starts with its op, for `--only`. Work that is drawn twice has one row."""
    every_op = _product_rows, _layer_rows, _tiled_rows, _sparse_rows, _attention_rows, _expert_rows, _jax_rows
    drawn = (row for op in every_op for row in op(machine))
    seen = set()
    for row in drawn:
        if row.name not in seen:
            seen.add(row.name)
            yield row
