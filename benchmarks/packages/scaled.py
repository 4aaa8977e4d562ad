"""The command: python -m benchmarks.packages.scaled --help"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from typer import Option

from benchmarks.packages.loading import FOLDER, make_importable
from benchmarks.packages.workloads.inputs import imported
from benchmarks.packages.workloads.vllm import QUANTIZATION
from tegula.bench.contest import Contest, Row, Run, Suite
from tegula.bench.machine import BenchMachine
from tegula.bench.session import SessionSettings, run_suites
from tegula.bench.suites.experts import scaled_contest
from tegula.driver import devices

PEER = "vLLM under Triton"


def with_vllm(m: int, n: int, k: int, machine: BenchMachine) -> Contest:
    """The suite's contest, with vLLM's kernel in it. That is timed with the scales stored by rows and by columns."""
    contest = scaled_contest(m, n, k, True, machine)
    ours: Any = contest.entrants["Tegula"]
    a, b, scale_a, scale_b = map(machine.tensor, (*ours.args, ours.keywords["scale_a"], ours.keywords["scale_b"]))
    op = imported(f"{QUANTIZATION}.utils.fp8_utils.w8a8_block_fp8_matmul")
    layouts = scale_a, scale_a.contiguous()
    forms: list[Run] = [partial(op, a, b.T, each, scale_b.T, [128, 128], machine.torch.bfloat16) for each in layouts]
    return replace(contest, entrants=contest.entrants | {PEER: forms}, returning=contest.returning | {PEER: ""})


def main(packages: Annotated[Path, Option(help="The folder that benchmarks.packages.fetch filled.")] = FOLDER) -> None:
    """Times `ops.matmul` on fp8 with scales by block, beside vLLM's kernel under Triton, on one GPU."""
    if not (packages / "vllm").is_dir():
        raise typer.BadParameter(f"{packages} lacks vLLM. Run: python -m benchmarks.packages.fetch {packages}")
    machine = BenchMachine(devices()[0], 0)
    if not (machine.tensors and machine.triton):
        raise typer.BadParameter("it needs a GPU, PyTorch with CUDA, and Triton")
    make_importable(packages.resolve())
    row = Row("fp8 4096x4096x7168, scales by block", partial(with_vllm, 4096, 4096, 7168))
    suites = {"scaled": Suite("Scaled products", lambda machine: [row])}
    faults = run_suites(Console(), machine, suites, SessionSettings())
    for fault in faults:
        print(fault)
    raise typer.Exit(1 if faults else 0)


if __name__ == "__main__":
    typer.run(main)
