"""`tiled_matmul` on LLaMA's layers, beside one product of the joined matrices and beside a loop over the tiles."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from tegula import ops
from tegula.bench import peers
from tegula.bench.contest import Contest, Entrant, Row
from tegula.bench.machine import BenchMachine

TOKENS = 16384
# The layer's width, and the widths of the parts that one product computes together.
LAYERS = {
    "llama1_65b_mha": (8192, (1024, 1024, 1024)),
    "llama1_65b_ffn": (8192, (2752, 2752)),
    "llama2_150b_mha": (12288, (1536, 128, 128)),
    "llama2_150b_ffn": (12288, (4096, 4096)),
}
_CPU_DIVISOR = 8  # of every width; tokens are divided by twice that


def _spans(sizes: Sequence[int]) -> list[slice]:
    return [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def contest(ms: Sequence[int], ns: Sequence[int], ks: Sequence[int], machine: BenchMachine) -> Contest:
    dtype, tolerance = ("bfloat16", 2e-2) if machine.gpu else ("float32", 1e-5)

    def cut(values: Any, heights: Sequence[int], widths: Sequence[int]) -> list[list[Any]]:
        parts = [[values[rows, columns] for columns in _spans(widths)] for rows in _spans(heights)]
        return [[machine.write(machine.empty(part.shape, dtype), part) for part in row] for row in parts]

    whole = [machine.matrix(sum(down), sum(across), dtype) for down, across in ((ms, ks), (ks, ns), (ms, ns))]
    exact_a, exact_b = map(machine.exact, whole[:2])
    exact = exact_a @ exact_b
    a = cut(exact_a, ms, ks)
    b = cut(exact_b, ks, ns)
    c = cut(exact, ms, ns)

    def joined(torch: Any, a: Any, b: Any, c: Any) -> Any:
        return torch.mm(a, b, out=c)

    def by_tiles(torch: Any) -> None:
        for i, j in itertools.product(range(len(ms)), range(len(ns))):
            out = torch.mm(machine.tensor(a[i][0]), machine.tensor(b[0][j]), out=machine.tensor(c[i][j]))
            for k in range(1, len(ks)):
                out.addmm_(machine.tensor(a[i][k]), machine.tensor(b[k][j]))

    def digest(*outputs: Any) -> list[Any]:
        if len(outputs) == 1:
            return list(outputs)
        rows = [outputs[first : first + len(ns)] for first in range(0, len(outputs), len(ns))]
        return [machine.math.vstack([machine.math.hstack(row) for row in rows])]

    entrants: dict[str, Entrant] = {
        "Tegula": lambda: ops.tiled_matmul_out(a, b, c),
        "joined torch.mm": peers.torch_peer(machine, joined, *whole),
        "torch.mm by tiles": peers.torch_peer(machine, by_tiles),
    }
    outputs = [tile for row in c for tile in row]
    operations = 2 * sum(ms) * sum(ns) * sum(ks)
    return Contest(entrants, outputs, [exact], tolerance, digest, operations, returning={"joined torch.mm": ""})


def rows(machine: BenchMachine) -> Iterator[Row]:
    divisor = 1 if machine.gpu else _CPU_DIVISOR
    remark = "" if machine.gpu else " (reduced)"
    tokens = [TOKENS if machine.gpu else TOKENS // (2 * divisor)]
    for index, (layer, (full_width, full_parts)) in enumerate(LAYERS.items()):
        width = [full_width // divisor]
        parts = [part // divisor for part in full_parts]
        passes = {
            "forward": (tokens, parts, width),
            "input gradient": (tokens, width, parts),
            "weight gradient": (width, parts, tokens),
        }
        for name, sizes in passes.items():
            yield Row(f"{layer} {name}{remark}", functools.partial(contest, *sizes), index == 0)
