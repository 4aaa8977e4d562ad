"""What makes the benchmark kernels fast, asserted on the code that NVRTC compiles for them. Nothing is launched."""

import ml_dtypes
import numpy as np
import pytest

import tegula
import tegula.language as tl
from tegula.bench.kernels import attention, fused_products, layer_norm, linear_attention, matmul, softmax, vector_add
from tegula.runtime.devices import host_arrays_on
from tests.emulator.device import emulated_device

SIDE = 4096


def array(*shape, dtype=ml_dtypes.bfloat16):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.empty(size + 16, np.uint8)
    return memory[-memory.ctypes.data % 16 :][:size].view(dtype).reshape(shape)


def floats(*shape):
    return array(*shape, dtype=np.float32)


class Compiler:
    """A GPU of 132 multiprocessors that keeps what it is given to run."""

    processors = 132

    def __init__(self, target):
        self.device, self.artifacts = emulated_device(target), []

    def __getattr__(self, name):
        return getattr(self.device, name)

    def load(self, artifact):
        self.artifacts.append(artifact)
        return lambda *numbers, **extents: True


def compiled(launcher, *arguments, target="sm_90a", **keywords):
    """The last kernel that a call launches. It has no spills, and ptxas has no complaint."""
    with host_arrays_on(device := Compiler(target)):
        launcher(*arguments, **keywords)
    artifact = device.artifacts[-1]
    assert artifact.cuda.spilled_bytes == 0
    assert "serialized" not in artifact.explanation
    return artifact


def assert_fed_by_a_producer(artifact, loads):
    assert artifact.explanation.count("by a producer") == loads
    assert "wgmma.mma_async" in artifact.asm["ptx"]
    assert "store: TMA" in artifact.explanation
    assert "changes threads" not in artifact.explanation


@pytest.mark.parametrize("turned", [False, True])
def test_the_library_product_has_all_of_hoppers_devices(turned):
    a, b, c = (array(SIDE, SIDE) for _ in range(3))
    artifact = compiled(tegula.ops.matmul, *((a.T, b.T) if turned else (a, b)), out=c)
    assert_fed_by_a_producer(artifact, 2)
    assert (artifact.cuda.cluster, artifact.cuda.persistent, artifact.cuda.threads) == (2, True, 384)
    for instruction in (
        "m64n256k16",
        "multicast::cluster",
        "setmaxnreg.inc",
        "stmatrix",
        "wgmma.wait_group.sync.aligned 1",
    ):
        assert instruction in artifact.asm["ptx"]


def test_a_bias_and_a_row_reduction_stay_in_the_accumulators_layout():
    arrays = array(SIDE, SIDE), array(SIDE, SIDE), array(SIDE), array(SIDE, SIDE), floats(16, SIDE)
    artifact = compiled(fused_products.linear_with_row_max, *arrays, fused_products.CONFIGS[0])
    assert_fed_by_a_producer(artifact, 1)  # both loads are on one line
    assert "reduction: shuffles\n" in artifact.explanation


def test_two_dots_share_one_copy_of_their_operand_and_stay_in_flight():
    artifact = compiled(
        fused_products.gated_linear, *(array(SIDE, SIDE) for _ in range(4)), fused_products.GATED_CONFIGS[0]
    )
    assert_fed_by_a_producer(artifact, 3)
    assert artifact.asm["scheduled"].count("copy_block") == 3
    assert "wgmma_wait<2>" in artifact.asm["cuda"]


def test_the_pointer_matmul_is_raised_to_tma_although_its_rows_wrap():
    assert_fed_by_a_producer(compiled(matmul.matmul, *(array(SIDE, SIDE) for _ in range(3)), matmul.CONFIGS[0]), 2)


def test_row_major_tf32_exchanges_its_operands_and_rounds_in_tma():
    artifact = compiled(matmul.matmul, *(floats(SIDE, SIDE) for _ in range(3)), matmul.TF32_CONFIGS[0])
    assert_fed_by_a_producer(artifact, 2)
    assert "operands exchanged" in artifact.explanation
    assert [each.element for each in artifact.cuda.tensor_maps] == ["tf32", "tf32", "f32"]


def test_sm_80_gets_cp_async_ldmatrix_and_mma():
    artifact = compiled(matmul.matmul, *(array(SIDE, SIDE) for _ in range(3)), matmul.CONFIGS[2], target="sm_80")
    for instruction in (
        "cp.async.cg",
        "ldmatrix.sync.aligned.m8n8.x4.trans",
        "mma.sync.aligned.m16n8k16",
        "st.global.v4",
    ):
        assert instruction in artifact.asm["ptx"]


def test_attention_passes_its_probabilities_in_registers_and_its_two_loops_share_their_rings():
    arrays = *(array(1, 2, SIDE, 128) for _ in range(4)), floats(1, 2, SIDE)
    artifact = compiled(attention.attention, *arrays, attention.CONFIGS[0], causal=True)
    assert_fed_by_a_producer(artifact, 3)
    for remark in ("wgmma, with A from registers", "take turns", "held in registers"):
        assert remark in artifact.explanation
    assert artifact.asm["scheduled"].count("= ring") == 3  # for Q, K and V


def test_linear_attention_carries_its_state_without_conversions():
    arrays = *(array(1, 2, SIDE, 64) for _ in range(4)), floats(1, 2, 64, 64)
    assert_fed_by_a_producer(compiled(linear_attention.linear_attention, *arrays, linear_attention.CONFIGS[0]), 3)


def test_streaming_kernels_move_16_bytes_and_synchronize_once_for_each_reduction():
    rows = array(64, SIDE), array(64, SIDE)
    norm = rows[0], array(SIDE), array(SIDE), rows[1], floats(64), floats(64)
    for artifact, barriers in (
        (compiled(vector_add.vector_add, *(floats(SIDE) for _ in range(3)), vector_add.CONFIGS[0]), 0),
        (compiled(softmax.softmax, *rows, softmax.CONFIGS[0]), 2),
        (compiled(layer_norm.layer_norm, *norm, layer_norm.CONFIGS[0]), 2),
    ):
        assert artifact.explanation.count("bytes at a time") == artifact.explanation.count(" 16 bytes at a time") > 0
        assert artifact.asm["cuda"].count("__syncthreads") == barriers


def test_a_transposing_copy_writes_whole_sectors():
    @tegula.jit
    def transpose(x, out):
        places = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
        tl.store(out + places, tl.load(x + places.T))

    artifact = compiled(transpose[(1,)], array(64, 64), array(64, 64))
    assert artifact.explanation.count(" 16 bytes at a time") == 2
