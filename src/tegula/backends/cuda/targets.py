"""A GPU as the features that it has. No other module looks at an architecture's name or number."""

import re
from dataclasses import dataclass

from tegula.errors import CompilationError

_SHARED_KILOBYTES = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227}
_FEWEST_KILOBYTES = 99


@dataclass(frozen=True)
class Target:
    name: str
    shared_bytes: int  # that one block may have

    # Tensor cores
    has_wgmma: bool
    has_fp8_mma: bool  # in hardware. Elsewhere ptxas widens the operands to float16 again at every instruction
    has_fast_f64_mma: bool  # all have the instruction, but only the data centre's GPUs run it faster than FMA
    has_wide_f64_mma: bool  # 16x8x8 in one instruction

    # Memory and launches
    has_tma: bool
    has_clusters: bool
    has_stmatrix: bool
    has_vector_atomics: bool  # sums of 16 bytes of floats, and of bfloat16 at all
    has_early_launch: bool

    # Arithmetic
    has_bf16_arithmetic: bool
    has_fp8_conversions: bool
    rounds_tf32_to_even: bool

    @staticmethod
    def named(name: str) -> "Target":
        match = re.fullmatch(r"sm_(\d{2,3})a?", name)
        if not match or int(match[1]) < 80:
            raise CompilationError(f"{name!r} is no CUDA target that Tegula knows: use sm_80, sm_90a or a later one")
        capability = int(match[1])
        return Target(
            name,
            shared_bytes=_SHARED_KILOBYTES.get(capability, _FEWEST_KILOBYTES) * 1024,
            has_wgmma=name == "sm_90a",
            has_fp8_mma=capability == 89 or capability >= 120,
            has_fast_f64_mma=capability in (80, 90, 100),
            has_wide_f64_mma=capability >= 90,
            has_tma=name == "sm_90a",  # later GPUs have it too, but the schedules that use it are made for `wgmma`
            has_clusters=capability >= 90,
            has_stmatrix=capability >= 90,
            has_vector_atomics=capability >= 90,
            has_early_launch=capability >= 90,
            has_bf16_arithmetic=capability >= 90,
            has_fp8_conversions=capability >= 89,
            rounds_tf32_to_even=capability >= 90,
        )
