"""CUDA graphs: capturing one, and keeping memory alive for as long as a graph that was captured with it.

A graph can own a "user object", whose destructor the driver calls once the graph, its executables and their launches
are all gone. That happens on a thread of the driver's, which may neither call CUDA nor, at exit, run Python. So the
destructor is the C library's `sem_post`, and a later allocation sees the semaphore and lets the memory go.
"""

import ctypes
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

from tegula.driver.cuda.device import CudaDevice
from tegula.locks import ProcessLock

_SEMAPHORE_BYTES = 64  # sem_t takes 32
_CHECKED_AT_ONCE = 8  # a server may hold hundreds of graphs


@cache
def _libc() -> ctypes.CDLL:
    library = ctypes.CDLL(None)
    library.malloc.restype = ctypes.c_void_p
    return library


@contextmanager
def captured(device: CudaDevice, stream: int, work: Callable[[], Any]) -> Iterator[Callable[[], Any]]:
    """A function that replays in the stream what `work` puts there. The graph is destroyed after the block."""
    context = device.context
    with ExitStack() as stack:
        context.run("cuStreamBeginCapture", stream, context.driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            work()
        finally:
            graph = context.run("cuStreamEndCapture", stream)
            stack.callback(context.run, "cuGraphDestroy", graph)
        executable = context.run("cuGraphInstantiate", graph, 0)
        stack.callback(context.run, "cuGraphExecDestroy", executable)
        yield lambda: context.run("cuGraphLaunch", executable, stream)


class _Kept:
    """What one graph needs."""

    def __init__(self) -> None:
        self.owners: dict[int, Any] = {}  # by identity
        # Python would free a ctypes buffer at exit, when the driver may still post to it.
        self.semaphore = ctypes.c_void_p(_libc().malloc(ctypes.c_size_t(_SEMAPHORE_BYTES)))
        _libc().sem_init(self.semaphore, 0, 0)

    def attach(self, device: CudaDevice, graph: Any) -> None:
        context = device.context
        destructor = ctypes.cast(_libc().sem_post, ctypes.c_void_p).value
        unawaited = int(context.driver.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
        moved = int(context.driver.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)
        with context.beside_capture():
            user_object = context.call("cuUserObjectCreate", self.semaphore.value, destructor, 1, unawaited)
            context.call("cuGraphRetainUserObject", graph, user_object, 1, moved)


_kept: OrderedDict[tuple[CudaDevice, int], _Kept] = OrderedDict()  # by the number of the capture
_releasing = ProcessLock()  # or one thread could read a semaphore that another has freed


def keep_for_graph(device: CudaDevice, stream: int, owner: Any) -> None:
    """If the stream is being captured, keeps `owner` alive until the graph is destroyed."""
    capture = device.capture(stream)
    if capture is None:
        release_finished()
        return
    number, graph = capture
    if (device, number) not in _kept:
        fresh = _Kept()
        if _kept.setdefault((device, number), fresh) is fresh:
            fresh.attach(device, graph)
    _kept[device, number].owners[id(owner)] = owner


def release_finished() -> None:
    """Drops what destroyed graphs kept. Graphs take turns at being checked."""
    if not _kept:
        return
    with _releasing.held():
        for key in list(_kept)[:_CHECKED_AT_ONCE]:
            _kept.move_to_end(key)
            if _libc().sem_trywait(_kept[key].semaphore) == 0:
                _libc().free(_kept.pop(key).semaphore)
