"""The insides of Triton that PyTorch and kernel packages reach for."""

import math
import os
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from functools import wraps
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tegula import cache, storage
from tegula.compat.hardware import ActiveDriver
from tegula.compat.unsupported import Partial
from tegula.errors import lacking
from tegula.ir.options import Options
from tegula.language import constexpr_function
from tegula.language.target_info import GPUTarget
from tegula.runtime.config import Config
from tegula.runtime.launch import heuristics as launch_heuristics
from tegula.runtime.launch.interface import PLAIN_RUNS, call_run, pass_down
from tegula.runtime.tuning import autotuner
from tegula.runtime.tuning.candidates import Candidates
from tegula.runtime.tuning.trials import KernelTrials
from tegula.runtime.tuning.tuner import Untimeable, race
from tegula.version import VERSION


class Autotuner(autotuner.Autotuner):
    """A class of its own, because packages replace its methods."""

    def _bench(self, /, *args: Any, config: Config, grid: Any, warmup: bool = False, **kwargs: Any) -> list[float]:
        """One configuration's milliseconds, where Triton gives three quantiles."""
        with closing(Candidates(self, grid, args, kwargs)) as candidates:
            trials = KernelTrials(candidates)
            if trials.can_run:
                with suppress(Untimeable):
                    return [race(trials, [config])[config]] * 3
            # A tie, so that the caller takes the first that builds.
            return [0.0 if candidates.builds(config) else math.inf] * 3


class Heuristics(launch_heuristics.Heuristics):
    """Unlike Tegula's own, it lets `torch.compile` trace through to the kernel, which then joins the graph."""

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        if _is_traced():
            return lambda *args, **kwargs: self.run(*args, grid=grid, warmup=False, **kwargs)
        return super().__getitem__(grid)

    def run(self, /, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        return self._run(grid, warmup, args, kwargs, call_run if _is_traced() else pass_down)


PLAIN_RUNS.append(Heuristics.run)


def _is_traced() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling()


def _making(kind: type, decorator: Callable[..., Any]) -> Callable[..., Any]:
    """The decorator, but what it makes is of the alias's subclass."""

    @wraps(decorator)
    def configure(*arguments: Any, **keywords: Any) -> Callable[[Any], Any]:
        def decorate(kernel: Any) -> Any:
            wrapper = decorator(*arguments, **keywords)(kernel)
            wrapper.__class__ = kind
            return wrapper

        return decorate

    return configure


autotune = _making(Autotuner, autotuner.autotune)
heuristics = _making(Heuristics, launch_heuristics.heuristics)


@constexpr_function
def log2(number: Any) -> int:
    return max(int(number).bit_length() - 1, 0)


def triton_key() -> str:
    """What PyTorch mixes into its cache keys."""
    return f"tegula-{VERSION}-{cache.compiler_digest()}"


class Backend(Partial):
    """The part of a Triton back end that PyTorch reads."""

    triton_name = "triton.backends.compiler.BaseBackend"
    driver = ActiveDriver

    def __init__(self, target: GPUTarget) -> None:
        self.target = target

    def hash(self) -> str:
        return f"{self.target.backend}-{self.target.arch}"

    def parse_options(self, options: dict[str, Any]) -> SimpleNamespace:
        return SimpleNamespace(**vars(Options()) | options)


@lacking("get_group put_group")
class FileCacheManager:
    """A folder of files for one key. Packages subclass it; Tegula's own cache does not go through it."""

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        self.key = key
        self.cache_dir = str(cache.folder() / "clients" / key)
        self.lock_path = self._make_path("lock")
        os.makedirs(self.cache_dir, exist_ok=True)

    def _make_path(self, filename: str) -> str:
        return os.path.join(self.cache_dir, filename)

    def has_file(self, filename: str) -> bool:
        return os.path.exists(self._make_path(filename))

    def get_file(self, filename: str) -> str | None:
        return self._make_path(filename) if self.has_file(filename) else None

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        storage.publish(Path(self._make_path(filename)), data if type(data) is bytes else str(data).encode())
        return self._make_path(filename)
