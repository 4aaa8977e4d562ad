// Floating-point formats, conversions and rounded arithmetic, bit for bit as PTX defines them.
#include <cfenv>

#include "machine.h"

namespace emu {
namespace {
struct Format {
  int exponent, fraction, padding;  // a tf32 sits in the high bits of a float32
  bool has_infinity;
  int bias() const { return (1 << (exponent - 1)) - 1; }
  u64 sign() const { return 1ull << (exponent + fraction); }
  u64 nan() const { return sign() - 1; }
  u64 largest() const { return has_infinity ? sign() - (1ull << fraction) - 1 : nan() - 1; }
};
constexpr Format FORMATS[] = {{5, 10, 0, true},  {8, 7, 0, true},  {8, 10, 13, true}, {8, 23, 0, true},
                              {11, 52, 0, true}, {4, 3, 0, false}, {5, 2, 0, true}};

// Rounds magnitude * 2^exponent.
u64 encode(bool negative, u64 magnitude, int exponent, Type type, int mode) {
  const Format format = FORMATS[type - F16];
  const int rounding = mode & ROUNDING;
  const bool outwards = rounding == (negative ? RM : RP);
  u64 result = 0;
  if (magnitude) {
    const int biased = std::max(63 - __builtin_clzll(magnitude) + exponent + format.bias(), 1);
    const int dropped = std::min(biased - format.bias() - format.fraction - exponent, 100);
    if (dropped <= 0) {
      result = magnitude << -dropped;
    } else {
      const unsigned __int128 wide = magnitude, half = (unsigned __int128)1 << (dropped - 1),
                              rest = wide & (2 * half - 1);
      result = wide >> dropped;
      result += rounding == RN    ? rest > half || (rest == half && result & 1)
                : rounding == RNA ? rest >= half
                                  : outwards && rest;
    }
    result += (u64)(biased - 1) << format.fraction;
    const bool to_infinity = !(mode & SATFINITE) && (rounding == RN || rounding == RNA || outwards);
    if (result > format.largest()) result = format.largest() + to_infinity;
    if (mode & FTZ && !(result >> format.fraction)) result = 0;
  }
  return (result | (negative ? format.sign() : 0)) << format.padding;
}

double round_to_integer(double x, int mode) {
  const int rounding = mode & ROUNDING;
  return rounding == RZ   ? std::trunc(x)
         : rounding == RM ? std::floor(x)
         : rounding == RP ? std::ceil(x)
                          : std::nearbyint(x);
}

u64 saturate(__int128 x, Type type) {
  const int width = 8 * size_of(type) - is_signed(type);
  const __int128 bound = (__int128)1 << width;
  return std::clamp<__int128>(x, is_signed(type) ? -bound : 0, bound - 1);
}
}  // namespace

double value(u64 bits, Type type, int mode) {
  if (type < F16) return extend(bits, type);
  if (!(mode & FTZ)) {
    if (type == F64) return __builtin_bit_cast(double, bits);
    if (type == F32 || type == TF32 || type == BF16)
      return __builtin_bit_cast(float, u32(type == BF16 ? bits << 16 : type == TF32 ? bits & ~0x1FFFu : bits));
  }
  const Format format = FORMATS[type - F16];
  bits >>= format.padding;
  const u64 magnitude = bits & format.nan(), one = 1ull << format.fraction;
  const int biased = magnitude >> format.fraction;
  double x;
  if (magnitude > format.largest()) x = format.has_infinity && magnitude % one == 0 ? INFINITY : NAN;
  else if (!biased && mode & FTZ) x = 0;
  else
    x = (biased ? one + magnitude % one : magnitude) / (double)one *
        __builtin_bit_cast(double, u64(std::max(biased, 1) - format.bias() + 1023) << 52);
  return bits & format.sign() ? -x : x;
}

u64 bits(double x, Type type, int mode) {
  const Format format = FORMATS[type - F16];
  if (mode & SAT) x = x > 0 ? std::min(x, 1.0) : 0;
  if (mode & RELU && x <= 0) x = 0;
  if (x != x) return format.nan() << format.padding;
  if (type == F32 && mode == RN) return __builtin_bit_cast(u32, (float)x);
  if (std::isinf(x)) return ((x < 0 ? format.sign() : 0) | (format.largest() + !(mode & SATFINITE))) << format.padding;
  const u64 raw = __builtin_bit_cast(u64, x), one = 1ull << 52;
  const int biased = raw >> 52 & 0x7FF;
  return encode(raw >> 63, raw % one + (biased ? one : 0), std::max(biased, 1) - 1075, type, mode);
}

u64 convert(u64 x, Type from, Type to, int mode) {
  if (from < F16) {
    const __int128 whole = is_signed(from) ? (__int128)extend(x, from) : (__int128)(u64)extend(x, from);
    if (to < F16) return extend(mode & SAT ? saturate(whole, to) : (u64)whole, to);
    return mode & SAT ? bits(whole, to, mode) : encode(whole < 0, whole < 0 ? -whole : whole, 0, to, mode);
  }
  // Here .ftz concerns float32 alone.
  double real = value(x, from, from == F32 ? mode : RN);
  if (mode & INTEGRAL) real = round_to_integer(real, mode);
  if (to >= F16) return bits(real, to, to == F32 ? mode : mode & ~FTZ);
  // NaN gives zero, unless either type has 64 bits: then only the top bit is set.
  if (real != real) return from == F64 || size_of(to) == 8 ? extend(1ull << (8 * size_of(to) - 1), to) : 0;
  return saturate((__int128)std::clamp(real, -0x1p65, 0x1p65), to);
}

double extreme(Operation operation, double a, double b, bool propagate_nan) {
  if (a != a || b != b) return propagate_nan ? NAN : a != a ? b : a;
  const bool less = a < b || (a == b && std::signbit(a));
  return less == (operation == MIN) ? a : b;
}

// A double holds enough bits that rounding twice is rounding once, except in a fused multiply-add.
u64 arithmetic(Operation operation, Type type, int mode, u64 a, u64 b, u64 c) {
  constexpr int HOST[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
  const int rounding = mode & ROUNDING;
  volatile double x = value(a, type, mode), y = value(b, type, mode), z = value(c, type, mode), result;
  if (rounding) fesetround(HOST[rounding]);
  switch (operation) {
    case ADD: result = x + y; break;
    case SUB: result = x - y; break;
    case MUL: result = x * y; break;
    case DIV: result = x / y; break;
    case SQRT: result = std::sqrt(x); break;
    case FMA: result = type == F32 ? std::fmaf(x, y, z) : std::fma(x, y, z); break;
    default: result = extreme(operation, x, y, false);
  }
  if (rounding) fesetround(FE_TONEAREST);
  return bits(result, type, mode);
}

u32 permute(u32 low, u32 high, u32 selector) {
  u32 result = 0;
  for (int i = 0; i < 4; i++, selector >>= 4) {
    const u8 byte = ((u64)high << 32 | low) >> 8 * (selector & 7);
    result |= (selector & 8 ? (byte & 128 ? 255u : 0u) : byte) << 8 * i;
  }
  return result;
}

u32 logic(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
  for (int row = 0; row < 8; row++)
    if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  return result;
}

u64 reverse(u64 x, int width) {
  u64 result = 0;
  for (int i = 0; i < width; i++) result = result << 1 | (x >> i & 1);
  return result;
}

u64 extract(u64 x, u32 start, u32 length, int width, bool is_signed) {
  start &= 255, length &= 255;
  const u64 sign = is_signed && length ? x >> std::min<u32>(start + length - 1, width - 1) & 1 : 0;
  u64 result = 0;
  for (u32 i = 0; i < 64; i++) result |= (i < length && start + i < (u32)width ? x >> (start + i) & 1 : sign) << i;
  return result;
}

u64 insert(u64 field, u64 into, u32 start, u32 length, int width) {
  start &= 255, length &= 255;
  for (u32 i = 0; i < length && start + i < (u32)width; i++)
    into = (into & ~(1ull << (start + i))) | (field >> i & 1) << (start + i);
  return into;
}
}  // namespace emu
