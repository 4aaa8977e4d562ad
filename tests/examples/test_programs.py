"""The short example programs. They check their own results."""

import runpy

import pytest

from tests.compat.processes import ROOT, RUN, python


@pytest.mark.parametrize(
    ("name", "words"), [("fused_softmax", "matches"), ("seeded_dropout", "Dropped"), ("expert_routing", "busiest")]
)
def test_example(host_backend, capsys, name, words):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert words in capsys.readouterr().out


def test_the_triton_program():
    assert "matches" in python("-c", RUN, "examples/triton_program.py")
