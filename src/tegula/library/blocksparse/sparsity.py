"""Which blocks a sparse array stores, as plain data, and the tables through which kernels find them.

    layout   1 0 1      stored   0 . 1      lines, longest first   (row 0, entries 0 to 2), (2, 2 to 3), (1, none)
             0 0 0               . . .      entries                (block 0, column 0), (1, 2), (2, 1)
             0 1 0               . 2 .

A line is a row of blocks, or a column of them where the array is used transposed.
"""

import operator
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tegula.errors import DtypeError, OptionError, ShapeError
from tegula.ir.types import BF16, F16, F32, F64
from tegula.library.planning.operands import Operand
from tegula.library.planning.plans import Plan
from tegula.runtime.config import Config

BLOCKS = (16, 32, 64, 128)


class Sparsity(NamedTuple):
    """Integers and a string, so that it can key a plan or be an attribute in a framework's graph."""

    heads: int
    rows: int
    columns: int
    block: int
    bits: str  # in hexadecimal, one for each block, row by row

    def __str__(self) -> str:
        return f"the layout of shape {self[:3]} with blocks of {self.block}"

    def present(self, transposed: bool = False) -> np.ndarray:
        bits = np.unpackbits(np.frombuffer(bytes.fromhex(self.bits), np.uint8))
        present = bits[: self.heads * self.rows * self.columns].reshape(self[:3]).astype(bool)
        return present.swapaxes(1, 2) if transposed else present

    @property
    def sides(self) -> tuple[int, int]:
        return self.rows * self.block, self.columns * self.block

    @property
    def stored(self) -> int:
        return int(self.bits or "0", 16).bit_count()

    def lines(self, transposed: bool) -> np.ndarray:
        """For each head, its lines from the longest to the shortest: (line, first entry, end of the entries)."""
        lengths = self.present(transposed).sum(2)
        ends = lengths.cumsum().reshape(lengths.shape)
        order = np.argsort(-lengths, kind="stable")
        return np.stack([order, *(np.take_along_axis(each, order, 1) for each in (ends - lengths, ends))], 2)

    def entries(self, transposed: bool) -> np.ndarray:
        """For each block, line by line: (its index in the array, its place along the line)."""
        present = self.present()
        indices = present.cumsum().reshape(present.shape) - 1
        if transposed:
            present, indices = present.swapaxes(1, 2), indices.swapaxes(1, 2)
        return np.stack([indices[present], present.nonzero()[2]], 1)

    def tasks(self, transposed: bool, strips: int, band: int, processors: int) -> np.ndarray:
        """Every line with every strip of a dense operand, in the order to run them: (head, strip, *the line).

        A band of strips is finished before the next, so that it stays in the cache, and its longest lines come first.
        Processor p of a persistent kernel runs tasks p, p + processors and so on. So within each such wave, the longer
        a task is, the less its processor has had so far.
        """
        lines = self.lines(transposed)
        head, rank, strip = np.indices((*lines.shape[:2], strips)).reshape(3, -1)
        tasks = np.column_stack([head, strip, lines[head, rank]])[np.lexsort([strip // band, head])]
        costs = tasks[:, 4] - tasks[:, 3] + 1  # a store costs about one block
        loads = np.zeros(processors, int)
        whole = len(tasks) // processors * processors
        loads[: len(tasks) - whole] = costs[whole:]
        for start in range(0, whole if processors > 1 else 0, processors):
            longest = start + np.argsort(-costs[start : start + processors], kind="stable")
            idlest = np.argsort(loads, kind="stable")
            tasks[start + idlest] = tasks[longest]
            loads[idlest] += costs[longest]
        return tasks

    def groups(self, transposed: bool, size: int) -> np.ndarray:
        """Each line's blocks, `size` at a time: (head, line, every one's place along the line, every one's index).

        A short group is filled with its first place, and the index -1. TMA would take longer over zeros past the edge.
        """
        present = self.present(transposed)
        heads, lines, places = present.nonzero()
        ranks = (present.cumsum(2)[present] - 1) % size
        [firsts] = (ranks == 0).nonzero()
        members = np.full((len(firsts), size, 2), -1)
        members[..., 1] = places[firsts, None]
        members[(ranks == 0).cumsum() - 1, ranks] = self.entries(transposed)
        return np.column_stack([heads[firsts], lines[firsts], members[..., 1], members[..., 0]])


def sparsity_of(layout: Any, block: Any) -> Sparsity:
    if not hasattr(block, "__index__") or operator.index(block) not in BLOCKS:
        raise OptionError(f"block must be 16, 32, 64 or 128, not {block!r}")
    try:
        values = np.asarray(layout.tolist() if hasattr(layout, "is_cuda") else layout)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ShapeError(f"the layout must be an array of zeros and ones: {error}") from None
    shape = tuple(getattr(layout, "shape", values.shape))  # a list forgets the sides after an empty one
    if len(shape) not in (2, 3):
        raise ShapeError(f"the layout must be shaped [heads, block rows, block columns], not {shape}")
    if (others := values[(values != 0) & (values != 1)]).size:
        raise OptionError(f"the layout must hold only zeros and ones, not {others[:1].tolist()[0]!r}")
    heads, rows, columns = (1, *shape)[-3:]
    return Sparsity(heads, rows, columns, operator.index(block), np.packbits(values == 1).tobytes().hex())


def check_element(operand: Operand) -> None:
    if operand.element not in (F16, BF16, F32, F64):
        raise DtypeError(f"{operand} is {operand.element.numpy}, not float16, bfloat16, float32 or float64")


def check_sparse(operand: Operand, sparsity: Sparsity) -> None:
    if operand.shape[1:] != (wanted := (sparsity.stored, sparsity.block, sparsity.block)):
        raise ShapeError(
            f"{operand} does not fit {sparsity}, of which {sparsity.stored} are present. "
            f"It must be shaped (batch, {', '.join(map(str, wanted))})."
        )


def check_divides_block(config: Any, name: str, sparsity: Sparsity) -> None:
    if isinstance(config, Config) and sparsity.block % config.kwargs.get(name, 1):
        raise OptionError(f"the config's {name}, {config.kwargs[name]}, must divide the block, {sparsity.block}")


class _Tables(dict[Any, Any]):
    """A sparsity's tables on each device. Unlike a plain dictionary, it can be referred to weakly."""


_tables: weakref.WeakValueDictionary[Sparsity, _Tables] = weakref.WeakValueDictionary()


def tables_of(sparsity: Sparsity) -> dict[Any, Any]:
    """They last while something holds what this gives."""
    return _tables.setdefault(sparsity, _Tables())


def table(plan: Plan, sparsity: Sparsity, make: Callable[..., np.ndarray], *arguments: Any) -> Operand:
    """What a method of Sparsity gives, made once and kept in the operands' memory."""
    name = f"the table of {make.__name__} {arguments}"
    return plan.table(name, lambda: make(sparsity, *arguments), tables_of(sparsity))
