"""Divides a product evenly among a CPU's threads.

A program's *share* is some rows, columns and depth. It need not fill its tile, so 640 columns make eight shares of 80
in tiles of 128, and the kernel is the same as for any other size.
"""

from collections.abc import Iterator

from tegula.driver.device import Device
from tegula.library.costs import cpu
from tegula.library.costs.configurations import group_rows
from tegula.library.costs.cpu import Sides
from tegula.library.costs.problems import Choice, Problem
from tegula.library.planning.operands import round_up
from tegula.runtime.arithmetic import cdiv

_RANKED = 16
_DEPTH_UNIT = 64
_LEAST_SLICE = 256  # of K


def _part(size: int, count: int, unit: int) -> int:
    return round_up(cdiv(max(size, 1), count), unit)


def _shares(
    problem: Problem, largest: Sides, unit: tuple[int, int], threads: int, slices: int | None
) -> Iterator[Sides]:
    """For each width, the heights and depths that just fill the threads' last wave, or the one after it."""
    [m] = problem.ms
    [n] = problem.ns
    fewest_down = max(cdiv(m, largest[0]), 1)
    fewest_across = max(cdiv(n, largest[1]), 1)
    for columns in {min(_part(n, fewest_across + more, unit[1]), largest[1]) for more in range(2 * threads)}:
        others = max(cdiv(n, columns) * problem.batches, 1)
        waves = cdiv(fewest_down * others, threads)
        for down in {fewest_down, 2 * fewest_down, waves * threads // others, (waves + 1) * threads // others}:
            rows = min(_part(m, down, unit[0]), largest[0])
            filling = min(threads // (down * others), problem.k // _LEAST_SLICE)
            for count in {slices} if slices else {1, max(filling, 1)}:
                yield rows, columns, _part(problem.k, count, _DEPTH_UNIT)


def ranked(problem: Problem, device: Device, slices: int | None) -> list[Choice]:
    """The most promising first. `slices` fixes their number, as far as K allows."""
    threads = device.processors
    multiplier = cpu.multiplier_for(device.target, problem)
    largest = cpu.tiles_for(problem, multiplier)[0]
    tiles = {}
    for rows, columns, depth in sorted(_shares(problem, largest, multiplier.unit, threads, slices)):
        tile = cpu.tile_for(problem, (rows, columns), multiplier)
        tiles[min(rows, tile[0]), min(columns, tile[1]), depth] = tile

    def slices_of(share: Sides) -> int:
        return max(cdiv(problem.k, share[2]), 1)

    def clocks(share: Sides) -> float:
        return cpu.clocks(problem, (*share[:2], tiles[share][2]), slices_of(share), threads, multiplier.overheads)

    def choice(share: Sides) -> Choice:
        rows, columns, step = tiles[share]
        if rows > cpu.STRIP:  # taller tiles differ only in their room for sums, so one serves for all
            rows = largest[0]
        sides = {"BLOCK_M": rows, "BLOCK_N": columns, "BLOCK_K": step}
        return Choice(sides | {"GROUP_M": group_rows(rows), "share": share}, slices_of(share))

    return list(map(choice, sorted(tiles, key=clocks)[:_RANKED]))
