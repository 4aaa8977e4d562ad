// What translated PTX may call. Kernels and the runtime both include this, so it includes nothing.
// A register is always held as the low bits of a u64.
#pragma once
#pragma GCC visibility push(default)
namespace emu {
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef signed char s8;
typedef short s16;
typedef int s32;
typedef long long s64;

enum Type { U8, U16, U32, U64, S8, S16, S32, S64, F16, BF16, TF32, F32, F64, E4M3, E5M2 };
enum Mode { RN, RZ, RM, RP, RNA, ROUNDING = 7, FTZ = 8, SAT = 16, SATFINITE = 32, RELU = 64, INTEGRAL = 128 };
enum Space { GENERIC, GLOBAL, SHARED, CLUSTER };
enum Operation { ADD, SUB, MUL, DIV, FMA, SQRT, MIN, MAX, AND, OR, XOR, EXCH, CAS, INC, DEC };
enum Shuffle { IDX, UP, DOWN, BFLY };
struct Words { u32 at[4]; };
struct Index { u32 x, y, z; };

// What the runtime knows of a compiled kernel. module.py reads the fields from `cluster` on.
struct Kernel {
  void (*run)(const char* parameters);
  const char *image, *image_end;
  u32 cluster[3], max_threads, min_blocks, max_registers, parameter_count;
  const u32* parameter_layout;  // size << 16 | alignment, for each
};

// numbers.cpp
double value(u64 bits, Type, int mode = RN);
u64 bits(double, Type, int mode = RN);
u64 convert(u64 bits, Type from, Type to, int mode);
u64 arithmetic(Operation, Type, int mode, u64 a, u64 b = 0, u64 c = 0);
double extreme(Operation, double, double, bool propagate_nan);
u32 permute(u32 low, u32 high, u32 selector);
u32 logic(u32 a, u32 b, u32 c, u32 table);
u64 reverse(u64, int width);
u64 extract(u64, u32 start, u32 length, int width, bool is_signed);
u64 insert(u64 field, u64 into, u32 start, u32 length, int width);

// scheduler.cpp
[[noreturn]] void trap();
void pause();
u32 thread_rank();
u32 block_rank();
Index cluster_shape();
u32 shared_size();
u64 ticks();

// memory.cpp
u32 shared_address(const void*);
u64 generic_address(u32);
u32 peer_address(u32, u32 rank);
void check_aligned(u64 address, u32 bytes);
u64 load(Space, u64 address, u32 bytes, bool polls);
void store(Space, u64 address, u32 bytes, u64 value);
u64 atomic(Operation, Type, Space, u64 address, u64 value, u64 replacement = 0);
void fence_async_proxy();

// warps.cpp
void sync_warp(u32 mask);
u64 shuffle(Shuffle, u32 mask, u64 value, u32 lane, u32 clamp, bool* in_range = nullptr);
u32 ballot(u32 mask, bool);
u32 reduce(Operation, Type, u32 mask, u32 value);
u32 elect(u32 mask);
void set_registers(u32 count, bool increase);

// barriers.cpp
u32 barrier(u32 id, u32 threads, bool waits, bool vote = false);
void cluster_arrive();
void cluster_wait();
void mbarrier_init(u32 address, u32 count);
void mbarrier_invalidate(u32 address);
void mbarrier_expect(Space, u32 address, u32 bytes);
u64 mbarrier_arrive(Space, u32 address, u32 count);
void store_async(u32 address, u32 barrier, u32 bytes, u64 value);
bool mbarrier_wait(u32 address, u32 parity);

// copies.cpp
void copy_async(u32 to, u64 from, u32 bytes, u32 source_bytes);
void copy_commit();
void copy_wait(u32 pending);
void tensor_load(u32 to, u64 map, u32 barrier, int blocks, int rank, bool im2col, ...);  // coordinates, then offsets
void tensor_store(u64 map, u32 from, Operation, int rank, ...);
void tensor_commit();
void tensor_wait(u32 pending, bool only_read);

// matrices.cpp
Words load_matrices(u32 address, int count, bool transposed);
void store_matrices(u32 address, int count, bool transposed, Words);
Words mma(Type a_type, Type b_type, int k, int mode, Words a, Words b, Words c);
struct Doubles { u64 at[2]; };
Doubles mma_f64(u64 a, u64 b, Doubles c);
struct Wgmma {
  Type a_type, b_type;
  int n, mode, a_in_registers, accumulates, a_scale, b_scale, a_transposed, b_transposed;
  u64 a, b;
};
void wgmma(Wgmma, Words a, ...);  // then the address of each register of the accumulator
void wgmma_fence();
void wgmma_commit();
void wgmma_wait(u32 pending);
}  // namespace emu
#pragma GCC visibility pop
