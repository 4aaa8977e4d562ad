// What NVRTC gives a kernel without an include. Every kernel's build parses this, so it stays small.
#include "calls.h"

#define __device__
#define __host__
#define __global__
#define __constant__
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __maxnreg__(...)
#define __builtin_assume(...) ((void)0)
#define __align__(n) __attribute__((aligned(n)))
#define __CUDA_ARCH__ 900

typedef decltype(sizeof 0) size_t;
typedef emu::Index uint3, dim3;
#define EMU_VECTORS(name, T)                                        \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                \
  struct alignas(sizeof(T) > 4 ? 16 : 4 * sizeof(T)) name##4 { T x, y, z, w; }; \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }        \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
EMU_VECTORS(uchar, emu::u8) EMU_VECTORS(ushort, emu::u16) EMU_VECTORS(uint, emu::u32) EMU_VECTORS(ulonglong, emu::u64)
EMU_VECTORS(short, short) EMU_VECTORS(int, int) EMU_VECTORS(longlong, emu::s64)
EMU_VECTORS(float, float) EMU_VECTORS(double, double)

#pragma GCC visibility push(default)
// The scheduler sets these at each switch, so to one thread they are constants.
extern const uint3 threadIdx __asm__("emu_thread"), blockIdx __asm__("emu_block");
extern const dim3 blockDim __asm__("emu_threads"), gridDim __asm__("emu_grid");
constexpr int warpSize = 32;

// LIBM names the host's math library; OURS names what only CUDA has, which is in functions.cpp.
#define EMU_MATH(prefix, name, ...)                                        \
  template <class T> using emu_##name = T(__VA_ARGS__);                    \
  emu_##name<double> name __asm__(prefix #name);                           \
  emu_##name<float> name __asm__(prefix #name "f"), name##f __asm__(prefix #name "f");
#define LIBM(name) EMU_MATH("", name, T)
#define LIBM2(name) EMU_MATH("", name, T, T)
#define OURS(name) EMU_MATH("emu_", name, T)
LIBM(exp) LIBM(exp2) LIBM(exp10) LIBM(expm1) LIBM(log) LIBM(log2) LIBM(log10) LIBM(log1p) LIBM(logb) LIBM(sqrt)
LIBM(sin) LIBM(cos) LIBM(tan) LIBM(asin) LIBM(acos) LIBM(atan) LIBM(sinh) LIBM(cosh) LIBM(tanh) LIBM(asinh) LIBM(acosh)
LIBM(atanh) LIBM(erf) LIBM(erfc) LIBM(lgamma) LIBM(tgamma) LIBM(j0) LIBM(j1) LIBM(y0) LIBM(y1) LIBM(fabs) LIBM(floor)
LIBM(ceil) LIBM(trunc) LIBM(round) LIBM(rint) LIBM(nearbyint) LIBM(cbrt)
LIBM2(pow) LIBM2(atan2) LIBM2(fmod) LIBM2(remainder) LIBM2(hypot) LIBM2(copysign) LIBM2(nextafter) LIBM2(fdim)
OURS(rsqrt) OURS(rcbrt) OURS(sinpi) OURS(cospi) OURS(erfinv) OURS(erfcinv) OURS(erfcx) OURS(normcdf) OURS(normcdfinv)
OURS(cyl_bessel_i0) OURS(cyl_bessel_i1)
EMU_MATH("emu_", fmin, T, T) EMU_MATH("emu_", fmax, T, T) EMU_MATH("emu_", rhypot, T, T) EMU_MATH("", fma, T, T, T)
EMU_MATH("", ldexp, T, int) EMU_MATH("", scalbn, T, int) EMU_MATH("", jn, int, T) EMU_MATH("", yn, int, T)
EMU_MATH("", frexp, T, int*) EMU_MATH("", modf, T, T*)
#undef LIBM
#undef LIBM2
#undef OURS
extern "C" {
int ilogb(double), ilogbf(float), printf(const char*, ...);
long long llrint(double), llrintf(float), llround(double), llroundf(float);
void* memcpy(void*, const void*, size_t);
void* memset(void*, int, size_t);
}
[[noreturn]] void __assertfail(const char*, const char*, unsigned, const char*, size_t) __asm__("emu_assert");
#pragma GCC visibility pop

template <class A, class B> auto min(A a, B b) { return b < a ? b : a; }
template <class A, class B> auto max(A a, B b) { return a < b ? b : a; }
inline float min(float a, float b) { return fminf(a, b); }
inline float max(float a, float b) { return fmaxf(a, b); }
inline double min(double a, double b) { return fmin(a, b); }
inline double max(double a, double b) { return fmax(a, b); }
template <class T> T abs(T x) { return x <= 0 ? 0 - x : x; }
inline long long llabs(long long x) { return abs(x); }
template <class T> bool isnan(T x) { return x != x; }
template <class T> bool isinf(T x) { return __builtin_isinf(x); }
template <class T> bool isfinite(T x) { return __builtin_isfinite(x); }
template <class T> bool signbit(T x) { return __builtin_signbit(x); }
#define __expf(x) expf(x)
#define __exp10f(x) exp10f(x)
#define __logf(x) logf(x)
#define __log2f(x) log2f(x)
#define __log10f(x) log10f(x)
#define __sinf(x) sinf(x)
#define __cosf(x) cosf(x)
#define __tanf(x) tanf(x)
#define __powf(x, y) exp2f((y) * log2f(x))
#define __frsqrt_rn(x) rsqrtf(x)
#define __saturatef(x) fminf(fmaxf(x, 0.f), 1.f)
#define __fdividef(x, y) ((float)(x) / (float)(y))

// The intrinsics that name a rounding, such as __fmul_rz and __float2int_rd, are declared on demand by intrinsics.py.
#define __float_as_uint(...) __builtin_bit_cast(unsigned, (float)(__VA_ARGS__))
#define __float_as_int(...) __builtin_bit_cast(int, (float)(__VA_ARGS__))
#define __uint_as_float(...) __builtin_bit_cast(float, (unsigned)(__VA_ARGS__))
#define __int_as_float(...) __builtin_bit_cast(float, (int)(__VA_ARGS__))
#define __double_as_longlong(...) __builtin_bit_cast(long long, (double)(__VA_ARGS__))
#define __longlong_as_double(...) __builtin_bit_cast(double, (long long)(__VA_ARGS__))
inline int __double2hiint(double x) { return __double_as_longlong(x) >> 32; }
inline int __double2loint(double x) { return __double_as_longlong(x); }
inline double __hiloint2double(int high, int low) { return __longlong_as_double((emu::u64)high << 32 | (unsigned)low); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (emu::u64)a * b >> 32; }
inline int __mulhi(int a, int b) { return (emu::s64)a * b >> 32; }
inline emu::u64 __umul64hi(emu::u64 a, emu::u64 b) { return (unsigned __int128)a * b >> 64; }
inline emu::s64 __mul64hi(emu::s64 a, emu::s64 b) { return (__int128)a * b >> 64; }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(emu::s64 x) { return x ? __builtin_clzll(x) : 64; }
inline int __popcll(emu::u64 x) { int count = 0; for (; x; x &= x - 1) count++; return count; }
inline int __popc(unsigned x) { return __popcll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(emu::s64 x) { return __builtin_ffsll(x); }
inline unsigned __brev(unsigned x) { return emu::reverse(x, 32); }
inline emu::u64 __brevll(emu::u64 x) { return emu::reverse(x, 64); }
inline unsigned __byte_perm(unsigned a, unsigned b, unsigned selector) { return emu::permute(a, b, selector & 0x7777); }
template <class T> T __ldg(const T* p) { return *p; }

inline size_t __cvta_generic_to_shared(const void* p) { return emu::shared_address(p); }
inline void* __cvta_shared_to_generic(size_t address) { return (void*)emu::generic_address(address); }
inline size_t __cvta_generic_to_global(const void* p) { return (size_t)p; }
inline void __threadfence() {}
inline void __threadfence_block() {}
inline void __threadfence_system() {}
inline void __nanosleep(unsigned) { emu::pause(); }
[[noreturn]] inline void __trap() { emu::trap(); }
inline void __syncthreads() { emu::barrier(0, 0, true); }
inline int __syncthreads_count(int vote) { return emu::barrier(0, 0, true, vote); }
inline int __syncthreads_or(int vote) { return emu::barrier(0, 0, true, vote) != 0; }
inline int __syncthreads_and(int vote) { return emu::barrier(0, 0, true, !vote) == 0; }
inline void __syncwarp(unsigned mask = ~0u) { emu::sync_warp(mask); }
inline unsigned __ballot_sync(unsigned mask, int vote) { return emu::ballot(mask, vote); }
inline int __any_sync(unsigned mask, int vote) { return emu::ballot(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return emu::ballot(mask, !vote) == 0; }

namespace emu {
template <class T> T shuffled(Shuffle kind, u32 mask, T x, u32 lane, int width) {
  const u32 clamp = (32 - width) << 8 | (kind == UP ? 0 : 31);
  if constexpr (sizeof x == 8)
    return __builtin_bit_cast(T, shuffle(kind, mask, __builtin_bit_cast(u64, x), lane, clamp));
  else
    return __builtin_bit_cast(T, (u32)shuffle(kind, mask, __builtin_bit_cast(u32, x), lane, clamp));
}

// Unpacks the parameter block with C's alignment. A grid constant is a reference, so it stays in the block.
template <class T> T& parameter(const char*& at) {
  at += -(u64)at % alignof(T) + sizeof(T);
  return *(T*)(at - sizeof(T));
}
template <class T> struct Plain { typedef T type; };
template <class T> struct Plain<T&> { typedef T type; };
template <auto kernel> struct Entry;
template <class... T, void (*kernel)(T...)> struct Entry<kernel> {
  Entry(T... arguments) { kernel(arguments...); }  // braces, unlike a call, evaluate from left to right
  static void run(const char* at) { Entry{parameter<typename Plain<T>::type>(at)...}; }
  static constexpr u32 count = sizeof...(T);
  static constexpr u32 layout[count + 1] = {(sizeof(T) << 16 | alignof(T))...};
};
}  // namespace emu
extern "C" __attribute__((visibility("hidden"))) const char __ehdr_start[], _end[];

#define EMU_SHUFFLE(name, kind) \
  template <class T> auto name(unsigned mask, T x, int lane, int width = 32) { \
    return emu::shuffled(emu::kind, mask, +x, lane, width); \
  }
EMU_SHUFFLE(__shfl_sync, IDX) EMU_SHUFFLE(__shfl_up_sync, UP)
EMU_SHUFFLE(__shfl_down_sync, DOWN) EMU_SHUFFLE(__shfl_xor_sync, BFLY)
