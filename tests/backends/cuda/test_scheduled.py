"""The ops of scheduled IR, as the passes name them."""

import re
from pathlib import Path

import tegula.backends.cuda
from tegula.ir.ops import OPS

_NAMING_OPS = re.compile(r'op\.name (?:[=!]= ("\w+")|(?:not )?in (\([^)]*\)))|made_by(\([^)]*\))')


def test_every_op_that_a_pass_looks_for_is_declared():
    """A comparison with a misspelt name is simply false, and the pass would skip the op in silence."""
    sought = set()
    for module in Path(tegula.backends.cuda.__file__).parent.rglob("*.py"):
        for groups in _NAMING_OPS.findall(module.read_text(encoding="utf-8")):
            sought.update(re.findall(r'"(\w+)"', "".join(groups)))
    assert "mma" in sought
    assert sought - OPS.keys() == set()
