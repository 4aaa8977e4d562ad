"""Which code a processor gets, and what is said of code that it cannot run."""

import ctypes
import platform

import ml_dtypes
import numpy as np
import pytest

import tegula
import tegula.language as tl
from tegula.backends.cpu import machine
from tegula.backends.cpu.machine import MACHINES, machine_for, runs_here
from tegula.driver.cpu.device import cpu_device
from tegula.errors import DeviceError
from tegula.runtime.devices import host_arrays_on
from tests.backends.cpu.simulation import device_for

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the extensions are x86's")
UNSUPPORTED_DEVICE = 4


@tegula.jit
def square(x, y, SIDE: tl.constexpr):
    offsets = tl.arange(0, SIDE)[:, None] * SIDE + tl.arange(0, SIDE)[None, :]
    tl.store(y + offsets, tl.dot(tl.load(x + offsets), tl.load(x + offsets), out_dtype=y.dtype.element_ty))


def squared(target, dtype):
    result = np.zeros(1, np.int32 if dtype == np.int8 else np.float32)
    return square.for_target(target).compile(np.zeros(1, dtype), result, 32).artifact


@pytest.fixture
def pretend(monkeypatch):
    def have(target, is_granted=True, also=frozenset()):
        monkeypatch.setattr(machine, "_host_flags", lambda: machine_for(target).flags | also)
        monkeypatch.setattr(machine, "_is_granted_amx", lambda: is_granted)
        machine.host_machine.cache_clear()

    yield have
    machine.host_machine.cache_clear()


def test_stored_numbers_keep_their_machines():
    names = ["avx512", "avx2", "sse2", "neon", "avxvnni", "avx512vnni", "avx512bf16", "amx"]
    assert [each.name for each in MACHINES][: len(names)] == names


@pytest.mark.parametrize("name", [each.name for each in MACHINES if each.architecture == "x86_64"])
def test_a_processor_gets_all_that_it_has(pretend, name):
    pretend(f"cpu:{name}")
    assert machine.host_machine().name == name


def test_where_the_system_refuses_amx_vectors_serve_and_code_for_it_is_refused(pretend):
    artifact = squared("cpu:amx", ml_dtypes.bfloat16)
    pretend("cpu:amx", is_granted=False, also={"avx512bf16"})
    assert machine.host_machine().name == "avx512vnni"
    with pytest.raises(DeviceError, match=r"compiled for cpu:amx.*system refuses the use of AMX.*cpu:avx512vnni"):
        cpu_device().load(artifact)


def test_a_missing_feature_is_named(pretend):
    artifact = squared("cpu:avx512vnni", np.int8)
    pretend("cpu:avx512")
    with pytest.raises(DeviceError, match=r"it lacks avx512vnni\."):
        cpu_device().load(artifact)


@pytest.mark.parametrize(
    ("target", "dtype", "needed"),
    [
        ("cpu:amx", np.float32, "avx512"),
        ("cpu:amx", np.int8, "amx"),
        ("cpu:avx512bf16", np.int8, "avx512vnni"),
        ("cpu:avxvnni", ml_dtypes.bfloat16, "avx2"),
    ],
)
def test_code_needs_only_the_extensions_that_it_uses(target, dtype, needed):
    assert MACHINES[squared(target, dtype).resources["machine"]].name == needed


def test_an_exported_library_asks_for_amx_or_names_it(tmp_path):
    @tegula.jit
    def clear(y):
        tl.store(y, 0)

    def function(x, y):
        clear[(1,)](y)  # the first kernel needs less than the second
        square[(1,)](x, y, 32)
        return y

    x = np.ones((32, 32), np.int8)
    y = np.zeros((32, 32), np.int32)
    with host_arrays_on(device_for("cpu:amx")):
        tegula.export(function, [x, y], tmp_path, "squares")
    library = ctypes.CDLL(str(tmp_path / "libsquares.so"))
    library.squares_last_error.restype = ctypes.c_char_p
    y[:] = 0
    status = library.squares(ctypes.c_void_p(x.ctypes.data), ctypes.c_void_p(y.ctypes.data), None)
    if runs_here(machine_for("cpu:amx")):
        assert status == 0
        np.testing.assert_array_equal(y, 32)
    else:
        assert status == UNSUPPORTED_DEVICE
        assert b"needs a processor with amx" in library.squares_last_error()
