"""The devices of this machine."""

from tegula.driver.cuda.device import cuda_devices
from tegula.driver.device import Device
from tegula.errors import DeviceError


def devices() -> list[Device]:
    """The GPUs in the driver's order, then the CPU. The first is the default. A process may fork after this."""
    from tegula.driver.cpu.device import cpu_device

    return [*cuda_devices(), cpu_device()]


def chosen_device(device: Device | None) -> Device:
    if device is None:
        return devices()[0]
    if not hasattr(device, "allocate"):
        raise DeviceError(f"{device!r} is not a device. Pass one of tegula.driver.devices().")
    return device
