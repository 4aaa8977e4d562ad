"""Chooses a program's warps. `num_warps` was mostly tuned for another compiler, so it stands only where it is close.

The choice depends on the kernel's tiles alone, and not on the grid or on any timing. So the order of a sum, and with it
every bit of a result, is the same in each run and for each batch size.

    a row of 128, on 4 warps       1 warp, and 4 programs in each block, which run one after another
    a row of 2048 that is summed   2 warps of 8, since each warp repeats the sum's last steps
    a product of 64x64, on 1 warp  4 warps, for wgmma
"""

import math
from dataclasses import dataclass, replace

from tegula.backends.cuda.layout.layouts import WARP
from tegula.backends.cuda.notes import Notes
from tegula.backends.cuda.schedule.dependences import behind
from tegula.backends.cuda.targets import Target
from tegula.ir.nodes import Kernel, Op
from tegula.passes.analysis.aliasing import is_access
from tegula.passes.analysis.recompute import REARRANGING, factored

TEAMS = 4  # programs of one warp that share a block
# A GPU starts a block every 0.6 ns at best, and its memory moves about this many bytes in that time.
_TINY_BYTES = 2560
# Elements of the largest tile in each thread.
_FEWEST = 8  # which make one access of 16 bytes
_FEWEST_BESIDE_PRODUCT = 16
_FOR_ROWS = 32  # where a reduction has to cross the warps
_FOR_SCANS = 16  # which hold the row several times over
_MOST = 64
_MOST_WARPS = 16
# Registers of a dot's sum in each thread.
_HELD_SUMS = 128
_SPILLED_SUMS = 224
_MOST_WARPS_FOR_SUMS = 8  # which have all of a multiprocessor's registers between them


@dataclass(frozen=True)
class _Work:
    largest: Op  # makes or moves the largest tile
    elements: int
    moved_bytes: int  # by each access once
    dots: list[Op]
    chained: list[Op]  # in a loop, where they make another one's first factor
    loops: bool
    reductions: list[Op]

    @staticmethod
    def of(kernel: Kernel) -> "_Work":
        ops = list(kernel.body.walk())
        unstored = factored(kernel)
        accesses = {op: (op.results or op.operands)[-1] for op in ops if is_access(op)}
        made = {op: op.results[0] for op in ops if op.results and op.name not in REARRANGING}
        tiles = {op: value for op, value in made.items() if value not in unstored} | accesses
        tiles |= {op: op.operands[0] for op in ops if op.name == "reduce"}
        largest = max(tiles, key=lambda op: math.prod(tiles[op].shape))
        return _Work(
            largest,
            math.prod(tiles[largest].shape),
            sum(math.prod(tile.shape) * tile.element.size for tile in accesses.values()),
            [op for op in ops if op.name == "dot"],
            [dot for loop in ops if loop.name == "for" for dot in _chained(loop.regions[0].ops)],
            any(op.name in ("for", "while") for op in ops),
            [op for op in ops if op.name in ("reduce", "scan")],
        )

    def warps_for(self, each: int) -> int:
        """The most, as a power of two, that leave each thread so many elements."""
        return 1 << max(self.elements // (WARP * each), 1).bit_length() - 1


def _chained(ops: list[Op]) -> list[Op]:
    return [op for op in behind([op.operands[0] for op in ops if op.name == "dot"], ops) if op.name == "dot"]


def needs_its_warps(kernel: Kernel) -> bool:
    """Inline PTX may read a thread's number, and these options are meant for a given number of warps."""
    options = kernel.options
    if options.maxnreg or options.num_ctas > 1 or options.launch_cooperative_grid:
        return True
    return any(op.name == "inline_asm" for op in kernel.body.walk())


def choose_warps(kernel: Kernel, target: Target, notes: Notes) -> None:
    if kernel.options.binding_hints or needs_its_warps(kernel) or not any(map(is_access, kernel.body.walk())):
        return
    work = _Work.of(kernel)
    hint = kernel.options.num_warps
    if not (work.dots or work.loops) and work.moved_bytes <= _TINY_BYTES and work.elements <= WARP * _FOR_ROWS:
        notes.add(work.largest, f"warps: 1, and {TEAMS} programs at a time in a block, because each moves so little")
        kernel.options = replace(kernel.options, num_warps=1, persistent=True)
        return
    warps, reason = _with_products(work, hint, target) if work.dots else _without_products(work, hint)
    if warps != hint:
        notes.add(work.largest, f"warps: {warps} in place of {hint}, because {reason}")
        kernel.options = replace(kernel.options, num_warps=warps)


def _with_products(work: _Work, hint: int, target: Target) -> tuple[int, str]:
    largest_sum = max(math.prod(dot.result.shape) * max(dot.result.element.size // 4, 1) for dot in work.dots)
    if hint < _MOST_WARPS_FOR_SUMS and largest_sum >= hint * WARP * _SPILLED_SUMS:
        warps = 1 << (math.ceil(largest_sum / (WARP * _HELD_SUMS)) - 1).bit_length()
        return min(max(warps, 4), _MOST_WARPS_FOR_SUMS), "the sum would not fit in the registers of fewer"
    # With a sum of 128 registers on its way to another dot, the two could not overlap.
    scores = [dot.result.shape for dot in work.dots if len(dot.result.shape) == 2 and dot in work.chained]
    is_tall = all(dot.result.shape[0] % 128 == 0 for dot in work.dots)
    if target.has_wgmma and hint == 4 and is_tall and any(columns >= 128 for _, columns in scores):
        return 8, "two groups of 4 can take turns"
    fits_wgmma = any(len(dot.result.shape) == 2 and dot.result.shape[0] % 64 == 0 for dot in work.dots)
    if fits_wgmma and target.has_wgmma:
        return max(hint, 4), "wgmma takes a group of 4"
    return min(hint, max(work.warps_for(_FEWEST_BESIDE_PRODUCT), 2)), "the tiles are too small for more"


def _without_products(work: _Work, hint: int) -> tuple[int, str]:
    if work.warps_for(_FEWEST) < hint and not work.reductions:
        return work.warps_for(_FEWEST), "more would each move under 16 bytes at a time"
    if not work.reductions:
        return max(hint, min(work.warps_for(_MOST // 2), _MOST_WARPS)), "fewer would each hold too many registers"
    is_row = all(max(op.operands[0].shape) == math.prod(op.operands[0].shape) for op in work.reductions)
    if is_row and not work.loops:
        each = _FOR_SCANS if any(op.name == "scan" for op in work.reductions) else _FOR_ROWS
        return min(hint, max(work.warps_for(each), 2)), "every warp repeats the last steps of a reduction"
    return min(hint, work.warps_for(_FEWEST)), "more would each move under 16 bytes at a time"


def pack_programs(kernel: Kernel) -> None:
    """Gives a persistent block of one warp several, each with programs of its own."""
    ops = list(kernel.body.walk())
    packs = kernel.options.num_warps == 1 and not any(op.name in ("mma", "ring", "cluster_rank") for op in ops)
    for op in ops:
        if op.name == "each_program":
            op.attributes["teams"] = TEAMS if packs else 1
