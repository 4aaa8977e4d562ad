"""A kernel is the text that was imported, whatever happens to its file afterwards."""

import importlib
import linecache
import sys

import numpy as np
import pytest

import tegula
from tegula.errors import CompilationError

HEAD = "import tegula\nimport tegula.language as tl\n"


def kernel(name, operation):
    return f"@tegula.jit\ndef {name}(x):\n    tl.store(x, tl.load(x) {operation})\n"


def factory(operation):
    inner = "".join(f"    {line}\n" for line in kernel("made", operation).splitlines())
    return f"def make():\n{inner}    return made\n"


def result(function):
    function[(1,)](x := np.full(1, 10, np.float32))
    return x[0]


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield tmp_path / "edited.py"
    sys.modules.pop("edited", None)


def imported(file, text):
    file.write_bytes((HEAD + text).encode() if isinstance(text, str) else text)
    return importlib.import_module("edited")


@pytest.mark.parametrize("text", [None, "", "(", kernel("double", "* 2") + kernel("negate", "* -3")])
def test_editing_or_deleting_the_file_changes_no_kernel(file, text):
    module = imported(file, kernel("negate", "* -1") + factory("+ 5") + kernel("wrong", "* missing"))
    if text is None:
        file.unlink()
    else:
        file.write_text(HEAD + text)
    linecache.clearcache()
    assert (result(module.negate), result(module.make())) == (-10, 15)
    with pytest.raises(CompilationError, match=r"edited.py:13:\d+: .*\n    tl.store\(x, tl.load\(x\) \* missing\)"):
        result(module.wrong)


def test_reloading_gives_the_new_kernels_and_leaves_the_old(file):
    module = imported(file, kernel("scale", "* 2") + factory("+ 1"))
    scale, make = module.scale, module.make
    file.write_text(HEAD + kernel("scale", "* 30") + factory("+ 20"))
    importlib.reload(module)
    assert [result(each) for each in (scale, make(), module.scale, module.make())] == [20, 11, 300, 30]


def test_a_kernel_that_is_first_decorated_after_an_edit_is_found_or_refused(file):
    module = imported(file, factory("+ 1") + "def plain(x):\n    tl.store(x, 7)\n")
    file.write_text(HEAD + "def plain(x):\n    tl.store(x, 7)\n" + factory("+ 20"))
    assert result(tegula.jit(module.plain)) == 7
    with pytest.raises(CompilationError, match="was edited after it was imported and before made was decorated"):
        result(module.make())


@pytest.mark.parametrize(
    ("start", "newline", "encoding"),
    [("", "\r\n", "utf-8-sig"), ("", "\r", "utf-8"), ("# coding: latin-1\n\f\n", "\n", "latin-1")],
)
def test_a_file_may_have_any_form_that_python_reads(file, start, newline, encoding):
    text = start + HEAD + kernel("scale", "* len('éé')")
    assert result(imported(file, text.replace("\n", newline).encode(encoding)).scale) == 20


def test_a_file_may_lie_in_a_folder_of_any_name(file, monkeypatch):
    folder = file.parent / "a\"b\\c'é"
    folder.mkdir()
    monkeypatch.syspath_prepend(folder)
    double = imported(folder / file.name, kernel("double", "* 2")).double
    assert result(double) == 20
    assert "a_b" in double.for_target("sm_90a").compile(np.zeros(1, np.float32)).asm["ptx"]
