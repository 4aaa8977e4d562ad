import ctypes
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tegula
from tegula import cli
from tegula.bench import suites
from tegula.bench.contest import Contest, Row, Suite
from tegula.bench.kernels.vector_add import add_kernel
from tests.compat.processes import python

SCRIPT = """\
import sys
import numpy as np
import triton
import triton.language as tl

@triton.jit
def double(x, BLOCK: tl.constexpr):
    tl.store(x + tl.arange(0, BLOCK), 2 * tl.load(x + tl.arange(0, BLOCK)))

x = np.arange(4, dtype=np.float32)
double[(1,)](x, 4)
print(x, sys.argv[1:])
"""


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs a command in this process, and gives its status, its output and its errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            cli.main(list(arguments))
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def script(tmp_path):
    """Runs a command on a script in a new process, because the alias for Triton stays once it is installed."""

    def run(name, text, *arguments):
        (tmp_path / "script.py").write_text(text)
        words = [sys.executable, "-m", "tegula", name, "script.py", *arguments]
        child = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, timeout=300)
        return child.returncode, child.stdout, child.stderr

    return run


def test_info_and_the_version(command):
    status, text, _ = command("info")
    assert status == 0
    assert {"tegula", "numpy", "cpu", "NVRTC", "cache"} <= {line.split()[0] for line in text.splitlines()}
    assert command("--version")[:2] == (0, f"tegula {tegula.__version__}\n")


def test_the_cache_is_listed_and_cleared(command, monkeypatch, tmp_path):
    monkeypatch.setenv("TEGULA_CACHE_DIR", str(tmp_path))
    (tmp_path / "notes.txt").write_text("not the cache's")
    x = np.zeros(4, np.float32)
    tegula.jit(add_kernel.fn).compile(x, x, x.copy(), 4, BLOCK=4)
    assert "1 entries" in command("cache")[1]
    assert command("cache", "list")[1].splitlines()[1].split()[:3] == ["add_kernel", "1", "0"]
    assert "Removed 0 entries" in command("cache", "trim", "100")[1]
    assert "Removed 1 entries" in command("cache", "clear")[1]
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_bench_lists_saves_and_fails_on_a_regression(command, monkeypatch):
    assert [line.split()[0] for line in command("bench")[1].splitlines()] == list(suites.SUITES)
    seconds = [1.0]
    row = Row("only", lambda machine: Contest({"Tegula": lambda: seconds[0], "peer": lambda: 2.0}, clock="own"))
    monkeypatch.setattr(suites, "SUITES", {"tiny": Suite("Tiny", lambda machine: [row])})
    assert command("bench", "all", "--device", "cpu", "--save", "base")[0] == 0
    seconds[0] = 1.25
    compared = "bench", "tiny", "--device", "cpu", "--compare", "base", "--fail-on-regression"
    assert command(*compared)[::2] == (1, "error: the benchmark failed\n  tiny, only: 20.0% slower than base\n")
    assert command(*compared, "--tolerance", "30")[0] == 0


def test_explain_reads_saved_kernels_and_ir(command):
    x = np.zeros(4, np.float32)
    compiled = add_kernel.compile(x, x, x.copy(), 4, BLOCK=4)
    compiled.save("add.kernel")
    Path("add.ir").write_text(compiled.asm["ir"])
    assert command("explain", "add.kernel")[1].startswith(f"== add_kernel for cpu\n{compiled.explain().rstrip()}")
    assert "define" in command("explain", "add.ir", "--show", "llvm")[1]
    assert "has no 'ptx' to show" in command("explain", "add.ir", "--show", "ptx")[2]
    assert "has no kernel 'other', only add_kernel" in command("explain", "add.ir", "--kernel", "other")[2]


def test_explain_runs_a_script_and_keeps_its_prints_apart(script):
    status, text, errors = script("explain", SCRIPT, "--show", "ir", "--size", "3")
    assert status == 0, errors
    assert "double" in text
    assert "[0. 2. 4. 6.] ['--size', '3']" in errors
    assert "[0. 2." not in text


def test_run_passes_on_arguments_and_the_status(script):
    assert script("run", SCRIPT + "sys.exit(3)", "--help", "-x") == (3, "[0. 2. 4. 6.] ['--help', '-x']\n", "")


def test_run_takes_a_module(tmp_path):
    (tmp_path / "program.py").write_text(SCRIPT)
    run = "-m", "tegula", "run", "--no-tune", "--strict", "sm_80", "-m", "program"
    assert python(*run, "-m", "--device", folder=tmp_path) == "[0. 2. 4. 6.] ['-m', '--device']\n"
    with pytest.raises(AssertionError, match=r"error: cannot run 'absent\.module': there is no such module"):
        python("-m", "tegula", "run", "-m", "absent.module")


@pytest.mark.parametrize("program", [["program.py"], ["-m", "program"]])
def test_the_program_stays_the_main_module_until_the_process_ends(tmp_path, program):
    saving = "atexit.register(lambda: print(pickle.loads(pickle.dumps(Model)) is Model, sys.argv))"
    (tmp_path / "program.py").write_text(f"import atexit, pickle, sys\nclass Model: pass\n{saving}")
    assert python("-m", "tegula", "run", *program, folder=tmp_path) == python(*program, folder=tmp_path)


def test_run_names_the_import_that_a_modules_package_misses(tmp_path):
    (tmp_path / "package").mkdir()
    (tmp_path / "package/__init__.py").write_text("import absent_dependency")
    with pytest.raises(AssertionError, match="No module named 'absent_dependency'"):
        python("-m", "tegula", "run", "-m", "package.program", folder=tmp_path)


def test_run_names_an_option_that_it_does_not_know(command):
    status, _, errors = command("run", "--devise", "cpu", "program.py")
    assert status == 2
    assert "No such option" in errors


def test_run_shows_only_the_users_frames(script):
    status, _, errors = script("run", "def fail():\n    1 / 0\n\nfail()\n")
    assert status == 1
    assert errors.count("File ") == errors.count("script.py") == 2
    status, _, errors = script("run", SCRIPT.replace("2 * tl.load", "2 * tl.lode"))
    assert status == 1
    assert errors.startswith("error: ")
    assert errors.endswith("script.py:11\n")
    assert "Traceback" not in errors


def test_export_writes_a_library_that_computes_the_product(command):
    Path("model.py").write_text(
        "from tegula import ops\n\ndef layer(x, w):\n    return ops.matmul(x, w, activation='relu')\n"
    )
    status, text, errors = command("export", "model.py:layer", "float32[3,5]", "float32[5, 7]", "--device", "cpu")
    assert (status, text) == (0, "Wrote layer.h and liblayer.so\n"), errors
    x, w, y = (
        np.full((3, 5), -2, np.float32),
        np.tile(np.arange(-3, 4, dtype=np.float32), (5, 1)),
        np.ones((3, 7), "f4"),
    )
    library = ctypes.CDLL(str(Path("liblayer.so").resolve()))
    assert library.layer(*(ctypes.c_void_p(array.ctypes.data) for array in (x, w, y)), None) == 0
    assert (y == np.maximum(x @ w, 0)).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bench matmuls", "there is no suite 'matmuls'. The suites are matmul, fused"),
        ("bench matmul --device cuda:99", "there is no device 'cuda:99'"),
        ("bench matmul --chart speed.bmp", "a chart's name ends in .png"),
        ("bench matmul --device cpu --compare old", "no results of matmul under the label 'old'"),
        ("explain missing.kernel", "missing.kernel: No such file or directory"),
        ("explain missing.py --target sm90", "'sm90' is not a target"),
        ("run missing.py", "there is no such file"),
        ("export missing.py:f 1", "there is no file missing.py"),
        ("export missing.py 1", "names no function"),
        ("export tegula.ops:gemm 1", "tegula.ops has no function 'gemm'"),
        ("export tegula.ops:matmul float32(3)", "neither a number nor an array"),
        ("export tegula.ops:matmul real[3]", "cannot hold 'real'"),
    ],
)
def test_a_mistake_gives_one_message(command, arguments, message):
    status, _, errors = command(*arguments.split())
    assert status == 1
    assert errors.startswith("error: ")
    assert message in errors
    assert errors.count("\n") == 1
