"""A kernel that was compiled from declared types, with no arrays at hand, as another compiler's output is."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tegula.backends.artifact import Artifact
from tegula.driver.device import Device
from tegula.frontend.signature import Dynamic, Specialised
from tegula.ir.types import Scalar
from tegula.runtime.arguments import Arguments, KernelParameter, alias_groups
from tegula.runtime.compile.compiled import CompiledKernel
from tegula.runtime.compile.program import Listing, Program, Variation, leaves
from tegula.runtime.compile.slots import Slot
from tegula.runtime.devices import is_set
from tegula.runtime.launch.dispatch import Dispatcher


class DeclaredKernel(CompiledKernel):
    """It takes the run-time arguments alone. Each launch still checks their types, alignment and overlaps.

    Whoever declared the types has also chosen how wide the offsets are, and keeps autograd's record of writes.
    """

    is_declared = True

    @staticmethod
    def of(program: Program, signature: Mapping[str, Specialised], target: str) -> "DeclaredKernel":
        slots = tuple(_slot(name, argument) for name, argument in signature.items() if any(leaves(argument)))
        return DeclaredKernel(program, slots, target, Variation())

    @property
    def dispatcher(self) -> Dispatcher:
        """Its `call(grid, *arguments)` is the quickest way to launch."""
        return self._dispatchers[0]

    def checks_bounds_on(self, device: Device) -> bool:
        """Generated code sets `debug` to keep its own assertions, and must still run at full speed."""
        return super().checks_bounds_on(device) and is_set("TRITON_DEBUG", "0")

    def _for_clashes(self, arguments: Arguments) -> CompiledKernel:
        """Only the arrays that overlap share a group. A saved kernel has one slower variant for every overlap."""
        clashes = arguments.clashes(self.program.written)
        if all(self.groups[first] == self.groups[second] for first, second in clashes):
            return self
        return self.variant(groups=alias_groups(len(arguments.arrays), clashes))

    def __reduce__(self) -> tuple[Any, ...]:
        """Unlike a saved kernel, it leaves its variants to be compiled by the process that needs them."""
        return _restored, (self.program.listing, self.slots, self.target, self.variation, self.artifact)


def _slot(name: str, argument: Specialised) -> Slot:
    is_number = isinstance(argument, Dynamic) and isinstance(argument.element, Scalar)
    return replace(Slot.of(KernelParameter(0, name), argument), converts=is_number)


def _restored(
    listing: Listing, slots: tuple[Slot, ...], target: str, variation: Variation, artifact: Artifact
) -> DeclaredKernel:
    program = Program(listing)
    program.artifacts.values[target, variation] = artifact
    return DeclaredKernel(program, slots, target, variation)
