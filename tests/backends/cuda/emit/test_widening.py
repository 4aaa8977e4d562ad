"""An integer wraps before it is widened. The emulator does not go through NVRTC, so the PTX is read too."""

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tests.language.tiles import assert_equal

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered")
TABLE = np.arange(1024, dtype=np.float16)
LEAST = -(2**31)


@tegula.jit
def by_bytes(table, out, step):
    places = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out + places, tl.load(table + 128 + (places * step + tl.program_id(0)).to(tl.int8)))


@tegula.jit
def count_down(starts, out, trips):
    start = tl.load(starts)
    for trip in range(trips):
        tl.store(out + trip, (start - trip * 32).to(tl.int64))


def test_an_offset_wraps_in_its_own_type(backend):
    out = np.zeros_like(TABLE)
    by_bytes[(1,)](TABLE, out, 99, binding_hints=True)
    assert_equal(out, TABLE[128 + (np.arange(1024) * 99).astype(np.int8).astype(int)])


def test_what_a_loop_steps_wraps_before_it_is_widened(backend):
    out = np.zeros(9, np.int64)
    count_down[(1,)](np.array([LEAST + 39], np.int32), out, 9)
    assert_equal(out, (LEAST + 39 - 32 * np.arange(9)).astype(np.int32))


def test_nvrtc_widens_each_offset_by_itself():
    ptx = by_bytes.for_target("sm_90a").compile(TABLE, TABLE.copy(), 99, binding_hints=True).asm["ptx"]
    assert ptx.count(".s8") + ptx.count("shr.s") >= ptx.count("ld.global") == 8


def test_nvrtc_cannot_see_what_a_loop_steps():
    compiled = count_down.for_target("sm_90a").compile(np.zeros(1, np.int32), np.zeros(9, np.int64), 9)
    assert compiled.asm["ptx"].count("prmt") >= compiled.asm["ptx"].count("st.global") > 0


def test_what_cannot_wrap_is_left_to_nvrtc():
    @tegula.jit
    def kernel(rows, x, out, n):
        places = tl.program_id(0) * n + tl.arange(0, 1024)
        tl.store(out + places, tl.load(x + tl.load(rows + places)))

    compiled = kernel.for_target("sm_90a").compile(np.zeros(1024, np.int32), TABLE, TABLE.copy(), 1024)
    assert "wrapped" not in compiled.asm["cuda"]
