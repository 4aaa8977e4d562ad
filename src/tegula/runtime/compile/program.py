"""A kernel's IR for one signature, and the artifacts that are made from it.

The disk cache is keyed on the IR itself, with a variation, a target and the compiler, so no change to a user's Python
can meet a stale artifact.
"""

import importlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tegula import cache
from tegula.backends.artifact import Argument, Artifact
from tegula.errors import CompilationError, OutOfResources
from tegula.frontend.signature import Constant, Descriptor, Dynamic, Specialised
from tegula.ir.nodes import Kernel
from tegula.ir.options import MOST_WARPS, Options
from tegula.ir.parser import parse
from tegula.ir.printer import to_text
from tegula.ir.types import Pointer
from tegula.locks import Once
from tegula.runtime import observers

_TARGET = re.compile(r"interpreter|cpu(:\w+)?|sm_[0-9]{2,3}[af]?", re.ASCII)


@dataclass(frozen=True)
class Variation:
    """Promises of the signature that a variant does without. All variants take the same numbers."""

    groups: tuple[int, ...] = ()  # each pointer's alias group, where they are not all apart
    general: bool = False  # needs no guard
    aligned: bool = True  # keeps what is known about addresses

    def applied(self, kernel: Kernel) -> Kernel:
        facts = list(kernel.facts)
        groups = iter(self.groups)
        for index, parameter in enumerate(kernel.parameters):
            if isinstance(parameter.element, Pointer):
                known = facts[index]
                facts[index] = replace(
                    known, group=next(groups, known.group), divisor=known.divisor if self.aligned else 1
                )
        options = replace(kernel.options, general=self.general or kernel.options.general)
        return replace(kernel, facts=facts, options=options)


@dataclass(frozen=True)
class Listing:
    """What a launch needs to know of the IR, so that a saved kernel never parses it."""

    name: str
    text: str
    options: Options
    written: tuple[int, ...]

    @staticmethod
    def of(kernel: Kernel) -> "Listing":
        from tegula.passes.analysis.aliasing import written_parameters

        return Listing(kernel.name, to_text(kernel), kernel.options, tuple(sorted(written_parameters(kernel))))


def checked_target(target: Any) -> str:
    if not isinstance(target, str) or not _TARGET.fullmatch(target):
        raise CompilationError(f"{target!r} is not a target. Use 'cpu', 'sm_80', 'sm_90a' or the like.")
    return target


def toolchain(target: str) -> str:
    """What besides Tegula decides the code for a target."""
    if target.startswith("cpu"):
        from tegula.backends.cpu import host_identity

        return str(host_identity())
    from tegula.backends.cuda.nvrtc import version

    return str(version())


def parse_any(text: str) -> Kernel:
    if "scheduled" in text:
        importlib.import_module("tegula.backends.cuda")  # it declares the scheduled ops
    return parse(text)


def _lower(kernel: Kernel, target: str) -> Artifact:
    from tegula.passes.pipeline import optimize

    if target.startswith("sm_") and (warps := kernel.options.num_warps) > MOST_WARPS:
        raise OutOfResources(f"{kernel.name} asks for {warps} warps, and a GPU's block has at most {MOST_WARPS}")
    if kernel.stage == "tile":
        kernel = optimize(kernel)
    text = to_text(kernel)
    backend = importlib.import_module("tegula.backends.cpu" if target.startswith("cpu") else "tegula.backends.cuda")
    artifact = backend.lower(kernel, target)
    return replace(artifact, asm={"ir": text, **artifact.asm})


def leaves(argument: Specialised) -> Iterator[Dynamic]:
    if isinstance(argument, Dynamic):
        yield argument
    elif isinstance(argument, Descriptor):
        yield from (argument.base, *argument.shape, *argument.strides)
    elif not isinstance(argument, Constant):
        for item in argument.items:
            yield from leaves(item)


class Program:
    def __init__(self, listing: Listing, kernel: Kernel | None = None) -> None:
        self.listing = listing
        self.name = listing.name
        self.written = frozenset(listing.written)
        self.is_scheduled = listing.text.partition("\n")[0].endswith("scheduled")
        self.artifacts = Once()  # by target and variation
        if kernel:
            self.kernel = kernel

    @cached_property
    def kernel(self) -> Kernel:
        return parse_any(self.listing.text)

    def artifact(self, target: str, variation: Variation) -> Artifact:
        return self.artifacts.get((target, variation), lambda: self._build(target, variation))

    def _build(self, target: str, variation: Variation) -> Artifact:
        if target == "interpreter":
            parameters = enumerate(self.kernel.parameters)
            arguments = tuple(Argument(each.name, str(each.type), index in self.written) for index, each in parameters)
            text = to_text(variation.applied(self.kernel)) if variation != Variation() else self.listing.text
            return Artifact(target, self.name, b"", arguments, {"ir": text}, "The interpreter runs the IR as it is.")
        key = f"{cache.compiler_digest()} {target} {toolchain(target)} {variation} {self.listing.text}"
        path = cache.path_of("artifact", self.name, key)
        if artifact := cache.read(path, Artifact):
            return artifact
        with observers.working("compile", self.name, target=target):
            artifact = _lower(variation.applied(self.kernel), target)
        cache.write(path, artifact)
        return artifact
