"""The passes that every back end starts from, in order."""

from collections.abc import Callable, Sequence

from tegula.ir.nodes import Kernel
from tegula.ir.verifier import verify
from tegula.passes.closed_forms import close_forms
from tegula.passes.collector import collector_paused
from tegula.passes.common_subexpressions import eliminate_common_subexpressions
from tegula.passes.dead_code import remove_dead_code
from tegula.passes.loop_invariants import hoist_invariants
from tegula.passes.masks import decide_masks
from tegula.passes.narrowing import narrow_carried_tiles
from tegula.passes.simplify import fuse_accumulation, simplify
from tegula.passes.widening import widen_offsets
from tegula.passes.windows import expand_windows


def tidy(kernel: Kernel) -> None:
    simplify(kernel)
    hoist_invariants(kernel)
    eliminate_common_subexpressions(kernel)
    remove_dead_code(kernel)


PASSES: list[Callable[[Kernel], None]] = [
    widen_offsets,
    tidy,
    fuse_accumulation,
    close_forms,
    simplify,
    decide_masks,
    narrow_carried_tiles,
    tidy,
]


@collector_paused()
def optimize(kernel: Kernel) -> Kernel:
    """An optimised copy of the kernel."""
    return _after(PASSES, kernel)


def prepare(kernel: Kernel) -> Kernel:
    """A copy with only the passes that are part of the language's meaning, which is what the interpreter runs."""
    return _after([widen_offsets, expand_windows], kernel)


def _after(passes: Sequence[Callable[[Kernel], None]], kernel: Kernel) -> Kernel:
    kernel = kernel.copy()
    for rewrite in passes:
        rewrite(kernel)
    verify(kernel)
    return kernel
