"""Which stream a launch joins: the one that it names, or that `with Stream():` selects, or its arrays' library's."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from numbers import Integral
from typing import Any

from tegula.driver.device import Device
from tegula.driver.streams import ENTERED, BorrowedStream, current_stream
from tegula.errors import LaunchError
from tegula.runtime.arrays import Adapter, ArrayView, adapter_for
from tegula.runtime.descriptors import TensorDescriptor
from tegula.runtime.handover import Handover

_HANDLE_NAMES = ("cuda_stream", "ptr", "handle")  # of streams without __cuda_stream__
default_stream: Callable[[], int] = int  # it gives 0, more quickly than any function in Python


def stream_readers(views: Iterable[ArrayView]) -> tuple[Callable[[], int], Callable[[], int]]:
    """Functions that give the arrays' current stream, and the one that they inherit from their library.

    The two differ only inside `with Stream():`.
    """
    on_gpu = [view for view in views if view.device]
    if not on_gpu:
        return default_stream, default_stream
    return _readers_on(on_gpu[0].device, (view.adapter for view in on_gpu))


def _readers_on(device: Any, adapters: Iterable[Adapter]) -> tuple[Callable[[], int], Callable[[], int]]:
    """`stream_readers` for arrays of these libraries on a GPU."""
    found = next(filter(None, (adapter.stream_reader(device) for adapter in adapters)), None)
    inherited = found or default_stream

    def current() -> int:
        selected = current_stream(device) if ENTERED else None
        return selected or inherited()

    return current, inherited


def stream_reader(views: Iterable[ArrayView]) -> Callable[[], int]:
    """A function that gives the arrays' current stream: the one that `with Stream():` selects, or their library's."""
    return stream_readers(views)[0]


def stream_handle(stream: Any) -> int:
    """The `CUstream` of any library's stream."""
    if hasattr(stream, "__cuda_stream__"):
        described = stream.__cuda_stream__  # early releases of cuda.core have a property
        described = described() if callable(described) else described
        is_known = isinstance(described, tuple | list) and len(described) == 2 and described[0] == 0
        handle = described[1] if is_known else None
    else:
        handle = next((getattr(stream, name) for name in _HANDLE_NAMES if hasattr(stream, name)), stream)
    if isinstance(handle, bool) or not isinstance(handle, Integral) or not 0 <= int(handle) < 1 << 64:
        raise LaunchError(f"stream must be a stream or its handle, not {stream!r}")
    return int(handle)


def chosen_stream(keywords: dict[str, Any]) -> int | None:
    return None if keywords.get("stream") is None else stream_handle(keywords["stream"])


def handing_over(values: Iterable[Any], stream: Any = None) -> Handover:
    """For a launch with these arguments, and with this value for the keyword `stream`."""
    return Handover(partial(_stream_on, values, stream))


def _stream_on(values: Iterable[Any], chosen: Any, device: Device) -> int:
    if chosen is not None:
        return stream_handle(chosen)
    current, _ = _readers_on(device, _adapters_of(values))
    return current()


def _adapters_of(values: Iterable[Any]) -> Iterator[Adapter]:
    for value in values:
        if isinstance(value, ArrayView):
            yield value.adapter
        elif isinstance(value, tuple):
            yield from _adapters_of(value)
        elif adapter := adapter_for(type(value.base if isinstance(value, TensorDescriptor) else value)):
            yield adapter


@contextmanager
def following(views: Iterable[ArrayView], stream: int) -> Iterator[None]:
    """Selects the stream in Tegula and in the arrays' libraries, so that a hook or an allocator follows a launch."""
    by_library = {view.adapter: (view, view.device) for view in views if view.device}
    with ExitStack() as stack:
        for adapter, (view, device) in by_library.items():
            stack.enter_context(BorrowedStream(device, stream))
            stack.enter_context(adapter.on_stream(view, stream))
        yield
