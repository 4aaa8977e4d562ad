"""`triton.knobs`. A knob is an environment variable, so it is always current. Others may be set, to no effect."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from tegula import cache
from tegula.compat.unsupported import Partial
from tegula.runtime import observers
from tegula.runtime.launch.plan import ReadyLaunch


class _Variable:
    """A knob. It is a flag if its default is a bool."""

    def __init__(self, name: str, default: Any = None) -> None:
        self.name = name
        self.default = default

    def __get__(self, knobs: Any, owner: Any = None) -> Any:
        text = os.environ.get(self.name, "")
        if text and isinstance(self.default, bool):
            return text.lower() not in ("0", "false", "no", "off")
        return text or (self.default() if callable(self.default) else self.default)

    def __set__(self, knobs: Any, value: Any) -> None:
        os.environ.pop(self.name, None)
        if value not in (None, "", self.default):
            os.environ[self.name] = str(int(value) if isinstance(value, bool) else value)

    def __delete__(self, knobs: Any) -> None:
        os.environ.pop(self.name, None)


class _Knobs(Partial):
    @contextmanager
    def scope(self) -> Iterator[None]:
        """Undoes what is set inside."""
        attributes = dict(vars(self))
        names = [each.name for each in vars(type(self)).values() if isinstance(each, _Variable)]
        variables = {name: os.environ[name] for name in names if name in os.environ}
        try:
            yield
        finally:
            vars(self).clear()
            vars(self).update(attributes)
            for name in names:
                os.environ.pop(name, None)
            os.environ.update(variables)


class HookChain:
    """Functions that are called in turn."""

    def __init__(self, reversed: bool = False) -> None:
        self.calls: list[Callable[..., Any]] = []
        self.reversed = reversed

    def add(self, func: Callable[..., Any]) -> None:
        if func not in self.calls:
            self.calls.append(func)
        _LAUNCHES.follow_hooks()

    def remove(self, func: Callable[..., Any]) -> None:
        if func in self.calls:
            self.calls.remove(func)
        _LAUNCHES.follow_hooks()

    def __call__(self, *arguments: Any, **keywords: Any) -> None:
        for call in self.calls[:: -1 if self.reversed else 1]:
            call(*arguments, **keywords)


class _LaunchMetadata:
    def __init__(self, launch: ReadyLaunch) -> None:
        self.data = {"name": launch.compiled.name, "function": None, "stream": launch.stream}

    def get(self) -> dict[str, Any]:
        return self.data


class _Launches(observers.Observer):
    """Calls the launch hooks. It observes only while there are some, since observed launches are slow."""

    def __init__(self) -> None:
        self._observing = ExitStack()

    def follow_hooks(self) -> None:
        self._observing.close()
        if any(getattr(hook, "calls", hook) for hook in (_RUNTIME.launch_enter_hook, _RUNTIME.launch_exit_hook)):
            self._observing.enter_context(observers.observing(self, all_threads=True))

    @contextmanager
    def launching(self, launch: ReadyLaunch) -> Iterator[None]:
        metadata = _LaunchMetadata(launch)
        if _RUNTIME.launch_enter_hook:
            _RUNTIME.launch_enter_hook(metadata)
        yield
        if _RUNTIME.launch_exit_hook:
            _RUNTIME.launch_exit_hook(metadata)


class _RuntimeKnobs(_Knobs):
    triton_name = "triton.knobs.runtime"
    debug = _Variable("TRITON_DEBUG", False)
    interpret = _Variable("TEGULA_INTERPRET", False)
    launch_enter_hook = HookChain()
    launch_exit_hook = HookChain(reversed=True)
    # These would be given Triton's modules and specialisations, so they are never called.
    kernel_load_start_hook = HookChain()
    kernel_load_end_hook = HookChain(reversed=True)
    jit_cache_hook = jit_post_compile_hook = None

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        _LAUNCHES.follow_hooks()

    @contextmanager
    def scope(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(_LAUNCHES.follow_hooks)
            yield stack.enter_context(super().scope())


class _CacheKnobs(_Knobs):
    triton_name = "triton.knobs.cache"
    dir = _Variable("TEGULA_CACHE_DIR", lambda: str(cache.folder()))


class _LanguageKnobs(_Knobs):
    triton_name = "triton.knobs.language"
    default_fp_fusion = _Variable("TRITON_DEFAULT_FP_FUSION", True)
    fp32_default = _Variable("TRITON_F32_DEFAULT")


class _AutotuningKnobs(_Knobs):
    triton_name = "triton.knobs.autotuning"
    print = _Variable("TRITON_PRINT_AUTOTUNING", False)
    listener = None


class _CompilationKnobs(_Knobs):
    triton_name = "triton.knobs.compilation"


class _NvidiaKnobs(_Knobs):
    triton_name = "triton.knobs.nvidia"
    libdevice_path = None


def refresh_knobs() -> None:
    """Triton reads some variables only once. Here each is read whenever it is needed."""


_LAUNCHES = _Launches()
_RUNTIME = _RuntimeKnobs()
KNOBS: dict[str, Any] = {
    "autotuning": _AutotuningKnobs(),
    "cache": _CacheKnobs(),
    "compilation": _CompilationKnobs(),
    "language": _LanguageKnobs(),
    "nvidia": _NvidiaKnobs(),
    "runtime": _RUNTIME,
}
