"""Routes a call to the launcher for its form, and teaches launchers what the full path decided."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from tegula.errors import LaunchError
from tegula.runtime.arguments import MISSING, KernelParameter
from tegula.runtime.launch import Plan, ReadyLaunch
from tegula.runtime.launchers import form_of, generate_launcher
from tegula.runtime.observers import OBSERVED, STATE
from tegula.runtime.tracers import untraced

if TYPE_CHECKING:
    from tegula.runtime.compiled import CompiledKernel

MOST_KEYS = 4096


class BadCall(LaunchError, TypeError):
    """Also a TypeError, as when a Python function is called with the wrong arguments."""


@dataclass
class _Form:
    written: frozenset[int]  # its keys tell overlaps with these numbers apart
    table: dict[Any, tuple[Any, ...]] = field(default_factory=dict)
    launcher: Any = None


class Dispatcher:
    """`current(grid, *args, **keywords)` launches. `watch` gives a test of whether earlier decisions still hold."""

    def __init__(
        self,
        name: str,
        parameters: Sequence[KernelParameter],
        plan: Callable[[Sequence[Any], dict[str, Any]], Plan],
        watch: Callable[[], Callable[[], bool]] = lambda: lambda: True,
    ) -> None:
        self.name, self.parameters, self._plan, self._watch = name, parameters, plan, watch
        self._forms: dict[Any, _Form] = {}
        self._unchanged: Callable[[], bool] = lambda: False
        self._bind = generate_launcher(name, parameters, None, frozenset(), switch=self._bound)
        self.current: Callable[..., CompiledKernel] = self._first

    @untraced
    def _first(self, grid: Any, /, *arguments: Any, **keywords: Any) -> "CompiledKernel":
        values, options = self._bind(grid, *arguments, **keywords)
        return self._switch(grid, values, (), options)

    def _bound(self, grid: Any, values: Sequence[Any], extra: Sequence[Any], options: dict[str, Any]) -> Any:
        if extra:
            raise BadCall(f"{self.name} takes {len(values)} arguments, and was given {len(values) + len(extra)}")
        for parameter, value in zip(self.parameters, values, strict=True):
            if value is MISSING:
                raise BadCall(f"{self.name} is missing its argument {parameter.name!r}")
        return values, options

    def plan(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> Plan:
        for parameter in self.parameters[: len(arguments)]:
            if parameter.name in keywords:
                raise BadCall(
                    f"{self.name} is given {parameter.name!r} by position and also by a keyword, a configuration or a "
                    "heuristic. Leave one out."
                )
        return self._plan(*self._bind(None, *arguments, **keywords))

    def _switch(self, grid: Any, values: Sequence[Any], extra: Sequence[Any], options: dict[str, Any]) -> Any:
        if not self._unchanged():
            self._forms, self._unchanged = {}, self._watch()
        form = self._forms.get(tuple(map(type, values))) or self._forms.get(self._form_of(values))
        if form is None or extra:
            self._bound(grid, values, extra, options)
            return self._miss(None, grid, values, options, None)
        self.current = form.launcher
        return form.launcher(grid, *values, **{name: value for name, value in options.items() if value is not None})

    def _form_of(self, values: Sequence[Any]) -> Any:
        try:
            return tuple(map(form_of, values))
        except (RecursionError, TypeError):  # the full path says what is wrong
            return None

    def _miss(self, form: _Form | None, grid: Any, values: Sequence[Any], options: dict[str, Any], key: Any) -> Any:
        mode, forms, unchanged = STATE.mode, self._forms, self._unchanged
        plan = self._plan(values, options)
        plan.grid = grid
        launch = plan.ready()
        launch.run_observed()
        if mode is OBSERVED or getattr(plan.device, "needs_arrays", False) or not plan.repeatable or not unchanged():
            return launch.compiled
        written = launch.compiled.program.written
        if form is None or not written <= form.written:
            form = _Form(written | form.written if form else written)
            callbacks: dict[str, Any] = {
                "switch": self._switch,
                "miss": partial(self._miss, form),
                "look_up": form.table.get,
            }
            form.launcher = generate_launcher(
                self.name, self.parameters, values, form.written, unchanged=unchanged, **callbacks
            )
            forms[self._form_of(values)] = form
            self.current = form.launcher
        elif key is not None and key[-3] is mode and launch.grid[0]:
            if len(form.table) >= MOST_KEYS:
                form.table.clear()
            form.table[key] = _entry(launch, plan.stream_reader())
        return launch.compiled


def _entry(launch: ReadyLaunch, stream: Callable[[], int]) -> tuple[Any, ...]:
    """It must hold nothing that keeps an array alive."""
    compiled, device = launch.compiled, launch.device
    return compiled.launcher(device), stream, compiled, compiled.general_launcher(device)
