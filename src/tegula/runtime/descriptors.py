"""Tensor descriptors that are made on the host."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tegula.errors import ShapeError, lacking
from tegula.runtime.arrays import view_of


@lacking("round_f32_to_tf32")
@dataclass
class TensorDescriptor:
    """An array as a kernel reads and writes it in blocks. Strides count elements.

    Any strides and alignment are allowed. A GPU uses TMA where they meet its conditions.
    """

    base: Any
    shape: Sequence[int]
    strides: Sequence[int]
    block_shape: Sequence[int]
    padding: str = "zero"

    def __post_init__(self) -> None:
        self.shape, self.strides, self.block_shape = map(list, self.checked())
        if getattr(self.base, "strides", None) == tuple(self.strides):
            view = view_of(self.base, "base")
            if list(view.shape) == self.shape and list(view.strides) != self.strides:
                raise ShapeError(
                    f"a descriptor's strides count elements, but {self.strides} are its array's strides in bytes. "
                    "Use TensorDescriptor.from_tensor."
                )

    @staticmethod
    def from_tensor(tensor: Any, block_shape: Sequence[int], padding: str = "zero") -> "TensorDescriptor":
        view = view_of(tensor, "tensor")
        return TensorDescriptor(tensor, view.shape, view.strides, block_shape, padding)

    def checked(self) -> tuple[tuple[int, ...], ...]:
        """The shape, strides and block shape as they are now, since tuning hooks overwrite them."""
        parts = self.shape, self.strides, self.block_shape
        try:
            shape, strides, block = (tuple(map(operator.index, part)) for part in parts)
        except TypeError:
            raise ShapeError(f"a descriptor's shape, strides and block shape must be integers, not {parts}") from None
        if not 1 <= len(shape) == len(strides) == len(block) <= 5:
            raise ShapeError(f"a descriptor's shape, strides and block shape need one length from 1 to 5, not {parts}")
        if min(shape) < 0 or min(block) < 1:
            raise ShapeError(f"a descriptor cannot have the shape {shape} and blocks of {block}")
        if self.padding not in ("zero", "nan"):
            raise ShapeError(f"a descriptor's padding is 'zero' or 'nan', not {self.padding!r}")
        return shape, strides, block


def set_allocator(allocator: Callable[[int, int, int | None], Any] | None) -> None:
    """Accepted for Triton's sake. Descriptors are built on the host, so no kernel needs memory from an allocator."""
    if allocator is not None and not callable(allocator):
        raise TypeError(f"an allocator is a function of size, alignment and stream, not {allocator!r}")
