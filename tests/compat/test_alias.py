"""`import triton` as Tegula."""

import sys
from types import ModuleType

import pytest

import tegula
from tegula.compat import hardware, install, run_script
from tegula.compat.names import contents
from tests.compat.processes import RUN, python


def test_a_client_of_tritons_insides_runs_as_a_script():
    assert python("-c", RUN, "tests/compat/client.py", "--size", "3") == "client.py --size 3 True\n"


def test_a_triton_that_is_already_imported_is_not_replaced(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", real := ModuleType("triton"))
    with pytest.raises(tegula.TegulaError, match="before other imports"):
        install()
    assert sys.modules["triton"] is real


def test_a_missing_script_is_named(tmp_path):
    with pytest.raises(tegula.TegulaError, match=r"absent\.py"):
        run_script(tmp_path / "absent.py", [])


def test_what_cannot_work_says_why(monkeypatch):
    with pytest.raises(tegula.TegulaError, match=r"kernel\.compile"):
        contents()["triton"]["compile"]("module {}")
    monkeypatch.setattr(hardware, "active_gpu", lambda: None)
    with pytest.raises(tegula.DeviceError, match="only for NVIDIA GPUs"):
        hardware.get_dram_gbps()


@pytest.mark.gpu
def test_the_active_driver_describes_the_gpu():
    assert hardware.ACTIVE.get_current_target().arch >= 70
    assert 100 < hardware.get_dram_gbps() < 20_000
