"""Memory and streams that belong to a framework, dressed as Tegula's own for the length of one call."""

from collections.abc import Callable, Sequence
from typing import Any

from tegula.driver import Buffer, dlpack
from tegula.driver.device import Device
from tegula.driver.streams import BorrowedStream
from tegula.ir.types import Scalar, Shape
from tegula.library.planning.calls import COPY, call
from tegula.library.planning.copies import plan_copy
from tegula.library.planning.operands import Operand
from tegula.library.planning.plans import Plan, Step
from tegula.runtime.arrays import DTYPES, ArrayView, BufferAdapter, register_adapter


class Borrowed(Buffer):
    """A row-major array at an address. With `reshape` it has all that a gradient rule asks of an array."""

    def __init__(self, address: int, shape: Shape, dtype: Any, device: Device, owner: Any = None) -> None:
        self._lie_at(address, shape, dtype, device, owner)

    def reshape(self, *shape: Any) -> "Borrowed":
        sides = shape[0] if shape and isinstance(shape[0], tuple) else shape
        whole = self if self.strides == dlpack.row_major_strides(self.shape) else copied(self, self.dtype)
        return Borrowed(whole.address, sides, self.dtype, self.device, whole)


def allocated(shape: Sequence[int], dtype: Any, device: Device) -> Borrowed:
    buffer = Buffer(shape, dtype, device)
    return Borrowed(buffer.address, buffer.shape, buffer.dtype, device, buffer)


def copied(array: Buffer, dtype: Any) -> Borrowed:
    return call(COPY, [array], (), [allocated(array.shape, dtype, array.device)])[0]


class _Adapter(BufferAdapter):
    def empty(self, like: ArrayView, shape: Shape, element: Scalar) -> Buffer:
        return allocated(shape, DTYPES[element], like.owner.device)


register_adapter(Borrowed, _Adapter())


def plan_function(plan: Plan, results: Sequence[Operand], function: Callable[..., None]) -> None:
    """Plans a call of `function` with the inputs and the results as row-major buffers, on the plan's stream."""
    from tegula.driver.cpu.device import cpu_device

    def row_major(operand: Operand) -> Operand:
        steps = zip(operand.shape, operand.strides, dlpack.row_major_strides(operand.shape), strict=True)
        if all(side == 1 or stride == usual for side, stride, usual in steps):
            return operand
        return plan.allocate(f"the copy of {operand.name}", operand.shape, operand.element)

    inputs, written, device = (
        list(map(row_major, plan.inputs)),
        list(map(row_major, results)),
        plan.home or cpu_device(),
    )

    def run(stream: int, addresses: list[int]) -> None:
        with BorrowedStream(device, stream):
            function(*(Borrowed(addresses[x.slot], x.shape, DTYPES[x.element], device) for x in (*inputs, *written)))

    for source, copy in zip(plan.inputs, inputs, strict=True):
        if copy is not source:
            plan_copy(plan, source, copy)
    if any(0 not in result.shape for result in results):
        plan.steps.append(Step(None, (), (), (), {}, run))
    for copy, result in zip(written, results, strict=True):
        if copy is not result:
            plan_copy(plan, copy, result)
