"""What Tegula cannot run on is refused by name. `make lowest` runs this with the oldest packages that are allowed."""

import subprocess
import sys
import tomllib
from importlib.util import find_spec

import numpy as np
import pytest

import tegula
from tegula import ops, requirements
from tegula.driver import Buffer, devices, dlpack
from tests.compat.processes import ROOT


def failure(program):
    child = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=300)
    assert child.returncode == 1
    return child.stderr


@pytest.mark.parametrize(
    ("pretence", "message"),
    [
        ("sys.platform = 'win32'", "Windows"),
        ("sys.abiflags = 't'", "free-threaded Python 3."),
        ("sys.maxsize = 2**31 - 1", "cpython 3."),
    ],
)
def test_a_python_is_refused(pretence, message):
    start = f"import pathlib, sys; {pretence}"
    assert f"VersionError: Tegula does not run on {message}" in failure(f"{start}; import tegula")
    command = failure(f"{start}; sys.argv[0] = 'bin/tegula'; import tegula.cli")
    assert command.startswith(f"error: Tegula does not run on {message}")


@pytest.mark.parametrize(
    ("module", "version", "message"),
    [("jax", "0.8.0", "JAX 0.8.1 or later, not 0.8.0"), ("torch", "2.8.0+cu128", "PyTorch 2.9 or later, not 2.8.0")],
)
def test_an_old_framework_is_refused(module, version, message):
    if not find_spec(module):
        pytest.skip(f"needs {module}")
    program = f"import {module}, tegula; {module}.__version__ = '{version}'; import tegula.frameworks.{module}"
    assert f"VersionError: Tegula needs {message}" in failure(program)


def test_an_old_typer_is_refused():
    program = "import typer; typer.__version__ = '0.15.4'; import tegula.cli; tegula.cli.main(['--help'])"
    assert failure(program) == "error: Tegula needs typer 0.16 or later, not 0.15.4. Upgrade typer.\n"


def test_versions_compare_as_numbers():
    for version in "2.9.0a0+git1234", "2.10.0", "3.0":
        requirements.require("PyTorch", version)
    with pytest.raises(tegula.VersionError):
        requirements.require("JAX", "0.7.10")


def test_the_package_asks_for_the_versions_that_it_checks():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert f"typer>={requirements.OLDEST['typer']}" in project["dependencies"]
    assert f"jax>={requirements.OLDEST['JAX']}" in project["optional-dependencies"]["lowest"]


def test_a_buffer_is_lent_to_a_consumer_that_names_a_version():
    buffer = Buffer.from_numpy(np.arange(3.0), devices()[-1])
    assert dlpack.read_capsule(buffer.__dlpack__(max_version=(1, 0))).address == buffer.address


def test_jax_runs_and_differentiates_an_op():
    jax = pytest.importorskip("jax")
    with jax.default_device(jax.devices("cpu")[0]):
        assert jax.hessian(lambda x: ops.matmul(x, x))(jax.numpy.ones(2)).tolist() == [[2, 0], [0, 2]]
