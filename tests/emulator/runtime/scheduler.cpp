// Runs threads as fibers, in the order most likely to expose a missing wait.
//
// A lane runs until it blocks, and a warp until all its lanes have, so one warp gets as far ahead of the others as
// the barriers let it. Asynchronous work advances only when nothing in its cluster can run.
#include <sys/mman.h>

#include "machine.h"

#pragma GCC visibility push(default)
emu::Index emu_thread, emu_block, emu_threads, emu_grid;
char* emu_shared;
#pragma GCC visibility pop

namespace emu {
namespace {
constexpr u32 MULTIPROCESSORS = 132, FIRST_WAVE = 3, TIMEOUTS = 4;
Context scheduler;
u64 random_state;
std::list<Cluster> resident;
std::vector<char*> spare_stacks, spare_shared;

void run_thread();

#if defined(__x86_64__) && !defined(EMU_UCONTEXT)
extern "C" void emu_switch(Context* from, Context* to);
asm(".text\n.hidden emu_switch\n.globl emu_switch\nemu_switch:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov (%rsi), %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");

void prepare(Thread& thread) {
  void** top = (void**)(thread.stack + STACK_BYTES) - 8;
  std::fill_n(top, 8, nullptr);
  top[6] = (void*)run_thread;
  thread.context = top;
}
#else
void emu_switch(Context* from, Context* to) { swapcontext(from, to); }

void prepare(Thread& thread) {
  getcontext(&thread.context);
  thread.context.uc_stack = {thread.stack, 0, STACK_BYTES};
  makecontext(&thread.context, run_thread, 0);
}
#endif

char* take(std::vector<char*>& spare, size_t bytes, int batch) {
  if (spare.empty()) {
    void* memory =
        mmap(nullptr, bytes * batch, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) fail("the host has no memory left for another block");
    madvise(memory, bytes * batch, MADV_NOHUGEPAGE);
    for (int i = 0; i < batch; i++) spare.push_back((char*)memory + i * bytes);
  }
  char* taken = spare.back();
  spare.pop_back();
  return taken;
}

u32 volume(Index shape) { return shape.x * shape.y * shape.z; }
Index unravel(u64 at, Index shape) {
  return {u32(at % shape.x), u32(at / shape.x % shape.y), u32(at / shape.x / shape.y)};
}

u64 next_random() {
  u64 x = random_state += 0x9E3779B97F4A7C15;
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

void start(Block& block) {
  const u32 threads = volume(launch.threads);
  block.shared = take(spare_shared, 2 * SHARED_MARGIN, 1) + SHARED_MARGIN;
  std::fill_n((u64*)block.shared, launch.shared_bytes / 8 + 1, GARBAGE ^ (next_random() & 0xFF000000FF));
  block.words.resize(launch.shared_bytes / 4 + 1);
  block.threads.resize(threads);
  block.warps.resize(block.live_warps = (threads + 31) / 32);
  block.groups.resize((threads + 127) / 128);
  for (u32 rank = 0; rank < threads; rank++) {
    Thread& thread = block.threads[rank];
    Warp& warp = block.warps[rank / 32];
    if (rank % 32 == 0) warp.lanes = &thread, warp.group = &block.groups[rank / 128], warp.order = random(32);
    thread.block = &block, thread.warp = &warp, thread.rank = rank, thread.lane = rank % 32;
    thread.index = unravel(rank, launch.threads);
    thread.stack = take(spare_stacks, STACK_BYTES, 128);
    warp.runnable = warp.live |= 1u << thread.lane;
    prepare(thread);
  }
}

void admit(u64 number) {
  const Index size = launch.cluster, grid = launch.grid;
  const Index at = unravel(number, {grid.x / size.x, grid.y / size.y, grid.z / size.z});
  Cluster& cluster = resident.emplace_back();
  cluster.blocks.resize(volume(size));
  cluster.live_threads = volume(size) * volume(launch.threads);
  for (u32 rank = 0; rank < volume(size); rank++) {
    Block& block = cluster.blocks[rank];
    const Index within = unravel(rank, size);
    block.cluster = &cluster, block.rank = rank;
    block.index = {at.x * size.x + within.x, at.y * size.y + within.y, at.z * size.z + within.z};
    start(block);
  }
}

void retire(std::list<Cluster>::iterator cluster) {
  for (Block& block : cluster->blocks) {
    if (block.shared) spare_shared.push_back(block.shared - SHARED_MARGIN);
    for (Thread& thread : block.threads)
      if (thread.stack) spare_stacks.push_back(thread.stack);
  }
  resident.erase(cluster);
}

void enter(Warp& warp, Context* from) {
  const u32 later = warp.runnable >> warp.order << warp.order;
  Thread* next = warp.lanes + __builtin_ctz(later ? later : warp.runnable);
  if (&next->context == from) return;
  self = next;
  emu_thread = next->index;
  emu_switch(from, &next->context);
}

void run_thread() {
  launch.kernel->run(launch.parameters);
  Warp& warp = *self->warp;
  if (warp.issued > warp.awaited) fail("the thread exits with a wgmma in flight");
  warp.live &= ~(1u << self->lane);
  warp.runnable |= warp.gathered;  // they may have been waiting for this lane alone
  if (!warp.live && !--self->block->live_warps) finish_copies(*self->block);
  leave_barriers();
  suspend(nullptr);
}

bool run_a_warp(Cluster& cluster) {
  Warp* ready[16 * 32];
  u32 count = 0;
  for (Block& block : cluster.blocks)
    for (Warp& warp : block.warps)
      if (warp.runnable) ready[count++] = &warp;
  if (!count) return false;
  Warp& warp = *ready[random(count)];
  emu_block = warp.lanes->block->index;
  emu_shared = warp.lanes->block->shared;
  enter(warp, &scheduler);
  self = nullptr;
  return true;
}

void resume(Block& block, size_t sleeper) {
  const Thread& thread = *block.sleepers[sleeper];
  thread.warp->runnable |= 1u << thread.lane;
  block.sleepers[sleeper] = block.sleepers.back();
  block.sleepers.pop_back();
}

// Completes one piece of asynchronous work that some thread is waiting for.
bool advance_async(Cluster& cluster) {
  std::vector<std::pair<Block*, size_t>> choices;  // a sleeper of a block, or with no block a load
  for (Block& block : cluster.blocks)
    for (size_t i = 0; i < block.sleepers.size(); i++)
      if (block.sleepers[i]->awaited == &UNTIL_IDLE) choices.push_back({&block, i});
  for (size_t i = 0; i < cluster.loads.size(); i++) {
    const Block& block = *cluster.loads[i].block;
    const char* barrier = block.shared + cluster.loads[i].barrier;
    if (std::any_of(block.sleepers.begin(), block.sleepers.end(), [&](Thread* t) { return t->awaited == barrier; }))
      choices.push_back({nullptr, i});
  }
  if (choices.empty()) return false;
  const auto [block, i] = choices[random(choices.size())];
  if (block) {
    resume(*block, i);
  } else {
    complete(cluster.loads[i]);
    cluster.loads.erase(cluster.loads.begin() + i);
  }
  cluster.timeouts = 0;
  return true;
}

bool unpause(Cluster& cluster) {
  u32 any = 0;
  for (Block& block : cluster.blocks)
    for (Warp& warp : block.warps) any |= warp.runnable = warp.paused, warp.paused = 0;
  return any;
}

// A try_wait may give up, and its thread may have something else to do. If none has, this is a deadlock.
void time_out(Cluster& cluster) {
  if (++cluster.timeouts > TIMEOUTS) fail_stuck("deadlock", cluster);
  for (Block& block : cluster.blocks)
    while (!block.sleepers.empty()) resume(block, 0);
}

// Returns whether the cluster is left polling, so that only another can help it.
bool take_turn(Cluster& cluster) {
  for (u32 steps = 1 + random(64); steps && cluster.live_threads; steps--) {
    if (run_a_warp(cluster) || advance_async(cluster)) continue;
    if (unpause(cluster)) return true;
    time_out(cluster);
  }
  return false;
}
}  // namespace

void run_grid() {
  while (!resident.empty()) retire(resident.begin());  // what a failed launch left
  random_state = launch.seed, now = 1, stalls = 0;
  emu_grid = launch.grid, emu_threads = launch.threads;
  const u64 total = (u64)launch.grid.x * launch.grid.y * launch.grid.z / volume(launch.cluster);
  const u32 per_multiprocessor =
      std::min({32u, 2048 / volume(launch.threads), (228u << 10) / (launch.shared_bytes + 1024)});
  const u32 capacity = MULTIPROCESSORS * per_multiprocessor / volume(launch.cluster);
  u64 admitted = 0, wave = FIRST_WAVE, polling = 0;
  while (admitted < total || !resident.empty()) {
    while (admitted < total && resident.size() < wave) admit(admitted++);
    const auto cluster = std::next(resident.begin(), random(resident.size()));
    if (take_turn(*cluster)) {
      // They may be waiting for a block that has yet to start.
      if (++polling > 32 * wave) wave = std::min<u64>(2 * wave, capacity), polling = 0;
      if (++stalls > 20000 + 64 * wave)
        fail_stuck("deadlock: every resident block spins on memory that none changes", *cluster);
    } else if (!cluster->live_threads) {
      retire(cluster);
      polling = stalls = 0;
    }
  }
}

u32 random(u32 bound) { return (next_random() >> 32) * bound >> 32; }

void suspend(const char* doing) {
  Thread& thread = *self;
  Warp& warp = *thread.warp;
  thread.doing = doing, thread.frame = __builtin_frame_address(0);
  warp.runnable &= ~(1u << thread.lane);
  if (warp.runnable) enter(warp, &thread.context);
  else emu_switch(&thread.context, &scheduler);
}

// Lets the scheduler draw a warp again.
void give_way() { emu_switch(&self->context, &scheduler); }

// The sleeper may be woken for nothing, so it must check again.
void sleep_on(const void* awaited, const char* doing, u32 detail) {
  self->awaited = awaited, self->detail = detail;
  self->block->sleepers.push_back(self);
  suspend(doing);
  self->awaited = nullptr;
}

void wake(Block& block, const void* awaited) {
  block.cluster->timeouts = 0;
  for (size_t i = block.sleepers.size(); i--;)
    if (block.sleepers[i]->awaited == awaited) resume(block, i);
}

void pause() {
  self->warp->paused |= 1u << self->lane;
  suspend("polls memory");
}

// Called before a read that may be part of a spin.
void poll(u64 address) {
  const bool again = address == self->polled[0] || address == self->polled[1];
  self->polled[self->polls++ % 2] = address;
  if (again || self->polls % 64 == 0) pause();
}

void trap() { fail("trap"); }
u32 thread_rank() { return self->rank; }
u32 block_rank() { return self->block->rank; }
Index cluster_shape() { return launch.cluster; }
u32 shared_size() { return launch.shared_bytes; }
u64 ticks() { return ++now; }
}  // namespace emu
