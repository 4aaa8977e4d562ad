"""A test that takes `backend` runs once on each back end that `--backends` names."""

import gc
import os
from pathlib import Path

import pytest

from tegula.runtime.devices import host_arrays_on
from tests.backends import HOST, NAMES, ON_GPU, Backend, has_gpu

# JAX would otherwise take three quarters of a GPU's memory, in each process that uses it.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def pytest_addoption(parser):
    default = "interpreter, cpu, emulator, and gpu and gpu80 where there is a GPU"
    parser.addoption("--backends", help=f"some of {','.join(NAMES)}. The default is {default}.")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU, and is skipped without one")
    if unknown := set(_chosen(config)) - set(NAMES):
        raise pytest.UsageError(f"--backends takes {', '.join(NAMES)}, not {', '.join(sorted(unknown))}")


def _chosen(config):
    if text := config.getoption("--backends", None):
        return text.split(",")
    return ["interpreter", "cpu", "emulator", *(ON_GPU if has_gpu() else ())]


def pytest_generate_tests(metafunc):
    chosen = _chosen(metafunc.config)
    given = {
        name for mark in metafunc.definition.iter_markers("parametrize") for name in mark.args[:1] if type(name) is str
    }
    on_host = [name for name in chosen if name in HOST]
    quick = chosen if metafunc.config.getoption("--backends", None) else [name for name in chosen if name != "emulator"]
    for fixture, names in ("backend", chosen), ("host_backend", on_host), ("quick_backend", quick):
        if fixture in metafunc.fixturenames and fixture not in given:
            cases = [pytest.param(name, marks=[pytest.mark.gpu] if name in ON_GPU else []) for name in names]
            metafunc.parametrize(fixture, cases, indirect=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    folder = tmp_path_factory.getbasetemp()
    shared = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TEGULA_CACHE_DIR", str(shared / "cache"))
        patch.delenv("TEGULA_INTERPRET", raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def _children_import_what_the_tests_do():
    root = Path(__file__).parents[1]
    given = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", os.pathsep.join([str(root / "src"), str(root), *given]))
        yield


@pytest.fixture
def without_collector():
    """Whatever a reference cycle holds stays alive."""
    gc.disable()
    yield
    gc.enable()


def _on(name):
    backend = Backend(name)
    with host_arrays_on(backend.device):
        yield backend


@pytest.fixture
def backend(request):
    yield from _on(request.param)


@pytest.fixture
def quick_backend(request):
    """All but the emulator, which takes seconds to build a kernel, unless `--backends` names it."""
    yield from _on(request.param)


@pytest.fixture
def host_backend(request):
    """The interpreter and the CPU."""
    yield from _on(request.param)
