"""Which device a set of arrays runs on."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from tegula.driver.cuda.device import CudaDevice, cuda_device, cuda_devices
from tegula.driver.device import Device
from tegula.errors import LaunchError
from tegula.language import target_info
from tegula.runtime.arrays import ArrayView
from tegula.runtime.interpreted import Interpreter
from tegula.runtime.observers import STATE

# A miss in `os.environ` costs a quarter of a warm launch, and one in the dictionary behind it next to nothing.
ENVIRONMENT = vars(os.environ)["_data"]
INTERPRET = os.environ.encodekey("TEGULA_INTERPRET")
_interpreters: dict[Device | None, Interpreter] = {}


@contextmanager
def host_arrays_on(device: Device) -> Iterator[None]:
    """Runs every thread's launches on host arrays on another device, which must be able to reach the host's memory."""
    previous = STATE.host
    STATE.change(host=device)
    try:
        yield
    finally:
        STATE.change(host=previous)


def interpreter(memory: Device | None) -> Interpreter:
    """The interpreter for arrays in a device's memory, or in the host's."""
    return _interpreters.get(memory) or _interpreters.setdefault(memory, Interpreter(memory))


def home_of(views: Mapping[str, ArrayView]) -> Device | None:
    """The device whose memory holds all the named arrays, or None for the host."""
    homes = [(name, view.device) for name, view in views.items()]
    first, home = homes[0] if homes else ("", None)
    for name, device in homes:
        if device is not home:
            raise LaunchError(
                f"argument {name!r} is on {_place(device)}, but {first!r} is on {_place(home)}. "
                "Move them to one device."
            )
    return home


def _place(device: Device | None) -> str:
    if device is None:
        return "the CPU"
    return f"GPU {device.index} ({device.name})" if hasattr(device, "index") else device.name


def is_set(variable: str, default: str) -> bool:
    """Reads one of Triton's flags as Triton does."""
    return os.environ.get(variable, default).lower() in ("1", "true", "on", "yes", "y")


def interpreting() -> bool:
    return INTERPRET in ENVIRONMENT and os.environ["TEGULA_INTERPRET"].lower() not in ("", "0", "false", "no", "off")


def device_of(views: Mapping[str, ArrayView]) -> Device:
    """The device that runs kernels on the named arrays."""
    home = home_of(views)
    if interpreting():
        return interpreter(home)
    if device := home or STATE.host:
        return device
    from tegula.driver.cpu.device import cpu_device

    return cpu_device()


def active_gpu() -> CudaDevice | None:
    """The current GPU, if the program can use one. It answers questions that come with no arrays."""
    torch = sys.modules.get("torch")
    if (torch is not None and not torch.version.cuda) or not cuda_devices():
        return None
    return cuda_device(int(torch.cuda.current_device()) if torch and torch.cuda.is_initialized() else 0)


def _active_target() -> str:
    return gpu.target if (gpu := active_gpu()) else "cpu"


target_info.active_target = _active_target
