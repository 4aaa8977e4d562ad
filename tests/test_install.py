"""A wheel holds the whole product, and works away from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PROGRAM = """\
import sys
import numpy as np
import tegula
import tegula.language as tl

@tegula.jit
def square(x, BLOCK: tl.constexpr):
    values = tl.load(x + tl.arange(0, BLOCK))
    tl.store(x + tl.arange(0, BLOCK), values * values)

x = np.arange(4, dtype=np.float32)
square[(1,)](x, 4)
print(x, tegula.ops.matmul(x, x), "torch" in sys.modules)
print(tegula.__file__)
"""


def run(*words, **settings):
    child = subprocess.run([str(word) for word in words], capture_output=True, text=True, timeout=600, **settings)
    assert child.returncode == 0, child.stdout + child.stderr
    return child.stdout


def can_build_offline():
    return find_spec("pip") and find_spec("setuptools") and int(version("setuptools").partition(".")[0]) >= 77


@pytest.mark.skipif(not can_build_offline(), reason="needs pip, and setuptools 77 or later")
def test_a_wheel_runs_a_kernel_outside_the_checkout(tmp_path):
    copy, site = tmp_path / "copy", tmp_path / "site"
    shutil.copytree(ROOT / "src", copy / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info", ".*"))
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, copy)
    sources = {path.relative_to(copy / "src").as_posix() for path in (copy / "src").rglob("*") if path.is_file()}
    pip, offline = (sys.executable, "-m", "pip", "--disable-pip-version-check"), ("--no-deps", "--no-index")
    run(*pip, "wheel", *offline, "--no-build-isolation", "--wheel-dir", tmp_path, copy)
    [wheel] = tmp_path.glob("tegula-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert sources - set(archive.namelist()) == set()
    shutil.rmtree(copy)

    run(*pip, "install", *offline, "--no-compile", "--target", site, wheel)
    (tmp_path / "program.py").write_text(PROGRAM)
    others = [path for path in os.environ["PYTHONPATH"].split(os.pathsep) if Path(path) not in (ROOT, ROOT / "src")]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(site), *others]),
        "TEGULA_CACHE_DIR": str(tmp_path / "cache"),
    }
    output = run(site / "bin" / "tegula", "run", "program.py", cwd=tmp_path, env=environment)
    assert output.splitlines() == ["[0. 1. 4. 9.] 98.0 False", str(site / "tegula" / "__init__.py")]
