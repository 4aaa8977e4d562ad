"""The ways in which a processor multiplies and adds, of which a dot takes the first that its target has.

Some multiply several neighbours along K in each lane. Those neighbours are a *word*, which is as wide as a sum:

    lane i of the sum  +=  a[k] * b[k, i]  +  a[k + 1] * b[k + 1, i]        for a depth of 2
"""

from dataclasses import dataclass

from tegula.backends.cpu.code import Term
from tegula.backends.cpu.elements.conversions import kind_of
from tegula.backends.cpu.machine import Machine, machine_for
from tegula.ir.types import BF16, F32, I8, I16, I32, Scalar


@dataclass(frozen=True)
class Instruction:
    name: str
    factor: Scalar  # what it multiplies, which the operands are widened to
    total: Scalar
    feature: str = ""
    intrinsic: str = ""  # with a place for the vector's bits
    unsigned_b: bool = False

    @property
    def depth(self) -> int:
        return self.total.size // self.factor.size

    @property
    def word(self) -> str:
        return kind_of(self.total) if self.depth == 1 else "i32"

    @property
    def on_tiles(self) -> bool:
        return self.feature.startswith("amx")

    def multiply_add(self, total: Term, a: Term, b: Term) -> Term:
        """A word of A times a vector of B's words."""
        if self.depth == 1:
            return b.fma(a, total)
        code = total.code
        a = a.spread(b.lanes)
        if self.name == "pmaddwd":
            halves = [code.pure("i16", 2 * b.lanes, f"bitcast {term} to <{2 * b.lanes} x i16>") for term in (b, a)]
            return total + code.call(_PMADDWD[b.lanes], halves, "i32", b.lanes, pure=True)
        return code.call(self.intrinsic.format(32 * b.lanes), [total, b, a], total.kind, b.lanes, pure=True)


_PMADDWD = {4: "llvm.x86.sse2.pmadd.wd", 8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}
_VPDPBUSD = "llvm.x86.avx512.vpdpbusd.{}"

# For each type of operand, the fastest first.
_DEEP = {
    BF16: (
        Instruction("AMX", BF16, F32, "amx-bf16", "llvm.x86.tdpbf16ps"),
        Instruction("AVX-512 BF16", BF16, F32, "avx512bf16", "llvm.x86.avx512bf16.dpbf16ps.{}"),
    ),
    I8: (
        Instruction("AMX", I8, I32, "amx-int8", "llvm.x86.tdpbssd"),
        Instruction("VNNI", I8, I32, "avx512vnni", _VPDPBUSD, unsigned_b=True),
        Instruction("VNNI", I8, I32, "avxvnni", _VPDPBUSD, unsigned_b=True),
        Instruction("pmaddwd", I16, I32),
    ),
}


def plain_instruction(total: Scalar) -> Instruction:
    """One product in each lane, in the type of the sum. Every processor has it."""
    return Instruction("multiply-add", total, total)


def deep_instructions(machine: Machine, operand: Scalar) -> list[Instruction]:
    if machine.architecture != "x86_64":
        return []
    return [each for each in _DEEP.get(operand, ()) if not each.feature or each.feature in machine.flags]


def packed_size(target: str, operand: Scalar) -> int:
    """The bytes that a factor's element takes once it is packed."""
    deep = deep_instructions(machine_for(target), operand)
    return deep[0].factor.size if deep else max(operand.size, 4)


def runs_dots_on_amx(target: str, operand: Scalar) -> bool:
    return any(each.on_tiles for each in deep_instructions(machine_for(target), operand))
