"""`tegula run --strict`: what Triton refuses is refused, and kernels must also compile for the GPU."""

import runpy

import numpy as np
import pytest

import tegula

PROGRAM = """\
import tegula, tegula.language as tl
@tegula.jit
def kernel(p, n):
    x = tl.arange(0, 16); f = x.to(tl.float32); t = f[:, None] + f[None, :]
"""

REFUSED = """
tl.arange(0, 96) -> a 96-element tile, whose sides are not all powers of two
x.reshape(4, 4).cumsum(0); tl.cat(x, tl.arange(0, 8)) -> a 24-element tile
x[4:] -> any index of a tile
x[3] = 1 -> assignment to an item
(1, 2)[n] -> a run-time index
for i in range(n): break -> `break`
while n > 9: continue -> `continue`
for i in range(n):|    if i: return -> `return` inside a loop
for each in (x, f): pass -> a loop over anything but a range
1 in (1, 2) -> `in`
0 < n < 4 -> a chain of comparisons
abs(n) -> Python's `abs`
t @ t -> `@`
a, *b = 1, 2 -> `*` in the target
u = tl.zeros((16, 8), tl.float16)|tl.dot(u, u.T) -> a dot of fp16 whose K is under 16
t.sort(0) -> sort along any axis but the last
tl.extra.libdevice.tanh(f.to(tl.float16)) -> libdevice on fp16
tl.atomic_add(p, f) -> an atomic with more values than pointers
tl.make_tensor_descriptor(p, [n], [1], [2]) -> a descriptor whose block has rows of under 16 bytes
tl.make_tensor_descriptor(p, [n], [1], [16]).atomic_max([0], f) -> a descriptor's atomic_max of fp32
print(f"{n}") -> printing anything but
"""


@pytest.fixture
def kernel_with(tmp_path):
    def define(code):
        path = tmp_path / "model.py"
        path.write_text(PROGRAM + "".join(f"    {line}\n" for line in code.split("|")))
        return runpy.run_path(str(path))["kernel"]

    return define


@pytest.mark.parametrize(("code", "message"), [line.split(" -> ") for line in REFUSED.strip().splitlines()])
def test_an_extension_is_refused_only_when_strict(kernel_with, monkeypatch, code, message):
    kernel, arguments = kernel_with(code).for_target("interpreter"), (np.zeros(1, np.float32), 2)
    kernel.compile(*arguments)
    monkeypatch.setenv("TEGULA_STRICT", "sm_90a")
    with pytest.raises(tegula.CompilationError, match=r"model\.py") as caught:
        kernel.compile(*arguments)
    assert f"Triton refuses {message}" in str(caught.value)


def test_twelve_warps_are_refused(kernel_with, monkeypatch):
    monkeypatch.setenv("TEGULA_STRICT", "sm_90a")
    with pytest.raises(tegula.CompilationError, match="Triton refuses num_warps=12"):
        kernel_with("pass")[(1,)](np.zeros(1, np.float32), 2, num_warps=12)


def test_a_kernel_runs_on_the_cpu_only_if_it_compiles_for_the_gpu(kernel_with, monkeypatch):
    monkeypatch.setenv("TEGULA_STRICT", "sm_90a")
    code = "while (m := n - 1) > 0: n = m|t = tl.dot(t * 0, t) + tl.sort(f)|tl.store(p, t.max())"
    x = np.zeros(1, np.float32)
    kernel_with(code)[(1,)](x, 2)
    assert x[0] == 15
    with pytest.raises(tegula.OutOfResources, match="64 warps"):
        kernel_with(code)[(1,)](x, 2, num_warps=64)
