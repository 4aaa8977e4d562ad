"""C++ for one element of an elementwise op. Floats under 32 bits are kept as bits and computed in float32."""

import math
import struct

import numpy as np

from tegula.backends.cuda.emit.source import Source, tight
from tegula.backends.cuda.layout.pairs import is_native_in_16_bits, narrows_pairs
from tegula.backends.cuda.targets import Target
from tegula.ir.dtypes import dtype_named
from tegula.ir.nodes import Op
from tegula.ir.types import BF16, F8E4, F32, F64, I1, I32, Element, Number, Pointer, Scalar

TYPES_BY_CONSTRAINT = {"h": "u16", "r": "u32", "l": "u64", "f": "float", "d": "double"}
_NATIVE = {"i1": "bool", "i32": "int", "f32": "float", "f64": "double"}
_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "and": "&", "or": "|", "xor": "^"}
_SYMBOLS |= {"shl": "<<", "shr": ">>", "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_CAREFUL = {"div": "divide", "rem": "remainder_of", "shl": "shift_left", "shr": "shift_right"}
_CAREFUL |= {"min": "least", "max": "greatest"}
_APPROXIMATE = {name: f"{name}.approx.ftz.f32" for name in ("sqrt", "rsqrt")} | {"exp2": "ex2.approx.ftz.f32"}
_APPROXIMATE |= {"fast_sin": "sin.approx.f32", "fast_cos": "cos.approx.f32", "fast_log2": "lg2.approx.f32"}
_APPROXIMATE |= {"fast_tanh": "tanh.approx.f32"}
_ROUNDED = ("add_rn", "mul_rn", "div_rn", "sqrt_rn")
_F8_FORMATS = {"f8e4": "3, 7, 126", "f8e5": "2, 15, 123"}  # fraction bits, bias, and the largest finite code


def c_type(element: Element) -> str:
    return f"{c_type(element.pointee)}*" if isinstance(element, Pointer) else _NATIVE.get(element.name, element.name)


def is_short_float(element: Element) -> bool:
    return element.is_float and element.bits < 32


def constraint(element: Element) -> str:
    """The letter that passes such a value to inline PTX."""
    return {"f32": "f", "f64": "d"}.get(element.name) or {2: "h", 4: "r", 8: "l"}[element.size]


def literal(number: Number, element: Scalar) -> str:
    if element == I1:
        return "true" if number else "false"
    if element.is_integer:
        if number == element.limits[0] < 0 and element.bits >= 32:
            return f"({literal(number + 1, element)} - 1)"
        suffix = {"i32": "", "u32": "u", "i64": "ll", "u64": "ull"}.get(element.name)
        return f"({c_type(element)}){tight(str(number))}" if suffix is None else f"{number}{suffix}"
    if is_short_float(element):
        return f"({element}){_short_float_bits(number, element):#x}"
    if math.isfinite(number):
        return f"{np.float32(number)}f" if element == F32 else repr(float(number))
    bits = int.from_bytes(struct.pack("<f" if element == F32 else "<d", number), "little")
    return f"bit_cast<{c_type(element)}>({bits:#x}{'u' if element == F32 else 'ull'})"


def _short_float_bits(number: Number, element: Scalar) -> int:
    if repr(number) == "0.0":
        return 0
    if element == BF16:  # without ml_dtypes, which takes longer to import than a kernel to compile
        bits = int(np.float32(number).view(np.uint32))
        if math.isnan(number):
            return bits >> 16 | 0x40
        return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16  # ties to even
    largest = {"f8e4": 448.0, "f8e5": 57344.0}.get(element.name, math.inf)
    with np.errstate(over="ignore"):
        saturated = np.clip(np.float32(number), -largest, largest)
        return int(saturated.astype(dtype_named(element.numpy)).view(f"u{element.size}"))


def _on_the_way_down(value: str, source: Scalar, result: Scalar) -> str:
    """A float32 that rounds to the short float as the value itself would."""
    if source == F32:
        return value
    # Of the short floats, only bfloat16 reaches the integers that float32 cannot hold.
    if source == F64 or (result == BF16 and source.bits >= 32):
        return f"odd_float_from_{source}({value})"
    return f"(float){tight(value)}"


def _infix(name: str, operands: list[str]) -> str:
    return f" {_SYMBOLS[name]} ".join(map(tight, operands))


def _is_defined_in_cpp(op: Op, element: Scalar) -> bool:
    """Whether C++'s operator gives the IR's result for all operands. It may assume that signed sums do not wrap."""
    right = op.operands[1].constant
    if op.name == "shr" or (op.name == "shl" and not element.is_signed):
        return right is not None and 0 <= right < element.bits
    if op.name in ("div", "rem"):
        return right is not None and right > 0
    if op.name in ("add", "sub", "mul"):
        return element.bits >= 32 and not element.is_signed
    return op.name in ("and", "or", "xor")


def _on_integers(op: Op, operands: list[str], element: Scalar) -> str:
    if _is_defined_in_cpp(op, element):
        infix = _infix(op.name, operands)
        return infix if element.bits >= 32 or element == I1 else f"({c_type(element)})({infix})"
    function = _CAREFUL.get(op.name, op.name)
    listed = ", ".join(operands)
    if element == I1:
        return f"(bool)({function}<u8>({listed}) & 1)"
    return f"{function}<{c_type(element)}>({listed})"


def _integer_function(name: str, operands: list[str], element: Scalar) -> str:
    first = tight(operands[0])
    if name == "abs":
        return f"{first} < 0 ? sub<{c_type(element)}>(0, {first}) : {first}" if element.is_signed else first
    if name == "mulhi":
        sign = "" if element.is_signed else "u"
        name = f"{sign}mul64hi" if element.bits == 64 else f"{sign}mulhi"
    elif element.bits == 64:
        name += "ll"
    return f"({c_type(element)})__{name}({', '.join(operands)})"


class ElementArithmetic:
    def __init__(self, source: Source, target: Target) -> None:
        self.source = source
        self.target = target

    def instruction(self, text: str, result: str, *operands: tuple[str, str]) -> str:
        """A call of one PTX instruction. The result and each (operand, expression) are given by constraint letter."""
        name = "ptx_" + text.replace(".", "_")
        letters = [letter for letter, _ in operands]
        parameters = ", ".join(f"{TYPES_BY_CONSTRAINT[letter]} {'abc'[at]}" for at, letter in enumerate(letters))
        inputs = ", ".join(f'"{letter}"({"abc"[at]})' for at, letter in enumerate(letters))
        slots = ", ".join(f"%{at}" for at in range(len(letters) + 1))
        type = TYPES_BY_CONSTRAINT[result]
        statement = f'asm("{text} {slots};" : "={result}"(r) : {inputs});'
        self.source.define(name, f"DEVICE {type} {name}({parameters}) {{ {type} r; {statement} return r; }}")
        return f"{name}({', '.join(expression for _, expression in operands)})"

    def expression(self, op: Op, operands: list[str]) -> str:
        source = op.operands[-1].element
        result = op.result.element
        match op.name:
            case "hint":
                return operands[0]
            case "select":
                return f"where<{c_type(result)}>({', '.join(operands)})"
            case "offset":
                pointer = operands[0] if op.operands[0].made_by("offset") else tight(operands[0])
                return f"{pointer} + {tight(operands[1])}"
            case "bitcast":
                return f"bit_cast<{c_type(result)}>({operands[0]})"
            case "cast":
                return self.cast(operands[0], op.operands[0].scalar, op.result.scalar, op["rounding"])
            case "math" if op["function"] == "abs" and is_short_float(result):
                return f"({result})({tight(operands[0])} & {(1 << result.bits - 1) - 1:#x})"
        if is_native_in_16_bits(op, self.target):
            return self.instruction(f"{op.name}.rn.{result}", "h", *(("h", operand) for operand in operands))
        if is_short_float(source):
            wide = self._computed(op, [f"widen_{source}({operand})" for operand in operands], F32)
            return wide if op.name == "compare" else self.cast(wide, F32, op.result.scalar)
        return self._computed(op, operands, op.operands[0].scalar)

    def _computed(self, op: Op, operands: list[str], element: Scalar) -> str:
        if op.name == "math":
            return self._function(op["function"], operands, element)
        if op.name == "compare":
            return _infix(op["predicate"], operands)
        if element.is_float:
            return self._on_floats(op, operands, element)
        return _on_integers(op, operands, element)

    def _on_floats(self, op: Op, operands: list[str], element: Scalar) -> str:
        listed = ", ".join(operands)
        suffix = "f" if element == F32 else ""
        if op.name in ("min", "max") and op["propagate_nan"] and element == F32:
            return self.instruction(f"{op.name}.NaN.f32", "f", *(("f", operand) for operand in operands))
        if op.name in ("min", "max"):
            chosen = f"f{op.name}{suffix}({listed})"
            return f"keep_nan({listed}, {chosen})" if op["propagate_nan"] else chosen
        if op.name == "div" and op.result.element == F32:
            return self.instruction("div.full.f32", "f", *(("f", operand) for operand in operands))
        return f"fmod{suffix}({listed})" if op.name == "rem" else _infix(op.name, operands)

    def _function(self, name: str, operands: list[str], element: Scalar) -> str:
        if element.is_integer:
            return _integer_function(name, operands, element)
        listed = ", ".join(operands)
        if element == F32 and name == "exp":
            return self.instruction("ex2.approx.f32", "f", ("f", f"{tight(operands[0])} * 1.44269504f"))
        if element == F32 and name in _APPROXIMATE:
            return self.instruction(_APPROXIMATE[name], "f", ("f", listed))
        if name in _ROUNDED:
            return f"__{'f' if element == F32 else 'd'}{name}({listed})"
        name = "fabs" if name == "abs" else name.removeprefix("precise_").removeprefix("fast_")
        return f"{name}f({listed})" if element == F32 else f"{name}({listed})"

    def cast(self, value: str, source: Scalar, result: Scalar, rounding: str = "nearest") -> str:
        mode = "rn" if rounding == "nearest" else "rz"
        if is_short_float(source):
            value = f"widen_{source}({value})"
            source = F32
        if result == I1:
            return f"{tight(value)} != 0"
        if source == F64 and result.is_float and result != F64 and (result == F32 or mode == "rz"):
            value = self.instruction(f"cvt.{mode}.f32.f64", "f", ("d", value))
            source = F32
        if is_short_float(result):
            value = _on_the_way_down(value, source, result)
            if result.size == 2:
                return self.instruction(f"cvt.{mode}.{result}.f32", "h", ("f", value))
            if mode == "rn" and narrows_pairs(result, self.target):
                return f"({result}){self.narrow_pair(value, '0.0f', result)}"
            return f"narrow_to_8_bits<{_F8_FORMATS[result.name]}, {str(mode == 'rn').lower()}>({value})"
        if source.is_float and result.is_integer:
            return self._truncate(value, source, result)
        return value if source == result else f"({c_type(result)}){tight(value)}"

    def _truncate(self, value: str, source: Scalar, result: Scalar) -> str:
        wide = result if result.bits >= 32 else I32
        name = f"cvt.rzi.{'s' if wide.is_signed else 'u'}{wide.bits}.{source}"
        whole = f"({c_type(wide)}){self.instruction(name, constraint(wide), (constraint(source), value))}"
        if 64 in (source.bits, wide.bits):
            whole = f"{tight(value)} != {tight(value)} ? 0 : {whole}"  # only the 32-bit conversion gives 0 for a NaN
        low, high = result.limits
        return whole if wide == result else f"({result})greatest<int>(least<int>({whole}, {high}), {low})"

    def narrow_pair(self, low: str, high: str, result: Scalar) -> str:
        """Two float32 rounded by one instruction, into the halves of an integer."""
        if result.size == 2:
            return self.instruction(f"cvt.rn.{result}x2.f32", "r", ("f", high), ("f", low))
        format = "e4m3" if result == F8E4 else "e5m2"
        return self.instruction(f"cvt.rn.satfinite.{format}x2.f32", "h", ("f", high), ("f", low))

    def round_to_tf32(self, value: str) -> str:
        # Ties to even is one instruction where it exists, and ties away from zero is three.
        mode = "rn" if self.target.rounds_tf32_to_even else "rna"
        return f"bit_cast<float>({self.instruction(f'cvt.{mode}.tf32.f32', 'r', ('f', value))})"
