import pytest

from tegula.bench.suites.convolutions import PASSES, Layer
from tests.bench.test_suites import machine, states  # noqa: F401


@pytest.mark.parametrize("which", PASSES)
def test_both_entrants_agree_with_the_float64_reference(machine, which):  # noqa: F811
    layer = Layer("float32", 2, 3, 5, 8, 3, 2, channels_last=which != "input")
    assert states(machine, layer.contest(which, machine)) == {"Tegula": "timed", "PyTorch": "timed"}
