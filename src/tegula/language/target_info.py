"""Which device a kernel is being compiled for. On the host, the answers are about the GPU that it would use."""

from collections.abc import Callable
from dataclasses import dataclass

from tegula.language.constants import constexpr_function
from tegula.language.context import CURRENT

__all__ = [
    "cuda_capability_geq", "current_target", "is_cuda", "is_hip", "is_hip_cdna3", "is_hip_cdna4", "is_hip_gfx1250",
]  # fmt: skip


@dataclass(frozen=True)
class GPUTarget:
    backend: str
    arch: int | str
    warp_size: int


# The name of the target outside kernels. The runtime, which knows the devices, sets it.
active_target: Callable[[], str]
posing_as: str | None = None  # the GPU that `tegula run --device cpu` describes in place of the CPU


def target_named(name: str) -> GPUTarget:
    if not name.startswith("sm_"):
        return GPUTarget("cpu", 0, 1)
    return GPUTarget("cuda", int(name.removeprefix("sm_").rstrip("af")), 32)


def true_target() -> GPUTarget:
    compilation = CURRENT.get(None)
    return target_named(compilation.reads.target() if compilation else active_target())  # noqa: F821


@constexpr_function
def current_target() -> GPUTarget:
    """Its `backend` is "cuda" or "cpu", and a GPU's `arch` is a number such as 90."""
    return target_named(posing_as) if posing_as else true_target()


@constexpr_function
def is_cuda() -> bool:
    """Whether the target is an NVIDIA GPU."""
    return current_target().backend == "cuda"


@constexpr_function
def cuda_capability_geq(major: int, minor: int = 0) -> bool:
    """Whether the target is an NVIDIA GPU of at least this compute capability."""
    return is_cuda() and int(current_target().arch) >= 10 * major + minor


@constexpr_function
def is_hip() -> bool:
    """Whether the target is an AMD GPU, which it never is."""
    return False


is_hip_cdna3 = is_hip_cdna4 = is_hip_gfx1250 = is_hip
