"""Runs Python in a child, since the alias cannot be taken out of a process again."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
RUN = "import sys, tegula.compat; tegula.compat.run_script(sys.argv[1], sys.argv[2:])"


def python(*arguments, folder=ROOT):
    """What the child prints. It must succeed."""
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
