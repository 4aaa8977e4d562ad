"""Stock Inductor compiles and runs its kernels with Tegula."""

from importlib.util import find_spec

import pytest
import torch

from tests.compat.processes import python


@pytest.mark.skipif(torch.__version__ < "2.11", reason="needs PyTorch 2.11")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_torch_compile(device, monkeypatch, tmp_path):
    monkeypatch.setenv("INDUCTOR_DEVICE", device)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    switches = "--tb=short", "--noconftest", "-p", "no:cacheprovider", "-p", "no:logging"
    cases = (f"tests/compat/inductor/{name}.py" for name in ("models", "user_kernels", "compiling"))
    report = python("-m", "tegula", "run", "-m", "pytest", *switches, *cases)
    assert " passed" in report and ("skipped" in report) == (device == "cpu")


LATE = """
import torch.utils._triton, pytest, tegula.compat
assert not torch.utils._triton.has_triton_package()
tegula.compat.install()
from torch._inductor.exc import TritonMissing
with pytest.raises(tegula.TegulaError, match="before the alias") as caught:
    TritonMissing(None)
print(caught.value)
"""


@pytest.mark.skipif(find_spec("triton") is not None, reason="needs a Python without Triton")
def test_an_alias_that_comes_too_late_says_so():
    assert "tegula run" in python("-c", LATE)
