"""`@heuristics`: a wrapper that computes some of a kernel's keywords from its other arguments."""

from collections.abc import Callable, Mapping
from typing import Any

from tegula.runtime.launch.dispatch import BadCall
from tegula.runtime.launch.interface import KernelInterface, pass_down


class Heuristics(KernelInterface):
    def __init__(self, fn: Any, arg_names: list[str], values: Mapping[str, Callable[[dict[str, Any]], Any]]) -> None:
        for name, heuristic in values.items():
            if not callable(heuristic):
                raise BadCall(f"the heuristic for {name} must be a function of the arguments, not {heuristic!r}")
        self.fn = fn
        self.arg_names = arg_names
        self.values = values

    def _run(
        self, grid: Any, warmup: bool, args: tuple[Any, ...], keywords: dict[str, Any], then: Any = pass_down
    ) -> Any:
        # A keyword would double the cost of calling `zip`.
        named = dict(zip(self.arg_names, args), **keywords) if args else keywords.copy()  # noqa: B905
        named["grid"] = grid
        named["warmup"] = warmup
        for name, heuristic in self.values.items():
            try:
                keywords[name] = named[name] = heuristic(named)
            except KeyError as error:
                if not (error.args and error.args[0] in self.arg_names and error.args[0] not in named):
                    raise
                raise BadCall(f"the heuristic for {name} reads the argument {error}, which is missing") from None
        return then(self.fn, grid, warmup, args, keywords)


def wrapped_kernel(fn: Any, decorator: str) -> Any:
    if not (hasattr(fn, "run") and hasattr(fn, "arg_names")):
        raise BadCall(f"@{decorator} belongs above @jit, but was given {fn!r}")
    return fn


def heuristics(values: Mapping[str, Callable[[dict[str, Any]], Any]]) -> Callable[[Any], Heuristics]:
    """Computes keywords of each launch, in order, from a dictionary of its arguments."""
    return lambda fn: Heuristics(fn, wrapped_kernel(fn, "heuristics").arg_names, values)
