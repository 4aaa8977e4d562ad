"""A long run: `python -m tests.fuzz --backend cpu --seeds 0:1000`."""

import argparse
import os
import sys
import tempfile
import traceback

from tests.backends import NAMES
from tests.fuzz.comparison import failure, shrink
from tests.fuzz.generator import generate


def span(text):
    start, stop = map(int, text.split(":"))
    return range(start, stop)


def main():
    parser = argparse.ArgumentParser(
        "python -m tests.fuzz", description="Compares random kernels with the interpreter."
    )
    parser.add_argument("--backend", choices=NAMES, default="cpu", help="`interpreter` checks each pass instead")
    parser.add_argument("--seeds", type=span, default=range(100), metavar="A:B", help="from A up to B")
    parser.add_argument("--shrink", action="store_true", help="delete the statements that a failure does not need")
    arguments, failed = parser.parse_args(), []
    for seed in arguments.seeds:
        print(f"seed {seed}", end="\r", file=sys.stderr, flush=True)  # so that a crash leaves its seed behind
        if failure(case := generate(seed), arguments.backend):
            failed.append(seed)
            case = shrink(case, arguments.backend) if arguments.shrink else case
            print(f"# seed {seed}: {case.programs} programs, (n, m, stride, steps) = {case.numbers}, {case.options}")
            print(case.source, *traceback.format_exception(failure(case, arguments.backend), limit=-3), flush=True)
    print(f"{len(failed)} of {len(arguments.seeds)} seeds failed", *failed)
    return bool(failed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["TEGULA_CACHE_DIR"]:
        sys.exit(main())
