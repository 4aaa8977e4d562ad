"""`tegula run --device cpu` and `-m`."""

import pytest

import tegula
from tegula.compat import install
from tests.compat.processes import python


def test_pytest_runs_tests_that_were_written_for_a_gpu():
    pytest.importorskip("torch")
    suite = "-q", "--noconftest", "-p", "no:cacheprovider", "tests/compat/gpu_suite.py"
    assert "[100%]" in (output := python("-m", "tegula", "run", "--device", "cpu", "-m", "pytest", *suite))
    assert output.startswith(".............. ")


@pytest.mark.parametrize("switch", [{"device": "cuda"}, {"strict": "cpu"}, {"strict": "h100"}, {"strict": "sm_70"}])
def test_a_bad_switch_is_named(switch):
    with pytest.raises(tegula.TegulaError, match=next(iter(switch.values()))):
        install(**switch)
