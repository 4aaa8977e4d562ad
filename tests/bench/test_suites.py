"""Every contest at a small size, so that its launch and its float64 reference are known to agree."""

import ast
import functools
import pkgutil
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tegula.bench import kernels as kernel_modules
from tegula.bench import peers
from tegula.bench import race as racing
from tegula.bench.kernels import descriptor_matmul
from tegula.bench.machine import BenchMachine
from tegula.bench.suites import SUITES, blocksparse, fused, kernels, limits, overheads, products, tiled
from tegula.driver import Buffer, devices
from tegula.runtime.devices import host_arrays_on, interpreter


@pytest.fixture
def machine(monkeypatch):
    monkeypatch.setattr(racing, "_pause", lambda: None)
    monkeypatch.setattr(racing, "_SHORTEST_TURN", 1e-9)
    monkeypatch.setattr(racing, "_extra_memory", lambda machine, run: None)
    monkeypatch.setattr(BenchMachine, "triton", None)
    with host_arrays_on(interpreter(None)), (machine := BenchMachine(devices()[-1])).selected():
        yield machine


def states(machine, contest):
    contest.entrants.update({who: forms[:1] for who, forms in contest.entrants.items() if isinstance(forms, list)})
    standings = racing.race(machine, "row", contest, 1).standings
    return {who: each.note if each.state in ("wrong", "failed") else each.state for who, each in standings.items()}


def small(case):
    *start, sizes = case
    return kernels.case_row((*start, {2: (6, 40), 3: (48, 272, 64), 4: (1, 2, 128, 64)}[len(sizes)])).build


@pytest.mark.parametrize("case", kernels.CPU_CASES[:3], ids=lambda case: case[0])
def test_kernels(machine, case):
    assert set(states(machine, small(case)(machine)).values()) == {"timed"}


@pytest.mark.parametrize(
    "build",
    [
        *(pytest.param(small(case), id=case[0]) for case in kernels.GPU_CASES),
        products.ProductCase("bf16", 24, 32, 40, "aᵀ b").contest,
        functools.partial(tiled.contest, [8], [16, 8], [8, 24]),
        functools.partial(blocksparse.product, "sdd", 32, 16, 50),
        functools.partial(blocksparse.softmax, 32, 16, 25),
    ],
)
def test_a_gpus_contests_with_tensors_on_the_host(machine, build):
    machine.gpu = True
    found = states(machine, replace(build(machine), clock="host"))
    assert found.pop("Triton", "absent") == "absent"
    assert set(found.values()) == {"timed"}


@pytest.mark.parametrize(
    "build",
    [
        products.ProductCase("float32", 20, 30, 40, "aᵀ bᵀ").contest,
        products.ProductCase("float32", 20, 30, 40, pointers=True).contest,
        functools.partial(products.scaling, products.ProductCase("float64", 20, 30, 40)),
        functools.partial(tiled.contest, [8], [16, 8], [8, 24]),
        *(functools.partial(blocksparse.product, mode, 32, 16, 50) for mode in ("dsd", "sdd", "dds")),
        functools.partial(blocksparse.softmax, 32, 16, 25),
        overheads.add_launch,
        functools.partial(overheads.add_launch, precompiled=True, numpy=True),
        overheads.descriptor_launch,
        overheads.op_launch,
        overheads.wrapped_launch,
    ],
)
def test_products_and_launches(machine, build):
    assert set(states(machine, build(machine)).values()) == {"timed"}


def test_a_gpu_without_pytorch_uses_buffers(machine, monkeypatch):
    machine.gpu = True
    monkeypatch.setattr(machine, "torch", None)
    contest = replace(products.ProductCase("fp8", 24, 32, 40, "a bᵀ").contest(machine), clock="host")
    assert isinstance(contest.outputs[0], Buffer)
    assert states(machine, contest) == {"Tegula": "timed", "cuBLAS": "absent", "Triton": "absent"}


def test_without_pytorch_it_is_absent(machine, monkeypatch):
    monkeypatch.setattr(machine, "torch", None)
    contest = products.ProductCase("float32", 20, 30, 40).contest(machine)
    assert states(machine, contest) == {"Tegula": "timed", "torch.mm": "absent", "NumPy": "timed"}
    assert states(machine, overheads.op_launch(machine)) == {"Tegula": "timed", "PyTorch": "absent"}


@pytest.mark.parametrize("turned", [False, True])
def test_the_descriptor_kernel_that_triton_is_given(machine, turned):
    a, b, c = (
        machine.normal((80, 80), "float32"),
        machine.normal((80, 80), "float32"),
        machine.empty((80, 80), "float32"),
    )
    descriptor_matmul.matmul(a, b, c, descriptor_matmul.CONFIGS[-1], 3, turned, turned)
    assert abs(c - (a.T @ b.T if turned else a @ b)).max() < 1e-4


def test_compiling_is_timed_in_a_new_process(machine):
    contest = overheads.compilation(("add",), machine)
    assert contest.entrants["Tegula"]() > 0
    assert contest.entrants["Triton, for sm_90"] == peers.NO_TRITON


def test_every_library_gets_the_same_threads():
    machine, before = BenchMachine(devices()[-1]), torch.get_num_threads()
    with machine.selected(3):
        assert machine.device.processors == torch.get_num_threads() == 3
    assert torch.get_num_threads() == before


def test_under_triton_a_kernel_module_imports_nothing_else():
    for found in pkgutil.iter_modules(kernel_modules.__path__):
        source = Path(import_module(f"{kernel_modules.__name__}.{found.name}").__file__).read_text(encoding="utf-8")
        lines = {
            ast.unparse(node) for node in ast.parse(peers.for_triton(source)).body if "Import" in type(node).__name__
        }
        descriptors = "from triton.tools.tensor_descriptor import TensorDescriptor"
        assert lines - {descriptors} == {"import triton", "import triton.language as tl"}


@pytest.mark.parametrize("target", ["cpu", "sm_90a"])
def test_rows_have_names_of_their_own_and_some_are_quick(target):
    machine = BenchMachine(SimpleNamespace(target=target, processors=2))
    for name, suite in SUITES.items():
        rows = list(suite.rows(machine))
        assert len({row.name for row in rows}) == len(rows)
        assert any(row.quick for row in rows) or (name, target) in [("threads", "sm_90a"), ("limits", "cpu")]


def test_the_fused_kernel_agrees_with_the_same_work_in_steps(machine):
    found = states(machine, fused.gated_norm_contest(machine, 5, 100))
    assert found["Tegula"] == found["PyTorch" if machine.gpu else "NumPy"] == "timed"


def test_a_yardstick_is_timed_although_it_does_other_work(machine):
    contest = limits.long_softmax_contest(machine, "float32", 3, 1000)
    assert states(machine, contest) == {"Tegula": "timed", "A copy": "timed"}


def test_attention_beside_cudnn_takes_only_tiles_that_divide_the_length(machine):
    contest = limits.attention_contest(machine, "float32", 1, 1, 256, 16, causal=True)
    assert len(contest.entrants["Tegula"]) == 2
    assert states(machine, contest)["Tegula"] == "timed"
