// An extension of the emulator's runtime: checked accesses, clusters, cp.async, mbarrier, TMA and wgmma.
//
// What is asynchronous spoils its destination when it starts, and does its work only when a thread waits for
// it. So a missing wait, or a stage that is released early, gives NaN.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "twin.hpp"

using emulator::ctas, emulator::rank, emulator::fail, emulator::own_shared, emulator::State, emulator::Touch;

namespace {

using Group = std::vector<std::function<void()>>;

struct Thread {
  bool waited;
  std::function<bool()> polled;
  std::deque<Group> queues[3];  // the last group of each is still open
} all_threads[emulator::MOST_CTAS][emulator::MOST_THREADS];

Thread& current() { return all_threads[rank][emulator::thread]; }

// For each of a cluster's warps, how many of its arrivals at barriers in memory are known to have happened.
struct Clock : std::array<unsigned, emulator::MOST_CTAS * 32> {
  void join(const Clock& other) {
    for (size_t i = 0; i < size(); i++) (*this)[i] = std::max((*this)[i], other[i]);
  }
} clocks[emulator::MOST_CTAS][32];

Clock& warp_clock() { return clocks[rank][emulator::thread / 32]; }
unsigned& warp_arrivals() { return warp_clock()[32 * rank + emulator::thread / 32]; }

void later(Queue queue, std::function<void()> work) {
  auto& groups = current().queues[int(queue)];
  if (groups.empty()) groups.emplace_back();
  groups.back().push_back(std::move(work));
}

struct Barrier {
  unsigned arrivals, missing, phase;
  long bytes;
  Clock open, ended;
  Group landings;

  void settle() {
    if (missing || bytes || !landings.empty()) return;
    missing = arrivals;
    phase++;
    ended = open;
  }

  // An arrival that orders none of its thread's stores.
  void count() {
    if (!missing--) fail("one arrival too many at a barrier");
    settle();
  }

  void arrive() {
    warp_arrivals()++;
    open.join(warp_clock());
    count();
  }

  void await(unsigned parity) {
    current().polled = [this, parity] {
      if (phase % 2 == parity && !missing) {
        for (auto& land : std::exchange(landings, {})) land();
        settle();
      }
      return phase % 2 != parity;
    };
    if (!current().polled()) emulator::yield(State::Polling);
    warp_clock().join(ended);
  }
};

std::map<const void*, Barrier> barriers;

void begin_cluster() {
  barriers.clear();
  for (unsigned cta = 0; cta < emulator::launch->cluster; cta++) {
    std::fill_n(clocks[cta], emulator::threads / 32, Clock{});
    std::for_each_n(all_threads[cta], emulator::threads, [](Thread& thread) {
      thread.waited = false;
      for (auto& queue : thread.queues) queue.clear();
    });
  }
}

const auto HOOKS = emulator::extension = {
    begin_cluster, [] { return current().polled(); }, [] { return warp_arrivals(); },
    [](const Touch& before) { return warp_clock()[32 * before.rank + before.thread / 32] > before.stamp; }};

emulator::Cells cells_at(const void* address, unsigned size, bool writing) {
  if (uintptr_t(address) % size) fail("a misaligned access to shared memory");
  return emulator::cells_of(emulator::space_near(address), address, size, writing);
}

Barrier& barrier_at(const void* address) {
  if (!barriers.contains(address)) fail("a barrier that is used before its init");
  if (ctas[(static_cast<const char*>(address) - own_shared[0]) / emulator::SHARED_BYTES].ended) {
    fail("a barrier in the shared memory of a block that has ended");
  }
  return barriers[address];
}

// The hardware swizzles by the bits of the address.
template <class Byte>
Byte* swizzled(Byte* address) {
  auto bits = reinterpret_cast<uintptr_t>(address);
  return reinterpret_cast<Byte*>(bits ^ (bits >> 3 & 0x70));
}

struct Descriptor {
  char* data;
  long batches, rows, bytes, batch_stride, row_stride, box_rows;

  // Each 16 bytes of a box: their place in it and in the array, and how many the array has.
  void each_chunk(int batch, int top, int left, auto visit) const {
    for (long i = 0; i < box_rows * 128; i += 16) {
      long row = top + i / 128, byte = left + i % 128;
      long size = batch < batches && row < rows ? std::clamp(bytes - byte, 0l, 16l) : 0;
      visit(i, data + batch * batch_stride + row * row_stride + byte, size);
    }
  }
};

void check_chunk(const char* address, unsigned size, bool writing) {
  if (size == 16) return check_access(address, 16, writing);
  for (unsigned i = 0; i < size; i++) check_access(address + i, 1, writing);
}

// For a write that a barrier's bytes will order, and no thread.
void spoil(char* to, size_t size, unsigned alignment) {
  for (size_t i = 0; i < size; i += alignment) {
    check_shared(to + i, alignment, true);
    for (emulator::Cell& cell : cells_at(to + i, alignment, true)) cell.write = {};
  }
  std::memset(to, 0xff, size);
}

double value_of(unsigned code, int bits, int mantissa, bool has_infinity) {
  int exponents = 1 << (bits - 1 - mantissa), field = code >> mantissa & (exponents - 1);
  unsigned fraction = code % (1 << mantissa);
  double value =
      std::ldexp(fraction + (field ? 1 << mantissa : 0), std::max(field, 1) - exponents / 2 + 1 - mantissa);
  if (field == exponents - 1 && has_infinity) value = fraction ? NAN : INFINITY;
  if (field == exponents - 1 && fraction + 1 == 1u << mantissa) value = NAN;
  return code >> (bits - 1) ? -value : value;
}

const auto VALUES = [] {
  std::array<std::vector<double>, 5> values;
  for (unsigned code = 0; code < 1 << 16; code++) {
    values[int(Number::E4m3)].push_back(value_of(code % 256, 8, 3, false));
    values[int(Number::E5m2)].push_back(value_of(code % 256, 8, 2, true));
    values[int(Number::Int8)].push_back(int8_t(code));
    values[int(Number::Float16)].push_back(value_of(code, 16, 10, true));
    values[int(Number::Bfloat16)].push_back(value_of(code, 16, 7, true));
  }
  return values;
}();

// Whether it lies in an array that no kernel writes. __init__.py gives those bytes this right.
bool is_constant(const void* address) {
  constexpr unsigned char CONSTANT = 4;
  return std::any_of(emulator::launch->regions, emulator::launch->regions + emulator::launch->region_count,
                     [&](auto& region) {
                       size_t offset = static_cast<const char*>(address) - region.start;
                       return offset < region.size && region.rights[offset] & CONSTANT;
                     });
}

[[gnu::always_inline]] inline double dot(const void* a, Number a_type, const void* b, Number b_type,
                                         int bytes) {
  auto sum = [&]<class Code>(Code) {
    const double *x = VALUES[int(a_type)].data(), *y = VALUES[int(b_type)].data();
    double total = 0;
    for (size_t i = 0; i < bytes / sizeof(Code); i++) {
      total += x[static_cast<const Code*>(a)[i]] * y[static_cast<const Code*>(b)[i]];
    }
    return total;
  };
  return a_type < Number::Float16 ? sum(uint8_t()) : sum(uint16_t());
}

double power_of_two(int exponent) { return std::bit_cast<double>(uint64_t(exponent + 1023) << 52); }
int exponent_of(double magnitude) { return int(std::bit_cast<uint64_t>(magnitude) >> 52) - 1023; }
int lowest_exponent(int bits, int mantissa) { return 2 - (1 << (bits - mantissa - 2)); }

}  // namespace

void note_wait() { current().waited = true; }
void* dynamic_shared() { return own_shared[rank]; }
unsigned cluster_rank() { return rank; }

void* shared_of(const void* address, unsigned other) {
  return own_shared[other] + (static_cast<const char*>(address) - own_shared[rank]);
}

const Offer* swap_words(const unsigned* words, int count) {
  return emulator::meet(emulator::Meeting::Exchange, ~0u, words, 4 * count);
}

void check_access(const void* address, unsigned size, bool writing) {
  if (!current().waited && (writing || !is_constant(address)))
    fail("an access before the previous kernel has ended");
  check_address(address, size, writing);
}

void check_address(const void* address, unsigned size, bool writing) {
  if (uintptr_t(address) % size) fail("a misaligned access");
  emulator::check_global(address, size, writing);
}

void check_shared(const void* address, unsigned size, bool writing) {
  Touch now = emulator::touch_now(writing ? emulator::Use::Write : emulator::Use::Read, {});
  if (const Touch* other = emulator::touch(cells_at(address, size, writing), now))
    fail(emulator::race_with(*other));
}

void commit(Queue queue) {
  auto& groups = current().queues[int(queue)];
  groups.resize(std::max<size_t>(groups.size(), 1) + 1);
}

void finish(Queue queue, unsigned pending) {
  for (auto& groups = current().queues[int(queue)]; groups.size() > pending + 1; groups.pop_front()) {
    for (auto& work : groups.front()) work();
  }
}

void copy_later(void* to, const void* from, unsigned size, unsigned from_size) {
  std::array<char, 16> bytes = {};
  if (reinterpret_cast<uintptr_t>(from) % size) fail("a misaligned access");
  check_chunk(static_cast<const char*>(from), from_size, false);
  std::memcpy(bytes.data(), from, from_size);
  check_shared(to, size, true);
  std::memset(to, 0xff, size);
  later(Queue::Copies, [=] { std::memcpy(to, bytes.data(), size); });
}

void land_copies_at(void* barrier) {
  for (Group& group : std::exchange(current().queues[int(Queue::Copies)], {})) {
    std::ranges::move(group, std::back_inserter(barrier_at(barrier).landings));
  }
  barrier_at(barrier).count();
}

void send_later(void* to, const void* bytes, unsigned size, void* barrier) {
  spoil(static_cast<char*>(to), size, 16);
  Barrier& landed = barrier_at(barrier);
  landed.landings.push_back([=, &landed, kept = std::string(static_cast<const char*>(bytes), size)] {
    kept.copy(static_cast<char*>(to), size);
    landed.bytes -= size;
  });
}

void meet_at_numbered_barrier(unsigned number, unsigned threads) {
  static char names[emulator::MOST_CTAS][16];
  if (number == 0 || number >= 16) fail("a numbered barrier that is not one of 1 to 15");
  Barrier& barrier = barriers.try_emplace(&names[rank][number], threads, threads).first->second;
  unsigned parity = barrier.phase % 2;
  barrier.arrive();
  barrier.await(parity);
}

void init_barrier(void* barrier, unsigned arrivals) { barriers[barrier] = {arrivals, arrivals}; }
void await_barrier(void* barrier, unsigned parity) { barrier_at(barrier).await(parity); }

bool test_barrier(void* barrier, unsigned parity) {
  if (barrier_at(barrier).phase % 2 == parity) return false;
  await_barrier(barrier, parity);  // returns at once, and orders this warp after the arrivals
  return true;
}

void arrive_at_barrier(void* barrier, unsigned expected_bytes) {
  barrier_at(barrier).bytes += expected_bytes;
  barrier_at(barrier).arrive();
}

void load_box(const void* descriptor, void* to, int batch, int row, int byte, void* barrier, unsigned ranks) {
  auto& map = *static_cast<const Descriptor*>(descriptor);
  std::vector<char> box(map.box_rows * 128);
  map.each_chunk(batch, row, byte, [&](long i, char* from, long size) {
    check_chunk(from, size, false);
    std::memcpy(&box[i], from, size);
  });
  for (; ranks; ranks &= ranks - 1) {
    auto there = static_cast<char*>(shared_of(to, std::countr_zero(ranks)));
    Barrier& landed = barrier_at(shared_of(barrier, std::countr_zero(ranks)));
    spoil(there, box.size(), 128);
    landed.landings.push_back([=, &landed] {
      for (size_t i = 0; i < box.size(); i += 16) std::memcpy(swizzled(there + i), &box[i], 16);
      landed.bytes -= box.size();
    });
  }
}

void store_box(const void* descriptor, const void* from, int batch, int row, int byte) {
  later(Queue::Stores, [=, map = *static_cast<const Descriptor*>(descriptor)] {
    map.each_chunk(batch, row, byte, [&](long i, char* to, long size) {
      const char* chunk = swizzled(static_cast<const char*>(from) + i);
      check_shared(chunk, 16, false);
      check_chunk(to, size, true);
      std::memcpy(to, chunk, size);
    });
  });
}

unsigned encode_by_value(float value, int bits, int mantissa, unsigned top) {
  unsigned sign = 1 << (bits - 1);
  if (std::isnan(value)) return sign - 1;
  double magnitude = std::min<double>(std::fabs(value), 0x1p200);
  int lowest = lowest_exponent(bits, mantissa), exponent = std::max(exponent_of(magnitude), lowest);
  unsigned steps = std::rint(magnitude * power_of_two(mantissa - exponent));
  return std::min(((exponent - lowest) << mantissa) + steps, top) | (std::signbit(value) ? sign : 0);
}

float decode_by_value(unsigned code, int bits, int mantissa, unsigned top) {
  unsigned sign = 1 << (bits - 1), magnitude = code & (sign - 1);
  int binade = std::max(int(magnitude >> mantissa) - 1, 0);
  int exponent = lowest_exponent(bits, mantissa) + binade - mantissa;
  float value = (magnitude - (binade << mantissa)) * power_of_two(exponent);
  if (magnitude > top) value = NAN;
  if (magnitude == top && bits == 16) value = INFINITY;
  return code & sign ? -value : value;
}

void multiply_in_warp(void* accumulators, const unsigned* a, Number a_type, const unsigned* b,
                      Number b_type) {
  unsigned words[] = {a[0], a[2], a[1], a[3], b[0], b[1]};
  const Offer* lanes = swap_words(words, 6);
  for (int i = 0, lane = threadIdx.x % 32; i < 4; i++) {
    int row = lane / 4, column = lane % 4 * 2 + i % 2;
    double sum = 0;
    for (int t = 0; t < 4; t++) {
      sum += dot(lanes[4 * row + t] + (i & 2), a_type, lanes[4 * column + t] + 4, b_type, 8);
    }
    auto add = [&](auto& total) { total = sum + total; };
    a_type == Number::Int8 ? add(static_cast<int*>(accumulators)[i])
                           : add(static_cast<float*>(accumulators)[i]);
  }
}

void multiply_later(void* accumulators, int count, const void* a, const void* own_rows, Number a_type,
                    const void* b, Number b_type, bool adding, unsigned b_panel_bytes) {
  if (!adding) std::memset(accumulators, 0xff, 4 * count);
  std::array<char, 64> own = {};
  if (own_rows) std::memcpy(own.data(), own_rows, own.size());
  later(Queue::Products, [=] {
    for (int i = 0, lane = threadIdx.x % 32; i < count; i++) {
      auto x = static_cast<const char*>(a) + 128 * (threadIdx.x % 128 / 32 * 16 + lane / 4 + (i & 2) * 4);
      int column = i / 4 * 8 + lane % 4 * 2 + i % 2;
      auto y = static_cast<const char*>(b) + 128 * column;
      std::array<char, 32> down = {};
      for (int row = 0; b_panel_bytes && row < 16; row++) {
        auto chunk =
            static_cast<const char*>(b) + column / 64 * b_panel_bytes + 128 * row + column % 64 / 8 * 16;
        std::memcpy(&down[2 * row], swizzled(chunk) + column % 8 * 2, 2);
      }
      double sum = 0;
      for (int half : {0, 16}) {
        const char* of_a = a ? swizzled(x + half) : &own[(i & 2) * 16 + half];
        sum += dot(of_a, a_type, b_panel_bytes ? &down[half] : swizzled(y + half), b_type, 16);
      }
      auto add = [&](auto& total) { total = sum + (adding ? total : 0); };
      a_type == Number::Int8 ? add(static_cast<int*>(accumulators)[i])
                             : add(static_cast<float*>(accumulators)[i]);
    }
  });
}
