"""Where a fast path would be wrong, it is not taken, `explain()` says why, and the result is right."""

import contextlib
import random

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tegula.backends.cuda import fit
from tegula.backends.cuda.targets import Target
from tegula.errors import CompilationError
from tegula.ir.parser import parse

pytestmark = pytest.mark.parametrize("backend", ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)


@tegula.jit
def product(a, b, c, m, k, TWIST: tl.constexpr):
    rows, inner = tl.arange(0, 128)[:, None], tl.arange(0, 64)
    total = tl.zeros((128, 64), tl.float32)
    for done in range(0, k, 64):
        mask = (inner[None, :] < k - done) & (rows % 2 == 0 if TWIST == "odd rows" else True)
        x = tl.load(a + (tl.arange(0, 128) % m)[:, None] * k + done + inner[None, :], mask)
        y = tl.load(b + (done + inner[:, None]) * 64 + inner[None, :], inner[:, None] < k - done)
        total = tl.dot(x, y, total)
    if TWIST == "column sums":
        total -= tl.sum(total, 0)[None, :]
    tl.store(c + rows * 64 + inner[None, :], total, rows < (128 if TWIST == "all rows" else m))


def run(twist, **options):
    chance = np.random.default_rng(0)
    a, b = chance.integers(-3, 4, (80, 144)).astype(np.float16), chance.integers(-3, 4, (144, 64)).astype(np.float16)
    c = np.zeros((128, 64), np.float32)
    compiled = product[(1,)](a, b, c, 80, 144, twist, **options)
    expected = a[np.arange(128) % 80].astype(np.float32) @ b.astype(np.float32)
    expected -= expected.sum(0) * (twist == "column sums")
    expected[1::2] *= twist != "odd rows"
    expected[80:] *= twist == "all rows"
    np.testing.assert_array_equal(c, expected)
    return compiled, (a, b, c, 80, 144), expected


@pytest.mark.parametrize(
    ("twist", "options", "remarks"),
    [
        ("", {"num_ctas": 2}, ["2 blocks share the rows", "TMA multicast"]),
        ("all rows", {}, ["no TMA, because its rows wrap around", "cp.async into a ring"]),
        ("column sums", {"num_ctas": 2}, ["no TMA, because its rows wrap around", "2 blocks share the columns"]),
        ("odd rows", {}, ["no TMA, because its mask"]),
        ("", {"num_stages": 20}, ["ring of 9 stages"]),
    ],
)
def test_a_fast_path_is_taken_only_where_it_is_right(backend, twist, options, remarks):
    explanation = run(twist, **options)[0].explain()
    assert all(remark in explanation for remark in remarks), explanation


def test_edited_scheduled_ir_compiles_and_runs(backend):
    compiled, arguments, expected = run("")
    edited = tegula.compile(compiled.asm["scheduled"].replace("stages=3", "stages=2"), target="sm_90a")
    arguments[2][:] = 0
    edited[(1,)](*arguments)
    assert "Cursor<2>" in edited.asm["cuda"]
    np.testing.assert_array_equal(arguments[2], expected)


@pytest.mark.parametrize("twist", ["", "all rows"])
@pytest.mark.parametrize("verified_passes", ["off"])
def test_mangled_scheduled_ir_gives_code_or_a_compilation_error(backend, twist, verified_passes):
    lines, chance, generated = run(twist)[0].asm["scheduled"].splitlines(), random.Random(0), 0
    code = [at for at, line in enumerate(lines) if not line.startswith("location")]
    for _ in range(150):
        mangled, (first, second) = list(lines), chance.sample(code, 2)
        words = mangled[first].split(" ")
        words[chance.randrange(len(words))] = chance.choice(mangled[second].split(" "))
        mangled[first] = chance.choice(["", " ".join(words), mangled[first].replace("=0", "=7").replace("[1", "[0")])
        with contextlib.suppress(CompilationError):
            generated += bool(fit(parse("\n".join(mangled)), Target.named("sm_90a")))
    assert 0 < generated < 150


@tegula.jit
def main(float, shared, NULL, thread, __LINE__, ptx_ld_global_b32, größe):
    int, i = tl.arange(0, 4), thread + __LINE__
    add = tl.load(shared + int) + i * NULL
    tl.device_print('"); %n \\ ??/\n', größe)
    tl.store(float + int, add + ptx_ld_global_b32)


def test_names_and_text_that_mean_something_in_cpp_stay_the_users(backend, capfd):
    result = np.zeros(4, np.int32)
    main[(1,)](result, np.arange(4, dtype=np.int32), 2, 3, 4, 5, 6)
    assert result.tolist() == [19, 20, 21, 22]
    assert backend.name == "gpu" or '"); %n \\ ??/\n' in capfd.readouterr().out
