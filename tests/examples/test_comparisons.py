"""The examples that time Tegula beside its peers. They check their own results."""

import json
import runpy

import numpy as np
import pytest
import torch

from tests.compat.processes import ROOT


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr("sys.argv", [name, *arguments])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    monkeypatch.setattr(torch, "set_float32_matmul_precision", lambda precision: None)  # it would outlast the test
    return run


def test_llama_tiles(run):
    _, *rows, verdict = run("llama_tiles.py", "llama2_150b_mha")
    assert [row.split()[1] for row in rows] == ["forward", "input", "weight"]
    assert "matches" in verdict


def test_tf32_product(run, tmp_path):
    _, *rows, verdict = run("tf32_product.py", "--profile", str(tmp_path / "trace.json"))
    figures = {row[:20].strip(): row[20:].split() for row in rows}
    assert figures["Tegula's JIT"][-1] == figures["Tegula precompiled"][-1] == "TFLOP/s"
    assert torch.cuda.is_available() or figures["CUTLASS"][0] == figures["Triton"][0] == "absent:"
    assert "matches" in verdict
    assert any("product" in event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"])


def test_the_tf32_kernel_gets_hoppers_fast_path_from_its_printed_ir():
    example = runpy.run_path(str(ROOT / "examples" / "tf32_product.py"))
    arrays = [np.empty(16, np.float32) for _ in range(3)]
    text = example["product"].for_target("cpu").compile(*arrays, 3072, 4096, **example["TILES"]["sm_90a"]).asm["ir"]
    compiled = example["tegula"].compile(text, target="sm_90a")
    for words in "wgmma with the operands exchanged", "TMA multicast", "by a producer", " 0 bytes spilled":
        assert words in compiled.explain()
