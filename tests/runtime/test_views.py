"""A view is a pointer into its whole storage. Only the ops are known to keep within one."""

import mmap

import numpy as np
import pytest
import torch

import tegula
import tegula.language as tl
from tegula.driver import Buffer, devices
from tegula.runtime import observers


def move(source, target, COUNT: tl.constexpr):
    tl.store(target + tl.arange(0, COUNT), tl.load(source + tl.arange(0, COUNT)))


class Lent:
    """An array of a library that names a view's base, as CuPy does."""

    def __init__(self, array, base=None):
        self.array, self.base = array, base

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return 1, 0


def slices(whole):
    return whole, lambda at: whole[at : at + 1]


def strided(whole):
    return whole, lambda at: np.lib.stride_tricks.as_strided(whole[at:], (1,), (4,))


def in_bytes(memory):
    return np.frombuffer(memory, np.int32), lambda at: np.frombuffer(memory, np.int32, 1, 4 * at)


def in_tensor(tensor):
    return tensor, lambda at: tensor[at : at + 1].numpy()


def in_buffer(buffer):
    return buffer, lambda at: buffer.as_strided((1,), (1,), at)


def lent(whole):
    return whole, lambda at: Lent(whole[at : at + 1], Lent(whole))


ON_HOST = {
    "numpy": lambda size: slices(np.zeros(size, np.int32)),
    "as_strided": lambda size: strided(np.zeros(size, np.int32)),
    "mmap": lambda size: in_bytes(mmap.mmap(-1, 4 * size)),
    "torch": lambda size: slices(torch.from_numpy(np.zeros(size, np.int32))),
    "torch as numpy": lambda size: in_tensor(torch.zeros(size, dtype=torch.int32)),
    "buffer": lambda size: in_buffer(Buffer(size, np.int32, devices()[-1])),
    "dlpack": lambda size: lent(np.zeros(size, np.int32)),
}


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("kind", ON_HOST)
def test_views_of_one_storage_may_overlap_and_views_of_two_do_not(kind):
    kernel, (whole, view), (_, other) = tegula.jit(move), ON_HOST[kind](300), ON_HOST[kind](300)
    values = np.from_dlpack(whole)
    compiled = kernel.compile(view(0), other(1), 256)
    for launch in [kernel[(1,)], compiled[(1,)]] * 4:
        values[:] = np.arange(300)
        assert launch(view(0), other(1), 256).groups == (0, 1)
        assert launch(view(0), view(1), 256).groups == (0, 0)
        assert values[1:257].tolist() == list(range(256))


def test_a_kernel_from_text_takes_separate_parts_of_one_storage():
    whole = np.arange(512, dtype=np.int32)
    kernel = tegula.compile(tegula.jit(move).compile(whole, whole.copy(), 256).asm["ir"])
    kernel[(1,)](whole[:256], whole[256:])
    assert whole.tolist() == 2 * list(range(256))


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_views_of_one_storage_may_overlap_on_a_gpu(library):
    module, kernel = pytest.importorskip(library), tegula.jit(move)
    place = {"device": "cuda"} if library == "torch" else {}
    for _ in range(4):
        whole, other = (module.arange(5000, dtype=module.int32, **place) for _ in range(2))
        assert kernel[(1,)](whole[:1], other[1:2], 4096).groups == (0, 1)
        assert kernel[(1,)](whole[:1], whole[1:2], 4096).groups == (0, 0)
        assert whole[1:4097].tolist() == list(range(4096))


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_a_small_view_reaches_the_far_end_of_a_wide_storage(wrap):
    @tegula.jit
    def poke(x, row, stride):
        tl.store(x + row * stride, 7)

    huge, small = wrap(np.zeros(2**31 + 16, np.int8)), wrap(np.zeros(16, np.int8))  # untouched pages cost nothing
    compiled = poke.compile(small, 0, 2**30)
    for _ in range(4):
        huge[0] = huge[2**31] = 0
        assert not poke[(1,)](small[:1], 0, 2**30).metadata.wide_offsets
        poke[(1,)](huge[:1], 2, 2**30)
        compiled[(1,)](huge[:1], 0, 2**30)
        assert huge[0] == huge[2**31] == 7
        with pytest.raises(tegula.LaunchError, match="wide_offsets=True"):
            compiled[(1,)](huge, 0, 2**30)


def test_an_op_on_views_of_one_wide_storage_runs_its_usual_code():
    a, b, out = np.zeros(2**31 + 16, np.float16)[: 3 * 256].reshape(3, 16, 16)
    a[:] = b[:] = 1
    with observers.recording() as record:
        tegula.ops.matmul(a, b, out=out)
    [compiled] = [launch.compiled for launch in record.launches]
    assert len(set(compiled.groups)) == 3 and not compiled.metadata.wide_offsets
    assert (out == 16).all()
