"""`@jit`: a function that is compiled for each kind of arguments that it is launched with."""

import inspect
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Any, Self, SupportsIndex

from tegula.errors import CompilationError
from tegula.frontend.signature import Constant
from tegula.ir.options import Options
from tegula.language.pickling import reference_to
from tegula.language.source import SourceFunction
from tegula.runtime import tracers
from tegula.runtime.arguments import MISSING, OPTIONS, Arguments, KernelParameter, alias_groups, options_of
from tegula.runtime.compiled import CompiledKernel, Slot
from tegula.runtime.descriptions import source_digest
from tegula.runtime.devices import device_of, interpreter, interpreting
from tegula.runtime.dispatch import Dispatcher
from tegula.runtime.launch import Plan, stream_handle
from tegula.runtime.program import Once, Variation, checked_target
from tegula.runtime.translations import Translation, Translations


class _Request(threading.local):
    """What `run(warmup=True)` is asked for. It travels beside the call, so it passes through anybody's wrappers."""

    target: str | None = None
    plans: list[Plan] | None = None  # if set, it collects plans and nothing is compiled


REQUEST = _Request()


@contextmanager
def _requesting(target: str | None, plans: list[Plan] | None) -> Iterator[None]:
    previous = REQUEST.target, REQUEST.plans
    REQUEST.target, REQUEST.plans = target, plans
    try:
        yield
    finally:
        REQUEST.target, REQUEST.plans = previous


def _is_set(variable: str, default: str) -> bool:
    """Reads one of Triton's flags as Triton does."""
    return os.environ.get(variable, default).lower() in ("1", "true", "on", "yes", "y")


def plan_of(kernel: Any, grid: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Plan:
    """What `kernel[grid](*arguments, **keywords)` would do, with nothing compiled or launched."""
    plans: list[Plan] = []
    with _requesting(REQUEST.target, plans):
        kernel.run(*arguments, grid=grid, warmup=True, **keywords)
    return plans[-1]


class KernelInterface:
    """What kernels and their wrappers share. All of it goes through `run`."""

    def run(self, /, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        raise NotImplementedError

    @tracers.untraced
    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        if tracers.unmarked:
            tracers.mark()
        return partial(self.run, grid=grid, warmup=False)

    def warmup(self, /, *args: Any, grid: Any = None, **kwargs: Any) -> Any:
        return self.run(*args, grid=grid, warmup=True, **kwargs)

    def compile(self, /, *args: Any, **meta: Any) -> CompiledKernel:
        """Compiles for these arguments and their device, without launching."""
        return self.run(*args, grid=None, warmup=True, **meta)

    def for_target(self, target: str) -> "Targeted":
        """The kernel as it compiles for a target such as "cpu" or "sm_90a", wherever the arrays are."""
        return Targeted(self, checked_target(target))

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """By name where there is one, since heuristics and hooks are often lambdas. Otherwise by `__getstate__`."""
        return reference_to(self) or super().__reduce_ex__(protocol)

    def __copy__(self) -> Self:
        """Without this, `copy.copy` would follow the name to the same object."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self))
        return copy


class Targeted:
    def __init__(self, kernel: KernelInterface, target: str) -> None:
        self.kernel, self.target = kernel, target

    def compile(self, /, *args: Any, **meta: Any) -> CompiledKernel:
        with _requesting(self.target, None):
            return self.kernel.compile(*args, **meta)


class JITFunction(SourceFunction, KernelInterface):
    def __init__(
        self,
        fn: Callable[..., Any],
        version: Any = None,
        do_not_specialize: Iterable[int | str] | None = None,
        do_not_specialize_on_alignment: Iterable[int | str] | None = None,
        debug: bool | None = None,
        noinline: bool | None = None,
        repr: Callable[..., str] | None = None,
        launch_metadata: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(fn)
        self.do_not_specialize = list(do_not_specialize or ())
        self.do_not_specialize_on_alignment = list(do_not_specialize_on_alignment or ())
        self.debug, self.noinline, self.launch_metadata = debug, noinline, launch_metadata

    @cached_property
    def _translations(self) -> Translations:
        return Translations()

    @cached_property
    def arg_names(self) -> list[str]:
        return list(self.signature.parameters)

    @cached_property
    def params(self) -> list[KernelParameter]:
        return [
            KernelParameter(
                index,
                each.name,
                each.is_constexpr,
                MISSING if each.default is inspect.Parameter.empty else each.default,
                each.element,
                bool({index, each.name}.intersection(self.do_not_specialize)),
                bool({index, each.name}.intersection(self.do_not_specialize_on_alignment)),
            )
            for index, each in enumerate(self.parameters)
        ]

    @cached_property
    def constexprs(self) -> list[int]:
        return [parameter.num for parameter in self.params if parameter.is_constexpr]

    @property
    def __globals__(self) -> dict[str, Any]:
        """Clients that generate a wrapper kernel give it this namespace."""
        return self.fn.__globals__

    @property
    def cache_key(self) -> str:
        """For Triton's clients, which key their own caches on it. Tegula's is keyed on IR."""
        return source_digest(self)

    @cached_property
    def _dispatcher(self) -> Dispatcher:
        for parameter in self.signature.parameters.values():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise CompilationError(f"{self.__name__} cannot be launched, since it takes {parameter}. Take a tuple.")
        return Dispatcher(self.__name__, self.params, self._plan)

    @tracers.untraced
    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        if tracers.unmarked:
            tracers.mark()
        try:
            if self.run.__func__ is _RUN:  # type: ignore[attr-defined]  # nobody has replaced it, so it may be skipped
                return self._dispatcher.on_grid(grid)
        except AttributeError:  # `run` is no method
            pass
        return super().__getitem__(grid)

    @tracers.untraced
    def run(self, /, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        """Launches, or with `warmup` only compiles. Returns the compiled kernel."""
        if not warmup:
            return self._dispatcher.current(grid, *args, **kwargs)
        plan = self._dispatcher.plan(args, kwargs)
        plan.grid = grid
        return plan.compile() if REQUEST.plans is None else REQUEST.plans.append(plan)

    def _plan(self, values: Sequence[Any], keywords: dict[str, Any]) -> Plan:
        arguments = Arguments.of(self.params, values)
        checked = self.debug or _is_set("TRITON_DEBUG", "0") or (interpreting() and not REQUEST.target)
        defaults = {"debug": bool(checked), "enable_fp_fusion": _is_set("TRITON_DEFAULT_FP_FUSION", "1")}
        for name in OPTIONS.intersection(self.arg_names):  # a constexpr called num_warps is the option too
            if isinstance(given := arguments.signature[name], Constant) and name.startswith("num_"):
                with suppress(CompilationError):
                    defaults |= {name: getattr(Options(**{name: given.value}), name)}
        keywords = keywords | {"wide_offsets": True} if arguments.wide else keywords
        options = options_of(self.__name__, keywords, **defaults)
        device = interpreter(None) if REQUEST.target else device_of(arguments.views)  # with a target, nothing runs
        translate = partial(self._translations.get, self, arguments.signature, options, values)
        translate = partial(Once().get, None, translate)  # the code and its test must come from one translation
        build = partial(self._compile, translate, arguments, REQUEST.target or device.target)
        stream = None if keywords.get("stream") is None else stream_handle(keywords["stream"])
        return Plan(
            arguments, device, build, dict(zip(self.arg_names, values, strict=True)), stream, translate=translate
        )

    def _compile(self, translate: Callable[[], Translation], arguments: Arguments, target: str) -> CompiledKernel:
        translation = translate()
        clashes = arguments.clashes(translation.program.written)
        variation = Variation(alias_groups(len(arguments.arrays), clashes) if clashes else ())
        slots = tuple(map(Slot.of, self.params, arguments.signature.values()))
        return translation.compiled(slots, target, variation)


_RUN = JITFunction.run


def jit(fn: Callable[..., Any] | None = None, **settings: Any) -> Any:
    """Makes a function a kernel, or a helper for kernels. It is compiled when it is first launched.

    The settings are `do_not_specialize`, `do_not_specialize_on_alignment` and `debug`. Triton's `noinline`, `repr`,
    `launch_metadata` and `version` are accepted and have no effect.
    """
    return partial(JITFunction, **settings) if fn is None else JITFunction(fn, **settings)
