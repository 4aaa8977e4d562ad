"""Compiles the CUDA C++, and compiles it again with other launch bounds where ptxas's report shows that to pay."""

from dataclasses import replace

from tegula.backends.artifact import Artifact, CudaLaunch
from tegula.backends.cuda.nvrtc import Binary, compile_source
from tegula.backends.cuda.schedule.dependences import LOOPS
from tegula.backends.cuda.schedule.depths import REGISTER_FILE
from tegula.backends.cuda.schedule.roles import blocks_to_ask_for, crowds_out
from tegula.ir.nodes import Kernel

_HARMLESS_SPILL = 64  # bytes


def assemble(artifact: Artifact, kernel: Kernel) -> Artifact:
    """The artifact with its machine code."""
    assert artifact.cuda
    source, binary = _best_binary(artifact, artifact.cuda, kernel)
    launch = replace(artifact.cuda, registers=binary.registers, spilled_bytes=binary.spilled_bytes)
    guards = dict.fromkeys(f"used where {guard.meaning}" for guard in artifact.guards)
    remarks = [artifact.explanation, _summary(launch), *binary.warnings, *guards]
    return replace(
        artifact,
        code=binary.cubin,
        asm=artifact.asm | {"cuda": source, "ptx": binary.ptx},
        cuda=launch,
        explanation="\n".join(filter(None, remarks)),
    )


def overspent(artifact: Artifact) -> tuple[bool, int]:
    """Whether a producer leaves a block alone on its multiprocessor, and the bytes that are spilled beyond a few."""
    assert artifact.cuda
    return crowds_out(artifact.cuda, 2), max(artifact.cuda.spilled_bytes - _HARMLESS_SPILL, 0)


def _best_binary(artifact: Artifact, launch: CudaLaunch, kernel: Kernel) -> tuple[str, Binary]:
    source = artifact.asm["cuda"]
    bounds = f"__launch_bounds__({launch.threads})"

    def compiled(text: str) -> Binary:
        return compile_source(text, artifact.symbol, artifact.target, fuse=kernel.options.enable_fp_fusion)

    def asking_for(blocks: int) -> str:
        return source.replace(bounds, f"__launch_bounds__({launch.threads}, {blocks})")

    binary = compiled(source)
    if bounds not in source:
        return source, binary
    could_have_more = binary.registers < min(REGISTER_FILE // launch.threads // 8 * 8, 255)
    has_loops = any(op.name in LOOPS for op in kernel.body.walk())
    if binary.spilled_bytes > (0 if has_loops else _HARMLESS_SPILL) and could_have_more:
        # Left to itself, ptxas may spill to fit more blocks on a multiprocessor.
        roomy = asking_for(1)
        return roomy, compiled(roomy)
    if blocks := blocks_to_ask_for(replace(launch, registers=binary.registers)):
        squeezed = asking_for(blocks)
        smaller = compiled(squeezed)
        if smaller.spilled_bytes <= _HARMLESS_SPILL and not smaller.warnings:
            return squeezed, smaller
    return source, binary


def _summary(launch: CudaLaunch) -> str:
    facts = [
        f"{launch.threads} threads",
        f"{launch.registers} registers",
        f"{launch.spilled_bytes} bytes spilled",
        f"{launch.shared_bytes} bytes of shared memory",
    ]
    if launch.persistent:
        facts.append("persistent")
    return ", ".join(facts)
