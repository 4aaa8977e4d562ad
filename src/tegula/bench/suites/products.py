"""The library's products beside the vendor's. In a row's name, sizes are M x N x K and ᵀ marks storage by columns."""

import contextlib
import functools
import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tegula import ops
from tegula.backends.cpu import runs_dots_on_amx
from tegula.bench import peers
from tegula.bench.contest import Contest, Entrant, Row
from tegula.bench.kernels import descriptor_matmul
from tegula.bench.kernels import matmul as pointer_matmul
from tegula.bench.machine import BenchMachine
from tegula.ir.types import BF16

ORDERS = ("a b", "a bᵀ", "aᵀ b", "aᵀ bᵀ")
CPU_POINTER_CONFIG = {"BLOCK_M": 128, "BLOCK_N": 128, "BLOCK_K": 64, "GROUP_M": 8}

# What a row calls its type: the operands' type, the result's, and the error allowed.
TYPES = {
    "bf16": ("bfloat16", "bfloat16", 1e-2),
    "float16": ("float16", "float16", 2e-3),
    "float16 to float32": ("float16", "float32", 1e-3),
    "fp8": ("float8_e4m3fn", "bfloat16", 2e-2),
    "tf32": ("float32", "float32", 2e-3),
    "float32": ("float32", "float32", 1e-5),
    "float64": ("float64", "float64", 1e-13),
    "int8": ("int8", "int32", 0),
}


@dataclass(frozen=True)
class ProductCase:
    kind: str
    m: int
    n: int
    k: int
    order: str = "a b"
    pointers: bool = False  # whether the subject is the pointer kernel instead of the op
    batch: tuple[int, ...] = ()
    shares_b: bool = False  # whether one b serves the whole batch
    gap: int = 0  # elements between one of an operand's rows, or columns, and the next
    with_triton: bool = True
    on_tensors: bool = False  # whether Tegula is given PyTorch's arrays on a CPU too

    @property
    def name(self) -> str:
        words = [self.kind]
        if self.batch:
            words.append(f"{'x'.join(map(str, self.batch))} of")
        words.append(f"{self.m}³" if self.m == self.n == self.k else f"{self.m}x{self.n}x{self.k}")
        remarks = {
            self.order: self.order != "a b",
            "with one b": self.shares_b,
            f"with gaps of {self.gap}": self.gap,
            "with pointers": self.pointers,
            "on tensors": self.on_tensors,
        }
        return " ".join(words + [remark for remark, applies in remarks.items() if applies])

    @property
    def operations(self) -> int:
        return 2 * math.prod(self.batch) * self.m * self.n * self.k

    def row(self, quick: bool = False) -> Row:
        return Row(self.name, self.contest, quick)

    def _operand(self, machine: BenchMachine, batch: tuple[int, ...], rows: int, columns: int, transposed: bool) -> Any:
        lines, length = (columns, rows) if transposed else (rows, columns)
        scale = 16 if self.kind == "int8" else 1
        stored = machine.normal((*batch, lines, length + self.gap), TYPES[self.kind][0], scale)
        if self.gap:
            stored = stored[..., :length]
        return machine.transpose(stored) if transposed else stored

    def contest(self, machine: BenchMachine) -> Contest:
        _, out_dtype, tolerance = TYPES[self.kind]
        a = self._operand(machine, self.batch, self.m, self.k, "aᵀ" in self.order)
        b = self._operand(machine, () if self.shares_b else self.batch, self.k, self.n, "bᵀ" in self.order)
        c = machine.empty((*self.batch, self.m, self.n), out_dtype)
        entrants: dict[str, Entrant] = {}
        if self.pointers:
            entrants["Tegula"] = peers.forms(pointer_matmul, "matmul", (a, b, c), [CPU_POINTER_CONFIG])
        else:
            left, right, out = map(machine.tensor, (a, b, c)) if self.on_tensors else (a, b, c)
            precision = "tf32" if self.kind == "tf32" else "highest"
            entrants["Tegula"] = lambda: ops.matmul(left, right, out=out, precision=precision)
        entrants["cuBLAS" if machine.gpu else "torch.mm"] = self._vendor(machine, a, b, c)
        has_blas = self.kind in ("float32", "float64")  # Triton's kernels would multiply these in tf32
        if has_blas and not machine.gpu:
            entrants["NumPy"] = lambda: np.matmul(a, b, out=c)
        if machine.gpu and self.with_triton and not has_blas:
            entrants["Triton"] = self._triton(machine, a, b, c)
        exact = machine.exact(a) @ machine.exact(b)
        return Contest(entrants, [c], [exact], tolerance, operations=self.operations)

    def _vendor(self, machine: BenchMachine, a: Any, b: Any, c: Any) -> Entrant:
        if machine.tensors:
            machine.torch.set_float32_matmul_precision("high" if self.kind == "tf32" else "highest")
        if self.kind == "fp8":
            one = machine.write(machine.empty((), "float32"), 1.0)

            def scaled(torch: Any, a: Any, b: Any, c: Any) -> None:
                torch._scaled_mm(a, b, one, one, out_dtype=c.dtype, out=c)

            return peers.torch_peer(machine, scaled, a, b, c)
        if self.kind == "int8":
            return peers.torch_peer(machine, lambda torch, a, b, c: torch._int_mm(a, b, out=c), a, b, c)
        if self.batch:
            return peers.torch_peer(machine, lambda torch, a, b, c: torch.matmul(a, b, out=c), a, b, c)
        if a.dtype != c.dtype:
            return peers.torch_peer(machine, lambda torch, a, b, c: torch.mm(a, b, c.dtype, out=c), a, b, c)
        return peers.torch_peer(machine, lambda torch, a, b, c: torch.mm(a, b, out=c), a, b, c)

    def _triton(self, machine: BenchMachine, a: Any, b: Any, c: Any) -> Entrant:
        turn_a = "aᵀ" in self.order
        turn_b = "bᵀ" in self.order
        stored = machine.transpose(a) if turn_a else a, machine.transpose(b) if turn_b else b, c
        keywords = {"blocks": machine.processors, "turn_a": turn_a, "turn_b": turn_b}
        best = peers.triton_peer(machine, descriptor_matmul, "matmul", stored, descriptor_matmul.CONFIGS, **keywords)
        if isinstance(best, list) and self.order == "a b":
            configs = pointer_matmul.TF32_CONFIGS if self.kind == "tf32" else pointer_matmul.CONFIGS
            best += peers.forms(peers.triton_twin(pointer_matmul), "matmul", stored, configs)
        return best


def _cube(kind: str, side: int, order: str = "a b") -> ProductCase:
    return ProductCase(kind, side, side, side, order)


def main_rows(machine: BenchMachine) -> Iterator[Row]:
    if machine.gpu:
        for kind in ("bf16", "float16"):
            yield from (_cube(kind, 4096, order).row((kind, order) == ("bf16", "a b")) for order in ORDERS)
            yield _cube(kind, 8192).row()
        return
    for side in (1024, 2048):
        yield from (_cube("float32", side, order).row((side, order) == (1024, "a b")) for order in ORDERS)
    yield ProductCase("float32", 1000, 999, 1001).row(quick=True)
    yield from (replace(_cube("float32", side), pointers=True).row() for side in (1024, 2048))


def family_rows(machine: BenchMachine) -> Iterator[Row]:
    if not machine.gpu:
        yield _cube("float64", 1024).row(quick=True)
        for m, n, k in ((256, 256, 256), (4096, 4096, 64), (128, 128, 65536)):
            yield ProductCase("float32", m, n, k).row()
        for kind, m in itertools.product(("float32", "bf16"), (1, 4, 16)):
            yield ProductCase(kind, m, 4096, 4096).row(quick=(kind, m) == ("float32", 16))
        if runs_dots_on_amx("cpu", BF16):  # without it, PyTorch takes seconds for each
            yield _cube("bf16", 2048).row()
            yield _cube("int8", 2048, "a bᵀ").row()
        return
    yield ProductCase("tf32", 1152, 3072, 4096).row(quick=True)
    yield from (_cube("float32", 2048, order).row() for order in ORDERS)
    yield _cube("bf16", 4095).row(quick=True)
    yield ProductCase("bf16", 4096, 50257, 768).row()
    yield ProductCase("float16 to float32", 128, 128, 65536, "a bᵀ").row(quick=True)
    yield from (_cube("bf16", side).row() for side in (1024, 2048))
    yield ProductCase("bf16", 16, 8192, 8192).row()
    yield _cube("fp8", 8192, "a bᵀ").row()


def random_sides(on_gpu: bool) -> Iterator[list[int]]:
    """Multiples of 8 whose logarithms are spread evenly."""
    smallest, largest = (256, 16384) if on_gpu else (64, 2048)
    draw = random.Random(0).random
    for _ in range(40 if on_gpu else 12):
        yield [round(smallest * (largest / smallest) ** draw() / 8) * 8 for _ in range(3)]


def random_rows(machine: BenchMachine) -> Iterator[Row]:
    for index, (m, n, k) in enumerate(random_sides(machine.gpu)):
        yield ProductCase("bf16" if machine.gpu else "float32", m, n, k).row(quick=index < 3)


@contextlib.contextmanager
def _threads(machine: BenchMachine, count: int) -> Iterator[None]:
    machine.device.processors = count
    try:
        yield
    finally:
        machine.device.processors = machine.processors


def scaling(product: ProductCase, machine: BenchMachine) -> Contest:
    """Tegula with every thread, beside itself with half as many, and half again."""
    contest = product.contest(machine)
    run: Any = contest.entrants["Tegula"]
    counts = [machine.processors >> halvings for halvings in range(machine.processors.bit_length())]
    names = {count: "1 thread" if count == 1 else f"{count} threads" for count in counts}
    entrants: dict[str, Entrant] = {name: _threads(machine, count)(run) for count, name in names.items()}
    return replace(contest, entrants=entrants)


def thread_rows(machine: BenchMachine) -> Iterator[Row]:
    for product in () if machine.gpu else (_cube("float32", 1024), _cube("float32", 2048)):
        yield Row(product.row().name, functools.partial(scaling, product), quick=product.m == 1024)
