"""`@jit`: a function that is compiled for each kind of arguments that it is launched with."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NoReturn

from tegula.errors import CompilationError, TegulaError, lacking
from tegula.frontend.signature import Constant, Specialised, Tuple
from tegula.language.source import SourceFunction
from tegula.locks import Once
from tegula.runtime import tracers
from tegula.runtime.arguments import MISSING, Arguments, KernelParameter, alias_groups
from tegula.runtime.compile.compiled import CompiledKernel
from tegula.runtime.compile.declared import DeclaredKernel
from tegula.runtime.compile.descriptions import forget_description, source_digest
from tegula.runtime.compile.program import Program, Variation, checked_target
from tegula.runtime.compile.slots import Slot
from tegula.runtime.compile.translations import Translation, Translations
from tegula.runtime.devices import device_of, interpreter, interpreting
from tegula.runtime.launch.dispatch import Dispatcher
from tegula.runtime.launch.interface import PLAIN_RUNS, REQUEST, KernelInterface
from tegula.runtime.launch.plan import LaunchPlan
from tegula.runtime.options import options_and_settings, strict_target
from tegula.runtime.stand_ins import stands_in, view_for


def _is_interpreted() -> bool:
    return interpreting() and not REQUEST.target


def _constants_in(argument: Specialised) -> Any:
    """A value with the argument's constants in their places, which is all that a translation's test reads."""
    if isinstance(argument, Tuple):
        return tuple(map(_constants_in, argument.items))
    return argument.value if isinstance(argument, Constant) else None


@lacking(
    """ASTSource CompiledKernel _call_hook _do_compile _fn_name _get_src _hash_lock _pack_args _repr _set_src _src
    binder cache create_binder def_file_col_number def_file_line_number device_caches file_name hash is_gluon kernel
    module parse raw_src starting_line_number type version"""
)
class JITFunction(SourceFunction, KernelInterface):
    used_global_vals = None  # Triton's record of the globals that it read. Inductor saves it, clears it and restores it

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
        self.pre_run_hooks: list[Callable[..., Any]] = []
        self.debug = debug
        self.noinline = noinline
        self.launch_metadata = launch_metadata

    @property
    def debug(self) -> bool | None:
        return vars(self).get("debug")

    @debug.setter
    def debug(self, debug: bool | None) -> None:
        vars(self)["debug"] = debug
        self._forget_launches()

    def _forget_launches(self) -> None:
        if dispatcher := vars(self).pop("_dispatcher", None):
            dispatcher.retire()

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

    @__globals__.setter
    def __globals__(self, namespace: dict[str, Any] | None) -> None:
        """Inductor clears it with `fn`, and restores both, so it need only follow `fn`."""

    def repr(self, specialization: Any = None) -> str:
        """The name of the compiled code."""
        return self.__name__

    def __getstate__(self) -> dict[str, Any]:
        """A compile worker of Inductor's sets `fn` to None, and sends back a kernel that can only be described."""
        if vars(self)["fn"] is not None:
            return super().__getstate__()
        kept = {name: getattr(self, name) for name in ("fn", "__name__", "__module__", "arg_names", "params")}
        return kept | {"_replacement": self.src}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["fn"] is not None and "_versions" not in state:  # the first release kept no source
            JITFunction.__init__(self, state["fn"])
        vars(self).update(state)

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
        if getattr(self.run, "__func__", None) in PLAIN_RUNS:
            return self._dispatcher.on_grid(grid)
        return super().__getitem__(grid)

    def _run(self, grid: Any, warmup: bool, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if not warmup:
            return self._dispatcher.launch(grid, args, keywords)
        with self._dispatcher.planned(grid, *self._without_stand_ins(args, keywords)) as plan:
            if REQUEST.plans is not None:
                return REQUEST.plans.append(plan)
        return REQUEST.submit(plan.compile) if REQUEST.submit else plan.compile()

    def _without_stand_ins(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        given = [*args, *kwargs.values()]
        run_time = {parameter.name for parameter in self.params if not parameter.is_constexpr}

        def replaced(name: str, value: Any) -> Any:
            return view_for(value, given) if name in run_time and stands_in(value) else value

        arguments = [*map(replaced, self.arg_names, args), *args[len(self.arg_names) :]]
        return arguments, {name: replaced(name, value) for name, value in kwargs.items()}

    def add_pre_run_hook(self, hook: Callable[..., Any]) -> None:
        """Has `hook` called with the arguments of each launch, before it."""
        self.pre_run_hooks.append(hook)
        self.run = partial(JITFunction._run_after_hooks, self)  # type: ignore[method-assign]

    def _run_after_hooks(self, /, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        if REQUEST.plans is None:  # the tuner's planning is no launch
            for hook in self.pre_run_hooks:
                hook(*args, **kwargs)
        return type(self).run(self, *args, grid=grid, warmup=warmup, **kwargs)

    def preload(self, specialization_data: Any) -> NoReturn:
        raise TegulaError(
            "preload takes Triton's record of a compilation, which Tegula does not make. Compiled kernels are kept on "
            "disk anyway; to move one, use kernel.compile(*args).save(path) and tegula.load."
        )

    def get_capture_scope(self) -> dict[str, Any]:
        """The globals and closure variables that the kernel can read."""
        return {**self.fn.__globals__, **inspect.getclosurevars(self.fn).nonlocals}

    def _unsafe_update_src(self, new_src: str) -> None:
        """Triton's way to give a kernel generated text. As there, kernels that have inlined the old text keep it."""
        self._forget_launches()
        self.replace_source(new_src)
        forget_description(self)

    def translate_signature(
        self, signature: Mapping[str, Specialised], target: str, keywords: Mapping[str, Any]
    ) -> Program:
        """The IR for arguments that are only described. `keywords` are a launch's options."""
        options, settings = options_and_settings(self, signature, keywords, is_interpreted=_is_interpreted())
        values = list(map(_constants_in, signature.values()))
        return self._translations.get(self, signature, options, settings, values, target).program

    def compile_signature(
        self, signature: Mapping[str, Specialised], target: str, keywords: Mapping[str, Any]
    ) -> DeclaredKernel:
        """Compiles for arguments that are only described. It needs no arrays and no device."""
        for each in filter(None, (strict_target(), checked_target(target))):
            compiled = DeclaredKernel.of(self.translate_signature(signature, each, keywords), signature, each)
        return compiled

    def _plan(self, values: Sequence[Any], keywords: dict[str, Any]) -> LaunchPlan:
        arguments = Arguments.of(self.params, values)
        if arguments.wide:
            keywords = keywords | {"wide_offsets": True}
        options, settings = options_and_settings(self, arguments.signature, keywords, is_interpreted=_is_interpreted())
        device = interpreter(None) if REQUEST.target else device_of(arguments.views)  # with a target, nothing runs
        target = REQUEST.target or device.target
        gpu = strict_target() if settings.is_strict else None
        translate_for = partial(self._translations.get, self, arguments.signature, options, settings, values)
        # The code, and the test of whether it is current, must come from one translation.
        translate = partial(Once().get, target, partial(translate_for, target))

        def build() -> CompiledKernel:
            if gpu and gpu != target:
                self._compile(translate_for(gpu), arguments, gpu)
            return self._compile(translate(), arguments, target)

        return LaunchPlan(arguments, device, build, translate)

    def _compile(self, translation: Translation, arguments: Arguments, target: str) -> CompiledKernel:
        clashes = arguments.clashes(translation.program.written)
        variation = Variation(alias_groups(len(arguments.arrays), clashes) if clashes else ())
        slots = tuple(map(Slot.of, self.params, arguments.signature.values()))
        return translation.compiled(slots, target, variation)


def jit(fn: Callable[..., Any] | None = None, **settings: Any) -> Any:
    """Makes a function a kernel, or a helper for kernels. It is compiled when it is first launched.

    The settings are `do_not_specialize`, `do_not_specialize_on_alignment` and `debug`. Triton's `noinline`, `repr`,
    `launch_metadata` and `version` are accepted and have no effect.
    """
    return partial(JITFunction, **settings) if fn is None else JITFunction(fn, **settings)
