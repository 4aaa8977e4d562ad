import re
from pathlib import Path

import tegula.language as tl


def test_the_reference_names_everything_public():
    page = (Path(__file__).parents[2] / "docs" / "language.md").read_text()
    named = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", page))))
    assert set(tl.__all__) - named == set()
