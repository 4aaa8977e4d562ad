"""The README and the manual name all that is public, their links lead somewhere, and their samples run."""

import importlib
import re
import shlex
import subprocess

import pytest
import typer.main

from tegula import cli
from tests.compat.processes import ROOT, python

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
MODULES = {
    "api.md": ["", ".compat", ".driver", ".frameworks.torch", ".ops", ".ops.blocksparse", ".testing"],
    "language.md": [".language", ".language.extra", ".language.extra.cuda", ".language.extra.libdevice"],
}


def blocks(page, language):
    return [block for block in BLOCK.finditer(page.read_text()) if block[1] == language]


def prose(page):
    return BLOCK.sub("", page.read_text())


def commands(page):
    return [shlex.split(line, comments=True) for block in blocks(page, "sh") for line in block[2].splitlines()]


def named_in(page):
    """The words in code spans, where `a{b,c}` stands for `ab` and `ac` as in a shell."""

    def expanded(word):
        if not (choice := re.search(r"\{(.*?)\}", word)):
            return word.split(",")
        return [each for part in choice[1].split(",") for each in expanded(word.replace(choice[0], part, 1))]

    spans = " ".join(re.findall(r"`([^`]+)`", prose(page)))
    return {name for word in re.findall(r"(?:\w|\{[\w,]+\})+", spans) for name in expanded(word)}


@pytest.mark.parametrize("name", MODULES)
def test_every_public_name_is_in_the_manual(name):
    public = {each for module in MODULES[name] for each in importlib.import_module(f"tegula{module}").__all__}
    assert public - named_in(ROOT / "docs" / name) == set()


def test_every_command_and_option_is_in_the_manual():
    text, program = (ROOT / "docs" / "command-line.md").read_text(), typer.main.get_command(cli.app)
    options = [each for command in (program, *program.commands.values()) for each in command.params]
    wanted = [f"tegula {name}" for name in program.commands] + [each.opts[0] for each in options]
    assert [words for words in wanted if words.startswith(("tegula", "--")) and words not in text] == []


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)(?:#([\w-]+))?\)", prose(page)):
            target = page.parent / path if path else page
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE) if anchor and target.exists() else []
            anchors = ["", *(re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings)]
            if not target.exists() or anchor not in anchors:
                broken.append((page.name, path, anchor))
    assert broken == []


def test_every_tegula_command_in_a_sample_is_well_formed():
    program = typer.main.get_command(cli.app)
    samples = [words[1:] for page in PAGES for words in commands(page) if words[:1] == ["tegula"]]
    assert samples
    for name, *words in samples:
        words = words[: words.index(">")] if ">" in words else words
        given = program.commands[name].make_context(name, words).params
        assert "'--" not in repr(given), f"tegula {name} would take an option for an argument: {given}"


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_a_pages_python_runs_as_one_program_and_its_c_calls_what_that_exports(page, tmp_path):
    text, program = page.read_text(), ""
    for block in blocks(page, "python"):  # each line keeps its number
        program += "\n" * (text.count("\n", 0, block.start(2)) - program.count("\n")) + block[2]
    script = tmp_path / f"{page.stem}_page.py"
    script.write_text(program + "print('reached the end')\n")
    assert python(script, folder=tmp_path).endswith("reached the end\n")
    for block in blocks(page, "c"):
        (tmp_path / "main.c").write_text(block[2])
        [build] = (words for words in commands(page) if words[:1] == ["cc"])
        subprocess.run(build, cwd=tmp_path, check=True)
        subprocess.run([tmp_path / "a.out"], cwd=tmp_path, check=True, timeout=60)
