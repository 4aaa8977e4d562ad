"""The comparison and the report of benchmarks.inductor, which need neither Triton nor a GPU."""

import math

import pytest

from benchmarks.inductor.results import Difference, Row, Timing, kernels_table, totals


def timing(triton_us, tegula_us, error=0.0):
    return Timing("X128 w4 s1", Difference("out", error, 0.02), triton_us, tegula_us)


def row(index, timing, *, is_template=False, **fields):
    return Row("model", index, "triton_poi_fused_add", is_template, 2, 1, timing=timing, **fields)


def test_each_kind_of_kernel_has_its_mean_and_a_wrong_one_is_in_none():
    rows = [
        row(0, timing(8, 1)),
        row(1, timing(10, 20), retuned=[timing(10, 5)]),
        row(2, timing(30, 10), is_template=True),
        row(3, timing(90, 1, error=0.5)),
        row(4, timing(90, 1), retuned=[timing(90, 1, error=math.inf)]),
        row(5, None, error="timed out"),
    ]
    lines = totals(rows).splitlines()
    assert lines[0] == "3 of 6 kernels agree with Triton"
    assert lines[1].startswith("Pointwise and reduction: 2.000x in geometric mean, over 2 of 5; 1 under 0.95x")
    assert lines[2].endswith("over 1 of 3; 1 under 0.95x; worst 0.50x, model 1 poi_add")
    assert lines[3].startswith("FlexAttention: 3.000x")
    assert lines[4].startswith(f"All, in the best candidate: {(8 * 2 * 3) ** (1 / 3):.3f}x")
    assert lines[5] == "Over all launches: Triton 96 µs, Tegula 62 µs"
    table = kernels_table(rows)
    assert table.count("DIFFERS") == 2
    assert "FAILS: timed out" in table


def test_one_wrong_element_among_many_is_found():
    torch = pytest.importorskip("torch")
    from benchmarks.inductor.comparison import worst_difference

    expected = {"x": torch.ones(10_000), "index": torch.arange(8), "n": 3}
    expected["x"][0] = math.nan
    found = {"x": expected["x"].clone(), "index": torch.arange(8), "n": 3}
    assert worst_difference(expected, found).error == 0
    found["x"][77] = 2
    assert worst_difference(expected, found) == Difference("x", pytest.approx(0.5, rel=1e-3), 2e-3)
    found["index"][0] = 1
    assert worst_difference(expected, found) == Difference("index", 1 / 8, 1e-5)
    found["x"][5] = math.nan
    assert worst_difference(expected, found).error == math.inf
