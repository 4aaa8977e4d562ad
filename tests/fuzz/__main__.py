"""A long run: `python -m tests.fuzz --backend cpu --seeds 0:20000 --jobs 16`."""

import argparse
import os
import sys
import tempfile
import time
from collections import defaultdict
from functools import partial

from tests.backends import NAMES
from tests.fuzz.case import Case
from tests.fuzz.comparison import Failure, failure
from tests.fuzz.generator import THEMES, generate
from tests.fuzz.shrinking import shrink
from tests.fuzz.workers import Worker, check_all

_MOST_LISTED = 30


def seeds(text: str) -> list[int]:
    result: list[int] = []
    for part in text.split(","):
        start, _, stop = part.partition(":")
        result += range(int(start), int(stop)) if stop else [int(start)]
    return result


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m tests.fuzz", description="Compares random kernels with the interpreter."
    )
    parser.add_argument("--backend", choices=NAMES, default="cpu", help="`interpreter` checks each pass instead")
    parser.add_argument("--seeds", type=seeds, default="0:100", metavar="A:B,C", help="from A up to B, and C")
    parser.add_argument("--theme", choices=THEMES, help="write kernels of this kind only")
    parser.add_argument("--jobs", type=positive, default=1, metavar="N", help="the number of processes")
    parser.add_argument("--timeout", type=positive, default=60, metavar="SECONDS", help="after which a kernel hangs")
    parser.add_argument("--show", type=int, default=3, metavar="N", help="print the source of this many failures")
    parser.add_argument("--shrink", action="store_true", help="first remove what those failures do not need")
    return parser.parse_args()


def _shrunk(case: Case, found: Failure, worker: Worker) -> tuple[Case, Failure]:
    failures = [found]

    def still_fails(smaller: Case) -> bool:
        worker.begin(smaller)
        again = worker.finish()
        if again and again.kind == found.kind:
            failures.append(again)
        return failures[-1] is again

    return shrink(case, still_fails), failures[-1]


def _summarise(failures: dict[int, Failure], count: int, seconds: float) -> None:
    print(f"{len(failures)} of {count} kernels failed, in {seconds:.0f} s")
    by_kind = defaultdict(list)
    for seed in sorted(failures):
        by_kind[failures[seed].kind].append(str(seed))
    for kind, listed in by_kind.items():
        print(f"{len(listed):6} {kind}: {','.join(listed[:_MOST_LISTED])}")


def _run(arguments: argparse.Namespace, workers: list[Worker]) -> bool:
    started = time.monotonic()
    failures = {}
    cases = ((seed, generate(seed, arguments.theme)) for seed in arguments.seeds)
    for seed, found in check_all(cases, workers):
        if found:
            failures[seed] = found
        if found and len(failures) <= _MOST_LISTED:
            print(f"seed {seed}, {found.kind}: {found.message.splitlines()[0]}", flush=True)
    seconds = time.monotonic() - started
    for seed in sorted(failures)[: arguments.show]:
        case = generate(seed, arguments.theme)
        found = failures[seed]
        if arguments.shrink:
            case, found = _shrunk(case, found, workers[0])
        print(f"\n# seed {seed}\n{case}\n{found.kind}: {found.message}\n", flush=True)
    _summarise(failures, len(arguments.seeds), seconds)
    return bool(failures)


def main() -> bool:
    arguments = _arguments()
    # The processes fill the cores. Two threads still let programs overlap.
    os.environ.setdefault("TEGULA_NUM_THREADS", "2")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    check = partial(failure, backend=arguments.backend)
    workers = [Worker(check, arguments.timeout) for _ in range(arguments.jobs)]
    with tempfile.TemporaryDirectory() as os.environ["TEGULA_CACHE_DIR"]:
        try:
            return _run(arguments, workers)
        finally:
            for worker in workers:
                worker.stop()


if __name__ == "__main__":
    sys.exit(main())
