"""Lets a kernel be launched while the previous one in its stream is still ending.

The kernel then waits for that one itself, before its first access, so only the launch and the set-up overlap. But the
read-only path is for memory that nothing writes during the kernel's whole life, and so it cannot be used as well.
Without `launch_pdl`, a kernel that would gain from that path keeps it.
"""

import re

from tegula.backends.cuda.memory.read_only import first_load_held_back
from tegula.backends.cuda.notes import Notes
from tegula.backends.cuda.targets import Target
from tegula.ir.nodes import Kernel, Op

_PTX_LOAD = re.compile(r"\b(ld|ldu|tex)\.")


def launch_early(kernel: Kernel, target: Target, notes: Notes) -> None:
    options = kernel.options
    # A cooperative grid needs the room that the previous kernel still holds.
    if not target.has_early_launch or options.launch_cooperative_grid:
        return
    if not options.launch_pdl and options.binding_hints:
        return
    if not options.launch_pdl and (load := first_load_held_back(kernel)):
        notes.add(load, "launch: not early, because this load gains more from the read-only path")
        return
    if not options.launch_pdl and (asm := next(filter(_loads_in_ptx, kernel.body.walk()), None)):
        notes.add(asm, "launch: not early, because nothing holds a load in this PTX behind the wait")
        return
    # Setting up barriers touches no global memory, so it overlaps the previous kernel.
    first = next((at for at, op in enumerate(kernel.body.ops) if op.name != "ring"), 0)
    kernel.body.ops.insert(first, Op("await_previous", [], []))


def _loads_in_ptx(op: Op) -> bool:
    """NVRTC may move pure PTX anywhere, and ptxas a load that takes the read-only path."""
    return op.name == "inline_asm" and bool(_PTX_LOAD.search(op["text"]))
