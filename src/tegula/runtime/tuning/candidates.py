"""A kernel's configurations with the arguments of one launch: what each compiles to, and which of them do not."""

import math
import os
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from tegula.errors import CompilationError
from tegula.frontend.signature import identity
from tegula.ir.options import HINTS
from tegula.runtime.arguments import arrays_in
from tegula.runtime.arrays import view_of
from tegula.runtime.compile.compiled import CompiledKernel
from tegula.runtime.config import Config
from tegula.runtime.descriptors import TensorDescriptor
from tegula.runtime.devices import device_of
from tegula.runtime.launch.interface import plan_of
from tegula.runtime.launch.plan import LaunchPlan, ReadyLaunch
from tegula.runtime.options import strict_target
from tegula.runtime.streams import following, handing_over, stream_for, stream_readers
from tegula.runtime.tuning.tuner import show_progress

if TYPE_CHECKING:
    from tegula.runtime.tuning.autotuner import Autotuner

_MOST_THREADS = 16


def _has_descriptor(value: Any) -> bool:
    return any(map(_has_descriptor, value)) if isinstance(value, tuple) else isinstance(value, TensorDescriptor)


class Candidates:
    """`close` lets go of compile errors, since one that is raised leads back here, and so to the arguments."""

    def __init__(self, kernel: "Autotuner", grid: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> None:
        self.kernel = kernel
        self.name = kernel.base_fn.__name__
        self.grid = grid
        self.arguments = arguments
        self.keywords = keywords
        self.named = dict(zip(kernel.arg_names, arguments, strict=False)) | keywords
        self.has_descriptors = any(map(_has_descriptor, self.named.values()))  # whose blocks a hook may set
        arrays = (pair for item in self.named.items() for pair in arrays_in(*item))
        chosen = None if "stream" in kernel.arg_names else keywords.get("stream")
        with handing_over(self.named.values(), chosen):
            self.views = {name: view_of(array, name) for name, array in arrays}
        self.device = device_of(self.views)
        self.selected_stream, self.library_stream = stream_readers(self.views.values())
        self.stream = stream_for(self.views.values(), chosen)
        self.failures: dict[Config, CompilationError] = {}
        self._launches: dict[Config, tuple[CompiledKernel, int]] = {}  # the code, and the number of programs

    def close(self) -> None:
        self.failures.clear()

    def on_stream(self) -> AbstractContextManager[None]:
        """For hooks, whose work must be in the launch's stream."""
        return following(self.views.values(), self.stream)

    def plan(self, config: Config, named: dict[str, Any]) -> LaunchPlan:
        """`named` are the launch's arguments, or stand for them."""
        given = [named[name] for name in self.kernel.arg_names[: len(self.arguments)]]
        arguments = [*given, *self.arguments[len(given) :]]  # the launch names any that are too many
        keywords = self.kernel.keywords_with(config, {name: named[name] for name in self.keywords})
        return plan_of(self.kernel.fn, self.grid, arguments, keywords)

    def ready(self, config: Config, plan: LaunchPlan) -> ReadyLaunch:
        launch = plan.ready()
        self._launches[config] = launch.compiled, math.prod(launch.grid)
        return launch

    def launch_of(self, config: Config) -> tuple[CompiledKernel, int]:
        """The code and the number of programs, for a configuration that has just passed `builds`."""
        if config not in self._launches:
            self.ready(config, self.plan(config, self.named))
        return self._launches[config]

    def binds_hints(self, config: Config) -> bool:
        """Whether the warps are not the tuner's to change."""
        is_given = {"num_warps", "num_stages"} & {*self.kernel.arg_names, *self.keywords}
        return bool(is_given or self.launch_of(config)[0].metadata.binding_hints)

    def builds(self, config: Config, *, load: bool = True) -> bool:
        """Whether the configuration compiles, and with `load` whether the device takes it."""
        if config in self._launches:
            return config not in self.failures
        # Other hooks are not run, as they would run again before the launch.
        if config.pre_hook and self.has_descriptors:
            with self.on_stream():
                config.pre_hook(self.named | config.all_kwargs())
        return self._builds(config, self.plan(config, self.named), load)

    def _builds(self, config: Config, plan: LaunchPlan, load: bool = True) -> bool:
        try:
            compiled = plan.compile()
            if load:  # only the device knows all that does not fit it
                compiled.launcher(plan.device)
        except CompilationError as error:
            self.fail(config, error)
        return config not in self.failures

    def fail(self, config: Config, error: CompilationError) -> None:
        self.failures[config] = error.with_traceback(None)  # whose frames hold the arguments

    def first_that_builds(self, configs: Sequence[Config], *, load: bool) -> Config:
        for config in configs:
            if self.builds(config, load=load):
                return config
        raise self._failure()

    def _failure(self) -> CompilationError:
        """Apart from the frame that raises it, where a variable would form a cycle that keeps the arguments alive."""
        config, error = next(iter(self.failures.items()))
        error.add_note(f"No configuration of {self.name} compiles. This is the error for {config!r}.")
        return error

    def compile_all(self, plans: dict[Config, LaunchPlan]) -> Generator[Config, None, None]:
        """Those that build, in order. They compile side by side, and closing the iterator cancels the rest."""
        pool = ThreadPoolExecutor(min(len(plans), os.cpu_count() or 1, _MOST_THREADS))
        try:
            outcomes = zip(plans, pool.map(self._builds, plans, plans.values()), strict=True)
            for done, (config, is_built) in enumerate(outcomes, 1):
                show_progress(f"Tuning {self.name}: compiled {done} of {len(plans)}")
                if is_built:
                    yield config
        finally:
            pool.shutdown(cancel_futures=True)

    def distinct(self, configs: Sequence[Config]) -> list[Config]:
        """On a CPU, the first of each group of configurations that differ only in hints, and so run the same code."""
        if not self.device.target.startswith("cpu") or strict_target():  # a hint may decide whether a GPU takes it
            return list(configs)
        kept: list[Config] = []
        for config in configs:
            if not any(self._is_same_on_cpu(config, earlier) for earlier in kept):
                kept.append(config)
        return kept

    def _is_same_on_cpu(self, config: Config, earlier: Config) -> bool:
        keywords = config.all_kwargs()
        earlier_keywords = earlier.all_kwargs()
        names = (keywords.keys() | earlier_keywords.keys()) - HINTS
        if any(identity(keywords.get(name)) != identity(earlier_keywords.get(name)) for name in names):
            return False
        if config.pre_hook != earlier.pre_hook:
            return False
        # A hint may also reach the kernel as a parameter, through a heuristic, or by `num_warps()`.
        earlier_plan = self.plan(earlier, self.named)
        if self.plan(config, self.named).arguments.signature != earlier_plan.arguments.signature:
            return False
        try:
            return earlier_plan.translate is not None and not earlier_plan.translate().asks_for_warps
        except CompilationError:
            return False
