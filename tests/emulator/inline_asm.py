"""Turns one `asm(...)` statement into a C++ expression. Each operand and each `.reg` becomes a local u64.

asm("add.s32 %0, %1, 1;" : "=r"(y) : "r"(x))
({ emu::u64 emu_0 = GARBAGE; emu::u64 emu_1 = (emu::u32)(x); emu_0 = (emu::s32)emu_1 + 1; y = emu_0; })
"""

import re

from tests.emulator import ptx_arithmetic, ptx_machine
from tests.emulator.errors import EmulatorError
from tests.emulator.instruction import Instruction, Scope, local
from tests.emulator.syntax import STRING, split

_MODELS = ptx_arithmetic.MODELS | ptx_machine.MODELS
_GARBAGE = "0x7FF7DEAD7FF7BEEFull"
_READ = {
    "h": "(emu::u16)({})",
    "r": "(emu::u32)({})",
    "l": "(emu::u64)({})",
    "n": "(emu::u64)({})",
    "f": "__builtin_bit_cast(emu::u32, (float)({}))",
    "d": "__builtin_bit_cast(emu::u64, (double)({}))",
}
_WRITE = {"f": "__builtin_bit_cast(float, (emu::u32){})", "d": "__builtin_bit_cast(double, {})"}
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}
_PIECE = re.compile(r"\s*(?:(?P<brace>[{}])|(?P<label>[\w$]+):(?!:)|(?P<statement>[^;]*);)")


def translate_asm(arguments: str) -> str:
    template, *sections = [*split(arguments, ":"), "", ""]
    if re.sub(STRING, "", template).strip():
        raise EmulatorError(f"an asm template must be made of string literals, not `{template}`")
    text = "".join(literal[1:-1] for literal in re.findall(STRING, template))
    text = re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), text)
    text = re.sub(r"//[^\n]*|/\*.*?\*/", "", text, flags=re.DOTALL).replace("%%", "%").strip()
    if not text:
        return "(void)0"
    operands = [_operand(operand) for section in sections[:2] for operand in split(section, ",")]
    scope = Scope({f"%{i}": expression for i, (_, expression) in enumerate(operands)})
    body = _statements(text, scope)

    before, after = [], []
    for i, (constraint, expression) in enumerate(operands):
        if f"%{i}" in scope.addressed:
            continue
        kind, name = constraint[-1], local(f"%{i}")
        before.append(f"emu::u64 {name} = {_GARBAGE if constraint[0] == '=' else _READ[kind].format(expression)};")
        if constraint[0] in "=+":
            value = _WRITE[kind].format(name) if kind in _WRITE else f"(__typeof__({expression})){name}"
            after.append(f"({expression}) = {value};")
    labels = "".join(f"__label__ {local(label)};" for label in scope.labels)
    return f"({{ {labels} {' '.join(before)} {body} {' '.join(after)} (void)0; }})"


def _operand(text: str) -> tuple[str, str]:
    match = re.fullmatch(r'"([=+]?&?[hrlnfd])"\s*\((.*)\)', text, re.DOTALL)
    if not match:
        raise EmulatorError(f"unknown asm operand `{text}`: the constraints are h, r, l, f, d and n")
    return match[1], match[2]


def _statements(text: str, scope: Scope) -> str:
    code, done = [], 0
    while done < len(text):
        piece = _PIECE.match(text, done)
        if not piece:
            raise EmulatorError(f"PTX `{text[done:].strip()}` lacks its semicolon")
        done = piece.end()
        if piece["brace"]:
            code.append(piece["brace"])
        elif piece["label"]:
            scope.labels.append(piece["label"])
            code.append(f"{local(piece['label'])}:;")
        elif piece["statement"].startswith(".reg"):
            code.append(_declaration(piece["statement"], scope))
        elif piece["statement"] and not piece["statement"].startswith(".pragma"):
            code.append(_instruction(piece["statement"], scope))
    return " ".join(code)


def _declaration(text: str, scope: Scope) -> str:
    names = []
    for name in split(re.sub(r"^(\s*\.\w+)+", "", text), ","):
        numbered = re.fullmatch(r"(.+)<(\d+)>", name)
        names += [f"{numbered[1]}{i}" for i in range(int(numbered[2]))] if numbered else [name]
    scope.registers.update(names)
    if ".pred" in text:
        scope.predicates.update(names)
    # A goto may cross a declaration only if it has no initialiser.
    return " ".join(f"emu::u64 {local(name)}; {local(name)} = {_GARBAGE};" for name in names)


def _instruction(text: str, scope: Scope) -> str:
    guard, opcode, operands = re.fullmatch(r"(?:@(!?[%\w$]+)\s+)?([\w.:]*)(.*)", text, re.DOTALL).groups()
    instruction = Instruction(text, opcode, split(operands, ","), scope)
    name = next((name for name in instruction.prefixes() if name in _MODELS), None)
    if name is None:
        raise instruction.unknown("there is no model of this instruction")
    del instruction.modifiers[: name.count(".") + 1]
    instruction.name = name
    try:
        code = _MODELS[name](instruction)
    except (IndexError, ValueError):
        raise instruction.unknown("it has the wrong number of operands or types") from None
    if instruction.modifiers:
        raise instruction.unknown(f"there is no model of .{instruction.modifiers[0]} here")
    return f"if ({instruction.read(guard, 'pred')}) {{ {code} }}" if guard else f"{{ {code} }}"
