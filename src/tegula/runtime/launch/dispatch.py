"""The two routes of a launch. The full one decides what to do, and the warm one remembers that under the call's key."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from tegula.driver.native import builtin
from tegula.errors import LaunchError
from tegula.runtime.arguments import MISSING, KernelParameter, split
from tegula.runtime.launch import warm
from tegula.runtime.launch.keys import ARGUMENT, CONSTANT
from tegula.runtime.launch.plan import LaunchPlan, ReadyLaunch
from tegula.runtime.observers import OBSERVED, STATE
from tegula.runtime.streams import handing_over, stream_handle, stream_readers
from tegula.runtime.tracers import untraced

if TYPE_CHECKING:
    from tegula.runtime.compile.compiled import CompiledKernel


class BadCall(LaunchError, TypeError):
    """Also a TypeError, as when a Python function is called with the wrong arguments."""


class Dispatcher:
    """Launches one kernel, as `launch(grid, args, keywords)`, `call(grid, *args, **keywords)` or `on_grid(grid)(...)`.

    `plan` works a launch out from a value for each parameter, and the options.
    """

    _is_loaded = False  # whether the warm route's code is, in this process

    def __init__(
        self,
        name: str,
        parameters: Sequence[KernelParameter],
        plan: Callable[[Sequence[Any], dict[str, Any]], LaunchPlan],
    ) -> None:
        self.name = name
        self._plan = plan
        self._is_retired = False
        self._defaults = {each.name: each.default for each in parameters}
        roles = [CONSTANT if each.is_constexpr else ARGUMENT for each in parameters]
        self.table = warm.Table(self._defaults, roles, split, self._miss)
        self.launch: Callable[..., CompiledKernel] = self._warm_up if self._is_loaded else self._launch_in_full
        self.on_grid: Callable[[Any], Callable[..., CompiledKernel]] = partial(partial, self.call)

    @property
    def _is_cold(self) -> bool:
        """Whether no launch so far could have been repeated. Until then, it loads no native code."""
        return self.launch == self._launch_in_full

    @untraced
    def call(self, grid: Any, /, *args: Any, **keywords: Any) -> "CompiledKernel":
        return self.launch(grid, args, keywords)

    def _warm_up(self, grid: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> "CompiledKernel":
        """The warm route is loaded at some kernel's second launch, so that kernels that run once never wait for it."""
        in_python = {"table": self.table, "python_call": self.call, "python_bind": partial(partial, self.call)}
        native_call = builtin(warm.call, warm.Front(native_call=None, **in_python))
        self.on_grid = builtin(warm.bind, warm.Front(native_call=native_call, **in_python))
        self.launch = builtin(warm.launch, self.table)
        Dispatcher._is_loaded = True
        return self.launch(grid, args, keywords)

    def _miss(
        self, grid: Any, args: tuple[Any, ...], keywords: dict[str, Any], key: Any, is_handed_over: bool
    ) -> "CompiledKernel":
        """Some calls are only ready for the warm route after a step in Python."""
        stream = None if "stream" in self._defaults else keywords.get("stream")
        if stream is not None and type(stream) is not int:  # one object may change its handle, and many may share it
            return self.launch(grid, args, keywords | {"stream": stream_handle(stream)})
        if key is None and not is_handed_over:
            with handing_over((*args, *keywords.values()), stream):
                return self.launch(grid, args, keywords, partial(split, held=[]))
        return self._launch_in_full(grid, args, keywords, key)

    def _launch_in_full(
        self, grid: Any, args: tuple[Any, ...], keywords: dict[str, Any], key: Any = None
    ) -> "CompiledKernel":
        mode = STATE.mode
        with self.planned(grid, args, keywords) as plan:
            launch = plan.ready()
            for notice, place in launch.write_notices(in_python=True) if launch.grid[0] else ():
                notice(launch.arrays[place].given)
            if STATE.observers:
                launch.run_observed()
            else:
                launch.run(in_python=self._is_cold)
        if mode is not OBSERVED and not self._is_retired and _may_repeat(plan, launch):
            if self._is_cold:
                self.launch = self._warm_up
            elif key is not None and key[1] is mode:  # another thread may have changed it since the key was read
                self._remember(key, plan, launch)
        return launch.compiled

    def _remember(self, key: Any, plan: LaunchPlan, launch: ReadyLaunch) -> None:
        streams = stream_readers(plan.arguments.views.values(), plan.stream)
        decision = warm.Decision(
            compiled=launch.compiled,
            launch=launch.compiled.launcher(launch.device),
            launch_general=launch.compiled.general_launcher(launch.device),
            stream=streams.current,
            inherited_stream=streams.inherited,
            unchanged=plan.translate().unchanged if plan.translate else None,
            write_notices=launch.write_notices(),
            choice_holds=None,
            chosen=(),
        )
        self.table.remember(key, decision.packed())

    def retire(self) -> None:
        """The kernel has changed and has a new dispatcher, but somebody may have kept a `kernel[grid]` of this one."""
        self._is_retired = True
        self.table.clear()

    def recall(self, args: tuple[Any, ...], keywords: dict[str, Any], mode: Any) -> warm.Decision | None:
        """What the warm route would repeat for this call, unless another thread has changed the mode."""
        if self._is_cold:
            return None
        key, packed = builtin(warm.look_up, self.table)(args, keywords)
        return packed[1] if packed and key[1] is mode else None

    @contextmanager
    def planned(self, grid: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Iterator[LaunchPlan]:
        """What the full route does, with nothing compiled yet. A launch inside is ordered with the arrays' lenders."""
        named, options = self._bind(args, keywords)
        stream = options.get("stream")
        with handing_over(named.values(), stream):
            plan = self._plan(list(named.values()), options)
            plan.grid = grid
            plan.named = named
            plan.stream = None if stream is None else stream_handle(stream)
            yield plan

    def _bind(self, args: Sequence[Any], keywords: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Each parameter's value, and the other keywords."""
        if len(args) > len(self._defaults):
            raise BadCall(f"{self.name} takes {len(self._defaults)} arguments, and was given {len(args)}")
        positional = dict(zip(self._defaults, args, strict=False))
        if twice := positional.keys() & keywords:
            raise BadCall(
                f"{self.name} got multiple values: it is given {min(twice)!r} by position and also by a keyword, a "
                "configuration or a heuristic. Leave one out."
            )
        options = self._defaults | positional | keywords
        named = {name: options.pop(name) for name in self._defaults}
        for name, value in named.items():
            if value is MISSING:
                raise BadCall(f"{self.name} is missing its argument {name!r}")
        return named, options


def _may_repeat(plan: LaunchPlan, launch: ReadyLaunch) -> bool:
    """Whether every call with the same key may do the same, with nothing but its numbers."""
    needs_bounds = plan.device.needs_arrays or launch.compiled.checks_bounds_on(plan.device)
    # No key tells an address on a GPU from any other integer.
    is_keyed = plan.repeatable and plan.arguments.repeatable and not plan.arguments.possible_addresses
    return is_keyed and launch.grid[0] > 0 and not needs_bounds
