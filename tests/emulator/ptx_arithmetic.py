"""Models of the PTX instructions that only compute. Each returns C++ statements."""

from collections.abc import Callable

from tests.emulator.instruction import FLOATS, INTEGERS, PAIRS, Instruction, type_name, width

# In these formulas a, b, c and d have the instruction's type, of w bits. {wide} has twice as many.
_INTEGER = {
    "add": "{a} + {b}",
    "sub": "{a} - {b}",
    "div": "{b} ? {a} / ({wide}){b} : -1",
    "rem": "{b} ? {a} % ({wide}){b} : {a}",
    "abs": "{a} < 0 ? -{a} : {a}",
    "neg": "-{a}",
    "min": "{a} < {b} ? {a} : {b}",
    "max": "{a} < {b} ? {b} : {a}",
    "and": "{a} & {b}",
    "or": "{a} | {b}",
    "xor": "{a} ^ {b}",
    "not": "~{a}",
    "cnot": "!{a}",
    "shl": "{count} < {w} ? ({wide}){a} << {count} : 0",
    "shr": "({wide}){a} >> ({count} < {w} ? {count} : {w})",
    "popc": "::__popcll({a})",
    "clz": "::__clzll({a}) - (64 - {w})",
    "brev": "emu::reverse({a}, {w})",
    "bfind": "63 - ::__clzll({a} < 0 ? ~{a} : {a})",
    "bfe": "emu::extract({a}, {b}, {c}, {w}, {signed})",
    "bfi": "emu::insert({a}, {b}, {c}, {d}, {w})",
    "prmt": "emu::permute({a}, {b}, {c})",
    "lop3": "emu::logic({a}, {b}, {c}, {d})",
    "sad": "{c} + ({a} < {b} ? {b} - {a} : {a} - {b})",
}
# Here they are doubles. The approximate instructions get the exact result, which is within their error.
_REAL = {
    "abs": "::fabs({a})",
    "neg": "-{a}",
    "copysign": "::copysign({b}, {a})",
    "ex2": "::exp2({a})",
    "lg2": "::log2({a})",
    "sin": "::sin({a})",
    "cos": "::cos({a})",
    "tanh": "::tanh({a})",
    "rsqrt": "1 / ::sqrt({a})",
    "min": "emu::extreme(emu::MIN, {a}, {b}, {nan})",
    "max": "emu::extreme(emu::MAX, {a}, {b}, {nan})",
}
_ROUNDED = {
    "add": "ADD",
    "sub": "SUB",
    "mul": "MUL",
    "div": "DIV",
    "fma": "FMA",
    "mad": "FMA",
    "sqrt": "SQRT",
    "rcp": "DIV",
}
_RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_UNSIGNED_RELATIONS = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_TYPES = (*INTEGERS, *FLOATS, *PAIRS, "pred")


def _mode(op: Instruction) -> str:
    rounding = op.take("r[nzmp]i?", "rna") or "rn"
    flags = [rounding.removesuffix("i"), *["integral"] * rounding.endswith("i")]
    flags += [flag for flag in ("ftz", "sat", "satfinite", "relu") if op.take(flag)]
    return " | ".join(f"emu::{flag.upper()}" for flag in flags)


def _compute(op: Instruction) -> str:
    kind = op.need(*_TYPES)
    model = _integer if kind in INTEGERS or kind == "pred" else _real
    try:
        return op.write(op.operands[0], model(op, kind, op.operands[1:]))
    except KeyError:
        raise op.unknown(f"there is no model of it for .{kind} with these operands") from None


def _integer(op: Instruction, kind: str, sources: list[str]) -> str:
    signed, bits = kind[0] == "s", width(kind)
    values = {name: f"({op.read(source, kind)})" for name, source in zip("abcd", sources, strict=False)}
    wide = "__int128" if signed else "unsigned __int128"
    if op.name in ("mul", "mad"):
        part = op.need("lo", "hi", "wide")
        product = f"(({wide}){values['a']} * {values['b']} >> {bits if part == 'hi' else 0})"
        return product + (f" + {op.read(sources[2])}" if op.name == "mad" else "")
    if op.name == "shf":
        count = f"({values['c']} & 31)" if op.need("wrap", "clamp") == "wrap" else f"::min({values['c']}, 32u)"
        both = f"((emu::u64){values['b']} << 32 | {values['a']})"
        return f"{both} << {count} >> 32" if op.need("l", "r") == "l" else f"{both} >> {count}"
    if op.name in ("add", "sub") and kind == "s32" and op.take("sat"):
        exact = _INTEGER[op.name].format(a=f"(emu::s64){values['a']}", b=values["b"])
        return f"emu::convert({exact}, emu::S64, emu::S32, emu::SAT)"
    formula = "!{a}" if (op.name, kind) == ("not", "pred") else _INTEGER[op.name]
    return formula.format(**values, w=bits, wide=wide, signed=int(signed), count=op.read(sources[-1], "u32"))


def _real(op: Instruction, kind: str, sources: list[str]) -> str:
    approximate = op.take("approx", "full")
    mode, element = _mode(op), type_name(kind)
    nan = int(op.name in ("min", "max") and bool(op.take("NaN")))

    def half(shift: int) -> str:
        bits = [f"{op.read(source, kind)} >> {shift}" for source in sources]
        if op.name not in _ROUNDED:
            values = {name: f"emu::value({x}, {element}, {mode})" for name, x in zip("ab", bits, strict=False)}
            return f"emu::bits({_REAL[op.name].format(**values, nan=nan)}, {element}, {mode})"
        if op.name == "rcp":
            bits.insert(0, f"emu::bits(1, {element})")
        if (op.name, approximate) == ("div", "approx"):  # it multiplies by a reciprocal, which can underflow
            bits[1] = f"emu::arithmetic(emu::DIV, {element}, emu::FTZ, emu::bits(1, {element}), {bits[1]})"
            return f"emu::arithmetic(emu::MUL, {element}, {mode}, {', '.join(bits)})"
        return f"emu::arithmetic(emu::{_ROUNDED[op.name]}, {element}, {mode}, {', '.join(bits)})"

    return f"{half(16)} << 16 | {half(0)}" if kind in PAIRS else half(0)


def _convert(op: Instruction) -> str:
    target, source = op.need(*_TYPES), op.need(*_TYPES)
    mode = _mode(op)
    values = [op.read(operand, source) for operand in op.operands[1:]]
    if source in PAIRS:
        values = [f"{values[0]} >> {width(source) // 2}", values[0]]
    results = [f"emu::convert({value}, {type_name(source)}, {type_name(target)}, {mode})" for value in values]
    if target in PAIRS:
        high, low = results
        return op.write(op.operands[0], f"{high} << {width(target) // 2} | {low}")
    (result,) = results
    return op.write(op.operands[0], result)


def _move(op: Instruction) -> str:
    kind = op.need(*_TYPES)
    targets, sources = map(op.elements, op.operands)
    value = op.read(sources[0], kind)
    if len(sources) > 1:
        bits = width(kind) // len(sources)
        value = " | ".join(f"(emu::u64){op.read(part, f'u{bits}')} << {i * bits}" for i, part in enumerate(sources))
    bits = width(kind) // len(targets)
    writes = (op.write(part, f"emu_whole >> {i * bits}") for i, part in enumerate(targets))
    return f"const emu::u64 emu_whole = {value}; {' '.join(writes)}"


def _compare(op: Instruction) -> str:
    relation = op.need("(eq|ne|lt|le|gt|ge)u?", "num", "nan", *_UNSIGNED_RELATIONS)
    kind = op.need(*INTEGERS, *FLOATS)
    a, b = (op.read(operand, kind) for operand in op.operands[1:3])
    if kind in FLOATS:
        mode = "emu::FTZ" if op.take("ftz") else "emu::RN"
        a, b = (f"emu::value({x}, {type_name(kind)}, {mode})" for x in (a, b))
        unordered = f"__builtin_isunordered({a}, {b})"
        if relation in ("num", "nan"):
            test = "!" * (relation == "num") + unordered
        else:
            test = f"{unordered} ? {int(relation.endswith('u'))} : {a} {_RELATIONS[relation[:2]]} {b}"
    else:
        test = f"{a} {_RELATIONS[_UNSIGNED_RELATIONS.get(relation, relation)]} {b}"
    joined = op.take("and", "or", "xor")
    other = op.read(op.operands[3], "pred") if joined else "true"
    results = (_INTEGER[joined or "and"].format(a=holds, b="emu_other") for holds in ("emu_holds", "!emu_holds"))
    writes = (op.write(target.strip(), x) for target, x in zip(op.operands[0].split("|"), results, strict=False))
    return f"const bool emu_holds = {test}, emu_other = {other}; {' '.join(writes)}"


def _select(op: Instruction) -> str:
    kind = op.need(*_TYPES)
    target, a, b, condition = op.operands
    return op.write(target, f"{op.read(condition, 'pred')} ? {op.read(a, kind)} : {op.read(b, kind)}")


def _dot_of_bytes(op: Instruction) -> str:
    signs = [op.need("u32", "s32")[0] for _ in range(2)]
    target, *factors, total = op.operands
    products = (
        " * ".join(f"(emu::{sign}8)({op.read(x)} >> {shift})" for sign, x in zip(signs, factors, strict=True))
        for shift in range(0, 32, 8)
    )
    return op.write(target, " + ".join([op.read(total), *products]))


MODELS: dict[str, Callable[[Instruction], str]] = {
    **dict.fromkeys([*_INTEGER, *_REAL, *_ROUNDED, "shf"], _compute),
    "cvt": _convert,
    "mov": _move,
    "setp": _compare,
    "selp": _select,
    "dp4a": _dot_of_bytes,
}
