// The tensor cores, and the loads and stores that feed them.
//
// Lane 4g + t holds, whatever the element type:
//   A, register r:  row g + 8 (r % 2), bytes 16 (r / 2) + 4t to + 3 of K
//   B, register r:  column g,          bytes 16 r + 4t to + 3 of K
//   C, register i:  row g + 8 (i / 2 % 2), column 8 (i / 4) + 2t + i % 2
#include "machine.h"

namespace emu {
namespace {
constexpr int MAX_K = 32;

// Calls put(index along K, value) for the elements of one register.
template <class Put> void unpack(u32 word, Type type, int first_byte, Put put) {
  for (int byte = 0, size = size_of(type); byte < 4; byte += size)
    put((first_byte + byte) / size, value(word >> 8 * byte, type));
}

void unpack_a(double (*a)[MAX_K], int lane, const Words& words, Type type, int registers) {
  for (int r = 0; r < registers; r++)
    unpack(words.at[r], type, r / 2 * 16 + lane % 4 * 4, [&](int k, double x) { a[lane / 4 + r % 2 * 8][k] = x; });
}

// Tensor cores truncate a floating-point sum, which is why a long accumulation drifts.
u32 accumulate(u32 old, double sum, Type operand, int mode) {
  if (operand < F16) return mode & SATFINITE ? (s32)std::clamp(sum + (s32)old, -0x1p31, 0x1p31 - 1) : old + (s32)sum;
  sum += __builtin_bit_cast(float, old);
  const float nearest = sum;
  return __builtin_bit_cast(u32, nearest) - (std::fabs(nearest) > std::fabs(sum) && !std::isinf(nearest));
}

// The element of a matrix that lane 4g + t holds in half h of a register.
u16* element(char* const* rows, int lane, int half, bool transposed) {
  const int g = lane / 4, across = lane % 4 * 2 + half;
  return transposed ? (u16*)rows[across] + g : (u16*)rows[g] + across;
}

void move_matrices(u32 address, int count, bool transposed, bool stores) {
  self->input[0] = address;
  if (!gather_all("waits for its warp at ldmatrix or stmatrix")) return;
  Thread* lanes = self->warp->lanes;
  for (int matrix = 0; matrix < count; matrix++) {
    char* rows[8];
    for (int row = 0; row < 8; row++) {
      const Place place =
          shared_place(SHARED, lanes[8 * matrix + row].input[0], 16, 16, stores ? "stmatrix" : "ldmatrix");
      rows[row] = access(place, 16, stores);
    }
    for (int lane = 0; lane < 32; lane++) {
      u32& word = lanes[lane].words[0].at[matrix];
      u16 *low = element(rows, lane, 0, transposed), *high = element(rows, lane, 1, transposed);
      if (stores) *low = word, *high = word >> 16;
      else word = *low | (u32)*high << 16;
    }
  }
  release();
}

// Calls put(row, k, value) for the operand that a descriptor names. A row is an index along M or N.
template <class Put> void read_operand(u64 descriptor, Type type, int rows, bool transposed, u32 issued_at, Put put) {
  const u32 start = (descriptor & 0x3FFF) << 4, leading = (descriptor >> 16 & 0x3FFF) << 4,
            stride = (descriptor >> 32 & 0x3FFF) << 4;
  const u32 width = descriptor >> 62 ? 256 >> (descriptor >> 62) : 0, size = size_of(type);
  if (descriptor >> 49 & 7)
    fail("a wgmma descriptor with a base offset is not modelled: align the tile to its swizzle pattern");
  if (descriptor & 0x3FF1C000C000C000) fail("the wgmma descriptor %#018llx has reserved bits set", descriptor);
  auto read = [&](u32 address, int row, int k) {
    const u32 offset = swizzled(start + address, width) - SHARED_START;
    check_async_read(*self->block, offset, 16, issued_at, "a wgmma's read");
    u32 words[4];
    memcpy(words, self->block->shared + offset, 16);
    for (int i = 0; i < 4; i++)
      unpack(words[i], type, 4 * i,
             [&](int along, double x) { transposed ? put(row + along, k, x) : put(row, k + along, x); });
  };
  if (transposed) {
    for (int k = 0; k < 16; k++)
      for (u32 byte = 0; byte < rows * size; byte += 16)
        read(width ? byte / width * leading + byte % width + k % 8 * width + k / 8 * stride
                   : byte / 16 * stride + k % 8 * 16 + k / 8 * leading,
             byte / size, k);
  } else {
    for (int row = 0; row < rows; row++)
      for (int half = 0; half < 2; half++)
        read(row / 8 * stride + (width ? row % 8 * width + 16 * half : row % 8 * 16 + half * leading), row,
             16 * half / size);
  }
}

// The power of two that x's exponent field stands for. A zero has none, and a subnormal has that of `least_normal`.
double binade(double x, double least_normal) {
  const double power = __builtin_bit_cast(double, __builtin_bit_cast(u64, x) & 0x7FFull << 52);
  return x ? std::max(power, least_normal) : 0;
}

double least_normal(Type fp8) { return fp8 == E4M3 ? 0x1p-6 : 0x1p-14; }

// Hopper aligns the 32 fp8 products and the accumulator to the largest exponent among them, and keeps 13 bits below
// it, both of each term and of the sum. A product's exponent is the sum of its factors', without normalising.
u32 accumulate_narrowly(u32 old, const double* row, const double (*b)[256], int column, const Wgmma& form) {
  constexpr double LAST_BIT = 0x1p-13;
  constexpr u32 DROPPED_BITS = (1 << 10) - 1;
  const double sign = form.a_scale * form.b_scale;
  const double start = __builtin_bit_cast(float, old);
  double largest = binade(start, 0x1p-126);
  double exact = start;
  for (int k = 0; k < MAX_K; k++) {
    const double left = binade(row[k], least_normal(form.a_type));
    const double right = binade(b[k][column], least_normal(form.b_type));
    largest = std::max(largest, left * right);
    exact += sign * row[k] * b[k][column];
  }
  if (!largest || !std::isfinite(exact)) return __builtin_bit_cast(u32, (float)exact);
  const double unit = largest * LAST_BIT;
  const double per_unit = 1 / unit;
  s32 units = (s32)(start * per_unit);
  for (int k = 0; k < MAX_K; k++) units += (s32)(sign * row[k] * b[k][column] * per_unit);
  return __builtin_bit_cast(u32, (float)(units * unit)) & ~DROPPED_BITS;
}

void multiply(const double (*a)[MAX_K], const double (*b)[256], double (*c)[256], int n, int depth) {
  typedef double Four __attribute__((vector_size(32), aligned(8), may_alias));
  for (int row = 0; row < 64; row++)
    for (int column = 0; column < n; column += 8) {
      Four left = {}, right = {};
      for (int k = 0; k < depth; k++)
        left += a[row][k] * *(Four*)&b[k][column], right += a[row][k] * *(Four*)&b[k][column + 4];
      *(Four*)&c[row][column] = left, *(Four*)&c[row][column + 4] = right;
    }
}

void execute(const Product& product) {
  static double a[64][MAX_K], b[MAX_K][256], c[64][256];
  const Wgmma& form = product.form;
  const int depth = 32 / size_of(form.a_type), n = form.n, registers = n / 2;
  if (form.a_in_registers)
    for (int thread = 0; thread < 128; thread++)
      unpack_a(a + thread / 32 * 16, thread % 32, product.a[thread], form.a_type, 4);
  else
    read_operand(form.a, form.a_type, 64, form.a_transposed, product.time,
                 [](int row, int k, double x) { a[row][k] = x; });
  read_operand(form.b, form.b_type, n, form.b_transposed, product.time,
               [](int column, int k, double x) { b[k][column] = x; });
  const bool is_fp8 = form.a_type == E4M3 || form.a_type == E5M2;
  if (!is_fp8) multiply(a, b, c, n, depth);
  const double sign = form.a_scale * form.b_scale;
  for (int thread = 0; thread < 128; thread++)
    for (int i = 0; i < registers; i++) {
      const int row = thread / 32 * 16 + thread % 32 / 4 + i / 2 % 2 * 8;
      const int column = i / 4 * 8 + thread % 4 * 2 + i % 2;
      u32& d = *(u32*)product.registers[thread * registers + i];
      const u32 old = form.accumulates ? d : 0;
      d = is_fp8 ? accumulate_narrowly(old, a[row], b, column, form)
                 : accumulate(old, sign * c[row][column], form.a_type, form.mode);
    }
}

// Remembers where the thread's accumulator lies, so that other uses of it can be checked.
void claim(void** registers, int count, u32 product) {
  std::vector<Accumulator>& known = self->accumulators;
  for (int first = 0, last; first < count; first = last + 1) {
    for (last = first; last + 1 < count && registers[last + 1] == (char*)registers[last] + 4;) last++;
    const Accumulator claimed = {(char*)registers[first], (char*)registers[last] + 4, product, false};
    for (size_t i = known.size(); i--;) {
      if (known[i].begin >= claimed.end || known[i].end <= claimed.begin) continue;
      if (known[i].touched) fail("the accumulator was used since the last wgmma.fence, so this wgmma needs another");
      known.erase(known.begin() + i);
    }
    known.push_back(claimed);
  }
}
}  // namespace

Words load_matrices(u32 address, int count, bool transposed) {
  move_matrices(address, count, transposed, false);
  return self->words[0];
}

void store_matrices(u32 address, int count, bool transposed, Words words) {
  self->words[0] = words;
  move_matrices(address, count, transposed, true);
}

Words mma(Type a_type, Type b_type, int depth, int mode, Words a_words, Words b_words, Words c_words) {
  self->words[0] = a_words, self->words[1] = b_words, self->words[2] = c_words;
  if (gather_all("waits for its warp at mma.sync")) {
    Thread* lanes = self->warp->lanes;
    static double a[16][MAX_K], b[8][MAX_K];
    const int halves = depth * size_of(a_type) / 16;
    for (int lane = 0; lane < 32; lane++) {
      unpack_a(a, lane, lanes[lane].words[0], a_type, 2 * halves);
      for (int r = 0; r < halves; r++)
        unpack(lanes[lane].words[1].at[r], b_type, 16 * r + lane % 4 * 4, [&](int k, double x) { b[lane / 4][k] = x; });
    }
    for (int lane = 0; lane < 32; lane++)
      for (int i = 0; i < 4; i++) {
        double sum = 0;
        for (int k = 0; k < depth; k++) sum += a[lane / 4 + i / 2 * 8][k] * b[lane % 4 * 2 + i % 2][k];
        lanes[lane].words[2].at[i] = accumulate(lanes[lane].words[2].at[i], sum, a_type, mode);
      }
    release();
  }
  return self->words[2];
}

// m8n8k4, from which the larger shapes are made. Lane 4g + t holds A at (g, t), B at (t, g) and C at (g, 2t + i).
Doubles mma_f64(u64 a, u64 b, Doubles c) {
  self->input[0] = a, self->input[1] = b;
  memcpy(&self->words[0], &c, sizeof c);
  if (gather_all("waits for its warp at mma.sync")) {
    Thread* lanes = self->warp->lanes;
    for (int lane = 0; lane < 32; lane++) {
      double sums[2];
      memcpy(sums, &lanes[lane].words[0], sizeof sums);
      for (int i = 0; i < 2; i++)
        for (int k = 0; k < 4; k++)
          sums[i] = std::fma(__builtin_bit_cast(double, lanes[lane / 4 * 4 + k].input[0]),
                             __builtin_bit_cast(double, lanes[(lane % 4 * 2 + i) * 4 + k].input[1]), sums[i]);
      memcpy(&lanes[lane].words[0], sums, sizeof sums);
    }
    release();
  }
  return __builtin_bit_cast(Doubles, self->words[0]);
}

// Warps issue apart. The product is made when one of them waits for it, and by then all four must have issued it.
void wgmma(Wgmma form, Words a, ...) {
  const int count = form.n / 2;
  void* registers[128];
  va_list addresses;
  va_start(addresses, a);
  for (int i = 0; i < count; i++) registers[i] = va_arg(addresses, void*);
  va_end(addresses);
  Warp& warp = *self->warp;
  if (self->rank / 128 >= self->block->threads.size() / 128) fail("wgmma needs a whole warpgroup of 128 threads");
  if (!warp.fenced) fail("the first wgmma of a warp needs a wgmma.fence before it");
  claim(registers, count, warp.issued);
  self->registers = registers, self->words[0] = a, self->form = &form;
  if (!gather_all("waits for its warp at wgmma")) return;

  Warpgroup& group = *warp.group;
  if (warp.issued == group.completed + group.products.size())
    group.products.push_back({form, ++now, 0, std::vector<void*>(128 * count)});
  Product& product = *std::next(group.products.begin(), warp.issued++ - group.completed);
  for (int lane = 0; lane < 32; lane++) {
    const Thread& thread = warp.lanes[lane];
    if (memcmp(thread.form, &product.form, sizeof form))
      fail("divergent warp collective: thread %u gives this wgmma other descriptors or options than its warpgroup",
           thread.rank);
    std::copy_n(thread.registers, count, &product.registers[thread.rank % 128 * count]);
    product.a[thread.rank % 128] = thread.words[0];
  }
  if (++product.warps == 4) wake(*self->block, &group);
  release();
}

void wgmma_fence() {
  for (Accumulator& accumulator : self->accumulators) accumulator.touched = false;
  if (gather_all("waits for its warp at wgmma.fence")) self->warp->fenced = true, release();
}

void wgmma_commit() {
  if (gather_all("waits for its warp at wgmma.commit_group"))
    self->warp->commits.push_back(self->warp->issued), release();
}

void wgmma_wait(u32 pending) {
  if (!gather_all("waits for its warp at wgmma.wait_group")) return;
  Warp& warp = *self->warp;
  Warpgroup& group = *warp.group;
  if (warp.commits.size() > pending) {
    const u32 needed = warp.commits.end()[-1 - (int)pending];
    warp.commits.erase(warp.commits.begin(), warp.commits.end() - pending);
    if (group.completed < needed) sleep_on(&UNTIL_IDLE, "waits for a wgmma");
    while (group.completed < needed) {
      if (group.products.front().warps < 4) {
        sleep_on(&group, "waits for a wgmma that only %u warps of its warpgroup have issued",
                 group.products.front().warps);
        continue;
      }
      execute(group.products.front());
      group.products.pop_front();
      group.completed++;
    }
    warp.awaited = needed;
  }
  release();
}

void touch_accumulator(const char* address) {
  for (Accumulator& accumulator : self->accumulators) {
    if (address < accumulator.begin || address >= accumulator.end) continue;
    if (accumulator.product >= self->warp->awaited)
      fail("an accumulator is used or copied while its wgmma is in flight: a wait is missing");
    accumulator.touched = true;
  }
}
}  // namespace emu
