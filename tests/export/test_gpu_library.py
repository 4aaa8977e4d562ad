"""A library for the GPU, run through a mock of the driver's C interface on the emulator."""

import ctypes
import gc
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_size_t, c_void_p
from importlib import resources

import ml_dtypes
import numpy as np
import pytest
from cuda.bindings import driver as real
from numpy.testing import assert_array_equal

import tegula
import tegula.language as tl
from tegula.driver import Buffer
from tegula.runtime import observers
from tests.emulator.device import EmulatedDevice, emulated_device
from tests.export.mock_driver import MockDriver
from tests.runtime.kernels import increment

BF16 = ml_dtypes.bfloat16
SIDE, DEPTH = 128, 192
TILE = tegula.Config({"BLOCK_M": 128, "BLOCK_N": 64, "BLOCK_K": 64, "persistent": True}, num_warps=4, num_ctas=2)


@tegula.jit
def finish(products, table, out, scale, offset: tl.bfloat16, negate, SIDE: tl.constexpr):
    at = tl.program_id(0) * SIDE + tl.arange(0, SIDE)
    value = tl.load(products + at) * scale + offset + tl.load(table + tl.arange(0, SIDE))
    tl.store(out + at, tl.load(out + at) + tl.where(negate, -value, value))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder, device = tmp_path_factory.mktemp("gpu"), EmulatedDevice("sm_90a")
    mock, table = MockDriver(device, folder), Buffer.from_numpy(np.arange(SIDE, dtype=np.float32), device)

    def function(a, b):
        out = Buffer((SIDE, SIDE), np.float32, device)
        out.zero()
        products = tegula.ops.matmul(a, b, out_dtype=np.float32, config=TILE)
        finish[(SIDE,)](products, table, out, 0.5, 3.0, True, SIDE)
        return out

    examples = [Buffer.from_numpy(np.ones(shape, BF16), device) for shape in ((SIDE, DEPTH), (DEPTH, SIDE))]
    with pytest.MonkeyPatch.context() as patch, observers.recording() as record:
        patch.setenv("CFLAGS", f"-Wall -Wno-unused-function -Werror '-DTEGULA_LIBCUDA=\"{mock.path}\"'")
        tegula.export(function, examples, folder, "layer")
    product = record.launches[0].compiled.artifact.cuda
    assert product.tensor_maps and product.persistent and product.cluster == 2
    for launch in record.launches[:2]:
        device.provide(launch.compiled.variant(general=True, aligned=False).artifact)
    library = ctypes.CDLL(str(folder / "liblayer.so"))
    library.layer_last_error.restype = ctypes.c_char_p
    return library, device.driver, folder


@pytest.mark.parametrize("shift", [0, 1])
def test_the_library_is_right_with_tma_and_without(exported, shift):
    library, driver, _ = exported
    a, b = (np.random.default_rng(1).integers(-2, 3, shape) for shape in ((SIDE, DEPTH), (DEPTH, SIDE)))
    arrays = [a.astype(BF16), b.astype(BF16), np.ones((SIDE, SIDE), np.float32)]

    def call(name, *arguments):
        assert library[name](*arguments) == 0, library.layer_last_error()

    def program():
        stream, buffers = c_void_p(), [c_void_p() for _ in arrays]
        call("layer_stream_create", byref(stream))
        for buffer, array in zip(buffers, arrays, strict=True):
            call("layer_buffer_allocate", byref(buffer), c_size_t(array.nbytes + 4))
        starts = [c_void_p(each.value + shift * array.itemsize) for each, array in zip(buffers, arrays, strict=True)]
        for start, array in zip(starts, arrays, strict=True):
            call("layer_buffer_write", start, c_void_p(array.ctypes.data), c_size_t(array.nbytes), stream)
        call("layer", *starts, stream)
        assert driver.latest_stream == stream.value
        call("layer_buffer_read", c_void_p(arrays[2].ctypes.data), starts[2], c_size_t(arrays[2].nbytes), stream)
        for buffer in buffers:
            call("layer_buffer_free", buffer)
        call("layer_stream_destroy", stream)

    call("layer_use_device", 0)
    before, encodings = set(driver.objects), driver.encodings
    with ThreadPoolExecutor(1) as pool:  # a thread with no context
        pool.submit(program).result()
    assert_array_equal(arrays[2], -(a @ b / 2 + 3 + np.arange(SIDE)))
    assert (driver.encodings > encodings) == (shift == 0)
    assert set(driver.objects) <= before


@pytest.mark.parametrize("option", ["launch_cooperative_grid", "launch_pdl"])
def test_a_library_launches_with_the_kernels_attributes(option, tmp_path, monkeypatch):
    device = EmulatedDevice("sm_90a")
    mock = MockDriver(device, tmp_path)
    monkeypatch.setenv("CFLAGS", f"-Wall -Wno-unused-function -Werror '-DTEGULA_LIBCUDA=\"{mock.path}\"'")
    kernel, x = tegula.jit(increment, do_not_specialize=["x"]), Buffer.from_numpy(np.zeros(64, np.int32), device)
    with observers.recording() as record:
        tegula.export(lambda x: kernel[(4,)](x, 64, 16, **{option: True}) and None, [x], tmp_path, "step")
    device.provide(record.launches[0].compiled.variant(general=True, aligned=False).artifact)
    x.zero()
    device.driver.cooperative_launches = device.driver.early_launches = 0
    assert ctypes.CDLL(str(tmp_path / "libstep.so")).step(c_void_p(x.address), None) == 0
    counts = {"launch_cooperative_grid": device.driver.cooperative_launches, "launch_pdl": device.driver.early_launches}
    assert counts[option] == sum(counts.values()) == 1
    assert (x.numpy() == 1).all()


def test_the_drivers_failures_become_statuses(exported):
    library, _, _ = exported
    gc.collect()  # the mock's functions must outlive the fixture that made them
    assert library.layer_use_device(5) == 3
    assert library.layer_buffer_allocate(byref(c_void_p()), c_size_t(1 << 40)) == 2
    assert library.layer_stream_synchronize(c_void_p(12345)) == 6
    assert library.layer_last_error().startswith(b"cuStreamSynchronize failed with CUDA error 400")


def test_the_library_links_to_nothing_but_the_c_library(exported):
    listing = subprocess.check_output(["readelf", "-d", exported[2] / "liblayer.so"], text=True)
    needed = set(re.findall(r"NEEDED.*\[(?:lib)?([a-z]+)", listing))
    assert "c" in needed and needed <= {"c", "dl", "ld", "m", "pthread"}


def test_a_missing_driver_is_a_status(tmp_path, monkeypatch):
    monkeypatch.setenv("CFLAGS", "'-DTEGULA_LIBCUDA=\"libabsent.so\"'")
    products, table, out = (Buffer.from_numpy(np.ones(SIDE, np.float32), emulated_device()) for _ in range(3))
    tegula.export(finish[(1,)], [products, table, out, 0.5, 3.0, True, SIDE], tmp_path, "alone")
    library = ctypes.CDLL(str(tmp_path / "libalone.so"))
    library.alone_last_error.restype = ctypes.c_char_p
    assert library.alone(*(c_void_p(each.address) for each in (products, table, out)), None) == 3
    assert library.alone_last_error() == b"the NVIDIA driver (libabsent.so) was not found"


def test_the_constants_in_c_are_the_drivers():
    source = resources.files("tegula.export").joinpath("cuda.c").read_text()
    enums = (each for name, each in vars(real).items() if name.startswith("CU") and hasattr(each, "__members__"))
    known = {name: int(value) for each in enums for name, value in each.__members__.items()}
    found = re.findall(r"^    (CU\w+) = (\d+),", source, re.M)
    assert len(found) > 10 and all(known[name] == int(value) for name, value in found)
