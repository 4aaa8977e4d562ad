"""One PTX instruction, as its model sees it. A model takes the modifiers that it knows; any left over is an error."""

import re
from dataclasses import dataclass, field

from tests.emulator.errors import EmulatorError
from tests.emulator.syntax import split

INTEGERS = tuple(f"{kind}{width}" for kind in "bus" for width in (8, 16, 32, 64))
FLOATS = ("f16", "bf16", "tf32", "f32", "f64", "e4m3", "e5m2")
PAIRS = ("f16x2", "bf16x2", "e4m3x2", "e5m2x2")
_SPECIAL_REGISTERS = {
    "%laneid": "emu::thread_rank() % 32",
    "%warpid": "emu::thread_rank() / 32",
    "%lanemask_lt": "(1u << emu::thread_rank() % 32) - 1",
    "%cluster_ctarank": "emu::block_rank()",
    "%cluster_nctarank": "emu::cluster_shape().x * emu::cluster_shape().y * emu::cluster_shape().z",
    "%dynamic_smem_size": "emu::shared_size()",
    "%smid": "::blockIdx.x % 132",
    "%nsmid": "132",
    "WARP_SZ": "32",
    **dict.fromkeys(("%clock", "%clock64", "%globaltimer"), "emu::ticks()"),
    **{
        f"%{name}.{axis}": value.replace("@", axis)
        for axis in "xyz"
        for name, value in {
            "tid": "::threadIdx.@",
            "ntid": "::blockDim.@",
            "ctaid": "::blockIdx.@",
            "nctaid": "::gridDim.@",
            "clusterid": "::blockIdx.@ / emu::cluster_shape().@",
            "nclusterid": "::gridDim.@ / emu::cluster_shape().@",
            "cluster_ctaid": "::blockIdx.@ % emu::cluster_shape().@",
            "cluster_nctaid": "emu::cluster_shape().@",
        }.items()
    },
}


def local(register: str) -> str:
    return "emu_" + register.replace("%", "_").replace("$", "_S")


def width(kind: str) -> int:
    if kind in PAIRS:
        return 2 * width(kind[:-2])
    return {"pred": 1, "e4m3": 8, "e5m2": 8}.get(kind) or int(kind.lstrip("busft"))


def type_name(kind: str) -> str:
    """The `emu::Type` of a PTX type, or of each half of a pair."""
    return "emu::" + re.sub(r"^b(?=\d)", "u", kind.removesuffix("x2")).upper()


@dataclass
class Scope:
    """What the instructions of one asm statement share."""

    operands: dict[str, str]  # the C++ expression of %0, %1, ...
    registers: set[str] = field(default_factory=set)
    predicates: set[str] = field(default_factory=set)
    labels: list[str] = field(default_factory=list)
    addressed: set[str] = field(default_factory=set)  # operands that are written in place, and later


class Instruction:
    def __init__(self, text: str, opcode: str, operands: list[str], scope: Scope) -> None:
        self.text, self.operands, self.scope = text, operands, scope
        self.name = ""
        self.modifiers = opcode.split(".")

    def prefixes(self) -> list[str]:
        return [".".join(self.modifiers[:count]) for count in range(len(self.modifiers), 0, -1)]

    def unknown(self, reason: str) -> EmulatorError:
        return EmulatorError(f"cannot emulate PTX `{' '.join(self.text.split())[:200]}`: {reason}")

    def take(self, *choices: str) -> str:
        """Removes and returns the first modifier that matches one of the patterns, or else ''."""
        found = next((m for m in self.modifiers if any(re.fullmatch(choice, m) for choice in choices)), "")
        if found:
            self.modifiers.remove(found)
        return found

    def need(self, *choices: str) -> str:
        found = self.take(*choices)
        if not found:
            raise self.unknown(f"it needs one of .{', .'.join(choices)}")
        return found

    def ignore(self, *choices: str) -> None:
        while self.take(*choices):
            pass

    def read(self, operand: str, kind: str = "u64") -> str:
        """An integer as its C++ type, a predicate as a bool, or the bits of anything else."""
        if operand.startswith("!"):
            return f"!{self.read(operand[1:], 'pred')}"
        bits = self._bits(operand, kind)
        if kind == "pred":
            return f"(bool)({bits} & 1)"
        return f"({type_name(kind).lower()}){bits}" if kind in INTEGERS else bits

    def write(self, operand: str, value: str) -> str:
        if operand == "_":
            return f"(void)({value});"
        if operand not in self.scope.operands and operand not in self.scope.registers:
            raise self.unknown(f"{operand} is not a register of this asm statement")
        return f"{local(operand)} = {value};"

    def elements(self, operand: str) -> list[str]:
        """The parts of `{a, b}` or `[a, b]`; a plain operand is its own only part."""
        return split(operand[1:-1], ",") if operand[:1] in ("{", "[") else [operand]

    def address(self, operand: str, kind: str) -> str:
        match = re.fullmatch(r"\[\s*([^\s+\]]+)\s*(?:\+\s*(\S+)\s*)?\]", operand)
        if not match:
            raise self.unknown(f"{operand} is not an address")
        return f"(emu::{kind})({self.read(match[1])} + {self.read(match[2] or '0', 's32')})"

    def _bits(self, operand: str, kind: str) -> str:
        if operand in self.scope.operands or operand in self.scope.registers:
            return local(operand)
        if operand in _SPECIAL_REGISTERS:
            return f"({_SPECIAL_REGISTERS[operand]})"
        if match := re.fullmatch(r"0([fFdD])([0-9a-fA-F]+)", operand):
            written = "f32" if match[1] in "fF" else "f64"
            if kind in FLOATS and kind != written:
                return f"emu::convert(0x{match[2]}ull, {type_name(written)}, {type_name(kind)}, emu::RN)"
            return f"0x{match[2]}ull"
        if kind in FLOATS and re.fullmatch(r"-?\d+(\.\d*)?([eE][-+]?\d+)?", operand):
            return f"emu::bits({float(operand)!r}, {type_name(kind)})"
        number = r"\b(0[xX][0-9a-fA-F]+|0[bB][01]+|\d+)U?\b"
        if operand and re.fullmatch(r"[-+*/&|^~<>() ]*", re.sub(number, "", operand)):
            return "(" + re.sub(number, r"\1ull", operand) + ")"
        raise self.unknown(f"{operand} is not a register of this asm statement")
