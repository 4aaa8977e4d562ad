"""Users' own kernels inside a compiled function."""

import pytest
import torch
import triton
import triton.language as tl
from torch.testing import assert_close
from triton.language.extra.libdevice import tanh
from triton.tools.tensor_descriptor import TensorDescriptor

from tests.compat.inductor.common import DEVICE, clean_inductor, launched, on_gpu, randn

__all__ = ["clean_inductor"]  # a fixture that every case uses


SCALE: tl.constexpr = tl.constexpr(2.0)
WIDE = tl.float64


@triton.constexpr_function
def halved(size):
    return size // 2


@triton.jit
def _squash(x):
    return tanh(x.to(WIDE)) * SCALE


squash = _squash


@triton.autotune([triton.Config({"TWICE": 32}), triton.Config({"TWICE": 64})], key=[])
@triton.jit
def accumulate(x, total, unused, factor, n, TWICE: tl.constexpr):
    at = tl.program_id(0) * halved(TWICE) + tl.arange(0, halved(TWICE))
    tl.store(total + at, tl.load(total + at, at < n) + factor * squash(tl.load(x + at, at < n)), at < n)


@torch.library.triton_op("tests::accumulated", mutates_args=())
def accumulated(x: torch.Tensor) -> torch.Tensor:
    total = torch.ones_like(x)
    torch.library.wrap_triton(accumulate)[(4,)](x, total, None, 3, x.numel())
    return total


def test_a_users_kernel_joins_the_graph_and_its_trials_leave_no_trace():
    def function(x, total):
        accumulate[lambda meta: (triton.cdiv(2 * 50, meta["TWICE"]),)](x, total, None, 0.5, 50)
        return accumulated(x) + total

    x, total = randn(50), randn(50)
    wanted = total + x.tanh()
    assert_close(torch.compile(function, fullgraph=True)(x, total), 1 + 6 * x.tanh() + wanted)
    assert_close(total, wanted)


@on_gpu
def test_a_users_kernel_replays_in_a_cuda_graph():
    compiled = torch.compile(lambda x: accumulated(x) * 2, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        x = randn(50)
        assert_close(compiled(x), 2 + 12 * x.tanh())
    assert launched(compiled, x)[1] == []


@triton.heuristics({"BLOCK": lambda named: triton.next_power_of_2(named["n"])})
@triton.jit
def increment(x, n, TYPE: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at, at < n).to(TYPE) + 1, at < n)


def test_heuristics_are_traced_and_floats_without_a_type_are_bytes():
    def function(x):
        increment[(1,)](x, x.numel(), tl.int32)
        return (x * 2).to(torch.uint8).view(torch.float8_e8m0fnu)

    x = torch.arange(5, device=DEVICE) + 0.5
    assert torch.compile(function, fullgraph=True)(x).view(torch.uint8).tolist() == [2, 4, 6, 8, 10]


def test_only_the_tensors_that_a_kernel_writes_count_as_written():
    from torch._higher_order_ops import triton_kernel_wrap as wrap

    arguments = {"x": randn(4), "total": randn(4), "unused": randn(4), "factor": 1.5, "n": 4}
    assert wrap.get_mutated_tensors(
        wrap.kernel_side_table.add_kernel(accumulate), wrap.kernel_side_table.add_constant_args({}), arguments, {}
    ) == ["total"]


@triton.jit
def shift(x, by=0.5, unused=None, N: tl.constexpr = 4, TYPE: tl.constexpr = tl.float16, TEXT: tl.constexpr = ""):
    places = x + tl.program_id(0) * N + tl.arange(0, N)
    tl.store(places, tl.load(places).to(TYPE) + by)


@pytest.mark.parametrize("is_tuned", [False, True])
@pytest.mark.parametrize("is_op", [False, True])
def test_a_users_kernel_gets_its_defaults(is_tuned, is_op):
    kernel = triton.autotune([triton.Config({"N": 2}), triton.Config({"N": 8})], [])(shift) if is_tuned else shift

    def function(x: torch.Tensor) -> torch.Tensor:
        y = x.clone()
        launcher = torch.library.wrap_triton(kernel) if is_op else kernel
        launcher[lambda meta: (16 // meta["N"],)](y)
        return y

    if is_op:
        function = torch.library.triton_op(f"cases::shift_{is_tuned}", function, mutates_args=())
    x = randn(16)
    assert_close(torch.compile(lambda x: function(x), fullgraph=True)(x), (x.half().float() + 0.5))


def test_a_constant_may_be_made_in_the_compiled_function():
    def function(x):
        size = tl.constexpr(8)
        shift[(16 // size.value,)](y := x.clone(), TEXT="a\tb", N=size, TYPE=tl.constexpr(tl.float32))
        return y if isinstance(size, tl.constexpr) else x

    x = randn(16)
    is_one_graph = torch.__version__ >= "2.13"  # 2.11 ends the graph at any `constexpr` among a kernel's arguments
    assert_close(torch.compile(function, fullgraph=is_one_graph)(x), x + 0.5)


@pytest.mark.parametrize(
    ("configs", "keywords", "message"),
    [
        ([{"N": 2}, {}], {}, "of shift set N"),
        ([{}], {"TEXT": "it's"}, "cannot pass TEXT="),
        ([{}], {"TEXT": "a\nb"}, "cannot pass TEXT="),
        ([{}], {"unused": "a"}, "cannot pass unused="),
    ],
)
def test_what_inductor_cannot_pass_to_a_users_kernel_is_named(configs, keywords, message):
    kernel = triton.autotune(list(map(triton.Config, configs)), [])(shift)

    def function(x):
        kernel[(1,)](y := x.clone(), **keywords)
        return y

    with pytest.raises(Exception, match=message):
        torch.compile(function, fullgraph=True)(randn(16))


WIDTH = tl.constexpr(8)
Constant = tl.constexpr
Floats = tl.pointer_type(tl.float32)
Wide = tl.int64


@triton.jit
def half_of(x):
    return x / 2


@triton.jit
def applied(x, FUNCTION: Constant = half_of, *, BY: Constant = WIDTH * 2) -> Constant:
    return FUNCTION(x) + BY


@triton.jit
def annotated(x: Floats, source: torch.Tensor, count: Wide, N: Constant = WIDTH):
    places = tl.arange(0, N)
    tl.store(x + places, applied(tl.load(source + places)) + count)


def test_defaults_and_annotations_may_name_globals():
    def function(source):
        x = torch.empty_like(source)
        annotated[(1,)](x, source, 3)
        return x

    source = randn(8)
    assert_close(torch.compile(function, fullgraph=True)(source), source / 2 + 19)


@triton.jit
def raise_corner(x, row_stride, column_stride):
    places = x + tl.arange(0, 2)[:, None] * row_stride + tl.arange(0, 2)[None, :] * column_stride
    tl.store(places, tl.load(places) + 100)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_users_kernel_updates_views_of_an_intermediate(dynamic):
    def function(x):
        y = x * 2
        for view in y[2:], y[:, :3], y.T[1:, ::2]:
            raise_corner[(1,)](view, *view.stride())
        return y

    x = randn(5, 7)
    assert_close(torch.compile(function, fullgraph=True, dynamic=dynamic)(x), function(x))


@triton.jit
def reverse(source, destination):
    for place in range(8):
        tl.store(destination + place, tl.load(source + 7 - place))


@pytest.mark.parametrize("writes_clone", [False, True])
@pytest.mark.parametrize("is_input", [False, True])
def test_a_users_kernel_may_take_a_tensor_and_its_clone(is_input, writes_clone):
    def function(x):
        original = x if is_input else x * 2
        source, destination = (original, original.clone())[:: 1 if writes_clone else -1]
        reverse[(1,)](source, destination)
        return destination + 1

    x = randn(8)
    assert_close(torch.compile(function, fullgraph=True)(x.clone()), function(x))


@triton.jit
def negate(source, destination):
    destination.store([0, 0], -source.load([0, 0]))


@pytest.mark.parametrize("is_traced", [True, False])
def test_a_users_kernel_takes_descriptors(monkeypatch, is_traced):
    """PyTorch traces them only where it finds a GPU with TMA. Elsewhere they end the graph."""
    monkeypatch.setattr("torch.utils._triton.has_triton_tensor_descriptor_host_tma", lambda: is_traced)

    def function(x):
        out = torch.empty_like(x)
        negate[(1,)](TensorDescriptor.from_tensor(x, [8, 16]), TensorDescriptor.from_tensor(out, [8, 16]))
        return out

    x = randn(8, 16)
    assert_close(torch.compile(function, fullgraph=is_traced)(x), -x)
