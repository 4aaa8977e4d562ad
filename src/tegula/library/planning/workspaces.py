"""Memory for an op on a GPU whose arrays' library does not allocate in the launch's stream.

PyTorch ties memory to its current stream, and to a graph that it captures there. That is all an op needs while it
launches in that stream. But `with Stream():` may select another, and buffers have no such allocator at all. Then:

    a result        comes from the library, which is switched to the launch's stream meanwhile
    a workspace     comes from the driver, and is freed in the stream's order
    either          belongs to the graph, if the stream is being captured
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tegula.driver import Buffer
from tegula.driver.cuda.device import CudaDevice
from tegula.driver.cuda.graphs import keep_for_graph
from tegula.driver.streams import BorrowedStream
from tegula.ir.types import Scalar, Shape
from tegula.runtime.arrays import DTYPES, ArrayView
from tegula.runtime.observers import OBSERVED, STATE


def result_in(stream: int, like: ArrayView, allocate: Callable[[], Any]) -> Any:
    """What `allocate` gives, beside `like`, for a launch in the stream to fill."""
    device = like.device
    if not isinstance(device, CudaDevice):
        return allocate()
    with BorrowedStream(device, stream), like.adapter.on_stream(like, stream):
        if not like.adapter.framework:  # a buffer sees to its graph by itself
            return allocate()
        with device.context.beside_capture():  # the library may not know of a capture
            array = allocate()
    like.adapter.hand_back(array)
    keep_for_graph(device, stream, array)
    return array


@contextmanager
def workspace_in(stream: int, device: CudaDevice, shape: Shape, element: Scalar) -> Iterator[Buffer]:
    """An array for the launches that the block puts in the stream."""
    # An observer may read it after the block.
    if STATE.mode is OBSERVED or not device.has_scratch or device.is_capturing(stream):
        with BorrowedStream(device, stream):
            lasting = Buffer(shape, DTYPES[element], device)
        yield lasting
        return
    with device.scratch(math.prod(shape) * element.size, stream) as address:
        yield Buffer.at(address, shape, DTYPES[element], device)
