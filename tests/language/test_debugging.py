"""What `debug=True` checks, and what `print` shows."""

import inspect

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tests.language.tiles import positions


@tegula.jit
def positive_sum(a, b):
    for _ in range(2):
        if a != b:
            tl.device_assert(a + b >= 0, "negative")
    return a + b


@tegula.jit
def checked_sums(x, SCAN: tl.constexpr):
    index = tl.arange(0, 6)
    row = tl.load(x + index)
    tl.store(x + index, tl.associative_scan(row, 0, positive_sum) if SCAN else tl.reduce(row, 0, positive_sum))


@pytest.mark.parametrize("scan", [False, True])
def test_a_combining_function_may_assert(backend, scan):
    x = np.arange(6, dtype=np.float32)
    checked_sums[(1,)](x, scan, debug=True)
    assert x.tolist() == ([0, 1, 3, 6, 10, 15] if scan else [15] * 6)
    if not backend.is_cuda:  # where a failed assertion ends the context
        x[3] = -100
        with pytest.raises(RuntimeError, match="negative"):
            checked_sums[(1,)](x, scan, debug=True)


@tegula.jit
def arithmetic(x, KIND: tl.constexpr):
    a, b = tl.load(x), tl.load(x + 1)
    if KIND == "+":
        a += b
    elif KIND == "-":
        a = a - b
    elif KIND == "*":
        a = tl.mul(a, b)
    elif KIND == "negate":
        a = -a
    else:
        a = tl.add(a, b, sanitize_overflow=False) + (tl.randint(a, b) & 0).to(a.dtype)
    tl.store(x, a)


@pytest.mark.parametrize(
    ("kind", "dtype", "fits", "overflows"),
    [
        ("+", np.int32, (2**31 - 2, 1), (2**31 - 1, 1)),
        ("-", np.uint8, (1, 1), (0, 1)),
        ("*", np.uint32, (2**16, 2**16 - 1), (2**32 - 1, 2**32 - 1)),
        ("negate", np.int16, (-(2**15) + 1, 0), (-(2**15), 0)),
    ],
)
def test_overflow_fails_under_debug(host_backend, kind, dtype, fits, overflows):
    arithmetic[(1,)](np.array(fits, dtype), kind, debug=True)
    arithmetic[(1,)](np.array(overflows, dtype), kind)
    arithmetic[(1,)](np.array(overflows, dtype), kind, debug=True, sanitize_overflow=False)
    x = np.array(overflows, dtype)
    with pytest.raises(tegula.LaunchError, match=rf"(?s)test_debugging\.py.*{np.dtype(dtype)} overflow"):
        arithmetic[(1,)](x, kind, debug=True)
    assert x[0] == overflows[0]


def test_the_library_and_unsanitized_arithmetic_may_wrap(backend):
    x = np.array([2**31 - 1, 1], np.int32)
    arithmetic[(1,)](x, "wrap", debug=True)
    assert x[0] == -(2**31)


@tegula.jit
def access(x, y, start, KIND: tl.constexpr):
    index = start + tl.arange(0, 8)
    if KIND == "load":
        tl.store(y, tl.sum(tl.load(x + index, index != 8)))
    elif KIND == "store":
        tl.store(tl.where(index % 2 == 0, x, y) + index, 1, index != 8)
    elif KIND == "block":
        tl.store(y, tl.sum(tl.make_tensor_descriptor(x + start, [7], [1], [8]).load([0])))
    else:
        tl.atomic_cas(x + start + 6, 0, 1)


@pytest.mark.parametrize("kind", ["load", "store", "block", "swap"])
def test_an_access_out_of_bounds_is_an_error_at_its_line_on_the_cpu(kind):
    x, y = np.zeros(8, np.int32), np.zeros(8, np.int32)
    for _ in range(4):
        access[(1,)](x, y, 1, kind, debug=True)
    for start in (-7, 2, 1 << 30):
        if kind != "store" or abs(start) > 8:  # just past one array may lie the other
            with pytest.raises(tegula.LaunchError, match=r"test_debugging\.py:\d+.* out of the bounds of x"):
                access[(1,)](x, y, start, kind, debug=True)


def test_a_view_may_reach_the_rest_of_its_storage_under_debug():
    x, y = np.ones(16, np.int32), np.zeros(1, np.int32)
    access[(1,)](x[4:6], y, -4, "load", debug=True)
    assert y[0] == 8


@tegula.jit
def printing(x):
    tile = tl.load(x + positions((2, 3)))
    print("tile =", tile)
    print(tile.shape, tile.dtype, None, "100%")
    print(f"row {tl.program_id(0)}: {tile[1]:.2f}", (tile[0, 1], 2), tile[0] > 0, sep="; ")
    print(tl.arange(0, 1000), f"{tile[1, 2].to(tl.int8):#x}", tl.full((), 2**64 - 1, tl.uint64))


def test_print_shows_tiles_as_arrays(host_backend, capfd):
    printing[(1,)](np.array([0, 0.5, -10, 3, 4, 255], np.float16))
    assert capfd.readouterr().out.replace("pid (0, 0, 0) ", "> ").splitlines() == [
        "> tile =",
        "[[  0 0.5 -10]",
        " [  3   4 255]]",
        "> (2, 3) fp16 None 100%",
        "> row 0: [  3.00   4.00 255.00]; (0.5, 2); [0 1 0]",
        "> [  0   1   2 ... 997 998 999] 0x7f 18446744073709551615",
    ]


def test_print_compiles_for_a_gpu_and_its_ir_reads_back():
    text = printing.compile(np.zeros(6, np.float16)).asm["ir"]
    assert "tile =: " in tegula.compile(text, "sm_90a").asm["cuda"]


def test_a_notebook_shows_a_mistake_without_the_compilers_frames():
    with pytest.raises(tegula.CompilationError) as caught:
        printing[(1,)](3)
    shown = "\n".join(caught.value._render_traceback_())
    assert "printing[(1,)](3)" in shown and "a pointer is needed here" in shown
    assert shown.count('File "') == 1


def test_every_function_and_class_has_a_docstring_and_a_signature():
    for module in (tl, tl.extra.cuda, tl.extra.libdevice, tl.target_info):
        for name in module.__all__:
            if callable(member := getattr(module, name)):
                assert member.__doc__, name
                assert inspect.signature(member.__init__ if isinstance(member, type) else member)
