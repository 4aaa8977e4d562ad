"""A product as the cost model sees it, and what it chooses for it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tegula.ir.types import Scalar
from tegula.library.planning.operands import Operand


class Storage(NamedTuple):
    """How an operand lies in memory."""

    along_k: bool
    alignment: int = 128  # of its rows, in bytes, up to a cache line
    width: int = 16  # the bytes that a thread can load at once


def storage_of(*matrices: Operand, is_first: bool) -> Storage:
    pitches = (each.strides[-1 if each.by_columns else -2] * each.element.size for each in matrices)
    width = min((each.vector_width * each.element.size for each in matrices), default=16)
    return Storage(all(each.by_columns != is_first for each in matrices), math.gcd(128, *pitches), width)


class Problem(NamedTuple):
    """The result is cut at `ms` and `ns` if it is made of separate arrays."""

    ms: Sequence[int]
    ns: Sequence[int]
    k: int
    batches: int
    element: Scalar
    result: Scalar
    tf32: bool = False
    a: Storage = Storage(along_k=True)
    b: Storage = Storage(along_k=False)
    in_parts: bool = False  # whether float32 is multiplied as float16 parts
    scattered: bool = False  # whether threads store the result, which takes registers that TMA does not
    windowed: bool = False  # whether A is read through a sliding window
    gathered: bool = False  # whether a CPU reads A through tables, in tiles of any height
    narrow: bool = False  # whether fp8 may be summed in the tensor cores throughout
    ragged: bool = False  # whether `ms` only stand for sizes that the device alone knows
    scaled_steps: bool = False  # whether each step has a sum of its own, which its scales multiply
    may_share_k: bool = False  # whether the kernel can share its steps among the blocks of a cluster
    odd_result: bool = False  # whether threads store a plain product's rows, which TMA cannot
    odd_operands: bool = False  # whether threads load the operands, since TMA cannot take one
    depth: int = 0  # of each tap, after which K starts again with a new step

    @property
    def work(self) -> int:
        """In multiply-adds."""
        return self.batches * sum(self.ms) * sum(self.ns) * self.k

    @property
    def has_two_sums(self) -> bool:
        """Whether Hopper needs registers for a narrow sum beside the float32 one."""
        return self.element.is_float and self.element.size == 1 and not self.narrow


class Choice(NamedTuple):
    keywords: dict[str, Any]  # the kernel's constexprs, and the launch's options
    slices: int = 1
