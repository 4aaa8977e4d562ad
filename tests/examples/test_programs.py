"""The example programs, and the Python blocks of the README and the manual, all run."""

import re
import runpy

import pytest

from tests.compat.processes import ROOT, RUN, python

BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if BLOCK.search(page.read_text())]


@pytest.mark.parametrize(
    ("name", "words"), [("fused_softmax", "matches"), ("seeded_dropout", "Dropped"), ("expert_routing", "busiest")]
)
def test_example(host_backend, capsys, name, words):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert words in capsys.readouterr().out


def test_the_triton_program():
    assert "matches" in python("-c", RUN, "examples/triton_program.py")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_blocks_run_as_one_program(page, tmp_path):
    text, program = page.read_text(), ""
    for block in BLOCK.finditer(text):  # each line keeps its number
        program += "\n" * (text.count("\n", 0, block.start(1)) - program.count("\n")) + block[1]
    script = tmp_path / f"{page.stem}_page.py"
    script.write_text(program + "print('reached the end')\n")
    assert python(script, folder=tmp_path).endswith("reached the end\n")
