// cp.async and TMA. A copy owns its destination from its issue, and moves no byte until a wait forces it to.
#include "machine.h"

namespace emu {
namespace {
constexpr u32 MAP_MAGIC = 0x31414D54;
// By CUtensorMapDataType.
constexpr Type MAP_TYPES[] = {U8, U16, U32, S32, U64, S64, F16, F32, F64, BF16, F32, TF32, TF32};
constexpr u32 FLUSHING_TYPES = 1 << 10 | 1 << 12;

u32 element_bytes(const TensorMap& map) { return size_of(MAP_TYPES[map.type]); }
u32 row_bytes(const TensorMap& map) { return map.box[0] * element_bytes(map); }
u32 extent(const TensorMap& map, int axis) { return (map.box[axis] + map.steps[axis] - 1) / map.steps[axis]; }

u32 row_count(const TensorMap& map) {
  if (map.im2col) return map.box[1];
  u32 rows = 1;
  for (int axis = 1; axis < map.rank; axis++) rows *= extent(map, axis);
  return rows;
}

u32 box_bytes(const TensorMap& map) { return row_count(map) * row_bytes(map); }

Box read_box(u64 address, int rank, bool im2col, va_list coordinates) {
  if (address - (u64)self->stack < STACK_BYTES)
    fail("the tensor map is in local memory: its parameter must be a __grid_constant__");
  if (address % 64) fail("misaligned tensor map: address %#llx is not a multiple of 64", address);
  if (address - (u64)launch.parameters >= launch.parameter_bytes) check_global(address, 128, "a tensor map");
  Box box = {*(const TensorMap*)address};
  const TensorMap& map = box.map;
  if (map.magic != MAP_MAGIC) fail("TMA is given something that is not a tensor map");
  if (map.rank != rank) fail("a %dd TMA instruction is given a tensor map of rank %d", rank, map.rank);
  if (map.im2col != im2col) fail("the TMA instruction and its tensor map disagree on im2col mode");
  if (map.swizzle && row_bytes(map) != map.swizzle)
    fail("a box of %u-byte rows under a %u-byte swizzle is not modelled: make them equal", row_bytes(map), map.swizzle);
  for (int axis = 0; axis < rank; axis++) box.start[axis] = va_arg(coordinates, int);
  for (int axis = 0; im2col && axis < rank - 2; axis++) box.offsets[axis] = (u16)va_arg(coordinates, int);
  if ((s64)box.start[0] * element_bytes(map) % 16)
    fail("misaligned TMA coordinate: the inner one, %d, is not a multiple of 16 bytes", box.start[0]);
  return box;
}

// Visits a box 16 bytes at a time: where they are in the box, where in the tensor, and how many lie inside the tensor.
template <class Visit> void each_chunk(const Box& box, Visit visit) {
  const TensorMap& map = box.map;
  const s64 element = element_bytes(map), width = map.shape[0] * element, first = box.start[0] * element;
  s64 at[5];
  std::copy_n(box.start, 5, at);
  for (u32 row = 0, rows = row_count(map), bytes = row_bytes(map); row < rows; row++) {
    u64 address = map.address;
    bool inside = true;
    for (int axis = 1; axis < map.rank; axis++) {
      const u64 coordinate = at[axis] + (map.im2col && axis < map.rank - 1 ? box.offsets[axis - 1] : 0);
      inside &= coordinate < map.shape[axis];
      address += coordinate * map.strides[axis - 1];
    }
    for (s64 byte = first; byte < first + bytes; byte += 16)
      visit(u32(row * bytes + byte - first), (char*)(address + byte),
            inside && byte >= 0 ? (u32)std::clamp<s64>(width - byte, 0, 16) : 0);
    // A tiled box wraps at its own edge. An im2col window walks the whole image, corner to corner.
    for (int axis = 1; axis < map.rank; axis++) {
      at[axis] += map.steps[axis];
      if (axis == map.rank - 1) break;
      if (at[axis] < (map.im2col ? (s64)map.shape[axis] + map.upper[axis - 1] : (s64)box.start[axis] + map.box[axis]))
        break;
      at[axis] = map.im2col ? map.lower[axis - 1] : box.start[axis];
    }
  }
}

void mark(Block& block, u32 offset, u32 bytes, Word::State state) {
  std::fill_n(&block.words[offset / 4], bytes / 4, Word{now, u16(self ? self->rank : 0), state, 15});
}

void issue_load(const Box& box, u32 to, u32 barrier_address) {
  const u32 bytes = box_bytes(box.map);
  const Place place = shared_place(CLUSTER, to, bytes, 128, "TMA load");
  const Place barrier = shared_place(CLUSTER, barrier_address, 8, 8, "a TMA load's mbarrier");
  if (barrier.block != place.block) fail("a TMA load's mbarrier and destination are in different blocks");
  check_mbarrier(barrier);
  bool is_all_padding = true;
  each_chunk(box, [&](u32, char*, u32 inside) { is_all_padding &= !inside; });
  if (is_all_padding) check_global(box.map.address, 1, "the read of its map's address by a TMA load of only padding");
  access(place, bytes, true);
  mark(*place.block, place.offset, bytes, Word::TMA_IN_FLIGHT);
  place.block->cluster->loads.push_back({box, place.block, place.offset, barrier.offset, position()});
}

void read_source(TensorStore& store, Block& block) {
  if (!store.data.empty()) return;
  store.data.resize(box_bytes(store.box.map));
  for (u32 at = 0; at < store.data.size(); at += 16) {
    const u32 offset = swizzled(store.offset + at, store.box.map.swizzle);
    check_async_read(block, offset, 16, store.time, "a TMA store's read");
    memcpy(&store.data[at], block.shared + offset, 16);
  }
}

// A row that ends within 16 bytes is written on to the boundary, as H100s are reported to do.
void write_destination(const TensorStore& store) {
  const Type type = MAP_TYPES[store.box.map.type] == TF32 ? F32 : MAP_TYPES[store.box.map.type];
  each_chunk(store.box, [&](u32 at, char* global, u32 inside) {
    if (!inside) return;
    check_global((u64)global, 16, inside < 16 ? "TMA store (which writes on to a 16-byte boundary)" : "TMA store");
    if (store.operation == EXCH) return (void)memcpy(global, &store.data[at], 16);
    for (u32 byte = 0, size = size_of(type); byte < 16; byte += size) {
      u64 old = 0, value = 0;
      memcpy(&old, global + byte, size), memcpy(&value, &store.data[at + byte], size);
      value = combine(store.operation, type, old, value);
      memcpy(global + byte, &value, size);
    }
  });
  stalls = 0;
}
}  // namespace

void copy_async(u32 to, u64 from, u32 bytes, u32 source_bytes) {
  const Place place = shared_place(SHARED, to, bytes, bytes, "cp.async");
  if (source_bytes > bytes) fail("cp.async reads %u bytes for a copy of %u", source_bytes, bytes);
  if (source_bytes) {
    if (from % bytes) fail("misaligned cp.async: global address %#llx is not a multiple of %u", from, bytes);
    check_global(from, source_bytes, "cp.async");
  }
  // Threads that hold the same element may each copy it.
  if (place.block->words[place.offset / 4].state != Word::COPY_IN_FLIGHT) access(place, bytes, true);
  mark(*place.block, place.offset, bytes, Word::COPY_IN_FLIGHT);
  self->copies.push_back({place.offset, bytes, source_bytes, self->copy_groups, (const char*)from});
}

void copy_commit() { self->copy_groups++; }

void copy_wait(u32 pending) {
  std::vector<Copy>& copies = self->copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group + pending < self->copy_groups; ++copy) {
    char* to = self->block->shared + copy->offset;
    memset(to, 0, copy->bytes);
    if (copy->source_bytes) memcpy(to, copy->source, copy->source_bytes);
    mark(*self->block, copy->offset, copy->bytes, Word::ORDINARY);
  }
  copies.erase(copies.begin(), copy);
}

// `blocks` is the multicast mask, or -1.
void tensor_load(u32 to, u64 map, u32 barrier, int blocks, int rank, bool im2col, ...) {
  va_list coordinates;
  va_start(coordinates, im2col);
  const Box box = read_box(map, rank, im2col, coordinates);
  va_end(coordinates);
  if (launch.ranges)
    each_chunk(box, [](u32, char* global, u32 inside) {
      if (inside) check_global((u64)global, inside, "TMA load");
    });
  if (blocks < 0) return issue_load(box, to, barrier);
  const size_t size = self->block->cluster->blocks.size();
  if (!blocks || blocks >> size) fail("the multicast mask %#x does not fit a cluster of %zu", blocks, size);
  for (u32 peer = 0; peer < size; peer++)
    if (blocks >> peer & 1) issue_load(box, peer_address(to, peer), peer_address(barrier, peer));
}

void complete(const TensorLoad& load) {
  const TensorMap& map = load.box.map;
  const Type type = MAP_TYPES[map.type];
  const int mode = FLUSHING_TYPES >> map.type & 1 ? FTZ : RN;
  each_chunk(load.box, [&](u32 at, char* global, u32 inside) {
    u32 chunk[4];
    std::fill_n(chunk, 4, map.fills_nan ? 0x7FF77FF7 : 0);
    if (inside) memcpy(chunk, global, inside);
    if (type == TF32 || mode)
      for (u32 i = 0; i < inside / 4; i++) chunk[i] = bits(value(chunk[i], F32, mode), type, mode);
    memcpy(load.block->shared + swizzled(load.offset + at, map.swizzle), chunk, 16);
  });
  mark(*load.block, load.offset, box_bytes(map), Word::SETTLED);
  mbarrier_complete({load.block, load.barrier}, box_bytes(map));
}

void tensor_store(u64 map, u32 from, Operation operation, int rank, ...) {
  va_list coordinates;
  va_start(coordinates, rank);
  const Box box = read_box(map, rank, false, coordinates);
  va_end(coordinates);
  for (int axis = 0; axis < rank; axis++)
    if (box.start[axis] < 0)
      fail("a TMA store may not start at a negative coordinate, and axis %d starts at %d", axis, box.start[axis]);
  const Place place = shared_place(SHARED, from, box_bytes(box.map), 128, "TMA store");
  check_async_read(*place.block, place.offset, box_bytes(box.map), ++now, "a TMA store's read");
  self->stores.push_back({box, operation, place.offset, now, self->store_groups});
}

void tensor_commit() { self->store_groups++; }

void tensor_wait(u32 pending, bool only_read) {
  std::vector<TensorStore>& stores = self->stores;
  auto end = stores.begin();
  while (end != stores.end() && end->group + pending < self->store_groups) ++end;
  if (end == stores.begin()) return;
  sleep_on(&UNTIL_IDLE, "waits for a TMA store");
  for (auto store = stores.begin(); store != end; ++store) read_source(*store, *self->block);
  if (only_read) return;
  std::for_each(stores.begin(), end, write_destination);
  stores.erase(stores.begin(), end);
}

// The block is exiting, and its shared memory goes with it.
void finish_copies(Block& block) {
  for (const TensorLoad& load : block.cluster->loads)
    if (load.block == &block)
      fail("the block exits while it is still owed a TMA load, issued by %s", load.origin.c_str());
  for (const Thread& thread : block.threads)
    for (const TensorStore& store : thread.stores) {
      if (store.data.empty())
        fail("the block exits before a TMA store of thread %u has read its shared memory: a wait is missing",
             thread.rank);
      write_destination(store);
    }
}
}  // namespace emu
