"""Compiled kernels that need no Python function: made from IR text, or saved to a file and loaded again."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tegula import storage
from tegula.backends.artifact import Artifact
from tegula.errors import CompilationError, FormatError, TegulaError
from tegula.ir import recipes
from tegula.ir.types import SCALARS
from tegula.runtime.compile.compiled import CompiledKernel
from tegula.runtime.compile.program import Listing, Program, Variation, checked_target, parse_any
from tegula.runtime.compile.slots import Leaf, Slot
from tegula.runtime.devices import device_of


@dataclass(frozen=True)
class _Variant:
    variation: Variation
    artifact: Artifact


@dataclass(frozen=True)
class _Saved:
    listing: Listing
    slots: tuple[Slot, ...]
    variants: tuple[_Variant, ...]  # the first is the kernel itself
    from_text: bool


def compile(ir_text: str, target: str | None = None) -> CompiledKernel:
    """Compiles the text of `asm["ir"]` or `asm["scheduled"]`, by default for the CPU.

    The result takes the IR's parameters, in which tuples and descriptors are spread out and constexprs are gone.
    """
    if not isinstance(ir_text, str):
        raise CompilationError(f"tegula.compile takes IR as text, not a {type(ir_text).__name__}")
    target = checked_target(device_of({}).target if target is None else target)
    kernel = parse_any(ir_text)
    if kernel.stage != "tile" and not target.startswith("sm_"):
        raise CompilationError(f"scheduled IR is for a GPU, not for {target}. Give the target that it was printed for.")
    slots: dict[str, Slot] = {}
    for index, (parameter, facts) in enumerate(zip(kernel.parameters, kernel.facts, strict=True)):
        name = parameter.name if parameter.name and parameter.name not in slots else f"{parameter.name}#{index}"
        slots[name] = Slot(name, (Leaf(str(parameter.element), **vars(facts)),), converts=True)
    program = Program(Listing.of(kernel), kernel)
    return CompiledKernel(program, tuple(slots.values()), target, Variation(), from_text=True)


def to_bytes(compiled: CompiledKernel) -> bytes:
    needed = [compiled]
    if compiled.artifact.guards and not compiled.program.is_scheduled:
        needed.append(compiled.variant(general=True))
    if compiled.program.written and len(set(compiled.groups)) > 1 and not compiled.from_text:
        needed.append(compiled.for_overlaps())
    variants = tuple(_Variant(each.variation, each.artifact) for each in dict.fromkeys(needed))
    return storage.pack("kernel", _Saved(compiled.program.listing, compiled.slots, variants, compiled.from_text))


def save(compiled: CompiledKernel, path: str | os.PathLike[str]) -> None:
    data = to_bytes(compiled)
    try:
        storage.publish(Path(path), data)
    except (OSError, ValueError) as error:
        raise TegulaError(f"cannot write {os.fspath(path)}: {getattr(error, 'strerror', error)}") from None


def load(path: str | os.PathLike[str]) -> CompiledKernel:
    """Reads what `CompiledKernel.save` wrote. The file holds machine code: trust it as you would a library."""
    try:
        return from_bytes(Path(path).read_bytes())
    except OSError as error:
        raise FormatError(f"cannot read {os.fspath(path)}: {error.strerror}") from None
    except FormatError as error:
        raise FormatError(f"cannot load {os.fspath(path)}: {error}. Compile and save the kernel again.") from None


def from_bytes(data: bytes) -> CompiledKernel:
    saved = storage.unpack("kernel", data, _Saved)
    _check(saved)
    program = Program(saved.listing)
    first = saved.variants[0]
    for variant in saved.variants:
        program.artifacts.values[variant.artifact.target, variant.variation] = variant.artifact
    return CompiledKernel(program, saved.slots, first.artifact.target, first.variation, from_text=saved.from_text)


def _require(condition: Any, what: str) -> None:
    if not condition:
        raise FormatError(f"its contents are malformed ({what})")


def _check(saved: _Saved) -> None:
    """That the parts fit each other, so that nothing but the machine code itself can go wrong."""
    flat = [leaf for slot in saved.slots for leaf in slot.leaves]
    types = [leaf.type for leaf in flat]
    pointers = [index for index, name in enumerate(types) if name.startswith("*")]
    _require(all(name.removeprefix("*") in SCALARS for name in types), "an unknown type")
    _require(all(leaf.divisor > 0 for leaf in flat), "a divisor")
    _require(len({slot.name for slot in saved.slots}) == len(saved.slots), "two parameters of one name")
    _require(all(len(slot.leaves) == 1 for slot in saved.slots if slot.converts), "a parameter's type")
    _require(all(len(slot.leaves) == _leaf_count(slot) for slot in saved.slots), "a parameter's parts")
    _require(set(saved.listing.written) <= set(pointers), "the written arguments")
    _require(saved.variants, "no code")
    for variant in saved.variants:
        artifact = variant.artifact
        _require(artifact.target == saved.variants[0].artifact.target, "several targets")
        _require(len(variant.variation.groups) in (0, len(pointers)), "the alias groups")
        _require([argument.type for argument in artifact.arguments] == types, "the code's arguments")
        _check_artifact(artifact)


def _leaf_count(slot: Slot) -> int:
    if slot.is_constexpr:
        return 0
    return 1 if slot.outline == "_" else len(slot.leaves)


def _check_artifact(artifact: Artifact) -> None:
    try:
        checked_target(artifact.target)
    except CompilationError:
        raise FormatError(f"it is for the unknown target {artifact.target[:50]!r}") from None
    resources = artifact.cuda
    used = [guard.condition for guard in artifact.guards]
    _require((resources is not None) == artifact.target.startswith("sm_"), "the launch resources")
    if resources:
        _require(0 < resources.threads <= 1024 and 0 < resources.cluster <= 16, "the launch resources")
        _require(0 <= resources.shared_bytes < 1 << 24, "the shared memory")
        for each in resources.tensor_maps:
            _require(each.element in {*SCALARS, "tf32"} and each.swizzle in (0, 32, 64, 128), "a tensor map's mode")
            rank = len(each.strides) + 1
            _require((len(each.shape), len(each.box)) == (rank, 2 if each.window else rank), "a tensor map's rank")
            _require(len(each.window) in (0, 3 * (rank - 2)), "a tensor map's window")
            used += each.recipes
    _require(all(recipes.is_recipe(recipe, len(artifact.arguments)) for recipe in used), "a recipe")
