"""Compile time grows linearly with a kernel's depth and length. Counts stand in for times, which are noisy."""

import cProfile
import importlib.util
import pstats

import numpy as np
import pytest

import tegula
import tegula.language as tl


def arrays():
    return np.zeros(4, np.float32), np.zeros(4, np.float32)


def nest(folder, depth):
    """A kernel whose loops all carry one index."""
    lines = ["import tegula", "import tegula.language as tl", "@tegula.jit", "def nest(x, out, m):"]
    lines.append(" j = tl.arange(0, 128)")
    lines += [f" {' ' * level}for i{level} in range(m):" for level in range(depth)]
    lines.append(f" {' ' * depth}j = (j + 16) % m")
    lines.append(f" {' ' * depth}tl.store(out + j, tl.load(x + j))")
    path = folder / f"nest{depth}.py"
    path.write_text("\n".join(lines) + "\n")
    specification = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module.nest


def calls_to_compile(kernel):
    with cProfile.Profile() as profile:
        kernel.for_target("cpu").compile(*arrays(), 48)
    return pstats.Stats(profile).total_calls


def test_twice_the_nested_loops_take_about_twice_the_work(tmp_path, monkeypatch):
    monkeypatch.setenv("TEGULA_CACHE_DIR", str(tmp_path / "cache"))
    calls_to_compile(nest(tmp_path, 1))  # which imports the back end
    shallow, deep = (calls_to_compile(nest(tmp_path, depth)) for depth in (4, 8))
    assert deep < 3 * shallow


@tegula.jit
def many_stores(x, out, m, COUNT: tl.constexpr, WIDTH: tl.constexpr):
    j = tl.arange(0, WIDTH)
    row = tl.load(x + j)
    for i in tl.static_range(COUNT):
        tl.store(out + i * WIDTH + j, row + i, j + i < m)


@pytest.mark.parametrize(("width", "counts"), [(32, (60, 90)), (4, (200, 210))])
def test_more_stores_do_not_give_llvm_a_function_with_more_branches(width, counts):
    """Its time grows with the square of a function's loops."""
    most_branches = []
    for count in counts:
        x, out = np.arange(width, dtype=np.float32), np.zeros((count, width), np.float32)
        text = many_stores[(1,)](x, out, 80, count, width).asm["llvm"]
        sums = np.arange(count)[:, None] + x
        np.testing.assert_array_equal(out, sums * (sums < 80))
        most_branches.append(max(function.count("br i1") for function in text.split("\ndefine ")))
    assert most_branches[0] == most_branches[1] > 0
