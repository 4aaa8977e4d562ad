// Checks every access to shared and global memory, whether PTX or plain C++ makes it.
//
// Kernels are compiled with -fsanitize=thread only for the call that it puts before each load and store.
// The functions called are those at the end of this file; the sanitizer's own library is never linked.
#include "machine.h"

namespace emu {
namespace {
bool within(u64 address, const void* begin, u64 bytes) { return address - (u64)begin < bytes; }

void check_alignment(u64 address, u32 alignment, const char* what) {
  if (address & (alignment - 1)) fail("misaligned %s: address %#llx is not a multiple of %u", what, address, alignment);
}

void check_shared(s64 offset, u32 bytes, u32 alignment, const char* what) {
  if (offset < 0 || offset + bytes > launch.shared_bytes)
    fail("%s out of bounds: %u bytes at offset %lld of %u bytes of shared memory", what, bytes, offset,
         launch.shared_bytes);
  if (offset & (alignment - 1))
    fail("misaligned %s: shared offset %lld is not a multiple of %u", what, offset, alignment);
}

void check_landed(Word word, u32 offset, const char* what) {
  if (word.state == Word::TMA_IN_FLIGHT || word.state == Word::COPY_IN_FLIGHT)
    fail("%s at shared offset %u, where a %s is in flight: a wait is missing or a stage was released too early", what,
         offset, word.state == Word::TMA_IN_FLIGHT ? "TMA load" : "cp.async");
}

[[noreturn]] void fail_race(u32 offset, const char* done, u32 other, const char* did) {
  fail("race: shared offset %u is %s with no barrier since thread %u %s it", offset, done, other, did);
}

// Atomic and volatile accesses to shared memory order threads as barriers do.
void acquire(Space space, u64 address) {
  if (space >= SHARED || within(address, self->block->shared, SHARED_MARGIN)) self->synchronised_at = ++now;
}

char* access_generic(u64 address, u32 bytes, u32 alignment, bool writes) {
  Block& block = *self->block;
  if (within(address, self->stack, STACK_BYTES)) {
    if (!self->accumulators.empty()) touch_accumulator((char*)address);
  } else if (within(address, block.shared - SHARED_MARGIN, 2 * SHARED_MARGIN)) {
    check_shared(address - (u64)block.shared, bytes, alignment, writes ? "shared store" : "shared load");
    access({&block, u32(address - (u64)block.shared)}, bytes, writes);
  } else if (!within(address, launch.parameters, launch.parameter_bytes) &&
             !within(address, launch.kernel->image, launch.kernel->image_end - launch.kernel->image)) {
    if ((char*)__builtin_frame_address(0) < self->stack) fail("the thread uses more than 512 KB of local memory");
    check_alignment(address, alignment, writes ? "global store" : "global load");
    check_global(address, bytes, writes ? "global store" : "global load");
    if (writes) stalls = 0;
  }
  return (char*)address;
}

char* locate(Space space, u64 address, u32 bytes, bool writes) {
  if (space == SHARED || space == CLUSTER)
    return access(shared_place(space, address, bytes, bytes, writes ? "shared store" : "shared load"), bytes, writes);
  if (space == GLOBAL &&
      (within(address, self->block->shared, SHARED_MARGIN) || within(address, self->stack, STACK_BYTES)))
    fail("a .global instruction is given an address in shared or local memory");
  return access_generic(address, bytes, bytes, writes);
}
}  // namespace

Place shared_place(Space space, u32 address, u32 bytes, u32 alignment, const char* what) {
  std::vector<Block>& blocks = self->block->cluster->blocks;
  const u32 rank = address >> RANK_SHIFT;
  if (rank >= blocks.size() || (space == SHARED && rank != self->block->rank))
    fail("%s out of bounds: %#x is not a shared address of this %s", what, address,
         space == SHARED ? "block" : "cluster");
  if (!blocks[rank].live_warps)
    fail("%s reaches block %u of the cluster, which has exited while it was still owed this", what, rank);
  const s64 offset = (s64)(address & ((1 << RANK_SHIFT) - 1)) - SHARED_START;
  check_shared(offset, bytes, alignment, what);
  return {&blocks[rank], (u32)offset};
}

void check_global(u64 address, u64 bytes, const char* what) {
  if (!launch.ranges) return;
  const Range* after = std::upper_bound(launch.ranges, launch.ranges + launch.range_count, address,
                                        [](u64 at, const Range& range) { return at < range.begin; });
  if (after == launch.ranges) fail("%s out of bounds: %llu bytes at %#llx, below every array", what, bytes, address);
  const Range range = after[-1];
  if (address > range.end || bytes > range.end - address)
    fail("%s out of bounds: %llu bytes at offset %llu of the %llu-byte array at %#llx", what, bytes,
         address - range.begin, range.end - range.begin, range.begin);
}

// Whether this thread has passed no barrier at all since another did something. Any barrier counts, whoever else
// took part, so what this finds is certainly a race.
bool unordered(u32 thread, u32 time) {
  if (thread == self->rank || !time || time < self->synchronised_at) return false;
  return thread / 32 != self->rank / 32 || time >= self->converged_at;
}

// An ordinary access to shared memory.
char* access(Place place, u32 bytes, bool writes) {
  for (u32 at = place.offset / 4; at * 4 < place.offset + bytes; at++) {
    Word& word = place.block->words[at];
    check_landed(word, at * 4, writes ? "a store" : "a load");
    const u8 touched = bytes < 4 ? ((1 << bytes) - 1) << place.offset % 4 : 15;
    if (place.block != self->block) {
      if (writes) word = {now, 0, Word::SETTLED};
    } else if (writes) {
      if (touched & word.bytes_read && unordered(word.reader, word.read_at))
        fail_race(at * 4, "written", word.reader, "read");
      word = {now, (u16)self->rank, Word::ORDINARY, touched};
    } else {
      if (word.state == Word::ORDINARY && touched & word.bytes_written && unordered(word.writer, word.time))
        fail_race(at * 4, "read", word.writer, "wrote");
      if (!unordered(word.reader, word.read_at))
        word.reader = self->rank, word.read_at = now, word.bytes_read = touched;
    }
  }
  return place.block->shared + place.offset;
}

// A read by wgmma or TMA, made as it completes. The bytes must have been ready ever since it was issued.
void check_async_read(Block& block, u32 offset, u32 bytes, u32 issued_at, const char* reader) {
  check_shared((s32)offset, bytes, 1, reader);
  for (u32 at = offset / 4; at < (offset + bytes) / 4; at++) {
    const Word word = block.words[at];
    check_landed(word, at * 4, reader);
    if (word.time >= issued_at)
      fail("shared offset %u was written while %s of it was in flight: a wait or a barrier is missing", at * 4, reader);
    if (word.state != Word::ORDINARY || word.time < block.published_at) continue;
    const u32 fenced_at = block.threads[word.writer].fenced_at;
    if (word.time >= fenced_at)
      fail("%s at shared offset %u, which thread %u wrote with no fence.proxy.async after it", reader, at * 4,
           word.writer);
  }
}

// A fence covers the thread's own writes, and those that a barrier has already shown it.
void fence_async_proxy() {
  self->fenced_at = ++now;
  self->block->published_at = std::max(self->block->published_at, self->synchronised_at);
}

u32 shared_address(const void* pointer) {
  const Block& block = *self->block;
  if (!within((u64)pointer, block.shared - SHARED_MARGIN, 2 * SHARED_MARGIN))
    fail("%p does not point into shared memory", pointer);
  return (block.rank << RANK_SHIFT) + SHARED_START + ((const char*)pointer - block.shared);
}

u64 generic_address(u32 address) {
  return (u64)self->block->shared + shared_place(SHARED, address, 0, 1, "cvta").offset;
}

u32 peer_address(u32 address, u32 rank) {
  if (rank >= self->block->cluster->blocks.size())
    fail("mapa names block %u of a cluster of %zu", rank, self->block->cluster->blocks.size());
  return rank << RANK_SHIFT | (address & ((1 << RANK_SHIFT) - 1));
}

void check_aligned(u64 address, u32 bytes) { check_alignment(address, bytes, "vector access"); }

u64 load(Space space, u64 address, u32 bytes, bool polls) {
  if (polls) poll(address), acquire(space, address);
  u64 result = 0;
  memcpy(&result, locate(space, address, bytes, false), bytes);
  return result;
}

void store(Space space, u64 address, u32 bytes, u64 value) {
  memcpy(locate(space, address, bytes, true), &value, bytes);
}

u64 combine(Operation operation, Type type, u64 old, u64 value, u64 replacement) {
  if (type >= F16 && operation != EXCH) return arithmetic(operation, type, RN, old, value);
  old = extend(old, type), value = extend(value, type);
  const bool less = is_signed(type) ? (s64)value < (s64)old : value < old;
  switch (operation) {
    case ADD: return old + value;
    case MIN: return less ? value : old;
    case MAX: return less ? old : value;
    case AND: return old & value;
    case OR: return old | value;
    case XOR: return old ^ value;
    case CAS: return old == value ? replacement : old;
    case INC: return old >= value ? 0 : old + 1;
    case DEC: return old == 0 || old > value ? value : old - 1;
    default: return value;
  }
}

u64 atomic(Operation operation, Type type, Space space, u64 address, u64 value, u64 replacement) {
  const u32 bytes = size_of(type);
  acquire(space, address);
  const u64 old = load(space, address, bytes, false);
  // An atomic float32 sum in global memory flushes subnormals.
  const bool flushes = operation == ADD && type == F32 && space <= GLOBAL;
  const u64 updated =
      flushes ? arithmetic(ADD, F32, FTZ, old, value) : combine(operation, type, old, value, replacement);
  if (extend(updated, type) != extend(old, type)) store(space, address, bytes, updated);
  else poll(address);
  return old;
}
}  // namespace emu

#pragma GCC visibility push(default)
extern "C" {
#define HOOKS(n)                                                                                              \
  void __tsan_read##n(void* p) { emu::access_generic((emu::u64)p, n, n, false); }                             \
  void __tsan_write##n(void* p) { emu::access_generic((emu::u64)p, n, n, true); }                             \
  void __tsan_volatile_read##n(void* p) { emu::load(emu::GENERIC, (emu::u64)p, 1, true), __tsan_read##n(p); } \
  void __tsan_volatile_write##n(void* p) { emu::acquire(emu::GENERIC, (emu::u64)p), __tsan_write##n(p); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16) void __tsan_read_range(void* p, size_t bytes) {
  emu::access_generic((emu::u64)p, bytes, 1, false);
}
void __tsan_write_range(void* p, size_t bytes) { emu::access_generic((emu::u64)p, bytes, 1, true); }
void __tsan_init() {}
}
#pragma GCC visibility pop
