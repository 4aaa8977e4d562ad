"""The times of a tuner's configurations for one key and device: from the disk cache, or measured and then stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tegula import cache
from tegula.runtime import observers
from tegula.runtime.compile.descriptions import describe_constant
from tegula.runtime.config import Config
from tegula.runtime.tuning.trials import Trials


@dataclass(frozen=True)
class Timings:
    """A tuning entry of the disk cache."""

    device: str
    key: str
    milliseconds: dict[str, float]  # by configuration and IR


class TimeRecord:
    def __init__(self, trials: Trials, key: tuple[Any, ...], problem: str) -> None:
        self.trials = trials
        self._key = key
        self._problem = problem
        self._device = f"{trials.device.name}, {trials.device.target}, {trials.device.processors} processors"
        identity = f"{cache.compiler_digest()} {trials.tuner.base_fn.__code__.co_filename} {self._device} {problem}"
        self._path = cache.path_of("tuning", trials.name, identity)
        self._names: dict[Config, str] = {}

    @property
    def configs(self) -> list[Config]:
        """Those that it has been asked about."""
        return list(self._names)

    def _read(self) -> dict[str, float]:
        return entry.milliseconds if (entry := cache.read(self._path, Timings)) else {}

    def stored(self, configs: Sequence[Config]) -> dict[Config, float]:
        """Milliseconds, for those that were timed before."""
        for config, digest in self.trials.code_digests(configs).items():
            self._names[config] = f"{describe_constant(sorted(config.all_kwargs().items()))} {digest}"
        known = self._read()
        return {config: known[name] for config in configs if (name := self._names.get(config, "")) in known}

    def measured(self, configs: Sequence[Config], best: float) -> dict[Config, float]:
        """Times configurations that `stored` did not have. `best` is the least time known so far."""
        if not configs:
            return {}
        with observers.working("tune", self.trials.name, key=str(self._key), configurations=len(configs)):
            times = self.trials.time(configs, best)
        if not self.trials.is_empty and min(best, *times.values()) < float("inf"):
            named = {self._names[config]: time for config, time in times.items() if config in self._names}
            # Read again, since another process may have added some.
            cache.write(self._path, Timings(self._device, self._problem, self._read() | named))
        return times
