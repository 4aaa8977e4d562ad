"""A compiled kernel: one artifact, the arguments that it accepts, and the more general variants behind it."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

from tegula.backends.artifact import Artifact
from tegula.driver.device import Device, Launch, Launcher
from tegula.errors import CompilationError, LaunchError, TegulaError, lacking
from tegula.ir import recipes
from tegula.ir.types import element_named
from tegula.locks import Once
from tegula.runtime.arguments import MISSING, Arguments, KernelParameter, is_wide, overlap
from tegula.runtime.compile.loading import load_once
from tegula.runtime.compile.program import Listing, Program, Variation
from tegula.runtime.compile.slots import Slot, mismatch, outline_of
from tegula.runtime.devices import device_of
from tegula.runtime.interpreted import Interpreter
from tegula.runtime.launch.dispatch import Dispatcher
from tegula.runtime.launch.plan import LaunchPlan
from tegula.runtime.options import options_of
from tegula.runtime.tracers import untraced

_ON_CPU = 1  # registers, and bytes of shared memory. Programs divide by both to work out their occupancy
_OMITTED = type(MISSING)()  # a constexpr that was left out, and whose value is not kept


class MissingStage(TegulaError, KeyError):
    """Such as Triton's `asm["ttgir"]`."""

    __str__ = TegulaError.__str__  # a KeyError would quote it


class _Stages(Mapping[str, Any]):
    """A CPU's assembly takes a second run of the code generator, so it is made when somebody reads it."""

    def __init__(self, artifact: Artifact) -> None:
        self._artifact = artifact
        self._stages: dict[str, Any] = dict(artifact.asm)
        if artifact.cuda:
            self._stages["cubin"] = artifact.code
        elif "llvm" in artifact.asm:
            self._stages.setdefault("asm", None)

    def __getitem__(self, stage: str) -> Any:
        if stage not in self._stages:
            raise MissingStage(f"there is no stage {stage!r} for this target, only {', '.join(self)}")
        if self._stages[stage] is None:
            from tegula.backends.cpu import assembly

            self._stages[stage] = assembly(self._artifact)
        return self._stages[stage]

    def __iter__(self) -> Iterator[str]:
        return iter(self._stages)

    def __len__(self) -> int:
        return len(self._stages)

    def __repr__(self) -> str:
        return f"<code at the stages {', '.join(self)}>"


@lacking("_asdict arch cluster_dims global_scratch_align global_scratch_size hash tmem_size triton_version warp_size")
class Metadata(SimpleNamespace):
    """A compiled kernel's name, target, shared memory and options."""


@lacking("function hash kernel launch_metadata metadata_group module n_max_threads packed_metadata run src")
class CompiledKernel:
    """Made by `kernel.compile`, `tegula.compile` and `tegula.load`, and returned by every launch."""

    is_declared = False  # see `DeclaredKernel`

    def __init__(
        self, program: Program, slots: tuple[Slot, ...], target: str, variation: Variation, *, from_text: bool = False
    ) -> None:
        self.program = program
        self.slots = slots
        self.target = target
        self.variation = variation
        self.from_text = from_text  # such IR may already rely on its alias groups
        self.name = program.name
        self.artifact: Artifact = program.artifact(target, variation)
        self._launchers = Once()
        self._variants = Once()

    def __repr__(self) -> str:
        return f"<CompiledKernel {self.name} for {self.target}>"

    @cached_property
    def asm(self) -> Mapping[str, Any]:
        """The code at each stage."""
        return _Stages(self.artifact)

    def explain(self) -> str:
        """How each load, dot and store was lowered, by source line, and the resources that the kernel takes."""
        return self.artifact.explanation

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file for `tegula.load`, with every variant that a launch can need."""
        from tegula.runtime.precompiled import save

        save(self, path)

    def __reduce__(self) -> tuple[Any, ...]:
        from tegula.runtime.precompiled import from_bytes, to_bytes

        return from_bytes, (to_bytes(self),)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The first release pickled the attributes. `replace` gives a record the fields that it has gained since."""
        stored = state["program"]
        program = Program(replace(stored.listing, options=replace(stored.listing.options)))
        program.artifacts.values.update(stored.artifacts.values)
        given = program, state["slots"], state["target"], state["variation"]
        CompiledKernel.__init__(self, *given, from_text=state["from_text"])

    def __deepcopy__(self, memo: dict[int, Any]) -> "CompiledKernel":
        return self  # nothing about it can be changed

    @property
    def n_regs(self) -> int:
        return self.artifact.cuda.registers if self.artifact.cuda else _ON_CPU

    @property
    def n_spills(self) -> int:
        return self.artifact.cuda.spilled_bytes // 4 if self.artifact.cuda else 0

    @cached_property
    def metadata(self) -> Metadata:
        shared = self.artifact.cuda.shared_bytes if self.artifact.cuda else _ON_CPU
        return Metadata(name=self.name, target=self.target, shared=shared, **vars(self.program.listing.options))

    def _init_handles(self) -> None:
        """Triton's tutorial calls this before it reads `n_regs`, which is known here without loading."""

    @cached_property
    def groups(self) -> tuple[int, ...]:
        """The alias group of each pointer."""
        pointers = (leaf for slot in self.slots for leaf in slot.leaves if leaf.type.startswith("*"))
        return self.variation.groups or tuple(leaf.group for leaf in pointers)

    def variant(self, **changes: Any) -> "CompiledKernel":
        """The same kernel with other fields in its `Variation`."""
        variation = replace(self.variation, **changes)
        make = partial(type(self), self.program, self.slots, self.target, variation, from_text=self.from_text)
        return self if variation == self.variation else self._variants.get(variation, make)

    def for_overlaps(self) -> "CompiledKernel":
        """The variant that needs no guard and lets any arrays overlap."""
        groups = (0,) * len(self.groups) if len(set(self.groups)) > 1 else self.variation.groups
        return self.variant(groups=groups, general=True)

    def past_guards(self, numbers: Sequence[Any], grid: Sequence[int]) -> "CompiledKernel":
        """The variant for a launch that one of this artifact's guards has turned away."""
        if not self.program.is_scheduled:
            return self.variant(general=True)
        # Its general variant keeps the guards of the schedule, and drops those that only make the code cheaper.
        general = self
        with suppress(CompilationError):
            general = self.variant(general=True)
        for guard in general.artifact.guards:
            if not recipes.evaluate(guard.condition, numbers, grid):
                raise LaunchError(
                    f"{self.name} was scheduled on a condition that these arguments break: {guard.meaning}. "
                    "Compile it from tile IR, which can do without."
                )
        return general

    def launcher(self, device: Device, *, in_python: bool = False) -> Launch:
        loaded = self._loaded_on(device)
        if not isinstance(loaded, Launcher):
            return loaded
        return loaded.launch_in_python if in_python else loaded.native

    def _loaded_on(self, device: Device) -> Launch:
        if isinstance(device, Interpreter):
            return self._launchers.get(device, lambda: device.load_kernel(self.variation.applied(self.program.kernel)))
        return self._launchers.get(device, lambda: load_once(self.artifact, device))

    def checks_bounds_on(self, device: Device) -> bool:
        return self.program.listing.options.debug and device.target.startswith("cpu")

    @cached_property
    def bounds_checker(self) -> "CompiledKernel":
        """The kernel with a check before each access. After its own numbers, it takes the limits of each array."""
        from tegula.backends.cpu.bounds import with_bounds_checks

        kernel = with_bounds_checks(self.program.kernel)
        variation = replace(self.variation, general=True)
        return CompiledKernel(Program(Listing.of(kernel), kernel), self.slots, self.target, variation)

    def general_launcher(self, device: Device) -> Launch:
        """Runs what `launcher` turned away. Its code is compiled when it is first needed."""
        found: list[Launch] = []

        def launch(x: int, y: int, z: int, stream: int, *numbers: Any) -> bool:
            if not found or self.program.is_scheduled:  # whose general variant has guards too
                found[:] = [self.past_guards(numbers, (x, y, z)).launcher(device)]
            return found[0](x, y, z, stream, *numbers)

        return launch

    @untraced
    def __getitem__(self, grid: Any) -> Callable[..., "CompiledKernel"]:
        full, short = self._dispatchers
        return full.on_grid(grid) if full is short else partial(self._choose, grid)

    @untraced
    def _choose(self, grid: Any, /, *arguments: Any, **keywords: Any) -> "CompiledKernel":
        full, short = self._dispatchers
        given = len(arguments) + len(self._run_time_names.intersection(keywords)) if keywords else len(arguments)
        return (short if given <= len(self._run_time_names) else full).launch(grid, arguments, keywords)

    @cached_property
    def _run_time_names(self) -> frozenset[str]:
        return frozenset(slot.name for slot in self.slots if not slot.is_constexpr)

    @cached_property
    def _dispatchers(self) -> tuple[Dispatcher, Dispatcher]:
        """For calls with the constexprs in their places, and for calls without."""
        full = self._dispatcher(self.slots)
        moved = tuple(sorted(self.slots, key=lambda slot: slot.is_constexpr))
        return full, full if moved == self.slots else self._dispatcher(moved)

    def _dispatcher(self, slots: Sequence[Slot]) -> Dispatcher:
        parameters = []
        for index, slot in enumerate(slots):
            absent = _OMITTED if slot.is_constexpr else MISSING
            default = slot.default[0] if slot.default else absent
            element = element_named(slot.leaves[0].type) if slot.converts else None
            parameters.append(KernelParameter(index, slot.name, slot.is_constexpr, default, element))
        return Dispatcher(self.name, parameters, partial(self._plan, slots, parameters))

    def _plan(
        self, slots: Sequence[Slot], parameters: list[KernelParameter], values: Sequence[Any], keywords: dict[str, Any]
    ) -> LaunchPlan:
        arguments = Arguments.of(parameters, values)
        self._check(slots, values, arguments, keywords)
        chosen = self._for_clashes(arguments)
        is_small_view = arguments.wide and not self.program.listing.options.wide_offsets  # of a wide storage
        if is_small_view and chosen.artifact.guards and not self.program.is_scheduled:
            chosen = chosen.variant(general=True)  # pointers reach further than TMA
        # A launch key knows no other facts than these, and does not look inside objects, which may be changed.
        flat = [leaf for slot in slots for leaf in slot.leaves]
        repeatable = all(leaf.divisor in (1, 16) and leaf.equals in (None, 1) for leaf in flat)
        repeatable &= all(outline_of(each) == outline_of(each, False) for each in arguments.signature.values())
        return LaunchPlan(arguments, self._device_for(arguments), lambda: chosen, repeatable=repeatable)

    def _check(
        self, slots: Sequence[Slot], values: Sequence[Any], arguments: Arguments, keywords: dict[str, Any]
    ) -> None:
        """Refuses a launch that the code was not compiled for."""
        numbers = iter(arguments.numbers)
        for slot, value in zip(slots, values, strict=True):
            given = arguments.signature[slot.name]
            if value is not _OMITTED and (problem := mismatch(slot, given, numbers, self.program.listing.text)):
                raise LaunchError(f"argument {slot.name!r} of {self.name} {problem}. Compile it for these arguments.")
        compiled_with = vars(self.program.listing.options)
        for option, value in vars(options_of(self.name, keywords, **compiled_with)).items():
            if value != compiled_with[option] and option != "launch_pdl":  # which is only a permission
                raise LaunchError(f"{self.name} was compiled with {option}={compiled_with[option]}, not {value}")
        too_wide = [each for each in arguments.arrays if is_wide(each.stop - each.start, each.view.element.size)]
        if too_wide and not (compiled_with["wide_offsets"] or self.is_declared):
            raise LaunchError(
                f"argument {too_wide[0].name!r} spans 2^31 elements or more, and {self.name} was compiled for 32-bit "
                "offsets. Compile it with wide_offsets=True."
            )

    def _for_clashes(self, arguments: Arguments) -> "CompiledKernel":
        clashes = arguments.clashes(self.program.written)
        broken = [pair for pair in clashes if self.groups[pair[0]] != self.groups[pair[1]]]
        for pair in broken if self.from_text else ():
            first, second = (arguments.arrays[place] for place in pair)
            if overlap(first.start, first.stop, second.start, second.stop):
                raise LaunchError(
                    f"arguments {first.name!r} and {second.name!r} overlap, but the IR of {self.name} puts them in "
                    "different groups. Pass separate arrays."
                )
        return self.for_overlaps() if broken and not self.program.is_scheduled else self

    def _device_for(self, arguments: Arguments) -> Device:
        device = device_of(arguments.views)
        if isinstance(device, Interpreter) and not self.program.is_scheduled:
            return device
        family = self.target[:3]
        if device.target[:3] != family:
            raise LaunchError(
                f"{self.name} was compiled for {self.target}, but its arguments run on {device.target}. "
                f"Move them, or compile it for {device.target}."
            )
        if family == "cpu" and device.target != self.target:
            from tegula.driver.cpu.device import cpu_device

            return cpu_device(self.target)
        return device
