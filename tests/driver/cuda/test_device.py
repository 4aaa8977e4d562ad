import dataclasses
import inspect
import os
import re
import sys
from pathlib import Path

import pytest
from cuda.bindings import driver as real

import tegula.driver
from tegula.backends.artifact import TensorMap
from tegula.driver import Buffer, Stream
from tegula.driver.cuda import context, discovery, graphs
from tegula.driver.cuda import device as cuda
from tegula.errors import DeviceError, OutOfResources
from tests.driver.recorder import Recorder, artifact
from tests.emulator.driver import FakeDriver

FAKED = {name for name in vars(FakeDriver) if name.startswith("cu")}
no_driver = pytest.mark.skipif(bool(discovery.gpus(start=False)), reason="needs a machine with no GPU")


@pytest.mark.parametrize("capability, target", [((8, 0), "sm_80"), ((9, 0), "sm_90a"), ((12, 0), "sm_120")])
def test_the_target_follows_the_capability(capability, target):
    assert Recorder(capability).target == target


@pytest.mark.parametrize(
    "capability, target, image",
    [((9, 0), "sm_90a", b"cubin"), ((8, 9), "sm_80", b"cubin"), ((9, 0), "sm_80", b"ptx\0")],
)
def test_older_code_loads_from_its_cubin_or_its_ptx(capability, target, image):
    gpu = Recorder(capability)
    assert gpu.load(artifact(target=target))(1, 1, 1, 0)
    assert gpu.driver.latest["cuModuleLoadData"] == (image,)


@pytest.mark.parametrize("capability, target", [((8, 0), "sm_90a"), ((8, 0), "sm_86"), ((10, 0), "sm_90a")])
def test_code_for_another_gpu_is_refused(capability, target):
    gpu = Recorder(capability)
    with pytest.raises(DeviceError, match=f"compiled for {target}.*Compile it for {gpu.target}"):
        gpu.load(artifact(target=target))


def test_cpu_code_and_old_gpus_are_refused():
    with pytest.raises(DeviceError, match="compiled for cpu"):
        Recorder().load(dataclasses.replace(artifact(target="cpu"), cuda=None))
    with pytest.raises(DeviceError, match="needs sm_80 or later"):
        Recorder((7, 5)).load(artifact(target="sm_75"))


def test_a_kernel_too_large_for_the_gpu_is_out_of_resources():
    with pytest.raises(OutOfResources, match="needs 300000 bytes of shared memory, and the Recorder has 232448"):
        Recorder().load(artifact(shared_bytes=300_000))
    with pytest.raises(OutOfResources, match="Lower num_warps"):
        Recorder().load(artifact(threads=2048))


def test_memory_streams_and_events_are_released_when_dropped_even_during_a_capture():
    gpu = Recorder()
    gpu.driver.graphs[1] = []
    owned = [gpu.allocate(0), gpu.create_stream(), gpu.event()]
    assert len(gpu.driver.objects) == 3
    owned.clear()
    assert not gpu.driver.objects
    assert gpu.driver.thread.capture_mode == real.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL


def test_events_give_the_time_between_them():
    gpu = Recorder()
    start, end = gpu.event(), gpu.event()
    start.record(0)
    end.record(0)
    assert start.elapsed_ms(end) == -end.elapsed_ms(start) >= 0


def test_a_full_gpu_says_so():
    with pytest.raises(DeviceError, match=r"CUDA_ERROR_OUT_OF_MEMORY.*Free other arrays"):
        Recorder().allocate(1 << 40)


def test_use_after_a_fork_names_the_way_out(monkeypatch):
    gpu = Recorder()
    monkeypatch.setattr(os, "getpid", lambda: -1)
    with pytest.raises(DeviceError, match="spawn"):
        gpu.allocate(1)


@no_driver
def test_a_missing_driver_names_the_way_out():
    with pytest.raises(DeviceError, match=r"NVIDIA driver.*run on the CPU"):
        cuda.cuda_device(0)


def test_missing_bindings_name_the_way_out(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(DeviceError, match=r"pip install 'tegula\[cuda\]'"):
        context.start_driver()


def test_discovery_asks_for_the_right_attributes():
    for name, number in discovery.ATTRIBUTES.items():
        assert real.CUdevice_attribute(number).name == f"CU_DEVICE_ATTRIBUTE_{name}"


def test_the_stand_in_has_the_signatures_of_exactly_the_functions_in_use():
    files = [path for path in Path(tegula.driver.__file__).parent.rglob("*.py") if path.name != "discovery.py"]
    used = {name for path in files for name in re.findall(r"\bcu[A-Z]\w+", path.read_text())}
    assert used == FAKED | {"cuInit", *map(bytes.decode, Recorder().driver.entry_points)}
    for name in FAKED:
        ours, theirs = (list(inspect.signature(getattr(owner, name)).parameters) for owner in (FakeDriver, real))
        assert ours[1:] == theirs


@no_driver
def test_the_real_bindings_accept_every_argument_that_we_pass():
    gpu = Recorder(index=1)
    gpu.load(artifact("*f16", tensor_maps=(TensorMap("f16", ("argument", 0), (8,), (), (8,), 0),)))(1, 1, 1, 0, 256)
    gpu.load(artifact(cluster=2))
    with Stream(gpu) as stream:
        buffer = Buffer.from_numpy([1], gpu)
        buffer.zero()
        buffer.__dlpack__()
        gpu.is_capturing(stream.handle)
        column = Buffer((2, 2), "int8", gpu).as_strided([2], [2])
        column.write(1)
        with graphs.captured(gpu, stream.handle, lambda: (Buffer(1, "int8", gpu), column.zero())) as replay:
            replay()
        with gpu.scratch(1, stream.handle) as address:
            assert gpu.has_scratch and gpu.allocation_at(address) == (address, address + 1)
    event = gpu.event()
    event.record(0)
    event.has_passed()
    event.elapsed_ms(event)
    del stream, buffer
    with pytest.raises(DeviceError):
        Recorder(driver=gpu.driver).allocate(1 << 40)
    assert set(gpu.driver.latest) == FAKED
    for name, arguments in gpu.driver.latest.items():
        # The bindings convert their arguments first, and only then find that the library is missing.
        with pytest.raises(RuntimeError):
            getattr(real, name)(*arguments)
