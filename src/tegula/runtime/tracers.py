"""Keeps `torch.compile` out of the launch path, so that a launch ends its graph and runs as it does eagerly.

`torch.compiler.disable` does that for a microsecond a call. This marks the code itself, once, when PyTorch appears.
"""

import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])
unmarked: list[weakref.ref[Any]] = []


def untraced(function: Function) -> Function:
    vars(function)["_torchdynamo_disable"] = True  # stops inlining; the mark on its code stops a trace from starting
    unmarked[:] = [*(each for each in unmarked if each()), weakref.ref(function)]
    mark()
    return unconverted(function)


def unconverted(function: Function) -> Function:
    """`tf.function` runs it, and all that it calls, without rewriting its source."""
    vars(function)["autograph_info__"] = None
    return function


def mark() -> None:
    if "torch" not in sys.modules:
        return
    with suppress(AttributeError, IndexError):  # another PyTorch, or another thread
        functions = [unmarked.pop()() for _ in range(len(unmarked))]
        frames = sys.modules["torch"]._C._dynamo.eval_frame
        with_callees = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        for function in filter(None, functions):
            frames.set_code_exec_strategy(function.__code__, with_callees)
