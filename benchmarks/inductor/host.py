"""Inductor's kernels on the CPU, under Tegula and as its own C++: python -m benchmarks.inductor.host --help

Each row is a forward and a backward pass. Only the time inside generated kernels counts, not that of products.
"""

import copy
import re
import time
from collections import Counter
from collections.abc import Callable
from types import SimpleNamespace
from typing import Annotated, Any

import typer
from typer import Option

import tegula.compat

_BACKENDS = {"Tegula": "triton", "C++": "cpp"}


class Entrant:
    def __init__(self, model: Any, inputs: list[Any], backend: str, clock: Callable[[], float]) -> None:
        import torch
        from torch._inductor.codecache import PyCodeCache

        self.model = copy.deepcopy(model)
        self.inputs = inputs
        self.clock = clock
        self.seconds: Counter[str] = Counter()
        self.least: dict[str, float] = {}
        torch.compiler.reset()
        PyCodeCache.cache_clear()
        self.compiled = torch.compile(self.model, dynamic=False, options={"cpu_backend": backend})
        self.gradient: Any = None
        self.results = self.step()
        for module in PyCodeCache.modules:
            self._time_kernels(vars(module))

    def _time_kernels(self, names: dict[str, Any]) -> None:
        for name, kernel in list(names.items()) if "call" in names else ():
            if name.startswith("cpp_fused"):
                names[name] = self._timed(name, kernel)
            elif re.match("triton_[a-z]+_fused", name):
                names[name] = SimpleNamespace(run=self._timed(name, kernel.run))

    def _timed(self, name: str, run: Callable[..., Any]) -> Callable[..., None]:
        def timed(*arguments: Any, **keywords: Any) -> None:
            start = self.clock()
            run(*arguments, **keywords)
            self.seconds[name] += self.clock() - start  # type: ignore[assignment]

        return timed

    def step(self) -> list[Any]:
        """Gives the result and the gradients."""
        import torch

        self.seconds.clear()
        result = self.compiled(*self.inputs)
        if self.gradient is None:
            self.gradient = result.detach().cos()
        leaves = [each for each in (*self.inputs, *self.model.parameters()) if each.requires_grad]
        gradients = torch.autograd.grad(result, leaves, self.gradient)
        for name, seconds in self.seconds.items():
            self.least[name] = min(self.least.get(name, seconds), seconds)
        return [result.detach(), *gradients]


def main(
    only: Annotated[str, Option(help="A regular expression for the rows.")] = "",
    threads: Annotated[int, Option(help="With one, the clock is the thread's CPU time.")] = 1,
    turns: Annotated[int, Option(help="Each kernel's least time counts.")] = 7,
    kernels: Annotated[bool, Option(help="List each kernel's time.")] = False,
) -> None:
    """Times Inductor's kernels on the CPU. A speed above 1 means that Tegula is faster than the C++."""
    tegula.compat.install()  # which must come before PyTorch's compiler is imported
    import torch

    from benchmarks.inductor.blocks import BLOCKS

    torch.set_num_threads(threads)
    clock = time.thread_time if threads == 1 else time.perf_counter
    agrees = True
    for name in filter(re.compile(only).search, BLOCKS):
        torch.manual_seed(0)
        model, inputs = BLOCKS[name]()
        entrants = {}
        for who, backend in _BACKENDS.items():
            entrant = entrants[who] = Entrant(model, inputs, backend, clock)
            for _ in range(turns):
                entrant.step()
        ours, theirs = entrants.values()
        pairs = zip(ours.results, theirs.results, strict=True)
        error = max(float((found - expected).norm() / expected.norm()) for found, expected in pairs)
        agrees &= error < 1e-2
        mine, other = (sum(each.least.values()) for each in (ours, theirs))
        print(f"{name:16} {other / mine:5.2f}x  {mine * 1e3:7.2f} ms beside {other * 1e3:7.2f}  error {error:.0e}")
        for kernel, seconds in (*ours.least.items(), *theirs.least.items()) if kernels else ():
            shown = kernel if len(kernel) <= 85 else f"{kernel[:24]}…{kernel[-60:]}"
            print(f"    {seconds * 1e3:7.3f} ms  {shown}")
    raise typer.Exit(0 if agrees else 1)


if __name__ == "__main__":
    typer.run(main)
