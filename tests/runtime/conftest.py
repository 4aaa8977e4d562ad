import os
import subprocess
import sys
import textwrap
from contextlib import nullcontext

import numpy as np
import pytest
import torch

from tegula.runtime.launch import keys
from tegula.runtime.observers import Observer, observing


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TEGULA_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(params=["native", "adapter"])
def route(request, monkeypatch):
    """Warm launches read arrays in native code, or else through their adapters as they read any other library's."""
    if request.param == "adapter":
        for kind in np.ndarray, torch.Tensor, torch.nn.Parameter:
            monkeypatch.setitem(keys._FAMILIES, kind, keys._TO_SPLIT)


class Work(Observer):
    def __init__(self):
        self.kinds = []

    def working(self, kind, name, details):
        self.kinds.append(kind)
        return nullcontext()


@pytest.fixture
def work():
    """Each "translate", "compile" and "tune" since the test began."""
    observer = Work()
    with observing(observer, all_threads=True):
        yield observer.kinds


@pytest.fixture
def run_script(tmp_path):
    """Runs a program in a new process, with a cache that only this test's programs share, and gives its output."""

    def run(text):
        (tmp_path / "script.py").write_text(textwrap.dedent(text))
        settings = {"TEGULA_CACHE_DIR": str(tmp_path / "cache")}
        command = [sys.executable, "script.py"]
        done = subprocess.run(command, cwd=tmp_path, env=os.environ | settings, capture_output=True, timeout=240)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode().strip()

    return run
