// The functions of CUDA's math library that the host's lacks. They are slow, and good to the last bit or two.
#include "machine.h"

namespace emu {
namespace {
typedef long double Real;
constexpr Real PI = 3.14159265358979323846264338327950288L;

// Where a rising function meets `target`. Positive doubles are ordered as their bits are.
template <class Rising> Real solve(Rising function, Real target) {
  u64 low = 0, high = __builtin_bit_cast(u64, 30.0);
  while (high - low > 1) {
    const u64 middle = low + (high - low) / 2;
    (function(__builtin_bit_cast(double, middle)) <= target ? low : high) = middle;
  }
  return __builtin_bit_cast(double, low);
}

Real inverse_erfc(Real y) {
  if (!(y > 0 && y < 2)) return y == 0 ? INFINITY : y == 2 ? -INFINITY : NAN;
  if (y > 1) return -inverse_erfc(2 - y);
  return y < 0.5 ? solve([](double x) { return -std::erfc(x); }, -y)
                 : solve([](double x) { return std::erf(x); }, 1 - y);
}

Real inverse_erf(Real y) {
  const Real size = std::fabs(y);
  return std::copysign(size < 0.5 ? solve([](double x) { return std::erf(x); }, size) : inverse_erfc(1 - size), y);
}

Real scaled_erfc(Real x) {
  if (!(x > 100)) return x < -100 ? INFINITY : std::exp(x * x) * std::erfc(x);
  const Real t = 1 / (2 * x * x);
  return (1 - t * (1 - 3 * t * (1 - 5 * t * (1 - 7 * t)))) / (x * std::sqrt(PI));
}

Real bessel_i(int order, Real x) {
  if (std::fabs(x) > 800) return order ? x * INFINITY : INFINITY;
  Real term = order ? x / 2 : 1, sum = term;
  for (int k = 1; std::fabs(term) > std::fabs(sum) * 1e-20L; k++) sum += term *= x * x / 4 / k / (k + order);
  return x != x ? x : sum;
}

// Reduced first, so that whole numbers give exact zeros.
Real sine_of_half_turns(Real x) {
  const Real r = std::remainder(x, 2.0L), size = std::fabs(r);
  return size == 1 ? std::copysign(0.0L, x) : std::copysign(std::sin(PI * std::min(size, 1 - size)), r);
}
}  // namespace

#pragma GCC visibility push(default)
extern "C" {
#define UNARY(name, formula)        \
  double emu_##name(double given) { \
    Real x = given;                 \
    return formula;                 \
  }                                 \
  float emu_##name##f(float x) { return emu_##name(x); }
#define BINARY(name, formula)                               \
  double emu_##name(double x, double y) { return formula; } \
  float emu_##name##f(float x, float y) { return formula; }
UNARY(rsqrt, 1 / std::sqrt(x))
UNARY(rcbrt, 1 / std::cbrt(x))
UNARY(sinpi, sine_of_half_turns(x))
UNARY(cospi, sine_of_half_turns(0.5L - std::fabs(std::remainder(x, 2.0L))))
UNARY(erfinv, inverse_erf(x))
UNARY(erfcinv, inverse_erfc(x))
UNARY(erfcx, scaled_erfc(x))
UNARY(normcdf, std::erfc(-x / std::sqrt(2.0L)) / 2)
UNARY(normcdfinv, -std::sqrt(2.0L) * inverse_erfc(2 * x))
UNARY(cyl_bessel_i0, bessel_i(0, x))
UNARY(cyl_bessel_i1, bessel_i(1, x))
BINARY(fmin, extreme(MIN, x, y, false))
BINARY(fmax, extreme(MAX, x, y, false))
BINARY(rhypot, 1 / std::hypot((Real)x, (Real)y))
}
#pragma GCC visibility pop
}  // namespace emu
