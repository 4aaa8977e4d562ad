"""Keeps Python's cycle collector out of the passes.

Ops and their results refer to each other, and live until a pipeline ends. Collections on the way free nothing, and
count them as old, which soon sets off a full one. Beside PyTorch, that takes longer than the passes do.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from tegula.locks import without_forks


@contextmanager
def collector_paused() -> Iterator[None]:
    """Only the thread that paused it resumes it, so threads that overlap cannot keep it paused for long."""
    if not gc.isenabled():
        yield
        return
    with without_forks():  # a child would never resume it
        gc.disable()
        try:
            yield
        finally:
            gc.enable()
