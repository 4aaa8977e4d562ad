"""The `tegula` command. A mistake gives one message and the status 1; each command imports only what it uses."""

import ast
import codecs
import contextlib
import importlib
import os
import re
import runpy
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text
from typer import Argument, Option

import tegula
from tegula import cache
from tegula.errors import CompilationError, DeviceError, TegulaError, users_frames
from tegula.requirements import require
from tegula.runtime import observers
from tegula.runtime.compile.compiled import CompiledKernel

_Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. The default is the first GPU, or else the CPU.")]

app = typer.Typer(
    help="A tile-kernel compiler that runs Triton's language on CPUs and NVIDIA GPUs.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
cache_app = typer.Typer(help="Show or empty the cache of compiled kernels and tuning results.")
app.add_typer(cache_app, name="cache")


def _console() -> Console:
    console = Console(markup=False, highlight=False, emoji=False)
    console.width = console.width if console.is_terminal else 160  # a log should not fold its tables
    return console


def _print_facts(facts: dict[str, Any]) -> None:
    for name, value in facts.items():
        print(f"{name:{max(map(len, facts))}}  {value}")


def _device(name: str | None) -> Any:
    *gpus, cpu = tegula.driver.devices()
    if name is None:
        return gpus[0] if gpus else cpu
    named = {"cpu": cpu} | {f"cuda:{index}": gpu for index, gpu in enumerate(gpus)}
    device = named.get("cuda:0" if name == "cuda" else name)
    if device is None:
        raise DeviceError(f"there is no device {name!r}. This machine has {', '.join(named)}.")
    return device


@contextlib.contextmanager
def _users_code() -> Iterator[None]:
    """Reports a failure of the user's program as Python would, without the command's frames."""
    try:
        yield
    except Exception as error:
        report = traceback.TracebackException.from_exception(error)
        own = users_frames(report.stack)
        if isinstance(error, TegulaError):
            place = f"\n  reached from {own[-1].filename}:{own[-1].lineno}" if own else ""
            raise TegulaError(f"{error}{place}") from None
        report.stack[:] = own
        print("".join(report.format()), end="", file=sys.stderr)
        raise typer.Exit(1) from None


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"tegula {tegula.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


@app.command()
def bench(
    suites: Annotated[list[str] | None, Argument(help="Suites to run, or 'all'. With none, they are listed.")] = None,
    quick: Annotated[bool, Option("--quick", help="A few rows and a few turns.")] = False,
    only: Annotated[str, Option(help="Keep the rows whose names contain this text.")] = "",
    device: _Device = None,
    threads: Annotated[int | None, Option(min=1, max=1024, help="CPU threads, for every entrant.")] = None,
    turns: Annotated[int | None, Option(min=1, help="Timed turns for each entrant.")] = None,
    seed: Annotated[int, Option(min=0, help="Chooses the data, and the work that the suite 'wide' draws.")] = 0,
    save: Annotated[str | None, Option(metavar="LABEL", help="Save the results under this label.")] = None,
    compare: Annotated[str | None, Option(metavar="LABEL", help="Compare with saved results.")] = None,
    fail_on_regression: Annotated[bool, Option("--fail-on-regression", help="Fail if any row is slower.")] = False,
    tolerance: Annotated[float, Option(min=0, max=100, help="Percent lost before a row is a regression.")] = 5,
    folder: Annotated[Path, Option(help="Where results are saved.")] = Path("bench-results"),
    chart: Annotated[Path | None, Option(help="Draw the speed-ups into this .png, .svg or .pdf file.")] = None,
) -> None:
    """Check and time Tegula beside its peers."""
    from tegula.bench.machine import BenchMachine
    from tegula.bench.session import SessionSettings, run_suites
    from tegula.bench.suites import SUITES

    if not suites:
        return _print_facts({name: suite.title for name, suite in SUITES.items()})
    if unknown := [name for name in suites if name not in (*SUITES, "all")]:
        raise TegulaError(f"there is no suite {unknown[0]!r}. The suites are {', '.join(SUITES)}.")
    chosen = SUITES if "all" in suites else {name: SUITES[name] for name in suites}
    settings = SessionSettings(
        quick, only, turns, threads, folder, save, compare, fail_on_regression, tolerance / 100, chart
    )
    if faults := run_suites(_console(), BenchMachine(_device(device), seed), chosen, settings):
        raise TegulaError("\n  ".join(["the benchmark failed", *faults]))


class _Launched(observers.Observer):
    def __init__(self) -> None:
        self.kernels: dict[CompiledKernel, None] = {}

    def launching(self, launch: Any) -> contextlib.AbstractContextManager[Any]:
        self.kernels[launch.compiled] = None
        return contextlib.nullcontext()


def _kernels_in(path: Path, arguments: list[str], target: str | None) -> list[CompiledKernel]:
    if path.suffix != ".py":
        data = path.read_bytes()
        if data.removeprefix(codecs.BOM_UTF8).startswith(b"TEGULA"):
            return [tegula.load(path)]
        return [tegula.compile(data.decode(errors="replace"), target)]
    launched = _Launched()
    with _users_code(), observers.observing(launched, all_threads=True), contextlib.redirect_stdout(sys.stderr):
        try:
            tegula.compat.run_script(path, arguments)
        except SystemExit as stop:
            if stop.code:
                raise
    return list(launched.kernels)


@app.command(context_settings={"ignore_unknown_options": True})
def explain(
    file: Annotated[Path, Argument(help="A Python script, a saved kernel, or IR text.")],
    arguments: Annotated[list[str] | None, Argument(help="The script's own arguments.")] = None,
    kernel: Annotated[str | None, Option(help="Only the kernels of this name.")] = None,
    target: Annotated[str | None, Option(help="Compile for cpu, sm_80, sm_90a and so on. Needs no GPU.")] = None,
    show: Annotated[str | None, Option(help="Print code instead: ir, scheduled, cuda, ptx, llvm or asm.")] = None,
) -> None:
    """Say how each load, dot and store was lowered, for every kernel that a script launches."""
    from tegula.runtime.compile.program import checked_target

    found = _kernels_in(file, arguments or [], target and checked_target(target))
    chosen = [each for each in found if kernel in (None, each.name)]
    if not chosen:
        names = ", ".join(dict.fromkeys(each.name for each in found))
        raise TegulaError(f"{file} has no kernel {kernel!r}, only {names}" if names else f"{file} launched no kernel")
    failures = []
    for each in chosen:
        try:
            if target not in (None, each.target):
                each = CompiledKernel(each.program, each.slots, str(target), each.variation)
        except CompilationError as error:
            failures.append(f"{each.name} does not compile for {target}: {error}")
            continue
        stages = [stage for stage in each.asm if stage != "cubin"]
        if show not in (None, *stages):
            raise TegulaError(f"a kernel for {each.target} has no {show!r} to show. It has {', '.join(stages)}.")
        print(f"== {each.name} for {each.target}", file=sys.stderr if show else sys.stdout, flush=True)
        print((each.asm[show] if show else each.explain()).rstrip() + "\n", flush=True)
    if failures:
        raise TegulaError("\n".join(failures))


def _example(text: str, device: Any) -> Any:
    """A number, or an array of zeros for text such as "float32[128,64]"."""
    if match := re.fullmatch(r"(\w+)\[([0-9, ]*)\]", text):
        array = tegula.driver.Buffer([int(side) for side in re.findall(r"\d+", match[2])], match[1], device)
        array.zero()
        return array
    with contextlib.suppress(SyntaxError, ValueError):
        number = ast.literal_eval(text)
        if type(number) in (bool, int, float):
            return number
    raise TegulaError(f"the example {text!r} is neither a number nor an array such as 'float32[128,64]'")


def _definitions(source: str) -> dict[str, Any]:
    if not source.endswith(".py"):
        try:
            return vars(importlib.import_module(source))
        except (ModuleNotFoundError, TypeError, ValueError) as error:
            raise TegulaError(f"cannot import {source!r}: {error}") from None
    if not os.path.isfile(source):
        raise TegulaError(f"there is no file {source}")
    sys.path.insert(0, os.path.dirname(os.path.abspath(source)))
    return runpy.run_path(os.path.abspath(source), run_name=Path(source).stem)


@app.command(context_settings={"ignore_unknown_options": True})
def export(
    function: Annotated[
        str, Argument(help="FILE.py:NAME or MODULE:NAME, of a function that launches kernels or calls ops.")
    ],
    examples: Annotated[list[str], Argument(help="Its arguments: numbers, and arrays such as 'float32[128,64]'.")],
    folder: Annotated[Path, Option(help="Where the header and the library go.")] = Path(),
    name: Annotated[str | None, Option(help="The library's name. The default is the function's.")] = None,
    device: _Device = None,
) -> None:
    """Write a header and a shared library, for C and C++ programs with no Python."""
    source, _, attribute = function.rpartition(":")
    if not source:
        raise TegulaError(f"{function!r} names no function. Write FILE.py:NAME or MODULE:NAME.")
    name = name or attribute
    arguments = [_example(text, _device(device)) for text in examples]
    with _users_code():
        found = _definitions(source).get(attribute)
        if not callable(found):
            raise TegulaError(f"{source} has no function {attribute!r}")
        tegula.export(found, arguments, folder, name)
    print(f"Wrote {folder / f'{name}.h'} and {folder / f'lib{name}.so'}")


def _cache_summary() -> str:
    entries = cache.entries()
    used = decimal(sum(entry.size for entry in entries))
    return f"{cache.folder()}: {len(entries)} entries, {used} of {cache.size_limit() >> 20} MiB"


@cache_app.callback(invoke_without_command=True)
def _cache(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        print(_cache_summary())


@cache_app.command("list")
def list_cache() -> None:
    """The entries by kernel, the most recently used first."""
    kernels: dict[str, list[cache.Entry]] = {}
    for entry in reversed(cache.entries()):
        kernels.setdefault(entry.kernel, []).append(entry)
    table = Table("Kernel", "Compiled", "Tuned", "Size", box=None, pad_edge=False)
    for name, entries in kernels.items():
        counts = (str(sum(entry.kind == kind for entry in entries)) for kind in ("artifact", "tuning"))
        table.add_row(Text(name), *counts, decimal(sum(entry.size for entry in entries)))
    _console().print(table if kernels else "The cache is empty.")


@cache_app.command()
def trim(megabytes: Annotated[int, Argument(min=0, help="The size to keep, in MiB.")]) -> None:
    """Remove the least recently used entries until the rest fit."""
    removed = cache.trim(megabytes << 20)
    print(f"Removed {len(removed)} entries, {decimal(sum(entry.size for entry in removed))}.")


@cache_app.command()
def clear() -> None:
    """Remove every entry. Other files in the folder stay."""
    trim(0)


@app.command()
def info() -> None:
    """Show the versions, the devices and the cache."""
    from tegula.backends.cuda import nvrtc
    from tegula.bench.machine import BenchMachine, versions

    *gpus, cpu = tegula.driver.devices()
    facts = versions() | {"cpu": BenchMachine(cpu).hardware()}
    facts |= {f"cuda:{index}": f"{BenchMachine(gpu).hardware()}, {gpu.target}" for index, gpu in enumerate(gpus)}
    if not gpus:
        facts["cuda"] = "no NVIDIA GPU with a working driver was found"
    try:
        facts["NVRTC"] = nvrtc.version()
    except DeviceError as error:
        facts["NVRTC"] = str(error)
    settings = {name: value for name, value in sorted(os.environ.items()) if name.startswith("TEGULA_")}
    _print_facts(facts | {"cache": _cache_summary()} | settings)


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    script: Annotated[str, Argument(help="A Python program that imports triton, or packages that do.")],
    arguments: Annotated[list[str] | None, Argument(help="The script's own arguments.")] = None,
    module: Annotated[bool, Option("-m", help="The program is a module, as for `python -m`.")] = False,
    device: Annotated[str | None, Option(help="With cpu, a program that asks PyTorch for cuda gets the CPU.")] = None,
    strict: Annotated[
        str | None, Option(metavar="TARGET", help="Refuse what Triton refuses, and also compile for this GPU.")
    ] = None,
    no_tune: Annotated[bool, Option("--no-tune", help="Take each tuner's first valid configuration.")] = False,
) -> None:
    """Run a Triton program unchanged."""
    from tegula.compat.alias import install, run_module, run_script

    if no_tune:
        os.environ["TEGULA_TUNE"] = "0"
    install(device, strict)
    run_program = run_module if module else run_script
    with _users_code():
        run_program(script, arguments or [])


def main(arguments: list[str] | None = None) -> None:
    try:
        require("typer", typer.__version__)
        app(arguments, prog_name="tegula")
    except (TegulaError, OSError, MemoryError) as error:
        message = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error
        print(f"error: {str(message) or 'out of memory'}", file=sys.stderr)
        sys.exit(1)
