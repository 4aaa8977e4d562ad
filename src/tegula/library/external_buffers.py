"""Memory and streams that belong to a framework, dressed as Tegula's own for the length of one call."""

from collections.abc import Callable
from typing import Any

from tegula.driver import Buffer
from tegula.driver.dlpack import row_major_strides
from tegula.driver.streams import BorrowedStream
from tegula.ir.types import Scalar, Shape
from tegula.library.calls import COPY, run
from tegula.library.planning.copies import plan_copy
from tegula.library.planning.operands import Operand
from tegula.library.planning.plans import Plan, Step
from tegula.runtime.arrays import DTYPES, ArrayView, BufferAdapter, register_adapter


class ExternalBuffer(Buffer):
    """With `reshape` it has all that a gradient rule asks of an array."""

    def reshape(self, *shape: Any) -> "ExternalBuffer":
        sides = shape[0] if shape and isinstance(shape[0], tuple) else shape
        whole = self if self.strides == row_major_strides(self.shape) else copied(self, self.dtype)
        return ExternalBuffer.at(whole.address, sides, self.dtype, self.device, whole)


def copied(array: Buffer, dtype: Any) -> ExternalBuffer:
    return run(COPY, [array], (), [ExternalBuffer(array.shape, dtype, array.device)])[0]


class _Adapter(BufferAdapter):
    def empty(self, like: ArrayView, shape: Shape, element: Scalar) -> Buffer:
        return ExternalBuffer(shape, DTYPES[element], like.owner.device)


register_adapter(ExternalBuffer, _Adapter())


def plan_function(plan: Plan, function: Callable[..., None]) -> None:
    """Plans a call of `function` with the inputs and the results as row-major buffers, on the plan's stream."""
    from tegula.driver.cpu.device import cpu_device

    def as_row_major(operand: Operand) -> Operand:
        steps = zip(operand.shape, operand.strides, row_major_strides(operand.shape), strict=True)
        if all(side == 1 or stride == usual for side, stride, usual in steps):
            return operand
        return plan.allocate(f"the copy of {operand.name}", operand.shape, operand.element)

    read = list(map(as_row_major, plan.inputs))
    written = list(map(as_row_major, plan.results))
    device = plan.home or cpu_device()

    def call(stream: int, addresses: list[int]) -> None:
        buffers = [ExternalBuffer.at(addresses[x.slot], x.shape, DTYPES[x.element], device) for x in read + written]
        with BorrowedStream(device, stream):
            function(*buffers)

    for source, copy in zip(plan.inputs, read, strict=True):
        if copy is not source:
            plan_copy(plan, source, copy)
    if any(0 not in result.shape for result in plan.results):
        plan.steps.append(Step(None, (), (), (), {}, repeat=call))
    for copy, result in zip(written, plan.results, strict=True):
        if copy is not result:
            plan_copy(plan, copy, result)
