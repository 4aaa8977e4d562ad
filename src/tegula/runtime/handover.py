"""Orders a launch with the streams of the libraries that lend it arrays through DLPack.

An array that is read inside a `Handover` is told the launch's stream, which its library then makes wait. If the array
names a stream of its own in `__cuda_array_interface__`, that one waits for the launch in turn.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from tegula.driver import dlpack
from tegula.driver.cuda.device import CudaDevice
from tegula.driver.streams import current_stream
from tegula.errors import LaunchError

_innermost: ContextVar["Handover | None"] = ContextVar("handover", default=None)


class Handover:
    """Surrounds the reading of a launch's arrays, and the launch. `stream_on` gives its stream on a GPU."""

    def __init__(self, stream_on: Callable[[CudaDevice], int]) -> None:
        self.stream_on = stream_on
        self.followers: set[tuple[CudaDevice, int, int]] = set()  # the launch's stream, and one that must wait for it

    def __enter__(self) -> None:
        self._token = _innermost.set(self)

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        _innermost.reset(self._token)
        if not failure:
            for device, stream, follower in self.followers:
                device.order(stream, follower)


def borrow(array: Any, device: CudaDevice, *, has_private_streams: bool) -> dlpack.Tensor:
    """Reads an array on a GPU. Private streams, such as XLA's, never join another library's graph capture."""
    handover = _innermost.get()
    stream = _plain(handover.stream_on(device) if handover else current_stream(device) or 0)
    # CUDA cannot order a stream that is being captured with one that is not, and the attempt spoils the capture.
    if has_private_streams:
        return dlpack.read_array(array, None if device.is_capturing(stream) else stream)
    named = getattr(array, "__cuda_array_interface__", {}).get("stream")
    if named is not None and (producer := _plain(named)) != stream:
        producer_captures = device.is_capturing(producer)
        if producer_captures != device.is_capturing(stream):
            if producer_captures and handover:
                raise LaunchError(
                    f"its library is capturing a graph on the stream {producer:#x}, which this launch would not join. "
                    "Pass that stream as `stream`."
                )
            return dlpack.read_array(array, dlpack.NO_WAIT)
        if handover:
            handover.followers.add((device, stream, producer))
    return dlpack.read_array(array, stream)


def _plain(stream: int) -> int:
    """The default stream has two handles."""
    return 0 if stream == 1 else stream
