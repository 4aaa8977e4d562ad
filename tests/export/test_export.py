import ctypes
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import tegula
import tegula.language as tl
from tegula.driver import Buffer, devices

INVALID_ARGUMENT, KERNEL_FAILED = 1, 5


@tegula.jit
def accumulate(x, y, scale, n, x_stride, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(y + at, at < n) + scale * tl.load(x + at * x_stride, at < n), at < n)


def add(x, y, scale=1.0):
    accumulate[(tegula.cdiv(len(y), 16),)](x, y, scale, len(y), x.strides[0] // x.itemsize, 16)
    return y


def floats(count=48):
    return np.arange(count, dtype=np.float32)


class Library:
    def __init__(self, function, examples, folder, name="exported"):
        tegula.export(function, examples, folder, name)
        self.header = (folder / f"{name}.h").read_text()
        self.symbols = ctypes.CDLL(str(folder / f"lib{name}.so"))
        self._function, self.last_error = self.symbols[name], self.symbols[f"{name}_last_error"]
        self.last_error.restype = ctypes.c_char_p

    def __call__(self, *arrays):
        addresses = (array.ctypes.data if isinstance(array, np.ndarray) else array for array in arrays)
        return self._function(*map(ctypes.c_void_p, addresses), None)


@pytest.mark.parametrize("place", [pytest.param(-1, id="cpu"), pytest.param(0, id="gpu", marks=pytest.mark.gpu)])
def test_a_cpp_program_calls_a_tuned_matmul_with_aligned_and_unaligned_pointers(place, tmp_path):
    (m, n, k), device = (192, 160, 144), devices()[place]
    examples = [Buffer.from_numpy(np.ones(shape, np.float32), device) for shape in ((m, k), (k, n))]
    tegula.export(lambda a, b: tegula.ops.matmul(a, b, config="tune"), examples, tmp_path / "new", "product")
    assert sorted(path.name for path in (tmp_path / "new").iterdir()) == ["libproduct.so", "product.h"]
    command = ["g++", "-Wall", "-Werror", f"-DM={m}", f"-DN={n}", f"-DK={k}", Path(__file__).with_name("multiply.cpp")]
    subprocess.run([*command, "-Inew", "-Lnew", "-lproduct", "-Wl,-rpath,$ORIGIN/new"], cwd=tmp_path, check=True)
    output = subprocess.run([tmp_path / "a.out"], capture_output=True, text=True, timeout=60).stdout
    assert output.splitlines() == [f"shift {shift}: {m * n} right" for shift in (0, 1)]


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    table = floats()[::-1]

    def function(x, scale, new):
        zeroed, filled = np.zeros(48, np.float32), np.full(48, 7, np.float32)
        add(add(table, add(x, zeroed, scale)), filled)
        add(filled, new)
        return {"sum": add(filled, np.zeros(48, np.float32)), "same": new}

    examples = [floats(96)[::-2], 0.5, floats()]
    library = Library(function, examples, tmp_path_factory.mktemp("chain"))
    assert_array_equal(examples[2], floats())
    return library


def test_the_header_names_and_describes_each_array(chain):
    assert "exported(const float *x, float *new_, float *result_sum, tegula_stream stream);" in chain.header
    assert "read     float32, shape [48], strides [-2]" in chain.header
    assert not hasattr(chain.symbols, "tegula_run")


def test_constants_workspaces_and_their_first_contents_are_kept_for_each_call_and_thread(chain):
    def call(shift):
        x, new, result = (floats(96) * shift)[::-2], np.ones(48 + shift, np.float32)[shift:], floats()
        assert chain(x, new, result) == 0
        assert_array_equal(result, 7 + x / 2 + floats()[::-1])
        assert_array_equal(new, result + 1)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call, range(40)))


def test_bad_pointers_give_a_status_and_a_message(chain):
    x, y = floats(96)[::-2], floats(96)
    for arrays, message in [
        ((None, y, y[48:]), b"x is a null pointer"),
        ((x, y.ctypes.data + 2, floats()), b"the address of new_ is not a multiple of its elements' 4 bytes"),
        ((x, y, y[47:]), b"result_sum overlaps new_, and one of them is written"),
        ((x, x.base, y), b"new_ overlaps x, and one of them is written"),
    ]:
        assert (chain(*arrays), chain.last_error()) == (INVALID_ARGUMENT, message)
    assert chain(x, y, y[48:]) == 0


def test_a_failed_assertion_gives_its_message_as_text(tmp_path):
    @tegula.jit(debug=True)
    def positive(x, unused):
        tl.device_assert(tl.load(x + tl.program_id(0)) >= 0, '100%s "né" \\ ??/ */')

    library = Library(lambda *x: positive[(4,)](*x), [floats(4), floats(0)], tmp_path)
    assert library(floats(4), None) == 0
    assert library(np.array([1, 1, -1, 1], np.float32), None) == KERNEL_FAILED
    assert '100%s "né" \\ ??/ */' in library.last_error().decode() and b"program (2, 0, 0)" in library.last_error()


def test_pytorch_examples_with_strides_and_a_split_product(tmp_path):
    a, b = torch.zeros(256, 24, dtype=torch.bfloat16).T, torch.zeros(256, 16, dtype=torch.bfloat16)
    library = Library(lambda pair: tegula.ops.matmul(*pair, split_k=2), [(a, b)], tmp_path)
    assert "(const void *pair_0, const void *pair_1, void *result, " in library.header
    x, y = (np.random.default_rng(0).integers(-1, 2, (256, side)) for side in (24, 16))
    result = np.empty((24, 16), ml_dtypes.bfloat16)
    assert library(x.astype(result.dtype), y.astype(result.dtype), result) == 0
    assert_array_equal(result.astype(int), x.T @ y)


@tegula.jit
def follow(addresses, y):
    tl.store(y, tl.load(tl.load(addresses).to(tl.pointer_type(tl.float32))))


def doubled_afterwards(x, y):
    add(x, y)[:] *= 2


def table_changed_between(x, y):
    table = floats()
    add(table, y)
    table += 1
    add(table, y)


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda x, y: x + y, "launched no kernel"),
        (lambda x: x, "cannot be called with 2 example arguments"),
        (lambda x, y: add(x * 2, y), "x of accumulate is computed or changed outside"),
        (lambda x, y: add(x, y) + 1, "result is computed or changed outside"),
        (lambda x, y: add(x, y.copy()), "result is computed or changed outside"),
        (lambda x, y: add(x, floats()).size, "could not see what is written to y of accumulate"),
        (doubled_afterwards, "y is computed or changed outside"),
        (table_changed_between, "x of accumulate is computed or changed outside"),
        (lambda x, y: add(x, y, float(x[5])), "changed between two calls"),
        (lambda x, y: add(x, y, random.random()), "changed between two calls"),
        (lambda x, y: add(x, np.zeros(48, np.float32))[:8], "result is part of a larger array"),
        (lambda x, y: follow[(1,)](np.array([x.ctypes.data]), y), "makes a pointer from an integer"),
    ],
)
def test_a_function_that_a_library_could_not_repeat_is_refused(function, message, tmp_path):
    with pytest.raises(tegula.TegulaError, match=message):
        tegula.export(function, [floats(), floats()], tmp_path, "refused")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["", "2x", "a-b", "../up", "new", "tegula_run", "malloc", "exp", None])
def test_a_name_that_c_cannot_have_is_refused(name, tmp_path):
    with pytest.raises(tegula.TegulaError, match=r"cannot name|reserved"):
        tegula.export(add, [floats(), floats()], tmp_path, name)
    assert not list(tmp_path.iterdir())


def test_other_mistakes_name_the_way_out(tmp_path, monkeypatch):
    examples = [floats(), floats()]
    with pytest.raises(tegula.TegulaError, match="list or a tuple"):
        tegula.export(add, floats(), tmp_path, "add")
    (tmp_path / "file").touch()
    with pytest.raises(tegula.TegulaError, match="cannot write the library"):
        tegula.export(add, examples, tmp_path / "file", "add")
    monkeypatch.setenv("TEGULA_INTERPRET", "1")
    with pytest.raises(tegula.TegulaError, match="Unset TEGULA_INTERPRET"):
        tegula.export(add, examples, tmp_path, "add")
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(tegula.TegulaError, match=r"no-such-compiler was not found\. Install gcc"):
        tegula.export(add, examples, tmp_path, "add")


def test_names_that_mean_something_in_c_stay_the_users(tmp_path):
    def function(TEGULA_OK, INT32_MAX, tegula_stream, größe):
        for x in TEGULA_OK, INT32_MAX, tegula_stream:
            add(x, größe)

    arrays = [floats() for _ in range(4)]
    library = Library(function, arrays, tmp_path / 'a"b\\*/ é$x')
    assert library(*arrays) == 0
    assert_array_equal(arrays[3], 4 * floats())


@tegula.jit
def pick(indices, x, y):
    at = tl.arange(0, 4)
    tl.store(y + at, tl.load(x + tl.load(indices + at)))


def pick_checked(indices, x):
    assert (indices % 2 == 0).all()
    pick[(1,)](indices, x, y := np.empty(4, np.float32))
    return y


@pytest.mark.parametrize("example", [[0, 0, 0, 0], [4, 2, 6, 8]])
@pytest.mark.parametrize(
    "function, message",
    [
        (lambda indices, y: pick[(1,)](indices + 1, floats(), y), "indices of pick is computed or changed outside"),
        (lambda indices, y: add(floats(), y, float(indices[0])), "changed between two calls"),
        (lambda indices, y: add(y[:4], indices.astype(np.float32)), "result is computed or changed outside"),
    ],
)
def test_what_is_computed_from_integers_outside_kernels_is_refused(function, message, example, tmp_path):
    with pytest.raises(tegula.TegulaError, match=message):
        tegula.export(function, [np.array(example), floats()], tmp_path, "refused")


@pytest.mark.parametrize("function", [pick_checked, lambda indices, x: pick[(1,)](indices, floats(), x)])
def test_integers_that_only_kernels_use_may_change(function, tmp_path):
    library = Library(function, [np.array([4, 2, 6, 8]), floats()], tmp_path)
    arrays = [np.array([1, 3, 5, 47]), floats(), floats(4)][: 3 if function is pick_checked else 2]
    assert library(*arrays) == 0
    assert arrays[-1][:4].tolist() == [1, 3, 5, 47]
