# mypy: ignore-errors
"""What Triton offers for NVIDIA GPUs alone. Here it works on every back end."""

from dataclasses import replace

import tegula.language as tl
from tegula.ir.ops import CLOCK
from tegula.ir.options import MOST_WARPS
from tegula.language.context import compilation
from tegula.language.extra.cuda import libdevice
from tegula.language.source import library_function
from tegula.language.target_info import true_target

__all__ = ["gdc_launch_dependents", "gdc_wait", "globaltimer", "libdevice", "num_threads", "num_warps", "smid"]


@library_function
def globaltimer():
    """A clock in nanoseconds, as int64."""
    if true_target().backend == "cpu":
        return tl.inline_asm_elementwise(CLOCK, "=l", (), tl.int64, is_pure=False, pack=1)
    # Each thread reads its own time, and a scalar must be the same in all, or they would part ways at a branch.
    threads = tl.arange(0, 32 * MOST_WARPS)
    return tl.max(tl.inline_asm_elementwise(CLOCK, "=l,r", (threads,), tl.int64, is_pure=False, pack=1))


@library_function
def smid():
    """The number of the multiprocessor that runs the program, or 0 on a CPU."""
    if true_target().backend == "cpu":
        return tl.to_tensor(0)
    return tl.inline_asm_elementwise("mov.u32 $0, %smid;", "=r", (), tl.int32, is_pure=True, pack=1)


def num_warps() -> int:
    """The launch's `num_warps`, as a constant. The compiler then keeps that number."""
    compilation().options = replace(compilation().options, binding_hints=True)
    compilation().reads.asks_for_warps = True
    return compilation().options.num_warps


def num_threads() -> int:
    """32 times the launch's `num_warps`, as a constant."""
    return 32 * num_warps()


@library_function
def gdc_wait():
    """Does nothing: with `launch_pdl`, a kernel waits for the previous one by itself, before its first access."""


@library_function
def gdc_launch_dependents():
    """Does nothing: the compiler decides when the next kernel may start."""
