"""The choices that travel with a kernel through the compiler and in its printed IR."""

from dataclasses import dataclass, fields

from tegula.errors import CompilationError

_WARP_COUNTS = (1, 2, 4, 8, 12, 16, 32, 64, 128, 256, 512, 1024)
MOST_WARPS = 32  # on a GPU. A CPU ignores the hint, and has warps of one thread

# For GPUs alone.
HINTS = frozenset({"num_warps", "num_stages", "num_ctas", "persistent", "maxnreg", "binding_hints", "allow_tma"})


@dataclass(frozen=True)
class Options:
    num_warps: int = 4  # consumer warps; a producer comes on top
    num_stages: int = 3
    num_ctas: int = 1
    persistent: bool = False  # a hint: each block loops over programs
    enable_fp_fusion: bool = True
    maxnreg: int | None = None
    debug: bool = False  # whether assertions are kept
    wide_offsets: bool = False  # an array spans 2^31 elements or more
    general: bool = False  # the variant that needs no guard
    launch_pdl: bool = False  # the launch and the set-up overlap the stream's previous kernel
    launch_cooperative_grid: bool = False  # all programs run at once, so any may wait for any other
    binding_hints: bool = False  # the compiler keeps `num_warps` and `persistent`, even where it knows better
    allow_tma: bool = True  # off for arrays that are known not to suit it, whose launches would run the general variant

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            if option.type is bool and not isinstance(value, bool):
                raise CompilationError(f"{option.name} must be True or False, not {value!r}")
        for name, allowed, wording in (
            ("num_warps", _WARP_COUNTS, "12 or a power of two up to 1024"),
            ("num_stages", range(65), "from 0 to 64"),
            ("num_ctas", (1, 2, 4, 8, 16), "1, 2, 4, 8 or 16"),
            ("maxnreg", (None, *range(16, 257)), "None or from 16 to 256"),
        ):
            value = getattr(self, name)
            if type(value) not in (int, type(None)) or value not in allowed:
                raise CompilationError(f"{name} must be {wording}, not {value!r}")
