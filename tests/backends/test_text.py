"""A user's paths and strings stay text in generated code, in IR and in reports."""

import runpy

import numpy as np
import pytest

import tegula
import tegula.language as tl

AWKWARD = "a\"b'c\\\n\r*? ??! %n $0 {x} #é中\x01"
SOURCE = """import tegula, tegula.language as tl
@tegula.jit
def größe(out, TEXT: tl.constexpr):
    tl.device_print(TEXT)
    tl.device_assert(tl.load(out) == 0, TEXT)  # "*/ ??/ \\
    tl.store(out, 7)
"""


@pytest.fixture
def kernel(tmp_path):
    folder = tmp_path / f"{AWKWARD}*" / "??" / "end"
    folder.mkdir(parents=True)
    (folder / "kernel.py").write_text(SOURCE, encoding="utf-8")
    return runpy.run_path(str(folder / "kernel.py"))["größe"]


def test_a_kernel_runs_from_any_folder_and_prints_any_text(backend, kernel, capfd):
    kernel[(1,)](out := np.zeros(1, np.int32), f"{AWKWARD}*/??/", debug=True)
    assert out[0] == 7
    assert backend.name.startswith("gpu") or f"{AWKWARD}*/??/" in capfd.readouterr().out


@pytest.mark.parametrize(("target", "stage"), [("cpu", "ir"), ("sm_80", "ir"), ("sm_90a", "scheduled")])
def test_text_survives_printing_compiling_and_saving(kernel, target, stage, tmp_path):
    compiled = kernel.for_target(target).compile(np.zeros(1, np.int32), AWKWARD, debug=True)
    tegula.compile(compiled.asm[stage], target).save(tmp_path / "saved")
    loaded = tegula.load(tmp_path / "saved")
    (printing,) = (op for op in loaded.program.kernel.body.walk() if op.name == "print")
    assert (loaded.name, printing["text"], printing.location.file) == ("größe", AWKWARD, kernel.fn.__code__.co_filename)


def test_dollar_signs_in_inline_ptx_mean_what_they_do_in_triton():
    @tegula.jit
    def kernel(out):
        text: tl.constexpr = "{ .reg .b32 $$1; mov.u32 $$1, %laneid; add.u32 ${0}, $$1, ${1:r}; }"
        tl.store(out, tl.inline_asm_elementwise(text, "=r,r", [tl.load(out)], tl.int32, True, 1))

    assert "mov.u32 $1, %laneid; add.u32 %r" in kernel.for_target("sm_90a").compile(np.zeros(1, np.int32)).asm["ptx"]
