"""Keeps a part of L1 from becoming shared memory, in kernels whose copies pass through it.

A `cp.async` of 4 or 8 bytes passes through L1. The driver gives shared memory all that more blocks could use, which
on Hopper may leave L1 28 KiB. Thin products over such copies then take up to 1.6 times as long.
"""

from collections import Counter

from tegula.backends.cuda.schedule.persistence import may_wait_for_others
from tegula.backends.cuda.targets import Target
from tegula.ir.nodes import Kernel

SHARED_BESIDE_COPIES = 164 << 10  # bytes, one of the sizes that the hardware offers
_RESERVED = 1024  # bytes for each block


def shared_percent(kernel: Kernel, target: Target, shared_bytes: int, copied_bytes: Counter[int]) -> int | None:
    """None leaves it to the driver. `copied_bytes` are those of the kernel's `cp.async`, for each size of copy."""
    is_mostly_narrow = copied_bytes[4] + copied_bytes[8] > copied_bytes[16]
    keeps_two_blocks = 2 * (shared_bytes + _RESERVED) <= SHARED_BESIDE_COPIES
    if not (is_mostly_narrow and keeps_two_blocks and target.shared_bytes > SHARED_BESIDE_COPIES):
        return None
    if kernel.options.launch_cooperative_grid or may_wait_for_others(kernel.body):  # which count on their places
        return None
    return 100 * SHARED_BESIDE_COPIES // (target.shared_bytes + _RESERVED)
