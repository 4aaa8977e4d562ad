"""What the back end needs to know about each GPU architecture."""

import re
from dataclasses import dataclass

from tegula.errors import CompilationError

_SHARED_KILOBYTES = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227}


@dataclass(frozen=True)
class Target:
    name: str
    capability: int

    @staticmethod
    def named(name: str) -> "Target":
        match = re.fullmatch(r"sm_(\d{2,3})a?", name)
        if not match or int(match[1]) < 80:
            raise CompilationError(f"{name!r} is no CUDA target that Tegula knows: use sm_80, sm_90a or a later one")
        return Target(name, int(match[1]))

    @property
    def has_wgmma(self) -> bool:
        return self.name == "sm_90a"

    @property
    def has_tma(self) -> bool:
        """Later GPUs have it too, but the schedules that use it are made for `wgmma`."""
        return self.has_wgmma

    @property
    def has_clusters(self) -> bool:
        return self.capability >= 90

    @property
    def has_early_launch(self) -> bool:
        return self.capability >= 90

    @property
    def has_fp8_mma(self) -> bool:
        """In hardware. For sm_90 and sm_100, ptxas widens the operands to float16 again at every instruction."""
        return self.capability == 89 or self.capability >= 120

    @property
    def has_fast_f64_mma(self) -> bool:
        """All have the instruction, but only the data centre's GPUs run it faster than FMA."""
        return self.capability in (80, 90, 100)

    @property
    def shared_bytes(self) -> int:
        return _SHARED_KILOBYTES.get(self.capability, 99) * 1024
