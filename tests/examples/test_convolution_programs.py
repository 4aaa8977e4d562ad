"""The convolution with no framework, from Python and then from C++."""

import runpy
import subprocess

from tests.compat.processes import ROOT


def test_the_python_program_exports_what_the_cpp_program_calls(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["convolution.py", "--export", str(tmp_path)])
    runpy.run_path(str(ROOT / "examples" / "convolution.py"), run_name="__main__")
    assert "The input pass matches" in capsys.readouterr().out
    command = ["g++", "-O1", "-Wall", "-Werror", ROOT / "examples" / "convolution.cpp", "-I.", "-L.", "-lconvolution"]
    subprocess.run([*command, "-Wl,-rpath,$ORIGIN"], cwd=tmp_path, check=True)
    assert "The input pass matches" in subprocess.check_output([tmp_path / "a.out"], text=True, timeout=60)
