"""The comparison and the report of benchmarks.packages, which need none of the packages."""

import json
import math
import tarfile

import numpy as np
import pytest

from benchmarks.kernels import Code, Kernel, archive, write_code
from benchmarks.packages import report
from benchmarks.packages.results import Baseline, Measurement, Row, difference, write_results
from benchmarks.packages.tuning import spread


def row(triton_us, tegula_us, difference=0.0):
    return Row(Measurement(kernel_us={"k": triton_us}), Measurement(kernel_us={"k": tegula_us}), difference)


def test_the_difference_is_the_worst_outputs():
    expected = [np.array([3.0, 4.0]), np.array([100.0])]
    assert difference(expected, [np.array([3.0, 4.5]), np.array([101.0])]) == pytest.approx(0.1)


@pytest.mark.parametrize("found", [[np.array([1.0, np.nan])], [np.array([1.0, np.inf])], [np.ones(3)], []])
def test_a_missing_or_non_finite_output_differs(found):
    assert difference([np.ones(2)], found) == math.inf


def test_elements_that_triton_leaves_non_finite_are_not_compared():
    assert difference([np.array([1.0, np.nan])], [np.array([1.0, 7.0])]) == 0


def test_a_wrong_or_failed_row_is_named_and_is_in_no_mean():
    rows = {"fast": row(8, 1), "slow": row(1, 2), "wrong": row(100, 1, 0.5), "skipped": Row()}
    rows["failed"] = Row(tegula=Measurement(error="crashed"))
    totals = report.totals(rows)
    assert "2 of 5 workloads agree" in totals
    assert "Device time: 2.000x in geometric mean, over 2 of 5; 1 under 0.95x; worst 0.50x, slow" in totals
    statuses = ["agrees 0e+00", "agrees 0e+00", "DIFFERS 5e-01", "not run", "Tegula FAILS: crashed"]
    assert all(map(str.endswith, report.workloads_table(rows).splitlines()[1:], statuses))


def test_each_kernel_has_its_own_ratio():
    rows = {"w": Row(Measurement(kernel_us={"a": 6, "b": 1}), Measurement(kernel_us={"a": 2, "b": 4}))}
    lines = [line.split()[:5] for line in report.kernels_table(rows).splitlines()[1:]]
    assert lines == [["w", "a", "6.0", "2.0", "3.00"], ["w", "b", "1.0", "4.0", "0.25"]]


def test_candidates_are_spread_over_the_whole_list():
    assert spread(range(12), 3) == [2, 6, 10]
    assert spread(range(2), 3) == [0, 1]
    assert spread(range(12), 1) == [6]


def test_results_and_a_baseline_are_read_as_they_were_written(tmp_path):
    measurement = Measurement(1.5, 2.5, kernel_us={"k": 3.0}, kernels=[Kernel("k", registers=40)])
    Baseline({"device": "H100"}, {"a.b": measurement}, {"a.b": [np.arange(3.0)]}).save(tmp_path / "triton.npz")
    loaded = Baseline.load(tmp_path / "triton.npz")
    assert loaded.measurements == {"a.b": measurement}
    assert loaded.samples["a.b"][0].tolist() == [0, 1, 2]
    write_results(tmp_path / "packages.json", loaded.about, {"a.b": Row(measurement)})
    assert json.loads((tmp_path / "packages.json").read_text())["rows"]["a.b"]["triton"]["kernel_us"] == {"k": 3.0}


def test_the_variants_of_a_kernel_keep_their_own_files(tmp_path):
    codes = [Code(Kernel("k"), {"cu": text}) for text in (b"first", b"second")]
    write_code(tmp_path / "code" / "w", "tegula", codes)
    write_code(tmp_path / "code" / "w", "triton", codes[:1])
    archive(tmp_path / "code", tmp_path / "code.tar.xz")
    with tarfile.open(tmp_path / "code.tar.xz") as file:
        texts = [file.extractfile(f"w/{name}").read() for name in ("k.cu", "k-2.cu", "k.triton.cu")]
    assert texts == [b"first", b"second", b"first"]


def test_there_are_46_workloads_besides_those_held_out():
    pytest.importorskip("torch")
    from benchmarks.packages.workloads import HELD_OUT, WORKLOADS

    assert len(WORKLOADS.keys() - HELD_OUT.keys()) == 46
    assert len(HELD_OUT) == 10
