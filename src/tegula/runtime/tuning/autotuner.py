"""`@autotune`: a wrapper that chooses a kernel's constexprs and options."""

import copy
import enum
import math
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from tegula import language
from tegula.driver.streams import ENTERED
from tegula.errors import LaunchError, lacking
from tegula.language.pickling import layers
from tegula.locks import ProcessLock
from tegula.runtime import observers
from tegula.runtime.arguments import arrays_in
from tegula.runtime.compile.descriptions import describe_constant
from tegula.runtime.config import Config
from tegula.runtime.devices import ENVIRONMENT, INTERPRET, is_set
from tegula.runtime.jit import JITFunction
from tegula.runtime.launch.choices import Choices
from tegula.runtime.launch.dispatch import BadCall
from tegula.runtime.launch.heuristics import wrapped_kernel
from tegula.runtime.launch.interface import PLAIN_RUNS, REQUEST, KernelInterface, pass_down
from tegula.runtime.tuning.candidates import Candidates
from tegula.runtime.tuning.search import best_neighbour, first_will_do, origin_of, search
from tegula.runtime.tuning.trials import KernelTrials
from tegula.runtime.tuning.tuner import Postponed, Tuner, Untimeable

_NUMBERS = frozenset({int, float, bool, str, type(None)})
_PLAIN = enum.Enum, type, language.dtype, language.constexpr


class ConflictingKeywords(LaunchError, ValueError):
    """Also a ValueError, as in Triton."""


def _do_nothing(named: dict[str, Any], exception: Exception | None) -> None:
    """The default `post_hook`."""


def _report(text: str) -> None:
    if os.environ.get("TRITON_PRINT_AUTOTUNING") == "1":
        print(text)


@dataclass(slots=True)
class _Choice:
    """What a launch does, and the state of the tuner that this follows from."""

    key: Any  # Triton's
    cached: Config | None  # what `cache` held for it
    best: Config  # from the user's list
    keywords: dict[str, Any]  # of that configuration, or of a faster neighbour
    pre_hook: Callable[..., Any] | None
    snapshot: tuple[Any, ...]
    is_direct: bool  # whether the launch can be remembered with it


@lacking("_do_bench check_disk_cache")
class Autotuner(KernelInterface):
    """Times the configurations once for each key and device, and then launches the fastest.

    The constructor's order and the public attributes are Triton's, because its clients subclass this.
    """

    def __init__(
        self,
        fn: Any,
        arg_names: list[str],
        configs: Iterable[Config] | None,
        key: Iterable[str],
        reset_to_zero: Iterable[str] | None = None,
        restore_value: Iterable[str] | None = None,
        pre_hook: Callable[..., Any] | None = None,
        post_hook: Callable[..., Any] | None = None,
        prune_configs_by: Mapping[str, Any] | None = None,
        warmup: float | None = None,
        rep: float | None = None,
        use_cuda_graph: bool = False,
        do_bench: Callable[..., Any] | None = None,
        cache_results: bool = False,
    ) -> None:
        self.fn = fn
        self.arg_names = arg_names
        *_, self.base_fn = layers(fn)
        listed = [configs] if isinstance(configs, Config) else list(configs or ())
        self.configs = listed or [Config({})]
        for config in self.configs:
            if not hasattr(config, "all_kwargs"):
                raise BadCall(f"@autotune takes a list of Config, such as Config({{'BLOCK': 128}}), not {config!r}")
        self.keys = [key] if isinstance(key, str) else list(key)
        self.reset_to_zero = list(reset_to_zero or ())
        self.restore_value = list(restore_value or ())
        self.pre_hook = pre_hook or self._zero_arrays
        self.post_hook = post_hook or _do_nothing
        self.user_defined_pre_hook = bool(pre_hook)
        self.user_defined_post_hook = bool(post_hook)
        self.restore_copies: dict[str, Any] = {}
        pruning = prune_configs_by or {}
        self.early_config_prune = pruning.get("early_config_prune")
        self.perf_model = pruning.get("perf_model")
        self.configs_top_k = pruning.get("top_k", 1.0)
        self.num_warmups = warmup
        self.num_reps = rep
        self.use_cuda_graph = use_cuda_graph
        self.do_bench = do_bench
        self.cache_results = cache_results
        self.cache: dict[tuple[Any, ...], Config] = {}
        self.nargs: dict[str, Any] | None = None
        self._by_place: dict[tuple[Any, ...], dict[Any, Config]] = {}  # `cache` cannot tell devices apart
        self._forget()
        self._lock = ProcessLock()

    def _forget(self) -> None:
        """Starts the warm route afresh."""
        self._choices = Choices(self.arg_names, self.keys, _hashable, self._choose_and_run)

    def __copy__(self) -> Self:
        copied = super().__copy__()
        copied._forget()  # or its launches would follow the original's state
        return copied

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out what tuning chose, which belongs to this machine's devices. The disk cache has the times."""
        tuned = {key for key, chosen in self._by_place.items() if chosen[None] is self.cache.get(key)}
        by_hand = {key: config for key, config in self.cache.items() if key not in tuned}
        state = vars(self) | {"cache": by_hand, "_by_place": {}, "nargs": None}
        del state["_choices"]
        del state["base_fn"]  # its name leads to the kernel, and not to the function
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget()
        *_, self.base_fn = layers(self.fn)

    @property
    def has_hooks(self) -> bool:
        """Whether code of the user's runs around each trial."""
        only_zeroes = getattr(self.pre_hook, "__func__", None) is Autotuner._zero_arrays
        return not (only_zeroes and self.post_hook is _do_nothing)

    def _zero_arrays(self, named: dict[str, Any], reset_only: bool = False) -> None:
        for name in self.reset_to_zero:
            if isinstance(named.get(name), int | float):
                raise BadCall(f"reset_to_zero names {name!r}, which is a number and not an array")
            for _, array in arrays_in(name, named.get(name)):
                if zero := getattr(array, "zero_", getattr(array, "zero", None)):
                    zero()
                else:
                    array[...] = 0

    def _key(self, named: dict[str, Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Triton's key, and what tells where the launch runs."""
        key = [_hashable(named[name]) for name in self.keys if name in named]
        device = None
        blocks = []  # the types inside descriptors and tuples, which Triton's key lacks
        for value in named.values():
            if type(value) in _NUMBERS:
                continue
            if (dtype := getattr(value, "dtype", None)) is not None:
                key.append(str(dtype))
            else:
                _, value = next(arrays_in("", value), ("", value))
                blocks.append(getattr(value, "dtype", None))
            if device is None:
                device = getattr(value, "device", None)
        return tuple(key), (device, tuple(blocks), observers.STATE.host, ENVIRONMENT.get(INTERPRET))

    def _known(self, key: tuple[Any, ...], place: tuple[Any, ...]) -> Config | None:
        config = self.cache.get(key)
        chosen = self._by_place.get(key)
        if config is None or chosen is None or chosen.get(None) is not config:
            return config  # not tuned, or put in the cache by hand
        return chosen.get(place)

    def _run(self, grid: Any, warmup: bool, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if warmup:
            return self._choose_and_run(grid, args, keywords, warmup=True)
        return self._choices.launch(grid, args, keywords)

    def _holds(self, choice: _Choice) -> bool:
        """Clients clear the cache and fill it by hand, and change the keys, the configurations and the kernel."""
        best = choice.best
        state = self.keys, self.configs, best.__dict__, best.kwargs, self.fn.run, getattr(self.fn, "_dispatcher", None)
        if self.cache.get(choice.key) is not choice.cached or state != choice.snapshot:
            return False
        self.best_config = best
        return True

    def _choose_and_run(
        self,
        grid: Any,
        args: tuple[Any, ...],
        keywords: dict[str, Any],
        launch_key: Any = None,
        is_handed_over: bool = False,
        warmup: bool = False,
    ) -> Any:
        """Warm launches come this way too, so all that decides is in `_choice_for`."""
        call, choice = self._choices.look_up(args, keywords)
        if choice is None or warmup or not self._holds(choice):
            choice = self._choice_for(call, grid, warmup, args, keywords)
            self.best_config = choice.best
        if choice.pre_hook:
            named = dict(zip(self.arg_names, args, strict=False), **keywords, **choice.keywords)
            if ENTERED or "stream" in keywords:  # the launch may leave the library's current stream
                with Candidates(self, grid, args, keywords).on_stream():
                    choice.pre_hook(named)
            else:
                choice.pre_hook(named)
        keywords |= choice.keywords
        compiled = pass_down(self.fn, grid, warmup, args, keywords)
        if choice.is_direct and call is not None:
            holds = partial(self._holds, choice)
            self._choices.remember_launch(launch_key, self.fn._dispatcher, args, keywords, choice.keywords, holds)
        return compiled

    def _is_direct(self, config: Config, named: dict[str, Any]) -> bool:
        """Whether nothing runs between the choice and the launch, and the kernel's key can tell the choice."""
        if not isinstance(self.fn, JITFunction) or getattr(self.fn.run, "__func__", None) not in PLAIN_RUNS:
            return False
        run_time = {parameter.name for parameter in self.fn.params if not parameter.is_constexpr}
        has_plain_key = all(type(named.get(name)) in _NUMBERS for name in self.keys)
        return has_plain_key and not config.pre_hook and run_time.isdisjoint(config.all_kwargs())

    def _choice_for(
        self, call: Any, grid: Any, warmup: bool, args: tuple[Any, ...], keywords: dict[str, Any]
    ) -> _Choice:
        key: Any = None
        known: Config | None = self.configs[0]
        config = self.configs[0]
        named = dict(zip(self.arg_names, args, strict=False), **keywords)
        if len(self.configs) > 1:
            key, place = self._key(named)
            known = None if warmup and REQUEST.target else self._known(key, place)
            if known is not None:
                config = known
            else:
                with self._lock.held(), closing(Candidates(self, grid, args, keywords)) as candidates:
                    config = self._choose(key, place, candidates, warmup)
        self.keywords_with(config, keywords)  # which refuses a conflict
        best = origin_of(config)
        snapshot = (
            copy.copy(self.keys),
            copy.copy(self.configs),
            dict(vars(best)),
            dict(best.kwargs),
            self.fn.run,
            getattr(self.fn, "_dispatcher", None),
        )
        is_settled = known is not None and not warmup
        is_direct = is_settled and self._is_direct(config, named)
        choice = _Choice(key, self.cache.get(key), best, config.all_kwargs(), config.pre_hook, snapshot, is_direct)
        if list(self.keys) != self._choices.keyed:
            self._forget()
        elif not warmup:
            self._choices.remember(call if is_settled else None, choice)
        return choice

    def keywords_with(self, config: Config, keywords: dict[str, Any]) -> dict[str, Any]:
        chosen = config.all_kwargs()
        merged = keywords | chosen
        if len(merged) < len(keywords) + len(chosen):
            raise ConflictingKeywords(
                f"{self.base_fn.__name__} is given {', '.join(sorted(keywords.keys() & chosen))} both by the launch "
                "and by its configurations. Leave one out."
            )
        return merged

    def _choose(self, key: tuple[Any, ...], place: tuple[Any, ...], candidates: Candidates, warmup: bool) -> Config:
        if not REQUEST.target and (config := self._known(key, place)):
            return config  # another thread has tuned it meanwhile
        configs = self._pruned(candidates.arguments, candidates.keywords | {"grid": candidates.grid, "warmup": warmup})
        if REQUEST.target:
            return candidates.first_that_builds(configs, load=False)
        trials = KernelTrials(candidates)
        is_timed = not trials.is_simulated and is_set("TEGULA_TUNE", "1")
        if is_timed:
            configs = candidates.distinct(configs)
        if len(configs) == 1:
            config = configs[0]
        elif not is_timed:
            config = candidates.first_that_builds(configs, load=candidates.grid is not None)
        else:
            config, is_settled = self._fastest(key, place, configs, trials)
            if not is_settled:
                return config
        if not warmup:
            with candidates.on_stream():
                self.pre_hook(candidates.named | config.all_kwargs(), reset_only=True)
        self._choices.clear()
        earlier = self._by_place.get(key, {}) if key in self.cache else {}
        self._by_place[key] = earlier | {None: self.cache.setdefault(key, origin_of(config)), place: config}
        return config

    def _fastest(
        self, key: tuple[Any, ...], place: tuple[Any, ...], configs: list[Config], trials: KernelTrials
    ) -> tuple[Config, bool]:
        """The best configuration, and whether later launches should keep to it."""
        candidates = trials.candidates
        is_launch = candidates.grid is not None
        started = time.perf_counter()
        tuner = Tuner(trials, f"{describe_constant(key)} {place[1]}", self.base_fn.__code__.co_filename)
        try:
            if not first_will_do(configs[0], tuner, candidates):
                search(configs, tuner)
        except Postponed:
            return candidates.first_that_builds(tuner.ranked(configs), load=is_launch), False
        except Untimeable as reason:
            _report(f"Did not tune {trials.name} for {key}, since {reason}")
            return candidates.first_that_builds(tuner.ranked(configs), load=True), True
        # A stored time may come from constexprs outside the key, for which other configurations fitted.
        config = candidates.first_that_builds(tuner.ranked(configs), load=is_launch)
        if tuner.time_of(config) == math.inf:
            return config, False
        self.configs_timings = dict(tuner.times)
        if is_launch and not trials.is_empty:
            config = best_neighbour(config, tuner, candidates)
        self.bench_time = time.perf_counter() - started
        trials.warn()
        _report(f"Tuned {trials.name} for {key} in {self.bench_time:.2f} s: {config}")
        return config, not trials.is_empty

    def _pruned(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> list[Config]:
        self.nargs = dict(zip(self.arg_names, arguments, strict=False))
        try:
            return self.prune_configs(keywords)
        finally:
            self.nargs = None

    def prune_configs(self, kwargs: dict[str, Any]) -> list[Config]:
        configs = list(self.configs)
        named = self.nargs or {}
        if self.early_config_prune:
            configs = list(self.early_config_prune(self.configs, named, **kwargs) or ())
            if not configs:
                raise LaunchError(f"early_config_prune has left {self.base_fn.__name__} with no configuration")
        top = self.configs_top_k
        count = max(int(len(configs) * top if isinstance(top, float) and top <= 1 else top), 1)
        if (model := self.perf_model) and len(configs) > count:
            configs = sorted(configs, key=lambda config: model(**named, **kwargs, **config.all_kwargs()))[:count]
        return configs

    def warmup(self, /, *args: Any, grid: Any = None, **kwargs: Any) -> list[Any]:
        """Compiles every configuration that pruning leaves."""
        with self._lock.held():
            configs = self._pruned(args, kwargs)
        return [self.fn.warmup(*args, grid=grid, **self.keywords_with(config, kwargs)) for config in configs]


def _hashable(value: Any) -> Any:
    """What stands for an argument in a key, which must keep neither an array alive nor an object that may hold one.

    An array counts by its shape: by identity, each new one would be tuned afresh.
    """
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    if arrays := [array for _, array in arrays_in("", value)]:
        return tuple(side for array in arrays for side in array.shape)
    is_plain = isinstance(value, _PLAIN) or not (hasattr(value, "__dict__") or hasattr(value, "__slots__"))
    return value if is_plain else describe_constant(value)


def autotune(
    configs: Iterable[Config],
    key: Iterable[str],
    prune_configs_by: Mapping[str, Any] | None = None,
    reset_to_zero: Iterable[str] | None = None,
    restore_value: Iterable[str] | None = None,
    pre_hook: Callable[..., Any] | None = None,
    post_hook: Callable[..., Any] | None = None,
    warmup: float | None = None,
    rep: float | None = None,
    use_cuda_graph: bool = False,
    do_bench: Callable[..., Any] | None = None,
    cache_results: bool = False,
) -> Callable[[Any], Autotuner]:
    """Launches the fastest configuration for each value of the arguments that `key` names.

    Trials run on private copies of the arrays, and their times are always kept on disk.
    """
    hooks = reset_to_zero, restore_value, pre_hook, post_hook, prune_configs_by
    timing = warmup, rep, use_cuda_graph, do_bench, cache_results
    return lambda fn: Autotuner(fn, wrapped_kernel(fn, "autotune").arg_names, configs, key, *hooks, *timing)
