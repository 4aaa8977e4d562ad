// Instructions that the lanes of a warp execute together.
#include "machine.h"

namespace emu {
namespace {
template <class Visit> void each_lane(u32 mask, Visit visit) {
  for (u32 rest = mask & self->warp->live; rest; rest &= rest - 1) visit(self->warp->lanes[__builtin_ctz(rest)]);
}
}  // namespace

bool gather(const char* doing, u32 mask, bool same_instruction) {
  Thread& thread = *self;
  Warp& warp = *thread.warp;
  if (!(mask >> thread.lane & 1))
    fail("divergent warp collective: lane %u is not in its own mask %#x", thread.lane, mask);
  thread.site = same_instruction ? call_site() : (u64)doing, thread.mask = mask, thread.released = false;
  warp.gathered |= 1u << thread.lane;
  while (!thread.released) {
    bool complete = !(mask & warp.live & ~warp.gathered);
    if (complete) each_lane(mask, [&](Thread& lane) { complete &= lane.site == thread.site && lane.mask == mask; });
    if (complete) {
      warp.gathered &= ~mask;
      u32 latest = 0;  // what one lane has waited for, all now have
      now++;
      each_lane(mask, [&](Thread& lane) { latest = std::max(latest, lane.synchronised_at); });
      each_lane(mask, [&](Thread& lane) { lane.synchronised_at = latest, lane.converged_at = now; });
      return true;
    }
    suspend(doing);
  }
  return false;
}

bool gather_all(const char* doing) {
  if (!gather(doing)) return false;
  if (~self->warp->live)
    fail("divergent warp collective: it needs all 32 lanes, and only %#x are left", self->warp->live);
  return true;
}

void release(u32 mask) {
  now++;  // the leader's accesses were made for all the lanes
  each_lane(mask, [](Thread& lane) { lane.released = true, lane.mask = 0, lane.converged_at = now; });
  self->warp->runnable |= mask & self->warp->live;
}

void sync_warp(u32 mask) {
  if (gather("waits for its warp at __syncwarp", mask, false)) release(mask);
}

u64 shuffle(Shuffle kind, u32 mask, u64 value, u32 lane, u32 clamp, bool* in_range) {
  const int own = self->lane, step = lane & 31, segment = clamp >> 8 & 31;
  const int limit = (own & segment) | (clamp & 31 & ~segment);
  const int source = kind == UP     ? own - step
                     : kind == DOWN ? own + step
                     : kind == BFLY ? own ^ step
                                    : (own & segment) | (step & ~segment);
  const bool valid = kind == UP ? source >= limit : source <= limit;
  if (in_range) *in_range = valid;
  self->input[0] = value, self->input[1] = valid ? source : own;
  if (gather("waits for its warp at a shuffle", mask)) {
    const Warp& warp = *self->warp;
    each_lane(mask, [&](Thread& to) {
      to.output = (mask & warp.live) >> to.input[1] & 1 ? warp.lanes[to.input[1]].input[0] : GARBAGE;
    });
    release(mask);
  }
  return self->output;
}

u32 reduce(Operation operation, Type type, u32 mask, u32 value) {
  self->input[0] = value;
  if (gather("waits for its warp at a vote or reduction", mask)) {
    each_lane(mask & ~(1u << self->lane),
              [&](Thread& lane) { value = combine(operation, type, value, lane.input[0]); });
    each_lane(mask, [&](Thread& lane) { lane.output = value; });
    release(mask);
  }
  return self->output;
}

u32 ballot(u32 mask, bool vote) { return reduce(OR, U32, mask, (u32)vote << self->lane); }
u32 elect(u32 mask) { return __builtin_ctz(ballot(mask, true)); }

// A block has the registers that it was launched with. A warp that asks for more waits until others give them up.
void set_registers(u32 count, bool increase) {
  if (count < 24 || count > 256 || count % 8) fail("setmaxnreg takes a multiple of 8 from 24 to 256, not %u", count);
  if (!gather_all("waits for its warp at setmaxnreg")) return;
  Block& block = *self->block;
  const Kernel& kernel = *launch.kernel;
  if (block.threads.size() % 128)
    fail("setmaxnreg needs whole warpgroups, and the block has %zu threads", block.threads.size());
  const u32 bound = std::max<u32>(kernel.max_threads, block.threads.size()) * std::max(kernel.min_blocks, 1u);
  const u32 initial = kernel.max_registers ? (kernel.max_registers + 7) / 8 * 8 : std::min(256u, 65536 / bound / 8 * 8);
  auto fits = [&] {
    u32 total = 0;
    for (const Warp& warp : block.warps)
      total += &warp == self->warp ? count : warp.registers ? warp.registers : initial;
    return total <= initial * block.warps.size();
  };
  if (!increase && count > initial)
    fail("setmaxnreg.dec to %u registers, but the kernel starts with at most %u", count, initial);
  while (increase && !fits()) sleep_on(&block.warps, "waits at setmaxnreg.inc for %u registers a thread", count);
  self->warp->registers = count;
  wake(block, &block.warps);
  release();
}
}  // namespace emu
