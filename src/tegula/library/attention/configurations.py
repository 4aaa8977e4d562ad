"""The tiles of attention's kernels, best first. A program owns BLOCK rows and goes over the others STEP at a time."""

from typing import Any, NamedTuple

from tegula.driver.device import Device
from tegula.library.costs.problems import Choice
from tegula.runtime.arithmetic import cdiv, next_power_of_2

MOST_SLICES = 128
_FEWEST_STEPS = 2  # in a slice of the keys
_LONGEST_RAGGED_SLICE = 4096  # keys. A batch would otherwise wait for its longest sequence
_FEWEST_KEYS_FOR_ONE_KERNEL = 2048
_TILE_BYTES = 16 << 10  # of a GPU's tile whose shape was not timed. Several must fit in any GPU's shared memory


class Work(NamedTuple):
    """A call of attention, as far as the choice of tiles depends on it."""

    sequences: int  # batches × heads of k
    group: int  # the heads of q that share one of k
    queries: int
    keys: int  # that a query may see
    key_dim: int  # of q's and k's tiles
    value_dim: int
    element_size: int
    ragged: bool  # whether the sequences have lengths of their own

    @property
    def dim(self) -> int:
        return max(self.key_dim, self.value_dim)


class Tiling(NamedTuple):
    block: int
    step: int
    warps: int = 4
    stages: int = 2
    persistent: bool = False
    speed: float = 1  # for each row, beside the others of its table


# For 16-bit types on Hopper, by the largest dim that they serve.
_SMALL = Tiling(64, 64, speed=0.7)
_FORWARD = {
    64: (Tiling(192, 128, 12, 2, True, 1.13), Tiling(192, 96, 12, 3, True, 1.12), Tiling(128, 128, 8, 3, True), _SMALL),
    128: (Tiling(128, 128, 8, 2, True), Tiling(128, 128, 8, 2, speed=0.9), _SMALL),
    256: (Tiling(128, 64, 8, 2), _SMALL),
}
# For the kernel that owns keys, and the one that owns queries.
_BACKWARD = {
    64: ((Tiling(128, 64, 8, 3, True), Tiling(128, 64, 8, 3, True)), (_SMALL, _SMALL)),
    128: ((Tiling(128, 64, 8, 3, True), Tiling(128, 64, 8, 3, True)), (_SMALL, _SMALL)),
    256: ((Tiling(64, 64, 8), Tiling(128, 32, 8)), (Tiling(64, 32, 8), Tiling(64, 32, 8))),
}
# For the kernel that owns keys, when it adds dq as well. At other dims two kernels are faster.
_ONE_KERNEL = {64: Tiling(128, 128, 8, 3, True), 128: Tiling(128, 64, 8, 3, True)}


def _uses_wgmma(work: Work, device: Device) -> bool:
    return device.target == "sm_90a" and work.element_size == 2


def _for_dim(tiles: dict[int, Any], work: Work) -> Any:
    return next(each for dim, each in tiles.items() if work.dim <= dim)


def _small_side(work: Work) -> int:
    return min(max(_TILE_BYTES // next_power_of_2(work.dim * work.element_size), 8), 64)


def _keywords(tile: Tiling, device: Device) -> dict[str, Any]:
    sides = {"BLOCK": tile.block, "STEP": tile.step}
    if not device.target.startswith("sm_"):
        return sides
    return sides | {"num_warps": tile.warps, "num_stages": tile.stages, "persistent": tile.persistent}


def _programs(tile: Tiling, work: Work) -> int:
    """Few queries share a block with the other heads of their group."""
    if work.queries <= tile.block // 2:
        return work.sequences * cdiv(work.queries * work.group, tile.block)
    return work.sequences * work.group * cdiv(work.queries, tile.block)


def _forward_tiles(work: Work, device: Device) -> list[Tiling]:
    rows = next_power_of_2(work.queries * work.group)
    side = _small_side(work)
    if not device.target.startswith("sm_"):
        return [Tiling(min(rows, 128), 128)]
    if rows <= 16 or not _uses_wgmma(work, device):
        return [Tiling(min(max(rows, 16), side), side, stages=3 if rows <= 16 else 2)]
    if rows <= 64:
        return [Tiling(64, 64, stages=3 if work.dim <= 128 else 2)]

    def time(tile: Tiling) -> float:
        return cdiv(_programs(tile, work), device.processors) * tile.block / tile.speed

    return sorted(_for_dim(_FORWARD, work), key=time)


def _slices(tile: Tiling, work: Work, device: Device) -> int:
    """As many as give every processor work. Two small blocks share one of a GPU's."""
    places = device.processors * (2 if device.target.startswith("sm_") and tile.warps <= 4 else 1)
    wanted = places // _programs(tile, work)
    if work.ragged and work.queries * work.group <= tile.block:
        wanted = max(wanted, cdiv(work.keys, _LONGEST_RAGGED_SLICE))
    return max(min(wanted, work.keys // (tile.step * _FEWEST_STEPS), MOST_SLICES), 1)


def ranked_forward(work: Work, device: Device) -> list[Choice]:
    return [Choice(_keywords(tile, device), _slices(tile, work, device)) for tile in _forward_tiles(work, device)]


def _derivative_tile(work: Work, device: Device) -> Tiling:
    """Derivatives hold twice the tiles of the forward pass."""
    side = _small_side(work)
    return Tiling(side, max(side // 2, 8)) if device.target.startswith("sm_") else Tiling(128, 128)


def ranked_backward(work: Work, device: Device, deterministic: bool) -> list[Choice]:
    """A choice has the tiles of the kernel that owns "keys", and of the one that owns "queries" if there is one."""
    tile = _derivative_tile(work, device)
    pairs = _for_dim(_BACKWARD, work) if _uses_wgmma(work, device) else [(tile, tile)]
    if max(work.queries, work.keys) <= _SMALL.block:
        pairs = pairs[::-1]
    apart = [
        Choice({"keys": _keywords(keys, device), "queries": _keywords(queries, device)}) for keys, queries in pairs
    ]
    joint = _ONE_KERNEL.get(work.key_dim)
    if deterministic or not joint or work.value_dim > work.key_dim or not _uses_wgmma(work, device):
        return apart
    together = Choice({"keys": _keywords(joint, device)})
    return [together, *apart] if _pays_in_one_kernel(work, joint, device) else [*apart, together]


def _pays_in_one_kernel(work: Work, tile: Tiling, device: Device) -> bool:
    """It saves two products for each key, and costs each query two passes over its float32 sums."""
    fills_the_gpu = work.sequences * cdiv(work.keys, tile.block) >= device.processors
    return fills_the_gpu and work.keys >= _FEWEST_KEYS_FOR_ONE_KERNEL


def tangent_tile(work: Work, device: Device) -> dict[str, Any]:
    return _keywords(_derivative_tile(work, device), device)
