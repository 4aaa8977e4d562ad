"""What a run was made on."""

import typer

from tegula.bench.machine import versions
from tegula.driver import devices


def describe_machine() -> dict[str, str]:
    gpus = [device for device in devices() if device.target.startswith("sm_")]
    found = versions()
    if not gpus or "triton" not in found:
        raise typer.BadParameter("timing needs an NVIDIA GPU, with PyTorch and Triton. --compile-only needs no GPU.")
    return {"device": gpus[0].name, **found}
