"""Routes a call to the shortcut or to the launcher for its form, and teaches them what the full path decided."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from tegula.errors import LaunchError
from tegula.runtime.arguments import MISSING, KernelParameter
from tegula.runtime.launch.launchers import form_of, generate_launcher
from tegula.runtime.launch.machine_code import quickened
from tegula.runtime.launch.plan import Plan, ReadyLaunch, handing_over
from tegula.runtime.launch.shortcuts import generate_shortcut
from tegula.runtime.observers import OBSERVED, STATE
from tegula.runtime.tracers import untraced

if TYPE_CHECKING:
    from tegula.runtime.compile.compiled import CompiledKernel

MOST_KEYS = 4096


class BadCall(LaunchError, TypeError):
    """Also a TypeError, as when a Python function is called with the wrong arguments."""


@dataclass
class _Form:
    written: frozenset[int]  # its keys tell overlaps with these numbers apart
    table: dict[Any, tuple[Any, ...]] = field(default_factory=dict)
    launcher: Any = None


class Dispatcher:
    """`current(grid, *args, **keywords)` launches, and so does `on_grid(grid)(*args, **keywords)`.

    Both are the shortcut once there is one, and `launcher` is the latest form's.
    """

    current: Callable[..., "CompiledKernel"]
    on_grid: Callable[[Any], Callable[..., "CompiledKernel"]]

    def __init__(
        self,
        name: str,
        parameters: Sequence[KernelParameter],
        plan: Callable[[Sequence[Any], dict[str, Any]], Plan],
    ) -> None:
        self.name, self.parameters, self._plan = name, parameters, plan
        self._forms: dict[Any, _Form] = {}
        self._bind = generate_launcher(name, parameters, None, frozenset(), switch=self._bound)
        self._shortcut: tuple[Callable[..., Any], Callable[..., Any]] | None = None
        self._repeated = False  # whether a form has come again, which is when the shortcut is made
        self._use(self._first)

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
        values, options = self._bind(None, *arguments, **keywords)
        with handing_over(values, options.get("stream")):
            return self._plan(values, options)

    def _switch(self, grid: Any, values: Sequence[Any], extra: Sequence[Any], options: dict[str, Any]) -> Any:
        form = self._forms.get(tuple(map(type, values))) or self._forms.get(self._form_of(values))
        if form is None or extra:
            self._bound(grid, values, extra, options)
            return self._miss(None, grid, values, options, None)
        self._use(form.launcher)
        return form.launcher(grid, *values, **_given(options))

    def _use(self, launcher: Callable[..., "CompiledKernel"]) -> None:
        self.launcher = launcher
        self.current, self.on_grid = self._shortcut or (launcher, partial(partial, launcher))

    def _form_of(self, values: Sequence[Any]) -> Any:
        try:
            return tuple(map(form_of, values))
        except (RecursionError, TypeError):  # the full path says what is wrong
            return None

    def _miss(self, form: _Form | None, grid: Any, values: Sequence[Any], options: dict[str, Any], key: Any) -> Any:
        if form and not self._repeated and STATE.mode is not OBSERVED:
            self._repeated, table = True, dict[Any, tuple[Any, ...]]()
            learn = partial(self._learn, table)
            self._shortcut = generate_shortcut(self, self.parameters, table, learn)
            self._use(form.launcher)
            return self.current(grid, *values, **_given(options))
        mode = STATE.mode
        plan, launch, lasting = self._launch_in_full(grid, values, options)
        if not lasting:
            return launch.compiled
        written = launch.compiled.program.written
        if form is None or not written <= form.written:
            form = _Form(written | form.written if form else written)
            callbacks: dict[str, Any] = {
                "switch": self._switch,
                "miss": partial(self._miss, form),
                "look_up": form.table.get,
            }
            form.launcher = generate_launcher(self.name, self.parameters, values, form.written, **callbacks)
            self._forms[self._form_of(values)] = form
            self._use(form.launcher)
        elif key is not None and key[-3] is mode:
            _remember(form.table, key, plan, launch, native=False)
        return launch.compiled

    @untraced
    def _learn(self, table: Any, key: Any, grid: Any, /, *arguments: Any, **keywords: Any) -> Any:
        """The shortcut's miss."""
        mode, (values, options) = STATE.mode, self._bind(grid, *arguments, **keywords)
        plan, launch, lasting = self._launch_in_full(grid, values, options)
        if lasting and key[2] is mode:
            _remember(table, key, plan, launch, native=True)
        return launch.compiled

    def _launch_in_full(
        self,
        grid: Any,
        values: Sequence[Any],
        options: dict[str, Any],
    ) -> tuple[Plan, ReadyLaunch, bool]:
        """Also tells whether later launches may do the same without asking."""
        mode = STATE.mode
        with handing_over(values, options.get("stream")):
            plan = self._plan(values, options)
            plan.grid = grid
            launch = plan.ready()
            for notice, place in launch.write_notices if launch.grid[0] else ():
                notice(launch.arrays[place].given)
            launch.run_observed()
        watched = mode is OBSERVED or getattr(plan.device, "needs_arrays", False)
        watched = watched or launch.compiled.checks_bounds_on(plan.device)
        # No key tells an address on a GPU from any other integer.
        return plan, launch, not watched and plan.repeatable and not plan.arguments.possible_addresses


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _remember(table: dict[Any, tuple[Any, ...]], key: Any, plan: Plan, launch: ReadyLaunch, *, native: bool) -> None:
    """An entry must hold nothing that keeps an array alive. `native` says that native code can read the arrays."""
    if not launch.grid[0]:
        return
    if len(table) >= MOST_KEYS:
        table.clear()
    compiled, device, (stream, inherited) = launch.compiled, launch.device, plan.stream_readers()
    quick, general = quickened(compiled.launcher(device)), compiled.general_launcher(device)
    unchanged = plan.translate().unchanged if plan.translate else None
    notices = tuple((quickened(notice) if native else notice, place) for notice, place in launch.write_notices)
    table[key] = quick, stream, compiled, general, inherited, unchanged, notices
