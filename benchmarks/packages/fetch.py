"""Fetches the pinned packages, and keeps the few megabytes of them that the workloads need.

python -m benchmarks.packages.fetch [FOLDER]
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import typer

from benchmarks.packages.loading import FOLDER, REAL_MODULES

_WHOLE = ("einops", "fla", "flag_gems", "liger_kernel", "sageattention", "sqlalchemy", "tqdm", "yaml")
_NEEDED = (
    *(f"{name}/**/*.py" for name in _WHOLE),
    *(name.replace(".", "/") + ".py" for name in REAL_MODULES),
    "flag_gems/runtime/backend/_nvidia/**/*.yaml",
    "vllm/model_executor/layers/*/**/configs/*H100_80GB_HBM3*.json",
)
_UNNEEDED = re.compile(
    r"flag_gems/runtime/backend/_(?!nvidia/)\w+/"  # other makers' GPUs
    r"|liger_kernel/(chunked_loss|megatron|transformers)/"
    r"|sqlalchemy/(testing|dialects/(mssql|mysql|oracle))/"
)


def install(folder: Path) -> None:
    """Without their dependencies or C++ parts. Mamba's setup imports the PyTorch that is installed."""
    requirements = Path(__file__).with_name("requirements.txt")
    options = ["--no-deps", "--no-build-isolation", "--no-compile", f"--target={folder}", f"-r{requirements}"]
    environment = os.environ | {"MAMBA_FORCE_BUILD": "TRUE", "MAMBA_SKIP_CUDA_BUILD": "TRUE"}
    subprocess.run([sys.executable, "-m", "pip", "install", *options], env=environment, check=True)


def copy_needed(installed: Path, folder: Path) -> None:
    for pattern in _NEEDED:
        for path in installed.glob(pattern):
            relative = path.relative_to(installed)
            if _UNNEEDED.match(relative.as_posix()):
                continue
            copy = folder / relative
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)


def main(folder: Path = typer.Argument(FOLDER)) -> None:  # noqa: B008
    with tempfile.TemporaryDirectory() as installed:
        install(Path(installed))
        copy_needed(Path(installed), folder)


if __name__ == "__main__":
    typer.run(main)
