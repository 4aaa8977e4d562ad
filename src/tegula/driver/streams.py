"""Streams, and which one each thread has selected for each device."""

import threading

from tegula.driver.cuda.device import CudaDevice
from tegula.driver.device import Device
from tegula.driver.listing import chosen_device


class _Selected(threading.local):
    streams: tuple["Stream", ...] = ()  # the innermost first


_selected = _Selected()
ENTERED: list["Stream"] = []  # those of all threads. While it is empty, a launch need not ask which its thread has


class Stream:
    """A queue of work on a device. Inside `with stream:`, this thread's launches and copies on that device join it.

    The CPU runs each launch before it returns, so its streams have nothing to order.
    """

    def __init__(self, device: Device | None = None) -> None:
        self.device = chosen_device(device)
        self.handle = 0
        if isinstance(self.device, CudaDevice):
            self.handle, self._owner = self.device.create_stream()

    def __repr__(self) -> str:
        return f"<Stream {self.handle:#x} on {self.device.name}>"

    def __enter__(self) -> "Stream":
        ENTERED.append(self)
        _selected.streams = (self, *_selected.streams)
        return self

    def __exit__(self, *exception: object) -> None:
        if _selected.streams:  # a generator may leave the block on another thread than it entered it
            ENTERED.remove(_selected.streams[0])
        _selected.streams = _selected.streams[1:]

    def __cuda_stream__(self) -> tuple[int, int]:
        """The protocol's version and the handle, for CuPy, cuda.core and others."""
        return 0, self.handle

    def synchronize(self) -> None:
        """Waits until everything in the stream has finished."""
        self.device.synchronize(self.handle)


class BorrowedStream(Stream):
    """A stream that somebody else owns, to be selected like one of Tegula's."""

    def __init__(self, device: Device, handle: int) -> None:
        self.device = device
        self.handle = handle


def current_stream(device: Device) -> int | None:
    """The handle of the stream that this thread has selected for the device, if it has."""
    for stream in _selected.streams:
        if stream.device is device:
            return stream.handle
    return None
