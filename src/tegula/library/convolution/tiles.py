"""Chooses the tiles of a convolution's products, with the products' cost model."""

from typing import Any, NamedTuple

from tegula.ir.types import F32
from tegula.library.convolution.geometry import Geometry
from tegula.library.costs import configurations
from tegula.library.costs.problems import Choice, Problem, Storage
from tegula.library.planning.arithmetic import Arithmetic
from tegula.library.planning.operands import round_up
from tegula.library.planning.plans import Plan
from tegula.runtime.arithmetic import cdiv
from tegula.runtime.config import Config

_MOST_SUMS = 192  # registers of a thread, for the taps that share a program
_FEWEST_STEPS = 4  # of a block that shares K
_FEWEST_SAVED = 8  # steps, which pay for adding a cluster's sums
_MOST_STEPS_UNSLICED = 16  # of a block. Slices would save it less than their launch costs
# From both of these, taps that share a program still leave enough programs.
_MANY_TAPS = 9
_MANY_PIXELS = 1024
_SHORT_PHASE = 1024  # of K
_MOST_FOR_PHASES = 128 * 128  # elements of a tile
_FEWEST_FOR_PARTS = 16  # channels, and features
# In multiply-adds. Slices keep the FMAs of a filter gradient busy, so there parts pay later.
WORTH_PARTS = {"window": 1 << 26, "filter": 1 << 27}


class Pass(NamedTuple):
    plan: Plan
    arithmetic: Arithmetic
    config: Any

    @property
    def is_on_hopper(self) -> bool:
        return self.plan.device.target == "sm_90a"

    @property
    def is_on_tensor_cores(self) -> bool:
        return self.plan.on_gpu and (self.arithmetic.element.size < 4 or self.arithmetic.tf32)

    @property
    def shares_taps(self) -> bool:
        """Whether a program of the filter gradient may take several. A caller's tile may leave too few registers."""
        return self.is_on_hopper and self.arithmetic.element.size == 2 and not isinstance(self.config, Config)

    def problem(self, m: int, n: int, k: int, batches: int) -> Problem:
        types = self.arithmetic.element, self.arithmetic.result, self.arithmetic.tf32
        return Problem([m], [n], k, batches, *types, b=Storage(along_k=True), scattered=True, windowed=True)

    def gains_from_parts(self, geometry: Geometry, kernel: str) -> bool:
        """Whether full float32 goes to Hopper's tensor cores."""
        is_full = self.arithmetic.element == F32 and not self.arithmetic.tf32
        is_large = geometry.work >= WORTH_PARTS[kernel] and min(geometry[2:4]) >= _FEWEST_FOR_PARTS
        return is_full and is_large and self.is_on_hopper and not isinstance(self.config, Config)


def _fitted(side: int, size: int, least: int) -> int:
    """The side of a tile, or the half or quarter of it, that covers `size` most cheaply. Each tile costs a little."""
    sides = [side >> shift for shift in range(side.bit_length()) if shift == 0 or side % (least << shift) == 0]
    return min(sides, key=lambda each: cdiv(size, each) * (each + 16))


def _trimmed(side: int, size: int, unit: int) -> int:
    """The shortest side that covers `size` in as many tiles."""
    return min(round_up(cdiv(size, cdiv(size, side)), unit), side)


def _candidates(this: Pass, problem: Problem, slices: int | None, narrowest: int = 16) -> list[Choice]:
    """The products' tiles, narrowed for few channels."""
    [n] = problem.ns
    ranked = configurations.ranked(problem, this.plan.device, slices)
    for keywords, _ in ranked:
        del keywords["GROUP_M"]  # the filter stays in the cache, so tiles simply go across
        if n < 64 and not problem.odd_operands:  # which have narrow tiles of their own
            keywords["BLOCK_N"] = _fitted(keywords["BLOCK_N"], n, 32 if problem.element.size == 1 else narrowest)
    return ranked


def _sharing_k(this: Pass, problem: Problem, keywords: dict[str, Any], steps: int, crowd: int = 1) -> dict[str, Any]:
    """Where the tiles leave multiprocessors idle, the blocks of a cluster share each one's steps."""
    rows, columns = keywords["BLOCK_M"], keywords["BLOCK_N"]
    is_plain = keywords.get("num_ctas", 1) == 1 and rows % 32 == 0 and rows * columns <= 128 * 128
    if not (this.is_on_hopper and is_plain) or isinstance(this.config, Config):
        return keywords
    tiles = cdiv(problem.ms[0], rows) * cdiv(problem.ns[0], columns) * problem.batches
    places = this.plan.processors * crowd * 10 // 11  # clusters do not fill every group of multiprocessors
    for blocks in 8, 4, 2:
        own = cdiv(steps, blocks)
        if tiles * blocks <= places and rows >= 8 * blocks and own >= _FEWEST_STEPS and steps - own >= _FEWEST_SAVED:
            return keywords | {"num_ctas": blocks, "SHARES_K": True, "persistent": False}
    return keywords


def _pick(this: Pass, ranked: list[Choice]) -> Choice:
    return this.plan.pick(list({str(choice): choice for choice in ranked}.values()), this.config)


def _for_odd_operands(this: Pass, problem: Problem, slices: int | None, may_share_k: bool) -> list[Choice]:
    problem = problem._replace(may_share_k=may_share_k and not isinstance(this.config, Config))
    return _candidates(this, problem, slices)


def for_windows(this: Pass, problem: Problem, depth: int, has_phases: bool) -> dict[str, Any]:
    """K starts again with every tap, after `depth`."""
    if problem.odd_operands:
        return _pick(this, _for_odd_operands(this, problem._replace(depth=depth), slices=1, may_share_k=True)).keywords
    [m] = problem.ms
    [n] = problem.ns
    processors = this.plan.processors
    by_fma = this.plan.on_gpu and problem.element == F32 and not problem.tf32
    ranked = _candidates(this, problem, slices=1, narrowest=4 if by_fma else 16)
    if has_phases and this.is_on_hopper and problem.k <= _SHORT_PHASE:  # too short to hide a large tile's stores
        ranked.sort(key=lambda each: each.keywords["BLOCK_M"] * each.keywords["BLOCK_N"] > _MOST_FOR_PHASES)
    for keywords, _ in ranked:
        keywords["BLOCK_K"] = _fitted(keywords["BLOCK_K"], depth, max(32 // problem.element.size, 8))
        if not this.plan.on_gpu and keywords["BLOCK_M"] == 64 and m >= 4096 * processors:
            keywords["BLOCK_M"] = 256  # which packs the filter a quarter as often
        if not (this.is_on_hopper and keywords["persistent"]):
            continue
        if problem.scattered and n > 64:
            keywords["BLOCK_N"] = _trimmed(keywords["BLOCK_N"], n, 16 if problem.b.along_k else 32)
        if n <= 64 and (keywords["BLOCK_M"], keywords["num_warps"], keywords["num_ctas"]) == (128, 8, 1):
            # With few features TMA's pace for each pixel is the limit, so the pixels must be spread evenly.
            rows = min(256, 192, 128, key=lambda each: cdiv(cdiv(m, each) * problem.batches, processors) * (each + 32))
            keywords |= {"BLOCK_M": rows, "num_warps": 12 if rows == 192 else 8}
    keywords = _pick(this, ranked).keywords
    crowd = 4 if problem.element.size >= 4 and not problem.tf32 else 1  # small blocks of FMAs share a multiprocessor
    return _sharing_k(this, problem, keywords, _steps(problem, depth, keywords), crowd)


def _steps(problem: Problem, depth: int, keywords: dict[str, Any]) -> int:
    return problem.k // max(depth, 1) * cdiv(depth, keywords["BLOCK_K"])


def _with_one_tap(ranked: list[Choice]) -> list[Choice]:
    return [Choice(keywords | {"TAPS": 1}, slices) for keywords, slices in ranked]


def for_filter(this: Pass, problem: Problem, taps: int, may_be_whole: bool) -> Choice:
    """`may_be_whole` says that a single slice could be written straight into the result."""
    [m] = problem.ms
    [n] = problem.ns
    if problem.odd_operands:
        return _pick(this, _with_one_tap(_for_odd_operands(this, problem, slices=None, may_share_k=may_be_whole)))
    ranked = _with_one_tap(_candidates(this, problem, None))
    if problem.tf32 and not problem.a.along_k and this.is_on_hopper and not isinstance(this.config, Config):
        return _pick(this, [_for_filter_across_k(this, problem, taps), *ranked])
    if this.shares_taps and n > 128:
        for keywords, _ in ranked:
            keywords["BLOCK_N"] = _trimmed(keywords["BLOCK_N"], n, 32)
    # With few channels a tile reads too much for its arithmetic, so several taps share the loads of dy.
    if this.shares_taps and n < 128:
        rows = 64 if m <= 64 else 128
        columns = _fitted(128, n, 16)
        together = max(count for count in range(1, 9) if taps % count == 0 and count * columns <= 2 * _MOST_SUMS)
        blocks = problem.batches // together * cdiv(m, rows) * cdiv(n, columns)
        slices = max(1, min(this.plan.processors // blocks, problem.k // 256))
        stages = min((192 << 10) // ((rows + together * columns) * 128), 8)
        tile = {"BLOCK_M": rows, "BLOCK_N": columns, "BLOCK_K": 64, "TAPS": together}
        ranked.insert(0, Choice(tile | {"num_warps": rows // 16, "num_stages": stages}, slices))
    if may_be_whole and this.is_on_hopper and not isinstance(this.config, Config):
        whole = _candidates(this, problem, slices=1)[0].keywords | {"TAPS": 1}
        steps = cdiv(problem.k, whole["BLOCK_K"])
        whole = _sharing_k(this, problem, whole, steps)
        if steps <= _MOST_STEPS_UNSLICED * (whole["num_ctas"] if "SHARES_K" in whole else 1):
            ranked.insert(0, Choice(whole))
    return _pick(this, ranked)


def _for_filter_across_k(this: Pass, problem: Problem, taps: int) -> Choice:
    """`wgmma` would wait for tf32 to be turned in every step. Small blocks hide that, and 32 rows avoid it."""
    # The taps of a filter's row share their loads of dy, and slices aim at four blocks on each multiprocessor.
    shares = taps >= _MANY_TAPS and problem.k >= _MANY_PIXELS
    together = next((count for count in (3, 5, 7) if shares and taps % count == 0), 1)
    rows = 32 if together > 1 or problem.ms[0] <= 32 else 64
    blocks = problem.batches // together * cdiv(problem.ms[0], rows) * cdiv(problem.ns[0], 32)
    slices = max(1, min(4 * this.plan.processors // blocks, problem.k // (32 * _FEWEST_STEPS)))
    tile = {"BLOCK_M": rows, "BLOCK_N": 32, "BLOCK_K": 32, "TAPS": together}
    return Choice(tile | {"num_warps": 2 if rows == 32 and together <= 3 else 4, "num_stages": 3}, slices)


def _for_parts(rows: int, columns: int, depth: int) -> dict[str, Any]:
    """A multiprocessor holds 128 rows, so that one group of warps can cut its tile while another multiplies."""
    stage_bytes = (4 * rows + 6 * columns) * depth
    stages = min(rows * 1536 // stage_bytes, 6)
    return {"BLOCK_K": depth, "num_warps": rows // 16, "num_stages": stages, "PRECISION": "parts"}


def for_windows_in_parts(this: Pass, problem: Problem, depth: int) -> dict[str, Any]:
    [m] = problem.ms
    [n] = problem.ns
    columns = _trimmed(128, n, 16)
    across = cdiv(n, columns) * problem.batches
    rows = 128 if cdiv(m, 128) * across >= this.plan.processors else 64
    keywords = {"BLOCK_M": rows, "BLOCK_N": columns} | _for_parts(rows, columns, _fitted(32, depth, 16))
    return _sharing_k(this, problem, keywords, _steps(problem, depth, keywords), crowd=128 // rows)


def for_filter_in_parts(this: Pass, problem: Problem) -> Choice:
    """The product is transposed, so its rows are the channels."""
    [m] = problem.ms
    [n] = problem.ns
    rows = 64 if round_up(n, 64) % 128 and n < 512 else 128
    columns = _trimmed(128, m, 32)
    tiles = cdiv(n, rows) * cdiv(m, columns) * problem.batches
    places = this.plan.processors * 128 // rows
    steps = cdiv(problem.k, 32)
    # One full wave, or where the slices stay long, so many waves that the last matters little.
    slices = max(min(places // tiles, steps // _FEWEST_STEPS), min(4 * places // tiles, steps // 32), 1)
    return Choice({"BLOCK_M": columns, "BLOCK_N": rows, "TAPS": 1} | _for_parts(rows, columns, 32), slices)
