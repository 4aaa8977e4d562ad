# mypy: ignore-errors
"""Products of operands in the OCP microscaling formats: decode, scale, and `dot`.

Decoding is arithmetic on bits. An e2m1 number has a sign and three bits `eem`. Put where a 16-bit float keeps its sign
and its lowest exponent and highest mantissa bits, they are the same number times a fixed power of two, even where it is
subnormal. Both halves of a byte are moved at once, in a 32-bit word:

    byte            ................ ........SEEMseem
    times 0x1001    ............SEEM seem....SEEMseem
    as two bf16     S......EEM...... s......eem......
"""

import math

import tegula.language as tl
from tegula.language import dtypes
from tegula.language.context import mistake
from tegula.language.source import library_function
from tegula.language.tensors import sides, tensor

_MOST_WIDE_ELEMENTS = 1 << 15  # 128 KB
# The type of each format's values, and the integer type that may hold their bits.
_FORMATS = {
    "e2m1": (dtypes.uint8, dtypes.uint8),
    "e4m3": (dtypes.float8e4nv, dtypes.uint8),
    "e5m2": (dtypes.float8e5, dtypes.uint8),
    "bf16": (dtypes.bfloat16, dtypes.uint16),
    "fp16": (dtypes.float16, dtypes.uint16),
}


def _stored_type(tile, format, k_pack):
    if format not in _FORMATS:
        raise mistake(f"there is no format {format!r}", f"Use one of {', '.join(map(repr, _FORMATS))}.")
    if not isinstance(tile, tensor) or len(tile.shape) < 2 or tile.dtype not in _FORMATS[format]:
        allowed = " or ".join(dict.fromkeys(map(str, _FORMATS[format])))
        raise mistake(f"an operand in {format} is a matrix of {allowed}, not {tile!r}")
    if not k_pack and format != "e2m1":
        raise mistake(f"only e2m1 can be packed along M or N, and this operand is in {format}")
    return _FORMATS[format][0]


def _product_type(formats, is_scaled, fast_math):
    """bf16 holds every format but fp16, at every scale. Only tf32 also holds fp16, at half the speed."""
    if "fp16" not in formats:
        return dtypes.bfloat16
    leaves_range = is_scaled or "bf16" in formats
    return dtypes.float32 if leaves_range and not fast_math else dtypes.float16


def _depth_at_once(left, right, dtype):
    """Half of K, where tiles that were sized for 16 bits would not fit a GPU's shared memory in 32."""
    depth = left[-1]
    is_large = math.prod(left) + math.prod(right) > _MOST_WIDE_ELEMENTS
    return depth // 2 if dtype == dtypes.float32 and is_large and depth % 2 == 0 else depth


def _group(scale, format, outer, depth):
    """How many elements along K share a scale."""
    allowed = [dtypes.uint8, dtypes.int8] + [dtypes.float8e4nv] * format.startswith("e")
    if not isinstance(scale, tensor) or scale.dtype not in allowed:
        advice = "Give e8m0 exponents as uint8. Operands of 4 and 8 bits also take float8e4nv."
        raise mistake(f"cannot scale {format} by {scale!r}", advice)
    if scale.numel == 1:
        return depth
    if len(scale.shape) < 2 or scale.shape[-2] != outer or depth not in (16 * scale.shape[-1], 32 * scale.shape[-1]):
        message = f"{outer} rows or columns of {depth} elements cannot have a {sides(scale.shape)} tile of scales"
        raise mistake(message, "Each needs a row with a scale for every 32 or 16. Do not transpose rhs_scale.")
    return depth // scale.shape[-1]


@library_function
def _merged(tile, axis):
    """`axis` and the one after it, as one."""
    return tl.reshape(tile, *tile.shape[:axis], tile.shape[axis] * tile.shape[axis + 1], *tile.shape[axis + 2 :])


@library_function
def _from_e2m1(packed, axis, dtype):
    """The two numbers of each byte, side by side along `axis`, the low half first. bfloat16 unless `dtype` is fp16."""
    half: tl.constexpr = tl.float16 if dtype == tl.float16 else tl.bfloat16
    spread = packed.to(tl.uint32) * 0x1001
    both = (spread & 0x00070007) << (half.fp_mantissa_width - 1) | (spread & 0x00080008) << 12
    pairs = tl.join(both.to(tl.uint16), (both >> 16).to(tl.uint16))
    if axis == len(packed.shape) - 2:
        pairs = tl.trans(pairs)
    return _merged(pairs, axis).to(half, bitcast=True) * 2.0 ** (half.exponent_bias - 1)


@library_function
def _from_e8m0(scale, dtype, fast_math):
    """2^(scale - 127). The least is subnormal in bfloat16, and 255 stands for NaN."""
    exponent = scale.to(tl.uint8, bitcast=True).to(tl.uint32)
    bits = tl.maximum(exponent << 7, 0x0040)
    if not fast_math:
        bits = tl.where(exponent == 255, 0x7FC0, bits)
    return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True).to(dtype)


@library_function
def _decoded(tile, scale, format, k_pack, is_left, dtype, fast_math):
    """An operand's numbers in `dtype`, scaled."""
    tile = tile.to(_stored_type(tile, format, k_pack), bitcast=True)
    rank: tl.constexpr = len(tile.shape)
    k_axis: tl.constexpr = rank - 1 if is_left else rank - 2
    outer_axis: tl.constexpr = rank - 2 if is_left else rank - 1
    if format == "e2m1":
        tile = _from_e2m1(tile, k_axis if k_pack else outer_axis, dtype)
    tile = tile.to(dtype)
    if scale is None:
        return tile

    group: tl.constexpr = _group(scale, format, tile.shape[outer_axis], tile.shape[k_axis])
    factors = _from_e8m0(scale, dtype, fast_math) if scale.dtype.is_int() else scale.to(dtype)
    if scale.numel == 1:
        return tile * tl.reshape(factors, ())
    factors = tl.broadcast_to(factors, tile.shape[:-2] + scale.shape[-2:])
    factors = tl.expand_dims(factors if is_left else tl.trans(factors), k_axis + 1)
    factors = tl.broadcast_to(factors, *factors.shape[: k_axis + 1], group, *factors.shape[k_axis + 2 :])
    return tile * _merged(factors, k_axis)


@library_function
def dot_scaled(
    lhs,
    lhs_scale,
    lhs_format,
    rhs,
    rhs_scale,
    rhs_format,
    acc=None,
    fast_math=False,
    lhs_k_pack=True,
    rhs_k_pack=True,
    out_dtype=dtypes.float32,
):
    """`acc + lhs rhs` in float32, for operands whose elements share a scale in groups of 32 or 16 along K.

    A format is "e2m1", "e4m3", "e5m2", "bf16" or "fp16". e2m1 packs two numbers into a uint8, the first in the low
    bits, along K, or along the other axis if its `k_pack` is false. The scales are [M, K / 32] and [N, K / 32], or
    None: e8m0 exponents as uint8, or float8e4nv. `fast_math` promises that no scale is NaN, and that beside an fp16
    operand all scaled numbers fit in float16.
    """
    tl.static_assert(out_dtype == tl.float32, "dot_scaled sums in float32")
    is_scaled: tl.constexpr = lhs_scale is not None or rhs_scale is not None
    dtype: tl.constexpr = _product_type((lhs_format, rhs_format), is_scaled, fast_math)
    a = _decoded(lhs, lhs_scale, lhs_format, lhs_k_pack, True, dtype, fast_math)
    b = _decoded(rhs, rhs_scale, rhs_format, rhs_k_pack, False, dtype, fast_math)
    step: tl.constexpr = _depth_at_once(a.shape, b.shape, dtype)
    for start in tl.static_range(0, a.shape[-1], step):
        acc = tl.dot(a[..., start : start + step], b[..., start : start + step, :], acc, input_precision="tf32")
    return acc
