"""Verifies the IR, and its rings' protocol, after each pass of the CUDA back end."""

import inspect
from functools import wraps

import pytest

from tegula.backends import cuda
from tegula.ir.verifier import verify
from tests.backends.cuda.protocol import verify_rings


def passes():
    """What the pipeline calls to change a kernel in place, by name. So a new pass is covered at once."""
    found = {}
    for name, function in inspect.getmembers(cuda, inspect.isfunction):
        signature = inspect.signature(function)
        if next(iter(signature.parameters), None) == "kernel" and signature.return_annotation is None:
            found[name] = function
    del found["verify"]
    return found


def verifying(rewrite):
    @wraps(rewrite)
    def verified(kernel, *arguments):
        rewrite(kernel, *arguments)
        try:
            verify(kernel)
            verify_rings(kernel)
        except Exception as error:
            raise AssertionError(f"after {rewrite.__name__}: {error}") from error

    return verified


@pytest.fixture(autouse=True)
def verified_passes(monkeypatch):
    for name, rewrite in passes().items():
        monkeypatch.setattr(cuda, name, verifying(rewrite))
