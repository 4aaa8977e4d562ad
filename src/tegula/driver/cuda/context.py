"""Calls into the CUDA driver: checked, and in a GPU's primary context whichever one the calling thread has current.

The primary context is the one that the CUDA runtime uses, so addresses and streams are shared with every framework.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from tegula.errors import DeviceError, TegulaError

_NEWER_DRIVER = (
    "Install an NVIDIA driver no older than the NVRTC package: release 580 or later for CUDA 13. "
    "For a driver of CUDA 12, install tegula[cuda12]."
)
_AFTER_FORK = (
    "A process that was forked after its parent used a GPU cannot use one. Fork before that, or use the spawn method."
)
_KERNEL_FAULT = (
    "An earlier kernel failed, and this process cannot use the GPU again. Run with TEGULA_INTERPRET=1 to find the line."
)
_ADVICE = {
    "CUDA_ERROR_NOT_INITIALIZED": _AFTER_FORK,
    "CUDA_ERROR_NO_DEVICE": "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or pass host arrays to run on the CPU.",
    "CUDA_ERROR_OUT_OF_MEMORY": "Free other arrays, or use smaller ones.",
    "CUDA_ERROR_INVALID_HANDLE": "The stream may belong to another GPU, or have been destroyed.",
    **dict.fromkeys(["CUDA_ERROR_INVALID_IMAGE", "CUDA_ERROR_UNSUPPORTED_PTX_VERSION"], _NEWER_DRIVER),
    **dict.fromkeys(
        [
            "CUDA_ERROR_ASSERT",
            "CUDA_ERROR_ILLEGAL_ADDRESS",
            "CUDA_ERROR_ILLEGAL_INSTRUCTION",
            "CUDA_ERROR_LAUNCH_FAILED",
            "CUDA_ERROR_MISALIGNED_ADDRESS",
        ],
        _KERNEL_FAULT,
    ),
}
_started: dict[int, Any] = {}  # the driver, by the process that started it: a forked one may not call it


def describe_failure(driver: Any, action: str, status: int) -> str:
    try:
        known = driver.CUresult(status)
    except ValueError:
        return f"{action} failed with CUDA error {status}"
    text = (driver.cuGetErrorString(known)[1] or b"no description").decode(errors="replace")
    return f"{action} failed with {known.name}: {text}. {_ADVICE.get(known.name, '')}".strip()


def start_driver() -> Any:
    """The module `cuda.bindings.driver`, with the driver loaded and started."""
    try:
        from cuda.bindings import driver
    except ImportError:
        raise DeviceError(
            "running on a GPU needs the package cuda-bindings. Install it with: pip install 'tegula[cuda]'"
        ) from None
    try:
        (status,) = driver.cuInit(0)
    except (RuntimeError, OSError):
        raise DeviceError(
            "the NVIDIA driver (libcuda) was not found. Install it, or pass host arrays to run on the CPU."
        ) from None
    if status:
        raise DeviceError(describe_failure(driver, "starting the NVIDIA driver", status))
    _started[os.getpid()] = driver
    return driver


@contextmanager
def sparing_captures() -> Iterator[None]:
    """Lets this thread make calls that belong to no stream, which would else spoil any graph that is being captured.

    Compiling needs it too. It sets off Python's collector, which may free another library's old graph or module.
    """
    driver = _started.get(os.getpid())
    with _relaxed(driver) if driver else nullcontext():
        yield


@contextmanager
def _relaxed(driver: Any) -> Iterator[None]:
    status, previous = driver.cuThreadExchangeStreamCaptureMode(
        driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    )
    try:
        yield
    finally:
        if not status:
            driver.cuThreadExchangeStreamCaptureMode(previous)


class Context:
    def __init__(self, driver: Any, index: int) -> None:
        self.driver = driver
        self._process = os.getpid()
        self._context = self.call("cuDevicePrimaryCtxRetain", self.call("cuDeviceGet", index))
        self.handle = int(self._context)
        # The CUDA runtime gives a thread with no context that of GPU 0, so nobody can tell if we do it first.
        self._may_stay_current = index == 0

    def call(self, function: str, *arguments: Any) -> Any:
        """The first result of a driver function."""
        status, *results = getattr(self.driver, function)(*arguments)
        if status:
            raise DeviceError(describe_failure(self.driver, function, status))
        return results[0] if results else None

    def address_of(self, function: str) -> int:
        """For calls that cannot afford cuda-bindings. They get the function's signature of CUDA 12.0."""
        address = self.call("cuGetProcAddress", function.encode(), 12000, 0)
        if not address:
            raise DeviceError(f"the NVIDIA driver is too old to have {function}. Install release 580 or later.")
        return int(address)

    @contextmanager
    def current(self) -> Iterator[None]:
        if os.getpid() != self._process:
            raise DeviceError(_AFTER_FORK)
        previous = int(self.call("cuCtxGetCurrent"))
        if previous == self.handle:
            yield
        elif not previous and self._may_stay_current:
            self.call("cuCtxSetCurrent", self._context)
            yield
        else:
            self.call("cuCtxPushCurrent", self._context)
            try:
                yield
            finally:
                self.driver.cuCtxPopCurrent()

    def run(self, function: str, *arguments: Any) -> Any:
        """`call`, in this context."""
        with self.current():
            return self.call(function, *arguments)

    @contextmanager
    def beside_capture(self) -> Iterator[None]:
        """For work in this context that belongs to no stream, such as allocating."""
        with self.current(), _relaxed(self.driver):
            yield

    def release(self, function: str, handle: Any) -> None:
        # After a kernel's fault or a fork every call fails, and a finaliser has nobody to tell.
        with suppress(TegulaError), self.beside_capture():
            self.call(function, handle)
