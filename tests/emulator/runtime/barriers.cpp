// A block's sixteen barriers, the cluster's barrier, and mbarriers.
#include "machine.h"

namespace emu {
namespace {
// It lives in its eight bytes of shared memory, like the real one.
struct Mbarrier {
  u64 phase : 1, expected : 20, pending : 20;
  s64 bytes : 23;
};
constexpr int MBARRIER_LIMIT = (1 << 20) - 1;

Mbarrier& mbarrier(Place place) {
  check_mbarrier(place);
  return *(Mbarrier*)(place.block->shared + place.offset);
}

void add_bytes(Mbarrier& barrier, s64 bytes) {
  if (std::abs(barrier.bytes + bytes) > MBARRIER_LIMIT) fail("an mbarrier's count of bytes leaves its range of 2^20");
  barrier.bytes += bytes;
}

void settle(Block& block, Mbarrier& barrier) {
  if (barrier.pending || barrier.bytes) return;
  barrier.phase ^= 1, barrier.pending = barrier.expected;
  wake(block, &barrier);
}

// Without a count, a barrier waits for the warps that have not exited.
void settle(Block& block, Barrier& barrier) {
  if (!barrier.arrived ||
      (u32)__builtin_popcount(barrier.arrived) < (barrier.expected ? barrier.expected / 32 : block.live_warps))
    return;
  barrier = {0, 0, 0, barrier.votes, barrier.generation + 1, ++now};
  wake(block, &barrier);
}

void settle(Cluster& cluster) {
  if (!cluster.arrived || cluster.arrived < cluster.live_threads) return;
  cluster.arrived = 0, cluster.phase++;
  for (Block& block : cluster.blocks) wake(block, &cluster);
}
}  // namespace

// Returns the number of threads that voted true.
u32 barrier(u32 id, u32 threads, bool waits, bool vote) {
  Block& block = *self->block;
  if (id > 15) fail("barrier %u does not exist: a block has barriers 0 to 15", id);
  if (threads % 32) fail("barrier %u is given %u threads, which is not a multiple of 32", id, threads);
  self->input[0] = id, self->input[1] = threads, self->input[2] = vote;
  if (gather("waits for its warp at a barrier")) {
    Barrier& barrier = block.barriers[id];
    Warp& warp = *self->warp;
    const u32 generation = barrier.generation, bit = 1u << self->rank / 32, everyone = 32 * block.warps.size();
    if (barrier.arrived && (barrier.expected ? barrier.expected : everyone) != (threads ? threads : everyone))
      fail("barrier %u is in use for %u threads and is now given %u", id,
           barrier.expected ? barrier.expected : everyone, threads ? threads : everyone);
    if (barrier.arrived & bit) fail("a warp arrives twice at barrier %u before it completes", id);
    for (u32 rest = warp.live; rest; rest &= rest - 1) {
      const Thread& lane = warp.lanes[__builtin_ctz(rest)];
      if (lane.input[0] != id || lane.input[1] != threads)
        fail("divergent warp collective: the lanes name different barriers");
      barrier.votes += lane.input[2];
    }
    barrier.arrived |= bit, barrier.expected = threads;
    settle(block, barrier);
    if (waits && barrier.generation != generation) give_way();  // or the last warp in would always be the first out
    while (waits && barrier.generation == generation) sleep_on(&barrier, "waits at barrier %u", id);
    for (u32 rest = warp.live; rest; rest &= rest - 1) {
      Thread& lane = warp.lanes[__builtin_ctz(rest)];
      lane.output = barrier.result;
      if (waits) lane.synchronised_at = barrier.completed_at;
    }
    release();
  }
  return self->output;
}

void cluster_arrive() {
  Cluster& cluster = *self->block->cluster;
  if (self->cluster_arrived) fail("barrier.cluster.arrive twice with no wait between");
  self->cluster_arrived = true, self->cluster_phase = cluster.phase;
  cluster.arrived++;
  settle(cluster);
}

void cluster_wait() {
  Cluster& cluster = *self->block->cluster;
  if (!self->cluster_arrived) fail("barrier.cluster.wait with no arrive before it");
  while (cluster.phase == self->cluster_phase) sleep_on(&cluster, "waits at the cluster's barrier");
  self->cluster_arrived = false, self->synchronised_at = ++now;
}

// Barriers stop waiting for a thread that exits.
void leave_barriers() {
  Block& block = *self->block;
  Cluster& cluster = *block.cluster;
  cluster.live_threads--;
  if (self->cluster_arrived && self->cluster_phase == cluster.phase) cluster.arrived--;
  settle(cluster);
  if (!self->warp->live)
    for (Barrier& barrier : block.barriers) settle(block, barrier);
}

void check_mbarrier(Place place) {
  const Word* words = &place.block->words[place.offset / 4];
  if (words[0].state != Word::MBARRIER || words[1].state != Word::MBARRIER)
    fail("the mbarrier at shared offset %u of block %u of the cluster is not initialised, or was overwritten",
         place.offset, place.block->rank);
  if (self && place.block == self->block && unordered(words->writer, words->time))
    fail("race: the mbarrier at shared offset %u is used with no barrier since it was initialised", place.offset);
}

void mbarrier_init(u32 address, u32 count) {
  const Place place = shared_place(SHARED, address, 8, 8, "mbarrier.init");
  if (count < 1 || count > MBARRIER_LIMIT) fail("mbarrier.init takes a count from 1 to 2^20 - 1, not %u", count);
  *(Mbarrier*)access(place, 8, true) = {0, count, count, 0};
  for (int i = 0; i < 2; i++) place.block->words[place.offset / 4 + i].state = Word::MBARRIER;
}

void mbarrier_invalidate(u32 address) { access(shared_place(SHARED, address, 8, 8, "mbarrier.inval"), 8, true); }

void mbarrier_expect(Space space, u32 address, u32 bytes) {
  add_bytes(mbarrier(shared_place(space, address, 8, 8, "mbarrier.expect_tx")), bytes);
}

// Returns the phase that it arrived in.
u64 mbarrier_arrive(Space space, u32 address, u32 count) {
  const Place place = shared_place(space, address, 8, 8, "an mbarrier arrival");
  Mbarrier& barrier = mbarrier(place);
  const u64 phase = barrier.phase;
  if (count > barrier.pending)
    fail("too many arrivals in one phase of the mbarrier%s", describe_mbarrier(*place.block, place.offset).c_str());
  barrier.pending -= count;
  settle(*place.block, barrier);
  return phase;
}

void mbarrier_complete(Place place, u32 bytes) {
  Mbarrier& barrier = mbarrier(place);
  add_bytes(barrier, -(s64)bytes);
  settle(*place.block, barrier);
}

void store_async(u32 address, u32 barrier, u32 bytes, u64 value) {
  const Place target = shared_place(CLUSTER, address, bytes, bytes, "st.async");
  const Place counter = shared_place(CLUSTER, barrier, 8, 8, "st.async");
  if (target.block != counter.block) fail("st.async writes to one block and signals an mbarrier of another");
  memcpy(access(target, bytes, true), &value, bytes);
  mbarrier_complete(counter, bytes);
}

bool mbarrier_wait(u32 address, u32 parity) {
  const Place place = shared_place(SHARED, address, 8, 8, "an mbarrier wait");
  if (parity > 1) fail("an mbarrier's parity is 0 or 1, not %u", parity);
  if (mbarrier(place).phase == parity) sleep_on(&mbarrier(place), "waits for parity %u of the mbarrier", parity);
  if (mbarrier(place).phase == parity) return false;
  self->synchronised_at = ++now;
  return true;
}

std::string describe_mbarrier(const Block& block, u32 offset) {
  const Mbarrier& barrier = *(const Mbarrier*)(block.shared + offset);
  char text[160];
  snprintf(text, sizeof text, " at shared offset %u (in phase %d, lacking %d of %d arrivals and %d bytes)", offset,
           (int)barrier.phase, (int)barrier.pending, (int)barrier.expected, (int)barrier.bytes);
  return text;
}
}  // namespace emu
