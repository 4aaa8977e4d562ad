import os
import subprocess
import sys
from pathlib import Path

import pytest

from tegula.driver import Buffer, devices
from tegula.errors import DeviceError

PROGRAM = """
import ctypes
from tegula.driver import devices
print([(device.name, device.target, device.processors) for device in devices()[:-1]])
print(ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "started").value)
"""


def test_the_cpu_comes_last_and_the_first_device_is_the_default():
    assert devices()[-1].target == "cpu"
    assert Buffer(1, "int8").device is devices()[0]


def test_a_name_is_not_a_device():
    with pytest.raises(DeviceError, match=r"'cuda' is not a device.*devices\(\)"):
        Buffer(1, "int8", "cuda")


def test_listing_gpus_does_not_start_the_driver_so_the_process_may_fork(tmp_path):
    source = Path(__file__).with_name("libcuda.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", tmp_path / "libcuda.so.1"], check=True)
    environment = {**os.environ, "LD_LIBRARY_PATH": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment, text=True)
    assert output.splitlines() == ["[('Mock 100', 'sm_90a', 16), ('Mock 101', 'sm_80', 16)]", "0"]


def test_a_driver_that_shows_no_gpu_is_asked_by_one_child(tmp_path):
    source = "int cuInit(int flags) { return 100; } int cuDeviceGetCount(int *count) { return 3; }"
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", tmp_path / "libcuda.so.1"], input=source.encode(), check=True)
    program = """if True:
        import sys
        from tegula.compat.hardware import ACTIVE
        from tegula.driver import devices

        children = []
        sys.addaudithook(lambda event, details: event == "subprocess.Popen" and children.append(details))
        print({(ACTIVE.get_current_target().backend, len(devices())) for _ in range(5)}, len(children))
    """
    environment = {**os.environ, "LD_LIBRARY_PATH": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) == "{('cpu', 1)} 1\n"


@pytest.mark.gpu
def test_a_child_that_is_forked_after_the_listing_launches_on_the_gpu():
    program = """if True:
        import os, numpy as np, tegula
        from tests.runtime.kernels import increment

        assert all(device.name for device in tegula.driver.devices())
        if not (child := os.fork()):
            x = tegula.driver.Buffer.from_numpy(np.zeros(16, np.int32))
            tegula.jit(increment)[(1,)](x, 16, 16)
            print(x.device.target[:3], x.numpy().sum(), flush=True)
            os._exit(0)
        os.waitpid(child, 0)
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True, timeout=120) == "sm_ 16\n"
