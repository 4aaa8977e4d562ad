"""Which stream a launch joins: the one that it names, or that `with Stream():` selects, or its arrays' library's."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

from tegula.driver.device import Device
from tegula.driver.streams import ENTERED, BorrowedStream, current_stream
from tegula.errors import LaunchError
from tegula.runtime.arguments import arrays_in
from tegula.runtime.arrays import Adapter, ArrayView, adapter_for
from tegula.runtime.handover import Handover

_HANDLE_NAMES = ("cuda_stream", "ptr", "handle")  # of streams without __cuda_stream__
default_stream: Callable[[], int] = int  # it gives 0, more quickly than any function in Python


class StreamReaders(NamedTuple):
    """Functions that give a launch's stream."""

    current: Callable[[], int]
    inherited: Callable[[], int]  # the same but for `with Stream():`, and quicker


def stream_readers(views: Iterable[ArrayView], chosen: Any = None) -> StreamReaders:
    """For a launch on these arrays, with this value for the keyword `stream`."""
    on_gpu = [view for view in views if view.device]
    return _readers_on(on_gpu[0].device if on_gpu else None, (view.adapter for view in on_gpu), chosen)


def stream_for(views: Iterable[ArrayView], chosen: Any = None) -> int:
    return stream_readers(views, chosen).current()


def _readers_on(device: Device | None, adapters: Iterable[Adapter], chosen: Any) -> StreamReaders:
    if chosen is not None:
        fixed = stream_handle(chosen).__index__
        return StreamReaders(fixed, fixed)
    if device is None:
        return StreamReaders(default_stream, default_stream)
    found = next(filter(None, (adapter.stream_reader(device) for adapter in adapters)), None)
    inherited = found or default_stream

    def current() -> int:
        selected = current_stream(device) if ENTERED else None
        return selected or inherited()

    return StreamReaders(current, inherited)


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


def handing_over(values: Iterable[Any], stream: Any = None) -> Handover:
    """For a launch with these arguments, and with this value for the keyword `stream`."""
    return Handover(partial(_stream_on, values, stream))


def _stream_on(values: Iterable[Any], chosen: Any, device: Device) -> int:
    arrays = (array for value in values for _, array in arrays_in("", value))
    adapters = (array.adapter if isinstance(array, ArrayView) else adapter_for(type(array)) for array in arrays)
    return _readers_on(device, filter(None, adapters), chosen).current()


@contextmanager
def following(views: Iterable[ArrayView], stream: int) -> Iterator[None]:
    """Selects the stream in Tegula and in the arrays' libraries, so that a hook or an allocator follows a launch."""
    by_library = {view.adapter: (view, view.device) for view in views if view.device}
    with ExitStack() as stack:
        for adapter, (view, device) in by_library.items():
            stack.enter_context(BorrowedStream(device, stream))
            stack.enter_context(adapter.on_stream(view, stream))
        yield
