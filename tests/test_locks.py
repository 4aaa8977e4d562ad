"""A child that is forked while another thread is at work inside Tegula can do that work itself."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import os, signal, sys, threading, time
import numpy as np
import tegula, tegula.language as tl
from tegula import ops
from tegula.library.planning import tuning
from tegula.runtime import observers
from tegula.runtime.tuning import timing
from tegula.runtime.jit import JITFunction

parent, inside = os.getpid(), threading.Event()

def slow(function):
    def slowed(*arguments, **keywords):
        if os.getpid() == parent and not inside.is_set():
            inside.set()
            time.sleep(0.3)
        return function(*arguments, **keywords)
    return slowed

class Finder:
    def find_spec(self, name, *_):
        if name == "tegula.backends.cpu.native":
            slow(int)()

@tegula.autotune([tegula.Config({{"BLOCK": size}}) for size in (32, 64)], key=["n"], rep=1)
@tegula.jit
def kernel(out, n, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), 1.0, tl.arange(0, BLOCK) < n)

def launch(n):
    with observers.recording():
        kernel[(1,)](out := np.zeros(64), n)
    assert out.sum() == n

def multiply(n):
    assert ops.matmul(np.ones((n, 2)), np.ones((2, n)), config="tune").sum() == 2 * n * n

tuning.CANDIDATES = 1
{delay}
thread = threading.Thread(target={work}, args=(3,))
thread.start()
assert inside.wait(60)
if not (child := os.fork()):
    signal.alarm(60)
    {work}(5)
    os._exit(0)
thread.join()
sys.exit(os.waitpid(child, 0)[1])
"""
DELAYS = {
    "tuning a kernel": ("timing.Stopwatch.runs = slow(timing.Stopwatch.runs)", "launch"),
    "tuning an op": ("timing.Stopwatch.runs = slow(timing.Stopwatch.runs)", "multiply"),
    "observing": ("observers._State.change = slow(observers._State.change)", "launch"),
    "a cached property": ("JITFunction.params.func = slow(JITFunction.params.func)", "launch"),
    "compiling": ("from tegula.backends.cpu import native; native._optimized = slow(native._optimized)", "launch"),
    "importing": ("sys.meta_path.insert(0, Finder())", "launch"),
}


@pytest.mark.parametrize("moment", DELAYS)
def test_a_child_forked_at_any_moment_runs(moment, tmp_path):
    delay, work = DELAYS[moment]
    (tmp_path / "forks.py").write_text(PROGRAM.format(delay=delay, work=work))
    settings = os.environ | {"TEGULA_CACHE_DIR": str(tmp_path / "cache")}
    done = subprocess.run([sys.executable, tmp_path / "forks.py"], env=settings, capture_output=True, timeout=200)
    assert done.returncode == 0, done.stderr.decode()
    assert b"Exception ignored" not in done.stderr  # which is all that a failing handler of forks says
