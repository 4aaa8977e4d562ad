"""The tiles that are worth trying for a product on a CPU.

A tile may hang over an edge at little cost, since a dot leaves out what is masked. So each side is the largest that the
caches suit, or else just covers the matrix. Sides are powers of two, so that many shapes share one compiled kernel.
"""

from tegula.library.costs.problems import Problem
from tegula.runtime.arithmetic import cdiv, next_power_of_2

Sides = tuple[int, int, int]  # M, N and K

_LEAST_SIDE = 16
_THIN = 16  # rows
# From large tiles, which pack B least often, to those that give every thread some work.
_RESULTS = ((512, 256), (256, 256), (128, 256), (128, 128), (64, 128), (64, 64), (16, 64), (16, 16))
_STEP_BYTES = 512  # along K, as they are multiplied. Packed B must share the second cache with the sums
_LONGEST_RUN = 4096  # elements
_THIN_SUMS = 8192  # which pass through the first cache for every few rows of B


def _uses_amx(target: str, problem: Problem) -> bool:
    if not target.startswith("cpu"):
        return False
    from tegula.backends.cpu import runs_dots_on_amx  # here, so that a program on a GPU never loads that back end

    return runs_dots_on_amx(target, problem.element)


def _covering(size: int, most: int, least: int = _LEAST_SIDE) -> int:
    return min(max(next_power_of_2(size), least), most)


def _depth(k: int, most: int) -> int:
    """A last step that is partly empty is copied in full, and each step costs about a quarter of the deepest."""
    depths = (most >> halvings for halvings in range((most // _LEAST_SIDE).bit_length()))
    return min(depths, key=lambda depth: cdiv(k, depth) * (depth + most // 4))


def tiles_for(problem: Problem, target: str) -> list[Sides]:
    m = max(problem.ms, default=0)
    n = max(problem.ns, default=0)
    if m <= _THIN and not problem.windowed:
        return _thin_tiles(_covering(m, _THIN, least=1), n, problem)
    size = problem.element.size if _uses_amx(target, problem) else max(problem.element.size, 4)
    depth = _depth(problem.k, _STEP_BYTES // size)
    tiles = ((_covering(m, rows), _covering(n, columns), depth) for rows, columns in _RESULTS)
    return list(dict.fromkeys(tiles))


def _thin_tiles(rows: int, n: int, problem: Problem) -> list[Sides]:
    """Memory delivers B fastest in long runs. One that ends inside a vector is copied, so those are kept short."""
    if problem.b.along_k:
        longest = _LONGEST_RUN if problem.k % 64 == 0 else 256
        return [(rows, _covering(n, 16 if rows <= 4 else 64), _covering(problem.k, min(longest, _THIN_SUMS // rows)))]
    longest = _LONGEST_RUN if n % 64 == 0 else 512
    return [(rows, _covering(n, min(longest, _THIN_SUMS // rows)), _covering(problem.k, 64))]
