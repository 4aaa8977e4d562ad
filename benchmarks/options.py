"""The options that both commands take."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

OUT = Path("scratch/results")

Out = Annotated[Path, Option(help="The folder for the results.")]
Dump = Annotated[bool, Option("--dump", help="Archive each launched kernel's IR, code and explain().")]
CompileOnly = Annotated[bool, Option("--compile-only", help="With no GPU, compile each launch for an H100.")]
Compiler = Annotated[Literal["tegula", "triton"], Option(help="The one that --compile-only uses.")]
Seconds = Annotated[float, Option(help="When to stop measuring, and report what there is.")]
