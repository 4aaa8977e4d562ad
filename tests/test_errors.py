"""The errors that programs for Triton catch and read."""

import numpy as np
import pytest

import tegula
import tegula.language as tl


@tegula.jit
def fill(x, value):
    tl.static_assert(value.dtype.is_int(), "integers only")
    tl.store(x, value)
    tl.device_assert(value != 0, "zero")


@pytest.mark.parametrize(
    "path",
    [
        "kernel.device_caches",
        "kernel.raw_src",
        "tuner.check_disk_cache",
        "compiled.run",
        "metadata.hash",
        "dtype.to_ir",
    ],
)
def test_a_member_of_tritons_that_is_missing_is_named(path):
    compiled = fill.compile(np.zeros(1, np.int32), 2)
    tuner = tegula.autotune([], [])(fill)
    owners = {"kernel": fill, "tuner": tuner, "compiled": compiled, "metadata": compiled.metadata, "dtype": tl.int8}
    owner, member = path.split(".")
    assert not hasattr(owners[owner], member)
    with pytest.raises(tegula.TegulaError, match=rf"Tegula has no \w+\.{member}\."):
        getattr(owners[owner], member)


def test_a_client_may_still_set_such_a_member():
    kernel = tegula.jit(fill.fn)
    kernel.device_caches = {}
    assert kernel.device_caches == {}


def test_errors_are_what_handlers_for_triton_expect():
    x = np.zeros(1, np.int32)
    with pytest.raises(tegula.CompilationError) as caught:
        fill[(1,)](x, 0.5)
    assert "integers only" in caught.value.error_message
    with pytest.raises(OverflowError, match="64 bits"):
        fill[(1,)](x, 2**64)
    with pytest.raises(RuntimeError, match="device-side assertion failed: zero"):
        fill[(1,)](x, 0, debug=True)


def test_a_pointer_type_knows_that_it_is_const():
    assert tl.pointer_type(tl.int8, const=True).is_const()
    assert not tl.pointer_type(tl.int8).is_const()
