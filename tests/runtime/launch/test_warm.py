"""The warm route: that it takes over, decides as the full route does, and counts its references."""

import collections
import gc
import math
import resource
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

import tegula
import tegula.language as tl
from tegula import TensorDescriptor, ops
from tegula.driver import Buffer, Stream, devices
from tegula.runtime.launch.dispatch import Dispatcher
from tests.capturing import capturing
from tests.runtime.kernels import add, copy_block, increment, put, put_constant, store_then_load

WARM_UP = 7  # launches, of which the last few are warm
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def python_calls(launch, after=WARM_UP):
    """The names of the Python functions that run in a warm launch, besides those that every launch has."""
    for _ in range(after):
        launch()
    names = []
    sys.setprofile(lambda frame, event, _: names.append(frame.f_code.co_name) if event == "call" else None)
    try:
        launch()
    finally:
        sys.setprofile(None)
    return set(names) - {"<lambda>", "__getitem__", "_launch", "call"}


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_first_launch_is_remembered_if_that_loads_nothing(is_loaded, monkeypatch):
    monkeypatch.setattr(Dispatcher, "_is_loaded", is_loaded)
    kernel, x, out = tegula.jit(add), np.ones(16), np.zeros(16)
    first = python_calls(lambda: kernel[(1,)](x, x, out, 16), after=0)
    second = python_calls(lambda: kernel[(1,)](x, x, out, 16), after=0)
    assert ("launch_in_python" in first, "_launch_in_full" in second) == (not is_loaded, not is_loaded)
    assert Dispatcher._is_loaded and out.tolist() == [2] * 16


@pytest.mark.parametrize("device", DEVICES)
def test_a_warm_launch_runs_no_launcher_in_python(device):
    x, out = (torch.ones(64, 64, dtype=torch.float16, device=device) for _ in range(2))
    kernel, copy = tegula.jit(add), tegula.jit(copy_block)
    source, target = (TensorDescriptor.from_tensor(each, [64, 64]) for each in (x, out))
    compiled = kernel.compile(x, x, out, 16)
    assert python_calls(lambda: kernel[(1,)](x, x, n=16, out=out, num_warps=4)) == set()
    assert python_calls(lambda: compiled[lambda meta: (meta["n"] // 16,)](x, x, out, 16)) == set()
    assert python_calls(lambda: copy[(1, 1)](source, target)) == set()
    assert not {"layout", "launch", "_overlap"} & python_calls(lambda: ops.matmul(x, x, out=out))


@tegula.jit
def doubled(x):
    return 2 * x


class Lent:
    """An array of some other library."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return 1, 0


class Marked(torch.Tensor):
    pass


@tegula.jit
def take(out, value, CONSTANT: tl.constexpr):
    tl.store(out, tl.load(out) + 1)


ARGUMENTS = {
    "nested tuples": lambda: (torch.ones(1), (None, 2.5, True)),
    "many views": lambda: tuple(torch.ones(70, 4)),
    "a function": lambda: doubled,
    "a constexpr": lambda: tl.constexpr("text"),
    "NumPy's numbers": lambda: (np.int8(3), np.float32(1), np.bool_(True)),
    "a uint64": lambda: 2**64 - 16,
    "a descriptor": lambda: TensorDescriptor.from_tensor(torch.ones(4, 4), [4, 4]),
    "a buffer": lambda: Buffer(4, np.float32, devices()[-1]),
    "DLPack": lambda: Lent(np.ones(4)),
    "a subclass": lambda: torch.ones(4).as_subclass(Marked),
    "empty arrays": lambda: (torch.ones(0), np.ones(0)),
}
CONSTANTS = ["text", None, tl.float16, torch.float16, doubled, [1, 2], math.nan, 2**70, np.int64(3)]


@pytest.mark.parametrize("kind", ARGUMENTS)
def test_every_kind_of_argument_stays_on_the_warm_route(kind):
    out, value = np.zeros(1), ARGUMENTS[kind]()
    assert "_launch_in_full" not in python_calls(lambda: take[(1,)](out, value, 0))
    assert out[0] == WARM_UP + 1


def test_every_kind_of_constant_and_of_stream_stays_on_the_warm_route():
    out, stream = np.zeros(1), Stream(devices()[-1])
    for constant in CONSTANTS:
        assert "_launch_in_full" not in python_calls(partial(take[(1,)], out, 0, constant, stream=stream))
    assert out[0] == (WARM_UP + 1) * len(CONSTANTS)


def test_a_subclass_that_gives_its_own_address_is_asked_for_it():
    class Shifted(torch.Tensor):
        def data_ptr(self):
            return super().data_ptr() + 4

    kernel, whole = tegula.jit(put), torch.zeros(2)
    for value in range(2, 6):
        kernel[(1,)](whole[:1].as_subclass(Shifted), value)
        assert whole.tolist() == [0, value]


def test_integers_always_run_the_variant_that_the_full_route_would_choose():
    kernel, out = tegula.jit(put), np.zeros(1, np.uint64)
    numbers = [1, True, 16, 17, -16, 2**31, 2**32 + 1, -(2**31) - 1, 2**63 - 1, 2**63, 2**63 + 1, np.uint64(2**64 - 1)]
    for number in numbers * 3:
        assert kernel[(1,)](out, number) is kernel.compile(out, number)
        assert out[0] == int(number) % 2**64
    for number in 2**64, 2**64 + 1, -(2**63) - 1:
        with pytest.raises(tegula.LaunchError, match="'value'"):
            kernel[(1,)](out, number)


def test_a_narrow_integer_is_never_cut_short():
    @tegula.jit
    def narrow(out, value: tl.int8):
        tl.store(out, value)

    out = np.zeros(1)
    for value in 3, 5, 7, 127:
        narrow[(1,)](out, value)
    with pytest.raises(tegula.LaunchError, match=r"'value'.*i8.*cannot hold"):
        narrow[(1,)](out, 129)
    assert out[0] == 127


def test_tensors_always_run_the_variant_that_reflection_would_choose():
    random, kernel, block = np.random.default_rng(0), tegula.jit(store_then_load), torch.zeros(64, dtype=torch.int32)
    views = [block[:4], block[2:6], block[4:8], block[8:24:4], block[9:10].expand(3, 5), block[:32].view(4, 8).T[1:]]
    views += [block[:4].view(torch.float32), torch.nn.Parameter(block[4:8], requires_grad=False)]
    views += [torch.zeros(8, dtype=torch.int32)[start:] for start in (0, 4)]
    for _ in range(600):
        arrays = [views[index] for index in random.integers(len(views), size=2)]
        assert kernel[(1,)](*arrays, block[32:]) is kernel.compile(*arrays, block[32:])


def test_options_and_symbols_select_their_variants():
    @tegula.jit
    def converted(out, pair, KIND: tl.constexpr, MODE: tl.constexpr = "add"):
        tl.store(out, (pair[0] + pair[1] if MODE == "add" else pair[0] - pair[1]).to(KIND))

    out, named = np.zeros(1), collections.namedtuple("Pair", "first second")
    calls = [
        ((out, (2.5, 2), tl.float32), {}, 4.5),
        ((out, named(3.5, 2), tl.int32), {}, 5),
        ((out, (2.5, 2)), {"MODE": "".join(["s", "ub"]), "KIND": tl.float32}, 0.5),
        ((out, (2.5, 3), tl.constexpr(tl.float32)), {"num_warps": 8}, 5.5),
        ((out, (2.5, 3), tl.float32), {"num_stages": 8}, 5.5),
        ((out, (tl.constexpr(2), 1.5), tl.float32), {}, 3.5),
    ]
    for arguments, keywords, expected in calls * 4:
        assert converted[(1,)](*arguments, **keywords) is converted.compile(*arguments, **keywords)
        assert out[0] == expected


def test_annotated_numbers_are_converted_and_checked():
    @tegula.jit
    def annotated(out, flag: tl.int1, count: tl.uint32, real: tl.float64):
        tl.store(out, tl.where(flag, count + real, 0))

    out = np.zeros(1)
    for flag, real in [(True, 0.5), (False, 0.5), (2, 0.5), (True, 3)] * 3:
        annotated[(1,)](out, flag, 2**32 - 1, real)
        assert out[0] == (2**32 - 1 + real if flag else 0)
    for count in -1, 2**32 + 1:
        with pytest.raises(tegula.LaunchError, match="u32 cannot hold"):
            annotated[(1,)](out, True, count, 0.5)


def test_a_bad_call_is_refused_once_the_warm_route_has_taken_over():
    kernel, out, endless = tegula.jit(put), torch.zeros(1, dtype=torch.uint8), []
    endless.append(endless)
    assert python_calls(lambda: kernel[(1,)](out, 7)) == set()
    with pytest.raises(TypeError, match="multiple values"):
        kernel[(1,)](out, 7, value=7)
    with pytest.raises(tegula.LaunchError, match="'value' is a list"):
        kernel[(1,)](out, endless)
    with pytest.raises(tegula.DtypeError, match="uint4"):
        kernel[(1,)](out.view(torch.uint4), 7)
    with pytest.raises(ZeroDivisionError):
        kernel[lambda meta: (1 // 0,)](out, 7)


def test_a_lazy_clone_gets_its_own_memory_before_it_is_written():
    kernel, original = tegula.jit(put), torch.zeros(4)
    for _ in range(4):
        kernel[(1,)](clone := torch._lazy_clone(original), 7)
        assert (clone[0], original[0]) == (7, 0)


def test_torch_compile_neither_traces_a_warm_launch_nor_warns():
    kernel, ones, graphs = tegula.jit(add), torch.ones(16), []
    assert python_calls(lambda: kernel[(1,)](ones, ones, ones.clone(), 16)) == set()

    def grid(meta):
        return ((meta["x"] * 2).numel() // 16,)

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    def model(x):
        kernel[grid](x, x, x, 16)

    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for _ in range(3):
            model(ones)
    assert (ones == 8).all() and not graphs


def test_an_op_notices_what_changes_after_it_has_become_warm():
    a, out = torch.ones(16, 16), torch.empty(16, 16)
    for _ in range(4):
        ops.matmul(a, a, out=out)
        assert not ops.matmul(a, a).requires_grad
    assert out._version == 4
    assert ops.matmul(a.clone().requires_grad_(), a).requires_grad
    with torch.autocast("cpu", torch.bfloat16):
        assert ops.matmul(a, a).dtype == torch.bfloat16
    with pytest.raises(tegula.LaunchError, match="lazily negated"):
        ops.matmul(torch._neg_view(a), a)
    for _ in range(4):
        both = torch.arange(256.0).view(16, 16)
        expected = both @ a
        assert torch.equal(ops.matmul(both, a, out=both), expected)


def test_no_route_through_the_warm_route_leaks_a_reference():
    kernel, constant, copy = tegula.jit(add), tegula.jit(put_constant), tegula.jit(copy_block)
    x, out, count, side, grid = torch.ones(4, 4), np.zeros((4, 4), np.float32), int("1000"), int("300"), (1, 1)
    source, target = (TensorDescriptor.from_tensor(each, [4, 4]) for each in (x, out))

    buffer = Buffer(4, np.float32, devices()[-1])

    def launch():
        constant[grid](buffer, count)
        constant[(side,)](out, count)
        constant[lambda meta: [1]](out, VALUE=tl.constexpr(count), num_warps=4)
        constant[(0,)](out, count)
        constant[grid](out, np.int64(3))
        copy[grid](source, target)
        ops.matmul(x, x)
        with pytest.raises(tegula.LaunchError):
            kernel[grid](x, x, out, "16")
        with pytest.raises(tegula.LaunchError):
            kernel[None](x, x, out, 16)
        return kernel[grid](x, x, out, 16)

    def counts():
        for _ in range(300):
            compiled = launch()
        gc.collect()
        watched = x, out, out.dtype, count, side, grid, source, source.shape, buffer, buffer.allocation, compiled
        return [sys.getrefcount(each) for each in watched], sys.getallocatedblocks()

    (references, blocks), (later_references, later_blocks) = counts(), counts()
    assert later_references == references and later_blocks - blocks < 100


@pytest.mark.parametrize("device", DEVICES)
def test_threads_launch_one_kernel_with_their_own_arguments(device):
    kernel = tegula.jit(increment)

    def count_up(size):
        x = torch.zeros(64, device=device)
        for _ in range(500):
            kernel[(4,)](x, size, 16)
        return x.sum().item()

    sizes = [1, 16, 17, 64]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count_up, sizes)) == [500 * size for size in sizes]


def test_the_warm_route_is_loaded_at_the_second_launch_and_compiled_once(run_script):
    script = """
        import numpy as np
        import tegula
        from tegula.backends.cpu import native
        from tests.runtime.kernels import put

        def counted(text, machine, compile=native.object_code):
            print("compiled" if "warm.launch" in text else "", end=" ")
            return compile(text, machine)

        native.object_code, kernel = counted, tegula.jit(put)
        for _ in range(3):
            kernel[(1,)](np.zeros(1), 7)
            print("launched")
    """
    assert run_script(script).split() == ["launched", "compiled", "launched", "launched"]
    assert run_script(script).split() == ["launched"] * 3


def test_a_first_launch_on_a_gpu_loads_no_llvm(run_script):
    script = """
        import dataclasses, sys
        import tegula
        from tegula.driver import Buffer
        from tests.driver.recorder import Recorder
        from tests.runtime.kernels import put

        class Gpu(Recorder):
            def load(self, artifact):
                return super().load(dataclasses.replace(artifact, code=b"cubin", symbol="kernel"))

        gpu = Gpu()
        tegula.jit(put)[(1,)](Buffer(1, "int32", gpu), 7)
        print(len(gpu.launches), "llvmlite" in sys.modules)
    """
    assert run_script(script) == "1 False"


def tuned(kernel):
    return tegula.autotune([tegula.Config({})], [])(kernel)


@pytest.mark.parametrize("wrap", [lambda kernel: kernel, tuned], ids=["bare", "tuned"])
def test_a_warm_launch_follows_the_settings_and_the_source(wrap, monkeypatch):
    kernel, out = tegula.jit(put), np.zeros(1)
    wrapped = wrap(kernel)

    def warmed():
        """A launch that is kept, as in a loop."""
        for _ in range(WARM_UP):
            wrapped[(1,)](out, 7)
        return partial(wrapped[(1,)], out, 7)

    for variable, value, option in ("TRITON_DEBUG", 1, "debug"), ("TRITON_DEFAULT_FP_FUSION", 0, "enable_fp_fusion"):
        launch = warmed()
        with monkeypatch.context() as patch:
            patch.setenv(variable, str(value))
            assert getattr(launch().metadata, option) == value
        assert getattr(launch().metadata, option) != value
    kernel.debug = True
    assert launch().metadata.debug
    kernel.debug = False
    launch = warmed()
    for value in 8, 9:
        kernel._unsafe_update_src(f"def put(out, value):\n    tl.store(out, {value})\n")
        for _ in range(WARM_UP):
            launch()
            assert out[0] == value


def test_a_descriptor_is_read_afresh_on_every_launch():
    kernel, x = tegula.jit(copy_block), torch.arange(1.0, 17).view(4, 4)
    source = TensorDescriptor.from_tensor(x, [4, 4])
    for rows, spelled in [(3, int), (2, np.int64), (1, int), (2, torch.tensor), (3, np.array), (0, int)]:
        for padding in ["zero", "nan"] * 3:
            source.shape[0] = spelled(rows)
            source.padding = padding
            kernel[(1,)](source, TensorDescriptor.from_tensor(out := torch.ones(4, 4), [4, 4]))
            assert torch.equal(out[:rows], x[:rows])
            assert (out[rows:].isnan() if padding == "nan" else out[rows:] == 0).all()
    source.shape[0] = -16
    with pytest.raises(tegula.LaunchError, match="cannot have the shape"):
        kernel[(1,)](source, source)


def test_buffers_always_run_the_variant_that_the_full_route_would_choose():
    random, kernel = np.random.default_rng(0), tegula.jit(store_then_load)
    block, other, out = (Buffer(8, np.int32, devices()[-1]) for _ in range(3))
    views = [block, other, block.as_strided([4], [1], 1), Buffer(8, np.float32, devices()[-1])]
    for _ in range(100):
        arrays = [views[index] for index in random.integers(len(views), size=2)]
        assert kernel[(1,)](*arrays, out) is kernel.compile(*arrays, out)


@pytest.mark.parametrize("device", DEVICES)
def test_changing_tensors_sizes_and_descriptors_stay_right(device):
    random, kernel, copy = np.random.default_rng(0), tegula.jit(add), tegula.jit(copy_block)
    values = torch.arange(128 * 64, dtype=torch.float32, device=device)
    for _ in range(200):
        start, count, rows = 4 * int(random.integers(100)), int(random.integers(2, 3000)), int(random.integers(2, 70))
        x, out = values[start : start + count], torch.zeros(count + 1, device=device)
        kernel[(tegula.cdiv(count, 256),)](x, x, out, count, BLOCK=256)
        assert torch.equal(out[:-1], 2 * x) and out[-1] == 0
        matrix, target = values[start:][: rows * 64].view(rows, 64), torch.ones(64, 64, device=device)
        for _ in range(2):  # the second finds its tensor maps in the cache
            target.fill_(1)
            copy[(1,)](*(TensorDescriptor.from_tensor(each, [64, 64]) for each in (matrix, target)))
        assert torch.equal(target[:rows], matrix[:64]) and not target[rows:].any()


@pytest.mark.gpu
def test_warm_launches_and_ops_follow_the_stream_also_into_a_graph():
    kernel, x = tegula.jit(increment), torch.zeros(64, 64, dtype=torch.float16, device="cuda")
    out = torch.empty_like(x)

    def delay_fill_and_launch():
        torch.cuda._sleep(5_000_000)
        x.fill_(1)
        kernel[(4,)](x, 4096, 1024)
        ops.matmul(x, x, out=out)

    for _ in range(8):
        x.zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            delay_fill_and_launch()
        torch.cuda.synchronize()
        assert (out == 256).all()
    with capturing(graph := torch.cuda.CUDAGraph()):
        delay_fill_and_launch()
    out.zero_()
    graph.replay()
    assert (out == 256).all()


@pytest.mark.parametrize("device", DEVICES)
def test_memory_stays_flat_over_a_million_launches(device):
    kernel, x = tegula.jit(increment), torch.zeros(1000, 16, dtype=torch.int32, device=device)
    rows = list(x)

    def resident_bytes_after(rounds):
        for step in range(rounds):
            for row in rows:
                kernel[(1,)](row, 1000 + step, 16)
        assert x.min() == x.max()
        with open("/proc/self/statm") as pages:
            return int(pages.read().split()[1]) * resource.getpagesize()

    before = resident_bytes_after(20)
    assert resident_bytes_after(1000) - before < 8 << 20
    assert (x == 1020).all()
