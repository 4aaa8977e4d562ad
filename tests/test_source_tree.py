"""The folders show the design only while each is small enough to take in."""

from collections import Counter
from pathlib import Path

import tegula

MOST_MODULES = 20


def test_no_folder_has_more_than_twenty_modules():
    modules = Counter(path.parent for path in Path(tegula.__file__).parent.rglob("*.py"))
    assert len(modules) > 10
    assert {folder: count for folder, count in modules.items() if count > MOST_MODULES} == {}
