"""The verdicts and the tables of benchmarks.training. tests/compat/inductor/models.py trains its models."""

import math

import pytest

from benchmarks.training.results import Row, Standing, Training, kernels_table, steps_table

EAGER = Standing(Training([2.0, 1.0], [1.0, 0.1], 1), step_ms=9)


@pytest.mark.parametrize(
    ("losses", "norms", "passes"),
    [
        ([2.01, 1.01], [1.0, 0.101], True),
        ([2.0, 1.1], [1.0, 0.1], False),
        ([2.0, math.nan], [1.0, 0.1], False),
        ([2.0, 1.0], [1.0, 0.2], False),
    ],
)
def test_a_run_passes_only_along_eagers_losses_and_gradients(losses, norms, passes):
    row = Row("llama", "default", EAGER, tegula=Standing(Training(losses, norms, 1)))
    assert row.passes == passes
    assert ("DIFFERS" in steps_table([row])) != passes


def test_a_failure_leaves_the_other_rows_their_speeds():
    triton = Standing(Training([2.0, 1.0], [1.0, 0.1], 30, 40), 6, 2, {"add": 30, "sum": 10})
    tegula = Standing(Training([2.0, 1.0], [1.0, 0.1], 15, 50), 4, 2, {"add": 5, "sum": 15})
    timed = Row("llama", "default", EAGER, triton, tegula)
    failed = Row("flex", "default", EAGER, triton, Standing(error="timed out\nits output"))
    lines = steps_table([failed, timed]).splitlines()
    assert not failed.passes and lines[2].endswith("FAILS: timed out")
    assert lines[-1].split()[2:7] == ["1.500", "2.000", "1.000", "2.000", "0.800"]
    assert [line.split()[0] for line in kernels_table(timed).splitlines()[1:]] == ["sum", "add"]
