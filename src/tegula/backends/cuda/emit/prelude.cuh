// The definitions that generated code may use. Blank lines separate them, and a kernel gets only those that it names.

typedef signed char i8;

typedef short i16;

typedef long long i64;

typedef unsigned char u8;

typedef unsigned short u16;

typedef unsigned u32;

typedef unsigned long long u64;

typedef u8 f8e4;  // bits

typedef u8 f8e5;  // bits

typedef u16 f16;  // bits

typedef u16 bf16;  // bits

#define DEVICE __device__ __forceinline__

#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < count; i++)

// Over tiles that are too large for registers. The arrays that it indexes lie in local memory.
#define EACH_IN_MEMORY(i, count) _Pragma("unroll 4") for (int i = 0; i < count; i++)

struct alignas(64) TensorMap { u64 opaque[16]; };

template <class T, int N> struct alignas(sizeof(T) * N) Pack { T at[N]; };

template <class To, class From> DEVICE To bit_cast(From from) {
  union { From from; To to; } both = {from};
  return both.to;
}

// The language's integers wrap, and C++'s signed ones do not.
template <class T> DEVICE T add(T a, T b) { return (T)((u64)a + (u64)b); }

template <class T> DEVICE T sub(T a, T b) { return (T)((u64)a - (u64)b); }

template <class T> DEVICE T mul(T a, T b) { return (T)((u64)a * (u64)b); }

// Hides how the integer was made, for the reason in widening.py. Unlike an empty asm, it is shared and hoisted.
template <class T> DEVICE T wrapped(T x) { return (T)__byte_perm((u32)x & (u32)((1ull << 8 * sizeof(T)) - 1), 0, 0x3210); }

// Without a branch, so that a quotient and a remainder share one division, and a loop can hoist it.
template <class T> DEVICE T divide(T a, T b) {
  const bool negates = (b < 0) & (b == (T)-1);
  const T quotient = a / (negates | (b == 0) ? (T)1 : b);
  return negates ? sub((T)0, quotient) : quotient;
}

template <class T> DEVICE T remainder_of(T a, T b) { return sub(a, mul(divide(a, b), b)); }

template <class T> DEVICE T shift_left(T a, T count) { return (u64)count < 8 * sizeof(T) ? (T)((u64)a << count) : (T)0; }

template <class T> DEVICE T shift_right(T a, T count) {
  return (u64)count < 8 * sizeof(T) ? (T)(a >> count) : (T)(a < 0 ? -1 : 0);
}

// Computes both sides first. Written in place, a long one would become a branch for each element.
template <class T> DEVICE T where(bool condition, T chosen, T other) { return condition ? chosen : other; }

template <class T> DEVICE T least(T a, T b) { return b < a ? b : a; }

template <class T> DEVICE T greatest(T a, T b) { return a < b ? b : a; }

template <class T> DEVICE T keep_nan(T a, T b, T otherwise) { return a != a || b != b ? a + b : otherwise; }

template <class T> DEVICE void swap_if(bool condition, T& a, T& b) {
  const T first = a;
  a = condition ? b : a;
  b = condition ? first : b;
}

// ptxas sees through this when the halves are packed again, and does not through shifts.
DEVICE void split(u32 pair, u16& low, u16& high) { asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(pair)); }
DEVICE void split(u32 pair, u8& low, u8& high) { low = pair, high = pair >> 8; }

DEVICE u16 lower_half(u32 pair) { u16 low, high; split(pair, low, high); return low; }

DEVICE u16 upper_half(u32 pair) { u16 low, high; split(pair, low, high); return high; }

DEVICE u32 join(u16 low, u16 high) { u32 pair; asm("mov.b32 %0, {%1, %2};" : "=r"(pair) : "h"(low), "h"(high)); return pair; }

// Joining takes one instruction from either half of a word, and a shift would take two from the upper.
DEVICE float widen_bf16(bf16 x) { return __uint_as_float(join(0, x)); }

DEVICE float widen_f16(f16 x) { float r; asm("cvt.f32.f16 %0, %1;" : "=f"(r) : "h"(x)); return r; }

DEVICE float widen_f8e5(f8e5 x) { return widen_f16((f16)(x << 8)); }

// Moved into a float16's fields, the bits stand for 2^-8 of their value.
DEVICE float widen_f8e4(f8e4 x) {
  return (x & 127) == 127 ? __uint_as_float(0x7FC00000) : widen_f16((f16)((x & 128) << 8 | (x & 127) << 7)) * 256.0f;
}

// Sets the last bit if any below it were lost. That puts the float on the right side of every tie of a narrower type.
template <class T> DEVICE float rounded_to_odd(T exact, float truncated) {
  return __uint_as_float(__float_as_uint(truncated) | ((T)truncated != exact));
}

DEVICE float odd_float_from_f64(double x) { float r; asm("cvt.rz.f32.f64 %0, %1;" : "=f"(r) : "d"(x)); return rounded_to_odd(x, r); }

DEVICE float odd_float_from_i64(i64 x) { float r; asm("cvt.rz.f32.s64 %0, %1;" : "=f"(r) : "l"(x)); return rounded_to_odd(x, r); }

DEVICE float odd_float_from_u64(u64 x) { float r; asm("cvt.rz.f32.u64 %0, %1;" : "=f"(r) : "l"(x)); return rounded_to_odd(x, r); }

// The same in plain C++, which folds away where the integer is seen to be small, as an unpacked weight is.
DEVICE u32 odd_multiple_of_256(u32 x) { return (x | ((x & 255) + 255)) & ~255u; }

DEVICE float odd_float_from_i32(int x) { return (float)((u32)x + (1u << 24) < 1u << 25 ? x : (int)odd_multiple_of_256(x)); }

DEVICE float odd_float_from_u32(u32 x) { return (float)(x < 1u << 24 ? x : odd_multiple_of_256(x)); }

// Saturates, and rounds to nearest even or towards zero.
template <int Fraction, int Bias, int Largest, bool Nearest> DEVICE u8 narrow_to_8_bits(float x) {
  const u32 bits = __float_as_uint(x) & 0x7FFFFFFF, sign = __float_as_uint(x) >> 24 & 128;
  if (bits > 0x7F800000) return 127;
  const int exponent = greatest((int)(bits >> 23) - 127, 1 - Bias);
  const float steps = __uint_as_float(bits) * __uint_as_float((u32)greatest(127 + Fraction - exponent, 1) << 23);
  const int code = ((exponent + Bias - 1) << Fraction) + (int)fminf(Nearest ? rintf(steps) : steps, 64.0f);
  return (u8)(sign | least(code, Largest));
}

struct Program { int id[3]; };

DEVICE Program locate_program(u32 number, u32 x, u32 y, u32 z) {
  if (y == 1 && z == 1) return {{(int)number, 0, 0}};
  return {{(int)(number % x), (int)(number / x % y), (int)(number / x / y)}};
}

// Within each row of the grid: the last program, the first, the last but one, the second.
DEVICE u32 from_both_ends(u32 number, u32 x) {
  const u32 place = number % x;
  return number - place + (place % 2 ? place / 2 : x - 1 - place / 2);
}

template <class T> DEVICE T shuffle(T value, int lane) {
  if constexpr (sizeof(T) == 8) return bit_cast<T>(__shfl_sync(~0u, bit_cast<u64>(value), lane));
  else if constexpr (sizeof(T) == 4) return bit_cast<T>(__shfl_sync(~0u, bit_cast<u32>(value), lane));
  else return (T)__shfl_sync(~0u, (u32)value, lane);
}

template <class T> DEVICE T shuffle_xor(T value, int lanes) {
  if constexpr (sizeof(T) == 8) return bit_cast<T>(__shfl_xor_sync(~0u, bit_cast<u64>(value), lanes));
  else if constexpr (sizeof(T) == 4) return bit_cast<T>(__shfl_xor_sync(~0u, bit_cast<u32>(value), lanes));
  else return (T)__shfl_xor_sync(~0u, (u32)value, lanes);
}

// Whole words move, whatever the elements are, so that an access stays one instruction.
template <class T> DEVICE T load_shared(const char* from) {
  if constexpr (sizeof(T) < 4) return *(const T*)from;
  else return bit_cast<T>(*(const Pack<u32, sizeof(T) / 4>*)from);
}

template <class T> DEVICE void store_shared(char* to, T value) {
  if constexpr (sizeof(T) < 4) *(T*)to = value;
  else *(Pack<u32, sizeof(T) / 4>*)to = bit_cast<Pack<u32, sizeof(T) / 4>>(value);
}

// NVRTC compares each stored word with all earlier ones, in search of a dead store. This ends the search.
DEVICE void keep_stores() { asm volatile("" ::: "memory"); }

DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

template <int Threads> DEVICE void sync_consumers() { asm volatile("bar.sync 1, %0;" :: "n"(Threads) : "memory"); }

DEVICE bool is_elected() {
  u32 elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.u32 %0, 1, 0, p;\n}" : "=r"(elected));
  return elected;
}

DEVICE void sync_warpgroup(int group) { asm volatile("bar.sync %0, 128;" :: "r"(2 + group) : "memory"); }

DEVICE void await_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Lets the stream's next kernel get ready, if it is one that awaits this one's end.
DEVICE void admit_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" :: "l"(&map)); }

// It orders no memory but what fence_barrier_init covers. More would cost a fence across the whole GPU.
DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory"); }

// Puts this thread's loads and stores of shared memory before those of a later wgmma or TMA.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A place in a ring.
template <int Stages> struct Cursor {
  u32 slot = 0, phase = 0;
  DEVICE void advance() { if (++slot == Stages) { slot = 0; phase ^= 1; } }
};

DEVICE void barrier_init(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

DEVICE void barrier_expect(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(barrier), "r"(bytes) : "memory");
}

DEVICE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(barrier) : "memory");
}

// Arrives on the barrier at the same offset in another block of the cluster.
DEVICE void barrier_arrive_on(u32 barrier, u32 rank) {
  asm volatile("{\n.reg .b32 a;\nmapa.shared::cluster.u32 a, %0, %1;\nmbarrier.arrive.shared::cluster.b64 _, [a];\n}"
               :: "r"(barrier), "r"(rank) : "memory");
}

// Returns once the phase of this parity has completed. Parity 1 passes on a fresh barrier.
DEVICE void barrier_wait(u32 barrier, u32 parity) {
  asm volatile("{\n.reg .pred p;\nAGAIN:\nmbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n@!p bra AGAIN;\n}"
               :: "r"(barrier), "r"(parity) : "memory");
}

// Like a block's barrier, for all blocks of the cluster.
DEVICE void order_cluster() { asm volatile("barrier.cluster.arrive.release;\nbarrier.cluster.wait.acquire;" ::: "memory"); }

// The same offset in another block of the cluster.
DEVICE u32 address_in_block(u32 address, u32 rank) {
  u32 mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

// Reads what lies at the same place in another block of the cluster.
template <class T> DEVICE T load_from_block(const char* from, u32 rank) {
  const u32 address = address_in_block(shared_address(from), rank);
  Pack<u32, sizeof(T) / 4> words;
  u32* w = words.at;
  if constexpr (sizeof(T) == 16) {
    asm volatile("ld.shared::cluster.v4.b32 {%0, %1, %2, %3}, [%4];" : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "r"(address));
  } else if constexpr (sizeof(T) == 8) {
    asm volatile("ld.shared::cluster.v2.b32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "r"(address));
  } else {
    asm volatile("ld.shared::cluster.b32 %0, [%1];" : "=r"(w[0]) : "r"(address));
  }
  return bit_cast<T>(words);
}

// Writes to a block of the cluster, and counts the bytes on a barrier there. A short element fills a word.
template <class T> DEVICE void store_async(u32 address, T value, u32 barrier) {
  if constexpr (sizeof(T) == 8) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];"
                 :: "r"(address), "l"(bit_cast<u64>(value)), "r"(barrier) : "memory");
  } else {
    u32 word;
    if constexpr (sizeof(T) == 4) word = bit_cast<u32>(value);
    else word = (u32)value;
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
                 :: "r"(address), "r"(word), "r"(barrier) : "memory");
  }
}

// Two barriers and then two slots, which the blocks of a cluster fill for each other.
template <int SlotBytes> struct Mailbox {
  u32 start;
  Cursor<2> cursor;
  bool joined = false;
  DEVICE u32 barrier() const { return start + 8 * cursor.slot; }
  DEVICE u32 slot() const { return start + 16 + SlotBytes * cursor.slot; }
  DEVICE void open(bool initialises) const {
    if (initialises) barrier_init(start, 1), barrier_init(start + 8, 1), fence_barrier_init();
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  }
  // Waits until every block has opened its own. That is put off so that the first loads need not wait for it.
  DEVICE void join() {
    if (!joined) asm volatile("barrier.cluster.wait;" ::: "memory");
    joined = true;
  }
  template <class T> DEVICE void send(u32 rank, u32 offset, T value) const {
    store_async(address_in_block(slot() + offset, rank), value, address_in_block(barrier(), rank));
  }
};

// A start that 32 bits cannot hold lies outside the array. It must stay outside, and a multiple of 16.
DEVICE int tma_coordinate(i64 start) { return (int)least<i64>(greatest<i64>(start, -(1 << 30)), (1ll << 31) - 16); }

DEVICE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

template <int Pending> DEVICE void tma_store_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" :: "n"(Pending) : "memory");
}

DEVICE void tma_store_wait_all() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int Pending> DEVICE void cp_async_wait() { asm volatile("cp.async.wait_group %0;" :: "n"(Pending) : "memory"); }

// Of the place that many chunks of 16 bytes into a tile. Descriptors of one tile then differ by a single addition.
template <int Swizzle> DEVICE u64 wgmma_descriptor(u32 shared_base, u32 tile, u32 chunks, u32 leading_bytes) {
  const u32 mode = Swizzle == 128 ? 1 : Swizzle == 64 ? 2 : 3, base = (shared_base & 0x3FFFF) >> 4 | leading_bytes << 12;
  return (base + (tile >> 4) + chunks) | (u64)(8 * Swizzle >> 4 | mode << 30) << 32;
}

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending> DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(Pending) : "memory");
}

// Keeps the compiler from moving accesses to wgmma's registers across a fence or a wait.
template <int N> DEVICE void pin(float (&tile)[N]) { EACH(i, N) asm volatile("" : "+f"(tile[i]) :: "memory"); }
template <class T, int N> DEVICE void pin(T (&tile)[N]) { EACH(i, N) asm volatile("" : "+r"(tile[i]) :: "memory"); }

// Ends ptxas's basic block, and does nothing else unless a profiler counts it. `reused_sums.py` says why that is needed.
DEVICE void new_basic_block() { asm volatile("pmevent 0;"); }

// A thread has two neighbours of the sum in each of two rows, and two along K of each row of A and of its column of B.
DEVICE void mma_f64_m16n8k8(double* upper, double* lower, const double* a_upper, const double* a_lower, double b0, double b1) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+d"(upper[0]), "+d"(upper[1]), "+d"(lower[0]), "+d"(lower[1])
               : "d"(a_upper[0]), "d"(a_lower[0]), "d"(a_upper[1]), "d"(a_lower[1]), "d"(b0), "d"(b1));
}

DEVICE void mma_f64_m8n8k4(double* sums, double a, double b) {
  asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
               : "+d"(sums[0]), "+d"(sums[1]) : "d"(a), "d"(b));
}

DEVICE void mma_f64_in_quarters(double* upper, double* lower, const double* a_upper, const double* a_lower, double b0, double b1) {
  mma_f64_m8n8k4(upper, a_upper[0], b0);
  mma_f64_m8n8k4(lower, a_lower[0], b0);
  mma_f64_m8n8k4(upper, a_upper[1], b1);
  mma_f64_m8n8k4(lower, a_lower[1], b1);
}

// Tensor cores may keep only 14 bits of a sum of fp8 products, so they get none but one instruction's own.
template <void (*Mma)(float*, float*, const u32*, const u32*, u32, u32)>
DEVICE void mma_then_add(float* upper, float* lower, const u32* a_upper, const u32* a_lower, u32 b0, u32 b1) {
  float narrow[4] = {};
  Mma(narrow, narrow + 2, a_upper, a_lower, b0, b1);
  EACH(i, 2) upper[i] += narrow[i], lower[i] += narrow[2 + i];
}

// Keeps the compiler from putting off a computation until its first use.
DEVICE void compute_by_now(int value) { asm volatile("" :: "r"(value)); }

// sm_80 has no atomic addition of bf16. `Swap` is a compare-and-swap, with the addition's order and scope.
template <bf16 (*Swap)(bf16*, bf16, bf16, bool)> DEVICE bf16 atomic_add_bf16(bf16* address, bf16 value) {
  bf16 seen = 0, expected;
  do {
    expected = seen;
    bf16 sum;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(sum) : "f"(widen_bf16(expected) + widen_bf16(value)));
    seen = Swap(address, expected, sum, true);
  } while (seen != expected);
  return seen;
}

// Orders 16-bit floats by sign and magnitude.
DEVICE unsigned rank_16(u16 bits) { return bits ^ (bits >= 0x8000 ? 0xFFFFu : 0x8000u); }

// The atomic minimum or maximum of a 16-bit float, which PTX has only for vectors and with another rule for NaN.
template <u16 (*Swap)(u16*, u16, u16, bool), bool IsMax> DEVICE u16 atomic_extreme_16(u16* address, u16 value) {
  u16 seen = 0, expected;
  do {
    expected = seen;
    seen = Swap(address, expected, (rank_16(value) > rank_16(expected)) == IsMax ? value : expected, true);
  } while (seen != expected);
  return seen;
}
