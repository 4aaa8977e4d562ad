"""Programs that wait for each other, and launches that are interrupted."""

import ctypes
import signal
import threading

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tegula.backends.cpu.abi import MOST_RESIDENT
from tegula.driver import Buffer, devices
from tegula.driver.cpu.device import cpu_device
from tegula.errors import LaunchError
from tests.driver.cpu.test_device import in_new_process


@tegula.jit
def exchange(arrived, slots, seen):
    """Each program reads what the next one stored, after a barrier of the whole grid."""
    own, programs = tl.program_id(0), tl.num_programs(0)
    tl.store(slots + own, own)
    tl.atomic_add(arrived, 1)
    while tl.atomic_add(arrived, 0) < programs:
        pass
    tl.store(seen + own, tl.load(slots + (own + 1) % programs))


def exchanged(kernel, programs, **options):
    arrived, slots, seen = (np.zeros(size, np.int32) for size in (1, programs, programs))
    kernel[(programs,)](arrived, slots, seen, **options)
    return seen.tolist() == [*range(1, programs), 0]


@pytest.fixture(params=[1, 3])
def threads(request):
    cpu_device().processors = request.param
    yield
    cpu_device().processors = None


@pytest.mark.parametrize("programs", [1, 2, 64])
def test_a_cooperative_grid_passes_a_barrier(quick_backend, programs):
    for _ in range(3):
        assert exchanged(exchange, programs, launch_cooperative_grid=True, persistent=True, launch_pdl=True)


@pytest.mark.usefixtures("threads")
def test_a_grid_that_stalls_gets_more_threads():
    assert exchanged(exchange, 48)


def test_the_same_code_with_and_without_the_option_is_launched_each_way():
    x = np.zeros(1, np.int32)
    short[(MOST_RESIDENT + 1,)](x, 0)
    with pytest.raises(LaunchError, match="must run at once"):
        short[(MOST_RESIDENT + 1,)](x, 0, launch_cooperative_grid=True)


def test_a_cooperative_grid_that_cannot_be_resident_is_refused_before_it_runs():
    arrays = [np.zeros(MOST_RESIDENT + 1, np.int32) for _ in range(3)]
    with pytest.raises(LaunchError, match=f"must run at once.*{MOST_RESIDENT}"):
        exchange[(MOST_RESIDENT + 1,)](*arrays, launch_cooperative_grid=True)
    assert not np.any(arrays)


@pytest.mark.parametrize("target", ["cpu", "sm_90a"])
def test_a_saved_kernel_and_its_text_stay_cooperative(target, tmp_path):
    arrays = [np.zeros(1, np.int32) for _ in range(3)]
    exchange.for_target(target).compile(*arrays, launch_cooperative_grid=1).save(tmp_path / "saved")
    loaded = tegula.load(tmp_path / "saved")
    for kernel in loaded, tegula.compile(loaded.asm["ir"], target):
        assert kernel.metadata.launch_cooperative_grid
        assert exchanged(kernel, 16) if target == "cpu" else kernel.artifact.cuda.cooperative


@pytest.mark.parametrize("place", [pytest.param(-1, id="cpu"), pytest.param(0, id="gpu", marks=pytest.mark.gpu)])
def test_an_exported_grid_passes_a_barrier(place, tmp_path):
    def function(arrived, slots, seen):
        exchange[(32,)](arrived, slots, seen, launch_cooperative_grid=True)

    examples, arrays = ([Buffer.from_numpy(np.zeros(32, np.int32), devices()[place]) for _ in range(3)] for _ in "ab")
    tegula.export(function, examples, tmp_path, "meet")
    assert ctypes.CDLL(str(tmp_path / "libmeet.so")).meet(*(ctypes.c_void_p(x.address) for x in arrays), None) == 0
    assert arrays[2].numpy().tolist() == [*range(1, 32), 0]


@pytest.mark.gpu
def test_a_gpu_refuses_a_cooperative_grid_that_it_cannot_hold():
    arrays = [Buffer.from_numpy(np.zeros(1 << 16, np.int32)) for _ in range(3)]
    with pytest.raises(LaunchError, match="holds at once"):
        exchange[(1 << 16,)](*arrays, launch_cooperative_grid=True)
    exchange[(devices()[0].processors,)](*arrays, launch_cooperative_grid=True)
    assert arrays[0].numpy()[0] == devices()[0].processors


@tegula.jit
def spin(x, n):
    while tl.atomic_add(x, 0) < n:
        pass


@tegula.jit
def count_for_ever(x, n):
    """Only the last program is endless, so the thread that launched is left waiting for another."""
    total = tl.load(x + tl.arange(0, 4096))
    for _ in range(tl.where(tl.program_id(0) == tl.num_programs(0) - 1, n, 20_000)):
        total = total * 3 + 1
    tl.store(x + tl.arange(0, 4096), total)


@tegula.jit
def nested_constant_loops(x, n):
    total = tl.load(x)
    for _ in range(1 << 30):
        for step in range(1 << 10):
            total = total * total + step
    tl.store(x, total)


@tegula.jit
def short(x, n):
    tl.store(x, tl.load(x, volatile=True) + 1)


@tegula.jit
def short_with_a_lock(x, n):
    while tl.atomic_add(x, 0) > n:
        pass


ENDLESS = [
    (spin, (1,)),
    (spin, (40,)),
    (short_with_a_lock, (1 << 30, 1 << 20)),
    (count_for_ever, (2,)),
    (nested_constant_loops, (3,)),
    (short, (1 << 30, 1 << 20)),
]


def interrupt(kernel, grid):
    x = np.zeros(4096, np.int32)
    compiled = kernel.compile(x, 1 << 60)
    timer = threading.Timer(0.15, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        compiled[grid](x, 1 << 60)
    assert exchanged(exchange, 3)


@pytest.mark.parametrize("prelude", ["", "import torch"], ids=["own pool", "OpenMP"])
def test_ctrl_c_ends_any_kernel_and_leaves_the_process_usable(prelude):
    script = f"""
        {prelude}
        import signal
        from tests.driver.cpu.test_waiting import ENDLESS, interrupt

        signal.signal(signal.SIGINT, signal.default_int_handler)
        for threads in 1, 3:
            cpu_device().processors = threads
            for kernel, grid in ENDLESS:
                interrupt(kernel, grid)
    """
    in_new_process(script)


def test_a_signal_handler_may_launch_a_kernel_and_let_the_other_go_on():
    @tegula.jit
    def hold(flag, x, value, SIZE: tl.constexpr):
        kept = tl.cumsum(tl.load(x + tl.arange(0, SIZE)) + value)
        while tl.atomic_add(flag, 0) == 0:
            pass
        tl.store(x + tl.arange(0, SIZE), kept)

    def handler(*_):
        hold[(1,)](np.ones(1, np.int32), inner, 5, 1 << 16)
        flag[0] = 1

    flag, outer, inner = (np.zeros(size, np.int32) for size in (1, 1024, 1 << 16))
    hold.compile(flag, inner, 5, 1 << 16)
    compiled, previous = hold.compile(flag, outer, 2, 1024), signal.signal(signal.SIGUSR1, handler)
    try:
        threading.Timer(0.1, signal.raise_signal, (signal.SIGUSR1,)).start()
        compiled[(1,)](flag, outer, 2)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert (outer == 2 * np.arange(1, 1025)).all() and inner[-1] == 5 << 16
