"""Loads each piece of machine code once on each device.

Code is never unloaded, since a worker thread or a captured graph may still run it. So a kernel that is defined again
and again, as inside a function, must find what its predecessors loaded.
"""

import hashlib
import weakref
from dataclasses import replace
from typing import TYPE_CHECKING

from tegula import cache, storage
from tegula.backends.artifact import Artifact
from tegula.driver.device import Device, Launch
from tegula.runtime.compile.program import Once, toolchain

if TYPE_CHECKING:
    from tegula.backends.cpu.machine import Machine

_loaded: weakref.WeakKeyDictionary[Device, Once] = weakref.WeakKeyDictionary()


def load_once(artifact: Artifact, device: Device) -> Launch:
    # These name source lines, which move without changing the code. A driver may load any of the other stages.
    stages = {stage: text for stage, text in artifact.asm.items() if stage not in ("ir", "scheduled")}
    digest = hashlib.sha256(storage.pack("artifact", replace(artifact, asm=stages, explanation=""))).digest()
    launch: Launch = _loaded.setdefault(device, Once()).get(digest, lambda: _load(artifact, device))
    return launch


def _load(artifact: Artifact, device: Device) -> Launch:
    if device.target.startswith("cpu"):
        from tegula.driver.cpu.threads import THREADS

        THREADS.functions(_pool_code)  # the driver alone would compile them in every process
    return device.load(artifact)


def _pool_code(text: str, machine: "Machine") -> bytes:
    from tegula.backends.cpu.native import object_code

    path = cache.path_of("artifact", "pool", f"{cache.compiler_digest()} {toolchain('cpu')} {text}")
    if not (artifact := cache.read(path, Artifact)):
        artifact = Artifact("cpu", "tegula_launch", object_code(text, machine), ())
        cache.write(path, artifact)
    return artifact.code
