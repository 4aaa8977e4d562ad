"""The machine that a run is made on."""

import os

import typer

from tegula.bench.machine import versions
from tegula.driver import devices

FLUSH_BYTES = 1 << 27  # writing this much evicts the L2 cache


def cpu_seconds() -> float:
    """Of all threads, and of finished children such as ptxas."""
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


def describe_machine() -> dict[str, str]:
    gpus = [device for device in devices() if device.target.startswith("sm_")]
    found = versions()
    if not gpus or "triton" not in found:
        raise typer.BadParameter("timing needs an NVIDIA GPU, with PyTorch and Triton. --compile-only needs no GPU.")
    return {"device": gpus[0].name, **found}
