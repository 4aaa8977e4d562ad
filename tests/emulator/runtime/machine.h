// The state of the emulated GPU, which the files of the runtime share.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <list>
#include <string>
#include <ucontext.h>
#include <vector>

#include "calls.h"

namespace emu {
struct Block;
struct Cluster;
struct Warp;

constexpr u32 SHARED_START = 1024;  // as on an H100, which keeps the first kilobyte for itself
constexpr int RANK_SHIFT = 24;      // a shared address carries its block's rank in the cluster
constexpr size_t STACK_BYTES = (512 << 10) + 4096 + 320;  // the odd size spreads the stacks over the cache's sets
constexpr size_t SHARED_MARGIN = 4 << 20;  // an address this close to shared memory was meant to be in it
constexpr u64 GARBAGE = 0x7FF7DEAD7FF7BEEF;

#if defined(__x86_64__) && !defined(EMU_UCONTEXT)
typedef void* Context;
#else
typedef ucontext_t Context;
#endif

// The last write to four bytes of shared memory, and one read since.
struct Word {
  enum State : u16 { SETTLED, ORDINARY, TMA_IN_FLIGHT, COPY_IN_FLIGHT, MBARRIER };
  u32 time;
  u16 writer;
  State state;
  u8 bytes_written, bytes_read;  // masks
  u16 reader;
  u32 read_at;
};

// What tensor_maps.py packs. An im2col map keeps its channels and pixels in box[0] and box[1].
struct TensorMap {
  u32 magic;
  u8 type, rank, swizzle, fills_nan;
  u64 address, shape[5], strides[4];
  u16 box[5];
  s16 lower[3], upper[3];
  u8 steps[5], im2col;
};
struct Box { TensorMap map; int start[5], offsets[3]; };
struct TensorLoad { Box box; Block* block; u32 offset, barrier; std::string origin; };
struct TensorStore { Box box; Operation operation; u32 offset, time, group; std::vector<char> data; };
struct Copy { u32 offset, bytes, source_bytes, group; const char* source; };

// Registers that a wgmma has accumulated into, and the last product to do so.
struct Accumulator { const char *begin, *end; u32 product; bool touched; };
struct Product {
  Wgmma form;
  u32 time, warps;
  std::vector<void*> registers;  // [128][n / 2]
  Words a[128];
};
struct Warpgroup { std::list<Product> products; u32 completed; };

struct Thread {
  Context context;
  char* stack;
  Block* block;
  Warp* warp;
  u32 rank, lane;
  Index index;
  // While it sleeps
  const char* doing;
  const void* awaited;
  void* frame;
  u32 detail;
  // In a warp collective
  u64 site, input[3], output;
  Words words[3];
  void** registers;
  const Wgmma* form;
  u32 mask;
  bool released;
  // Its history
  u32 synchronised_at, converged_at;  // when it last met other warps, and its own
  u32 fenced_at, cluster_phase, polls, copy_groups, store_groups;
  bool cluster_arrived;
  u64 polled[2];
  std::vector<Copy> copies;
  std::vector<TensorStore> stores;
  std::vector<Accumulator> accumulators;
};

struct Warp {
  Thread* lanes;
  Warpgroup* group;
  u32 live, runnable, paused, gathered, order, registers;
  u32 issued, awaited;  // counts of products
  bool fenced;
  std::vector<u32> commits;  // the number of products issued at each wgmma.commit_group
};

struct Barrier { u32 arrived, expected, votes, result, generation, completed_at; };

struct Block {
  Cluster* cluster;
  Index index;
  u32 rank, live_warps, published_at;
  char* shared;
  std::vector<Word> words;
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  std::vector<Warpgroup> groups;
  std::vector<Thread*> sleepers;
  Barrier barriers[16];
};

struct Cluster {
  std::vector<Block> blocks;
  std::vector<TensorLoad> loads;
  u32 live_threads, arrived, phase, timeouts;
};

struct Range { u64 begin, end; };
// What module.py passes.
struct Launch {
  const Kernel* kernel;
  const char* parameters;
  const Range* ranges;  // sorted and disjoint; null allows every address
  u64 seed;
  Index grid, threads, cluster;
  u32 shared_bytes, parameter_bytes, range_count, seconds;
};

inline Launch launch;
inline Thread* self;
inline u32 now;     // orders writes to shared memory against fences, barriers and issues
inline u64 stalls;  // turns spent polling since global memory last changed
inline const char UNTIL_IDLE = 0;  // awaited by a thread that resumes only when nothing else can run

// scheduler.cpp
u32 random(u32 bound);
void sleep_on(const void* awaited, const char* doing, u32 detail = 0);
void suspend(const char* doing);
void give_way();
void wake(Block&, const void* awaited);
void poll(u64 address);

// findings.cpp
[[noreturn]] __attribute__((format(printf, 1, 2))) void fail(const char*, ...);
[[noreturn]] void fail_stuck(const char* title, const Cluster&);
std::string position();
u64 call_site();

// memory.cpp
struct Place { Block* block; u32 offset; };
Place shared_place(Space, u32 address, u32 bytes, u32 alignment, const char* what);
void check_global(u64 address, u64 bytes, const char* what);
char* access(Place, u32 bytes, bool writes);
bool unordered(u32 thread, u32 time);
void check_async_read(Block&, u32 offset, u32 bytes, u32 issued_at, const char* reader);
u64 combine(Operation, Type, u64 old, u64 value, u64 replacement = 0);

// warps.cpp: the last lane to gather is told so. It works for the whole warp, then releases the others.
bool gather(const char* doing, u32 mask = ~0u, bool same_instruction = true);
bool gather_all(const char* doing);
void release(u32 mask = ~0u);

// barriers.cpp
void check_mbarrier(Place);
void mbarrier_complete(Place, u32 bytes);
std::string describe_mbarrier(const Block&, u32 offset);
void leave_barriers();

// copies.cpp
void complete(const TensorLoad&);
void finish_copies(Block&);

// matrices.cpp
void touch_accumulator(const char* address);

inline u32 size_of(Type type) { return "\1\2\4\10\1\2\4\10\2\2\4\4\10\1\1"[type]; }
inline bool is_signed(Type type) { return type >= S8 && type <= S64; }
inline s64 extend(u64 x, Type type) {
  const int unused = 64 - 8 * size_of(type);
  return is_signed(type) ? (s64)(x << unused) >> unused : x << unused >> unused;
}
// Address bits 7 and up flip bits 4 and up. The pattern follows the address, not the start of the tile.
inline u32 swizzled(u32 address, u32 width) { return width ? address ^ (address >> 3 & (width - 16)) : address; }
}  // namespace emu
