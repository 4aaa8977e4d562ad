"""What the first release stored still opens and runs, also after an editor or a transfer has changed its form."""

import codecs
import shutil
from pathlib import Path

import numpy as np
import pytest

import tegula
from tegula import storage
from tegula.backends import cpu
from tegula.bench import results
from tegula.errors import FormatError, LaunchError
from tegula.frameworks import serialization

SAMPLES = Path(__file__).with_name("samples")
FORMS = {
    "byte-order mark": lambda data: codecs.BOM_UTF8 + data,
    "CRLF": lambda data: data.replace(b"\n", b"\r\n"),
}


@tegula.jit
def double(x):
    return x * 2


@tegula.jit
def triple(x):
    return x * 3


def assert_multiplies(compiled):
    random = np.random.default_rng(0)
    a, b = (random.integers(-3, 4, shape).astype(np.float16) for shape in ((64, 256), (256, 64)))
    compiled[(1,)](a, b, c := np.zeros((64, 64), np.float32), 256)
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b)


def test_tile_ir_runs(quick_backend):
    target = "cpu" if quick_backend.name == "interpreter" else quick_backend.target
    assert_multiplies(tegula.compile((SAMPLES / "version1.tile").read_text(), target))


def test_scheduled_ir_runs(backend):
    if not backend.is_cuda:
        pytest.skip("scheduled IR is for a GPU")
    target = "sm_90a" if backend.target == "sm_90a" else "sm_80"
    assert_multiplies(tegula.compile((SAMPLES / f"version1_{target}.scheduled").read_text(), target))


def test_a_saved_gpu_kernel_runs(backend):
    if backend.target != "sm_90a":
        pytest.skip("it was compiled for sm_90a")
    tegula.load(SAMPLES / "version1_sm_90a.kernel")[(1,)](out := np.full(1, 3, np.int32), double)
    assert out[0] == 6


def test_a_saved_kernel_takes_the_function_that_it_was_compiled_with(monkeypatch):
    if "neon" in cpu.host_identity():
        monkeypatch.setenv("TEGULA_INTERPRET", "1")
    loaded, out = tegula.load(SAMPLES / "version1_function.kernel"), np.full(1, 3, np.int32)
    loaded[(1,)](out, double)
    assert out[0] == 6
    with pytest.raises(LaunchError, match="argument 'function' of apply was compiled as"):
        loaded[(1,)](out, triple)


def test_benchmark_results_open(tmp_path):
    (tmp_path / "old").mkdir()
    shutil.copy(SAMPLES / "version1.json", tmp_path / "old" / "matmul.json")
    (outcome,) = results.load(tmp_path, "old", "matmul").outcomes
    assert (outcome.row, outcome.speedups()) == ("256x256", {"NumPy": 2.0})


def test_a_call_in_an_exported_graph_runs():
    text = '{"version": 1, "op": "matmul", "absent": [2], "options": [false, false, "relu", null, null, null, null]}'
    a, b = np.array([[1, -2]], np.float32), np.array([[3, 1], [1, 1]], np.float32)
    assert tegula.ops.matmul(a, b, activation="relu").tolist() == [[1, 0]]
    assert serialization.decode(text).run([a, b])[0].tolist() == [[1, 0]]


@pytest.mark.parametrize("change", [*FORMS.values(), lambda data: data.replace(b"\n", b"\r")], ids=[*FORMS, "CR"])
def test_ir_text_means_the_same_in_any_form(change):
    data = (SAMPLES / "version1.tile").read_bytes()
    assert tegula.compile(change(data).decode()).asm["ir"] == tegula.compile(data.decode()).asm["ir"]


@pytest.mark.parametrize("form", FORMS)
def test_a_saved_kernel_is_the_same_in_any_form(form, tmp_path):
    sample = SAMPLES / "version1.kernel"
    (tmp_path / "changed").write_bytes(FORMS[form](sample.read_bytes()))
    assert tegula.load(tmp_path / "changed").artifact == tegula.load(sample).artifact


def test_line_endings_that_cannot_be_changed_back_are_named():
    converted = storage.pack("kernel", b"\r\n").replace(b"\r\n", b"\n").replace(b"\n", b"\r\n")
    with pytest.raises(FormatError, match="its line endings were converted"):
        storage.unpack("kernel", converted, bytes)
