"""What the cases share. test_inductor.py runs them in a child, on the device that INDUCTOR_DEVICE names."""

import logging
import os

import pytest
import torch
import triton
from torch._dynamo.utils import counters
from torch._inductor import config

DEVICE = os.environ.get("INDUCTOR_DEVICE", "cpu")
on_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")


def on_cpu(case):
    """A run on a GPU must skip nothing, so it does not collect the case."""
    return case if DEVICE == "cpu" else None


@pytest.fixture(autouse=True)
def clean_inductor(monkeypatch):
    """No case may log a traceback."""
    records = []
    handle = logging.Logger.handle
    monkeypatch.setattr(logging.Logger, "handle", lambda log, record: (records.append(record), handle(log, record)))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    torch.compiler.reset()
    counters.clear()
    with config.patch(cpu_backend="triton", compile_threads=1):
        yield
    assert not [record.getMessage() for record in records if record.exc_info]


def randn(*shape, **keywords):
    return torch.randn(shape, device=DEVICE, **keywords)


def small_integers(*shape, dtype=torch.float32):
    """Their sums and products are exact in any order."""
    return torch.randint(-2, 3, shape, device=DEVICE).to(dtype)


def launched(function, *arguments):
    """The function's result, and the names of the kernels that Tegula launched for it."""
    names = []

    def note(launch):
        names.append(launch.get()["name"])

    triton.knobs.runtime.launch_enter_hook.add(note)
    try:
        return function(*arguments), names
    finally:
        triton.knobs.runtime.launch_enter_hook.remove(note)
