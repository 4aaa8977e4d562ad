"""The IR that one function has been translated to in this process, and when each piece may be used again.

Numbers, types and other fixed values select a translation by a key. For all else, such as globals and objects, a
translation carries a test of what the front end read. No translation is kept on disk, where nothing could test that.
"""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tegula.errors import CompilationError
from tegula.frontend import Reads, Test, translate
from tegula.frontend.purity import is_fixed
from tegula.frontend.signature import Constant, Specialised, Tuple
from tegula.ir.nodes import Kernel
from tegula.ir.options import Options
from tegula.language.constants import unwrap
from tegula.language.context import Settings
from tegula.language.source import SourceFunction
from tegula.locks import Locks
from tegula.runtime import observers
from tegula.runtime.compile.compiled import CompiledKernel
from tegula.runtime.compile.descriptions import describe_constant
from tegula.runtime.compile.program import Listing, Program, Variation
from tegula.runtime.compile.slots import Slot

_MOST_ALTERNATIVES = 256  # under one key, where they are tested one by one


@dataclass
class Translation:
    program: Program
    unchanged: Test | None
    references: list[weakref.ref[Any]]  # what the test compares with
    only_target: str | None = None  # for a kernel that has asked which target it is compiled for
    asks_for_warps: bool = False  # if not, `num_warps` is only a hint
    _compiled: dict[tuple[str, Variation], CompiledKernel] = field(default_factory=dict)

    def serves(self, values: Sequence[Any]) -> bool:
        return self.unchanged is None or self.unchanged(*values)

    def is_reachable(self) -> bool:
        return all(reference() is not None for reference in self.references)

    def compiled(self, slots: tuple[Slot, ...], target: str, variation: Variation) -> CompiledKernel:
        """Slots differ where objects do in parts that the kernel does not read. Only the latest are kept."""
        key = target, variation
        if key not in self._compiled:
            self._compiled.setdefault(key, CompiledKernel(self.program, slots, target, variation))
        compiled = self._compiled[key]
        if compiled.slots != slots:
            compiled = self._compiled[key] = CompiledKernel(self.program, slots, target, variation)
        return compiled


def _key_of(argument: Specialised) -> Any:
    if isinstance(argument, Constant):
        value = unwrap(argument.value)
        return describe_constant(value) if is_fixed(value) else None
    if isinstance(argument, Tuple):
        return argument.fields, *map(_key_of, argument.items)
    return argument


class Translations:
    def __init__(self) -> None:
        self._by_key: dict[Any, list[Translation]] = {}  # the latest first
        self._programs: weakref.WeakValueDictionary[str, Program] = weakref.WeakValueDictionary()  # by their IR
        self._locks = Locks()

    def get(
        self,
        function: SourceFunction,
        signature: Mapping[str, Specialised],
        options: Options,
        settings: Settings,
        values: Sequence[Any],
        target: str,
    ) -> Translation:
        """`values` are the launch's, one for each parameter."""
        key = options, settings, *map(_key_of, signature.values())
        with self._locks.holding(key):
            earlier = self._by_key.get(key, [])
            for translation in earlier:
                if translation.only_target in (None, target) and translation.serves(values):
                    return translation
            reads = Reads(target)
            with observers.working("translate", function.__name__):
                kernel = translate(function, signature, options, reads, settings)
            _refuse_writes_to_constants(function, kernel)
            listing = Listing.of(kernel)
            program = self._programs.setdefault(listing.text, Program(listing, kernel))
            translation = Translation(program, reads.test(), reads.references, reads.only_target, reads.asks_for_warps)
            self._by_key[key] = [translation, *filter(Translation.is_reachable, earlier)][:_MOST_ALTERNATIVES]
            return translation


def _refuse_writes_to_constants(function: SourceFunction, kernel: Kernel) -> None:
    if not (constant := {each.name for each in function.parameters if each.is_const}):
        return
    from tegula.passes.analysis.aliasing import ANYWHERE, Aliasing, writes

    aliasing = Aliasing(kernel)
    for op in filter(writes, kernel.body.walk()):
        for origin in aliasing.origins(op.operands[0]) - {ANYWHERE}:
            if (name := kernel.parameters[origin].name) in constant:
                raise CompilationError(op.location.report(f"this writes through `{name}`, which is a tl.const pointer"))
