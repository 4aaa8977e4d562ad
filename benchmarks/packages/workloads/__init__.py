"""Each workload makes its inputs, and returns a function that calls a package and returns tensors.

It includes the backward pass if it is built with `trained`. Their order puts the slowest to compile first.
"""

import inspect
from collections.abc import Callable
from types import ModuleType

from benchmarks.packages.workloads import fla, gems, held_out, liger, mamba, others, vllm
from benchmarks.packages.workloads.inputs import Call

_SLOWEST_TO_COMPILE = ("liger.group_norm", "mamba.ssd", "fla.chunk_gla", "fla.delta_rule", "liger.moe")


def _workloads_in(*modules: ModuleType) -> dict[str, Callable[[], Call]]:
    """A public function `package_name` is the workload "package.name"."""
    return {
        name.replace("_", ".", 1): member
        for module in modules
        for name, member in vars(module).items()
        if inspect.isfunction(member) and member.__module__ == module.__name__ and not name.startswith("_")
    }


HELD_OUT = _workloads_in(held_out)
_ALL = _workloads_in(mamba, fla, liger, vllm, others, gems) | HELD_OUT
WORKLOADS = {name: _ALL[name] for name in (*_SLOWEST_TO_COMPILE, *_ALL)}
