"""The examples that take a GPU at full size where there is one, and the CPU otherwise. They check their own results."""

import json
import runpy
import shutil
import subprocess
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from tegula.driver import devices
from tests.backends import has_gpu
from tests.compat.processes import ROOT, python

GPU = pytest.param(True, id="gpu", marks=pytest.mark.gpu)
needs_tensorflow = pytest.mark.skipif(not find_spec("tensorflow"), reason="needs TensorFlow")


@pytest.fixture(params=[pytest.param(False, id="cpu"), GPU])
def on_gpu(request):
    if has_gpu() and not request.param:
        pytest.skip("the examples take the GPU")
    return request.param


@pytest.fixture
def needs_torch(on_gpu):
    if on_gpu and not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")


@pytest.fixture
def run(on_gpu, monkeypatch, capsys):
    """Gives the lines that an example prints. At full size it has its own process, which gives its memory back."""

    def run(name, *arguments):
        if on_gpu:
            return python(ROOT / "examples" / name, *arguments).splitlines()
        monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
        monkeypatch.setattr(torch, "set_float32_matmul_precision", lambda precision: None)  # it would outlast the test
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return run


@pytest.mark.usefixtures("needs_torch")
def test_differentiable_dot(run, on_gpu):
    in_pytorch, in_tensorflow = run("differentiable_dot.py")
    assert in_pytorch.startswith(f"PyTorch, {'2048x2048' if on_gpu else '256x256'}: both gradients match")
    assert ("both gradients match" if find_spec("tensorflow") else "not installed") in in_tensorflow


@pytest.mark.usefixtures("needs_torch")
def test_llama_tiles(run, on_gpu):
    heading, *rows, verdict = run("llama_tiles.py", *([] if on_gpu else ["llama2_150b_mha"]))
    assert heading.startswith("TFLOP/s on cuda" if on_gpu else "TFLOP/s on cpu")
    assert [row.split()[1] for row in rows] == ["forward", "input", "weight"] * (4 if on_gpu else 1)
    assert "matches" in verdict


def test_convolution_from_python_and_then_from_cpp(run, on_gpu, tmp_path):
    command = ["g++", "-O1", "-Wall", "-Werror", ROOT / "examples" / "convolution.cpp", "-I.", "-L.", "-lconvolution"]
    for which, *options in [["input"], ["forward"], ["filter"], ["input", "--tune"]] if on_gpu else [["input"]]:
        [line] = run("convolution.py", which, *options, "--export", tmp_path)
        assert line.startswith(f"The {which} pass matches") and line.endswith(f"on {devices()[0].name}.")
        subprocess.run([*command, "-Wl,-rpath,$ORIGIN"], cwd=tmp_path, check=True)
        printed = subprocess.check_output([tmp_path / "a.out", which], text=True, timeout=60)
        assert printed.startswith(f"The {which} pass matches")


@pytest.mark.usefixtures("needs_torch")
def test_tf32_product(run, on_gpu, tmp_path):
    heading, *rows, verdict = run("tf32_product.py", "--profile", tmp_path / "trace.json")
    assert heading.startswith("1152x3072x4096 on sm_" if on_gpu else "288x384x1024 on cpu")
    expected = {"cuBLAS" if on_gpu else "torch.mm", "Tegula's op", "Tegula's JIT", "Tegula precompiled"}
    if on_gpu and find_spec("triton"):
        expected.add("Triton")
    if heading.endswith("sm_90a") and find_spec("cutlass_library") and shutil.which("nvcc"):
        expected.add("CUTLASS")
    assert {row[:20].strip() for row in rows if row.endswith("TFLOP/s")} == expected, "\n".join(rows)
    assert "matches" in verdict
    assert any("product" in event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"])


def test_the_tf32_kernel_gets_hoppers_fast_path_from_its_printed_ir():
    example = runpy.run_path(str(ROOT / "examples" / "tf32_product.py"))
    arrays = [np.empty(16, np.float32) for _ in range(3)]
    text = example["product"].for_target("cpu").compile(*arrays, 3072, 4096, **example["TILES"]["sm_90a"]).asm["ir"]
    compiled = example["tegula"].compile(text, target="sm_90a")
    for words in "wgmma with the operands exchanged", "TMA multicast", "by a producer", " 0 bytes spilled":
        assert words in compiled.explain()


@pytest.mark.usefixtures("needs_torch")
def test_split_k_from_pytorch(run, on_gpu):
    lines = run("split_k.py", "--torch")
    assert [line.partition(",")[0] for line in lines] == ["In order"] * 2 + ["Under locks"] * 2
    assert all(line.endswith(f"K = {65536 if on_gpu else 2048}: matches float64") for line in lines)


@needs_tensorflow
def test_split_k_from_tensorflow(run):
    assert [line.endswith("matches float64") for line in run("split_k.py")] == [True] * 4
