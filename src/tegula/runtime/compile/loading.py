"""Loads each piece of machine code once on each device.

Code is never unloaded, since a worker thread or a captured graph may still run it. So a kernel that is defined again
and again, as inside a function, must find what its predecessors loaded.
"""

import hashlib
import weakref
from dataclasses import replace

from tegula import storage
from tegula.backends.artifact import Artifact
from tegula.driver.device import Device, Launch
from tegula.locks import Once

_loaded: weakref.WeakKeyDictionary[Device, Once] = weakref.WeakKeyDictionary()


def load_once(artifact: Artifact, device: Device) -> Launch:
    # These name source lines, which move without changing the code. A driver may load any of the other stages.
    stages = {stage: text for stage, text in artifact.asm.items() if stage not in ("ir", "scheduled")}
    digest = hashlib.sha256(storage.pack("artifact", replace(artifact, asm=stages, explanation=""))).digest()
    launch: Launch = _loaded.setdefault(device, Once()).get(digest, lambda: device.load(artifact))
    return launch
