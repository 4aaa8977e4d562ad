"""What a back end returns: plain data from which the JIT, the disk cache and the export all launch a kernel."""

from dataclasses import dataclass, field

from tegula.ir.nodes import Kernel
from tegula.ir.recipes import Recipe


@dataclass(frozen=True)
class Argument:
    """One flat argument of the compiled function, in the order of the IR's parameters."""

    name: str
    type: str  # as the IR prints it: "i32", "f32", "*bf16"
    written: bool = False  # whether the kernel may store through this pointer


@dataclass(frozen=True)
class TensorMap:
    """How the host builds one TMA descriptor. Axes are in the driver's order, the contiguous one first."""

    element: str  # an IR scalar type, or "tf32" for float32 that is rounded on the way in
    base: Recipe
    shape: tuple[Recipe, ...]
    strides: tuple[Recipe, ...]  # in bytes, for every axis but the first
    box: tuple[int, ...]
    swizzle: int  # in bytes: 32, 64, 128, or 0 for none
    fill_nan: bool = False
    # In im2col mode, the spatial axes' lower corners, upper corners and steps. The box is then (channels, pixels).
    window: tuple[Recipe, ...] = ()

    @property
    def recipes(self) -> tuple[Recipe, ...]:
        return self.base, *self.shape, *self.strides, *self.window


@dataclass(frozen=True)
class Guard:
    """A condition on the arguments that the code relies on. Where it fails, the `general` variant must run."""

    condition: Recipe
    meaning: str


def guards_of(kernel: Kernel) -> tuple[Guard, ...]:
    return tuple(Guard(condition, meaning) for condition, meaning in (kernel.guards or {}).items())


@dataclass(frozen=True)
class CudaLaunch:
    """The resources of a CUDA kernel, and what its function takes after the artifact's arguments.

    The function takes the arguments, then one 128-byte tensor map for each of `tensor_maps`, then the three sides of
    the program grid as int32. The launch grid is one-dimensional: `cluster` blocks for each program, or, for a
    persistent kernel, for as many programs as the device holds at once.
    """

    threads: int
    shared_bytes: int
    cluster: int = 1
    persistent: bool = False
    tensor_maps: tuple[TensorMap, ...] = ()
    registers: int = 0
    spilled_bytes: int = 0
    early: bool = False  # it may start before the previous kernel of its stream has ended, and waits for that itself
    cooperative: bool = False  # all its blocks must be resident at once
    warps: int = 0  # of one program, or 0 if the kernel's meaning may depend on their number
    shared_percent: int | None = None  # of its most that shared memory should take from L1, where that is not all


@dataclass(frozen=True)
class Artifact:
    target: str
    symbol: str  # the function's name in `code`
    code: bytes  # a cubin or an object file
    arguments: tuple[Argument, ...]
    asm: dict[str, str] = field(default_factory=dict)  # "ir", and "scheduled", "cuda", "ptx" or "llvm", "asm"
    explanation: str = ""
    guards: tuple[Guard, ...] = ()
    cuda: CudaLaunch | None = None
    # Texts that the running code refers to by number, such as the message and the place of a device_assert.
    messages: tuple[str, ...] = ()
    # Numbers that only the back end's own loader reads, such as the scratch bytes of a CPU thread.
    resources: dict[str, int] = field(default_factory=dict)
