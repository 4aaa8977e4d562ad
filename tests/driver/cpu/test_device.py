import os
import shutil
import subprocess
import sys
import textwrap
import threading

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tegula.backends.cpu.machine import host_machine
from tegula.backends.cpu.native import object_code
from tegula.backends.cpu.pool import pool_text
from tegula.driver.cpu.device import cpu_device
from tegula.errors import DeviceError, LaunchError


@tegula.jit
def count(visits):
    place = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0) + tl.program_id(0)
    tl.atomic_add(visits + place * 16 + tl.arange(0, 16), 1)


@tegula.jit
def meet(arrived, seen):
    """Each program waits for all the others, for a bounded time, so it sees them only if they run at once."""
    tl.atomic_add(arrived, 1)
    turns = 0
    while (tl.atomic_add(arrived + tl.arange(0, 64) * 0, 0).min() < tl.num_programs(0)) & (turns < 20_000_000):
        turns += 1
    tl.store(seen + tl.program_id(0), tl.atomic_add(arrived, 0))


def run_together(programs):
    seen = np.zeros(programs, np.int32)
    meet[(programs,)](np.zeros(1, np.int32), seen)
    return (seen == programs).all()


@pytest.fixture
def device():
    yield cpu_device()
    cpu_device().processors = None


def in_new_process(script, **environment):
    prelude = (
        "import os, sys\nimport numpy as np\nfrom tests.driver.cpu.test_device import count, cpu_device, run_together\n"
    )
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "TEGULA_NUM_THREADS": "", **environment}
    subprocess.run([sys.executable, "-c", prelude + textwrap.dedent(script)], check=True, timeout=120, env=variables)


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("grid", [(1, 1, 1), (7, 5, 3), (1, 70000, 1), (33, 1, 129)])
def test_every_program_runs_once(device, threads, grid):
    device.processors = threads
    visits = np.zeros(16 * np.prod(grid), np.int32)
    count[grid](visits)
    assert device.processors == threads
    assert (visits == 1).all()


def test_programs_run_at_the_same_time(device):
    device.processors = 3
    assert run_together(3)


def test_a_short_program_that_polls_for_a_later_one_leaves_it_a_thread(device):
    @tegula.jit
    def kernel(flags):
        turns = tl.full((), 0, tl.int64)
        if tl.program_id(0) == 0:
            while (tl.load(flags, volatile=True) == 0) & (turns < 10**10):
                turns += 1
            tl.store(flags + 1, tl.load(flags, volatile=True))
        else:
            tl.store(flags, 1)

    device.processors, flags = 2, np.zeros(2, np.int32)
    kernel[(2,)](flags)
    assert flags.tolist() == [1, 1]


@pytest.mark.parametrize("threads", [2, 5])
def test_a_program_may_wait_for_the_one_before(device, threads):
    @tegula.jit
    def kernel(turn):
        while tl.atomic_add(turn + tl.arange(0, 16) * 0, 0).max() != tl.program_id(0):
            pass
        tl.atomic_add(turn, 1)

    device.processors, turn = threads, np.zeros(1, np.int32)
    kernel[(23,)](turn)
    assert turn[0] == 23


def test_a_launch_lets_python_threads_run():
    arrived, seen = np.zeros(1, np.int32), np.zeros(1, np.int32)
    arrived[0] = -1
    compiled = meet.compile(arrived, seen)
    thread = threading.Thread(target=compiled[(1,)], args=(arrived, seen))
    thread.start()
    while thread.is_alive():
        if arrived[0] == 0:
            arrived[0] = 1
    assert seen[0] == 1


def test_the_pool_serves_many_callers_and_a_forked_child():
    script = """
        from concurrent.futures import ThreadPoolExecutor

        def counts(_):
            visits = np.zeros(16 * 500, np.int32)
            for _ in range(40):
                count[(500,)](visits)
            return (visits == 40).all()

        assert cpu_device().processors == 3 and "torch" not in sys.modules
        assert all(ThreadPoolExecutor(4).map(counts, range(8))) and run_together(3)
        if not (child := os.fork()):
            os._exit(0 if counts(0) and run_together(3) else 1)
        assert os.waitpid(child, 0)[1] == 0 and run_together(3)
    """
    in_new_process(script, TEGULA_NUM_THREADS="3")


def test_pytorch_lends_its_threads_except_to_a_forked_child():
    pytest.importorskip("torch")
    script = """
        import torch

        torch.set_num_threads(3)
        torch.ones(1 << 20).exp()
        before = len(os.listdir("/proc/self/task"))
        assert cpu_device().processors == 3 and run_together(3)
        assert len(os.listdir("/proc/self/task")) == before
        if not (child := os.fork()):
            cpu_device().processors = 2
            os._exit(0 if run_together(2) else 1)
        assert os.waitpid(child, 0)[1] == 0
    """
    in_new_process(script)


@pytest.mark.parametrize("text", ["0", "many", "-2", "1.5"])
def test_a_bad_thread_count_is_named(device, monkeypatch, text):
    monkeypatch.setenv("TEGULA_NUM_THREADS", text)
    with pytest.raises(DeviceError, match="TEGULA_NUM_THREADS must be a whole number"):
        _ = device.processors


def test_a_failed_assertion_names_its_line_and_program_and_frees_those_who_wait(device):
    @tegula.jit(debug=True)
    def kernel(flag, bad):
        tl.device_assert(tl.arange(0, 20) + tl.program_id(1) != bad, "100% wrong")
        while tl.atomic_add(flag + tl.arange(0, 64) * 0, 0).max() == 0:
            pass

    device.processors = 2
    with pytest.raises(LaunchError, match=r"(?s)test_device.py:\d+.*100% wrong.*program \(0, 1, 0\)"):
        kernel[(1, 2)](np.zeros(1, np.int32), 20)
    kernel[(1, 2)](np.ones(1, np.int32), 21)


def test_printed_text_stays_text(capfd):
    @tegula.jit
    def kernel(x):
        tl.device_print('%s "é"', tl.load(x + tl.arange(0, 2)))

    kernel[(1,)](np.array([1.5, -2], np.float16))
    lines = capfd.readouterr().out.splitlines()
    assert lines == ['pid (0, 0, 0) idx (0) %s "é": 1.500000', 'pid (0, 0, 0) idx (1) %s "é": -2.000000']


def test_the_launcher_refuses_what_is_not_its_numbers(device):
    launch = device.load(count.compile(np.zeros(16, np.int32)).artifact)
    with pytest.raises(LaunchError, match="takes a grid, a stream and 1 arguments"):
        launch(1, 1, 1, 0)
    with pytest.raises(LaunchError, match="'visits' was compiled as"):
        launch(1, 1, 1, 0, "address")


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_kernel_and_the_pool_link_into_a_c_program(tmp_path):
    artifact = count.compile(np.zeros(16, np.int32)).artifact
    (tmp_path / "kernel.o").write_bytes(artifact.code)
    (tmp_path / "pool.o").write_bytes(object_code(pool_text(host_machine()), host_machine()))
    (tmp_path / "main.c").write_text(f"""
        #include <stdint.h>
        void {artifact.symbol}(void *, int64_t, int64_t, void *), tegula_run(void *, void *, int64_t, int64_t);
        extern int32_t tegula_threads;
        static int32_t visits[16 * 6000];
        int main(void) {{
            struct {{ int32_t grid[3], failure; int64_t program; void *x; }} block = {{{{100, 20, 3}}, 0, 0, visits}};
            tegula_threads = 2;
            tegula_run({artifact.symbol}, &block, {artifact.resources["scratch"]}, {artifact.resources["work"]});
            for (int i = 0; i < 16 * 6000; i++) if (visits[i] != 1) return 1;
            return block.failure;
        }}
    """)
    subprocess.run(["cc", "main.c", "kernel.o", "pool.o", "-pthread"], cwd=tmp_path, check=True)
    subprocess.run([tmp_path / "a.out"], check=True, timeout=60)


@tegula.jit
def scale(x, BY: tl.constexpr):
    at = x + tl.arange(0, 16)
    tl.store(at, tl.load(at) * BY)


@pytest.mark.skipif(sys.platform != "linux", reason="relies on the order in which Linux gives out addresses")
def test_a_kernel_loads_when_the_next_two_free_pages_are_gigabytes_apart():
    in_new_process("""
        import ctypes, mmap
        from tests.driver.cpu.test_device import scale

        libc, page, size = ctypes.CDLL(None), mmap.PAGESIZE, 5 << 30
        libc.mmap.restype = ctypes.c_void_p

        def reserve(size):
            return libc.mmap(None, ctypes.c_size_t(size), 0, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1, ctypes.c_long(0))

        x = np.ones(16, np.float32)
        scale[(1,)](x, 1.5)
        scale.compile(x, 2.5)
        wall = reserve(size)
        for _ in range(1 << 20):  # fills the gaps above the wall
            if reserve(page) < wall:
                break
        libc.munmap(ctypes.c_void_p(wall + size - page), ctypes.c_size_t(page))
        scale[(1,)](x, 2.5)
        assert (x == 3.75).all()
    """)
