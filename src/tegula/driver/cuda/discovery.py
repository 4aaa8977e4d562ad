"""Lists the GPUs, if need be without starting the CUDA driver in this process.

A process that has started the driver cannot use a GPU after a fork. So this file is also a program, which needs only
the standard library and is run in a child. NVML would avoid the child, but it numbers devices differently and knows
nothing of CUDA_VISIBLE_DEVICES.
"""

import ctypes
import json
import os
import sys
from functools import cache
from typing import NamedTuple

LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"

# The driver's numbers for the fields of Properties after the name.
ATTRIBUTES = {
    "COMPUTE_CAPABILITY_MAJOR": 75,
    "COMPUTE_CAPABILITY_MINOR": 76,
    "MULTIPROCESSOR_COUNT": 16,
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 97,
    "L2_CACHE_SIZE": 38,
}


class Properties(NamedTuple):
    name: str
    major: int
    minor: int
    processors: int
    shared_bytes: int
    l2_bytes: int


def _describe(driver: ctypes.CDLL, index: int) -> Properties:
    handle = ctypes.c_int()
    value = ctypes.c_int()
    name = ctypes.create_string_buffer(256)
    driver.cuDeviceGet(ctypes.byref(handle), index)
    driver.cuDeviceGetName(name, len(name), handle)
    values = []
    for attribute in ATTRIBUTES.values():
        driver.cuDeviceGetAttribute(ctypes.byref(value), attribute, handle)
        values.append(value.value)
    return Properties(name.value.decode(errors="replace"), *values)


def gpus(*, start: bool) -> list[Properties]:
    """The GPUs in the driver's order; none where there is no working driver. `start` lets it be started here."""
    try:
        driver = ctypes.CDLL(LIBRARY)
    except OSError:
        return []
    count = ctypes.c_int()
    if start:
        driver.cuInit(0)
    if driver.cuDeviceGetCount(ctypes.byref(count)) == 0:
        return [_describe(driver, index) for index in range(count.value)]
    return [] if start else _ask_a_child(os.environ.get("CUDA_VISIBLE_DEVICES"))


@cache
def _ask_a_child(visible: str | None) -> list[Properties]:
    """`visible` is CUDA_VISIBLE_DEVICES, which a program may still set while the driver has not started."""
    import subprocess

    try:
        answer = subprocess.check_output([sys.executable, "-I", "-S", __file__], stderr=subprocess.DEVNULL)
        return [Properties(*fields) for fields in json.loads(answer)]
    except (OSError, TypeError, ValueError, subprocess.CalledProcessError):  # an embedded Python has no executable
        return gpus(start=True)


if __name__ == "__main__":
    print(json.dumps(gpus(start=True)))
