// Runs a kernel on the CPU, one block at a time, with a fiber for each thread.
// It is built to expose what a GPU would forgive by luck: shared memory starts as NaN, asynchronous work lands
// only when it is waited for, warps run in random order, and every address is checked.
#include "machine.h"

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <map>
#include <memory>
#include <numeric>
#include <random>
#include <string>
#include <vector>

namespace emulator {
namespace {

using std::uint16_t, std::uint32_t, std::uint64_t;

constexpr int kWarp = 32, kCellBytes = 16, kStackBytes = 256 << 10;
constexpr unsigned kSharedBase = 1024;  // as on a GPU, whose driver keeps the first kilobyte

struct Span {
  const char *begin, *end;
};

// The two cells that one instruction sums over, for one row or column.
using Cells = std::array<uint32_t, 8>;

struct Wgmma {
  Operand type;
  int columns;
  float* d;
  uint64_t a, b;
  bool keep, transposed;
  Cells rows[2];  // in place of `a`, if transposed
};

struct Copy {
  unsigned to;
  const char* from;
  int bytes;
};

struct Thread {
  ucontext_t context;
  bool done = false, wgmma_open = false;
  // Blocked while *watched == seen.
  const unsigned* watched = nullptr;
  unsigned seen = 0;
  std::vector<std::pair<unsigned, int>> unpublished;
  std::vector<Copy> copies;
  std::vector<Wgmma> wgmmas;
  std::size_t committed = 0;
};

struct Rendezvous {
  int arrived = 0;
  unsigned generation = 0;
};

struct Warp : Rendezvous {
  uint32_t offers[2][kWarp * kOfferWords];
};

struct Barrier {
  int expected = 0, arrived = 0;
  unsigned phase = 0;
  std::vector<Copy> in_flight, landing;
};

struct Block {
  int index;
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  // What ordinary loads see, and what wgmma sees.
  std::vector<char> shared, published;
  Rendezvous named[16];
  std::map<unsigned, Barrier> barriers;
};

struct Launch {
  void (*kernel)(const void*);
  const void* arguments;
  std::vector<Span> tensors;
  ucontext_t scheduler;
  Block* block;
  int thread;
  std::string fault;
};

thread_local Launch* launch;

Thread& self() { return launch->block->threads[launch->thread]; }
void yield() { swapcontext(&self().context, &launch->scheduler); }

void require(bool condition, const char* fault) {
  if (condition) return;
  launch->fault = fault + (" in block " + std::to_string(block_index())) + ", thread " + std::to_string(thread_index());
  yield();  // the scheduler stops at a fault, and never resumes this fiber
}

void block_while(const unsigned& counter, unsigned value) {
  self().watched = &counter;
  self().seen = value;
  if (counter == value) yield();
  self().watched = nullptr;
}

void meet(Rendezvous& rendezvous, int threads, bool wait) {
  const unsigned generation = rendezvous.generation;
  if (++rendezvous.arrived == threads) rendezvous = {0, generation + 1};
  if (wait) block_while(rendezvous.generation, generation);
}

void check_global(const void* address, int bytes, int alignment) {
  const char* at = static_cast<const char*>(address);
  require(reinterpret_cast<std::uintptr_t>(at) % alignment == 0, "misaligned global access");
  const auto holds = [&](const Span& span) { return span.begin <= at && at + bytes <= span.end; };
  require(std::any_of(launch->tensors.begin(), launch->tensors.end(), holds), "global access outside every tensor");
}

unsigned shared_offset(unsigned address, int bytes, int alignment) {
  require(address % alignment == 0, "misaligned shared access");
  require(address >= kSharedBase && address - kSharedBase + bytes <= launch->block->shared.size(), "shared access out of range");
  return address - kSharedBase;
}

Barrier& barrier_at(unsigned address) {
  Barrier& barrier = launch->block->barriers[shared_offset(address, 8, 8)];
  require(barrier.expected > 0, "barrier used before it was initialised");
  return barrier;
}

float as_float(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

struct Line {
  double at[16];

  Line(Operand type, const Cells& words) : at() {
    for (int i = 0; i < 8; ++i) {
      const uint32_t word = words[i];
      if (type == Operand::kTf32) at[i] = as_float(word & ~0x1fffu);
      else if (type == Operand::kHalf) at[i] = widen_half(word), at[i + 8] = widen_half(word >> 16);
      else at[i] = as_float(word << 16), at[i + 8] = as_float(word & 0xffff0000u);
    }
  }
};

// Tensor cores round their sums toward zero.
float accumulate(float sum, const Line& row, const Line& column) {
  const double exact = std::inner_product(row.at, row.at + 16, column.at, double(sum));
  const float nearest = float(exact);
  return std::isfinite(nearest) && std::fabs(nearest) > std::fabs(exact) ? std::nextafter(nearest, 0.f) : nearest;
}

// One row or column of a wgmma operand. If transposed, it takes one 16-bit element from each of 16 cells.
Cells described(uint64_t descriptor, int line, bool transposed) {
  require((descriptor & ~0x00003fff3fff3fffull) == 0, "wgmma descriptor overflows its fields");
  Cells cells;
  for (int half = 0; half < 2; ++half) {
    const unsigned first = (descriptor & 0x3fff) + line / 8 * (descriptor >> 32) + half * (descriptor >> 16 & 0x3fff);
    const char* octet = &launch->block->published[shared_offset(first * kCellBytes, 8 * kCellBytes, kCellBytes)];
    char* to = reinterpret_cast<char*>(&cells[4 * half]);
    if (!transposed) std::memcpy(to, octet + line % 8 * kCellBytes, kCellBytes);
    else for (int i = 0; i < 8; ++i) std::memcpy(to + 2 * i, octet + i * kCellBytes + line % 8 * 2, 2);
  }
  return cells;
}

// One row or column that a quad holds in registers, as two words of each lane's offer.
Cells offered(const uint32_t* offers, int quad, int first_word, int second_word) {
  Cells cells;
  for (int i = 0; i < 8; ++i) cells[i] = offers[(4 * quad + i % 4) * kOfferWords + (i < 4 ? first_word : second_word)];
  return cells;
}

// Fills the four floats that this thread holds of a 16 x 8 product.
template <class ColumnAt>
void multiply(float* d, const Line (&rows)[2], const ColumnAt& column_at, bool keep) {
  for (int side = 0; side < 2; ++side) {
    const Line column = column_at(thread_index() % 4 * 2 + side);
    for (int half = 0; half < 2; ++half) d[2 * half + side] = accumulate(keep ? d[2 * half + side] : 0, rows[half], column);
  }
}

void run_thread() {
  launch->kernel(launch->arguments);
  require(self().wgmmas.empty(), "exit with a wgmma in flight");
  self().done = true;
}

void run_block(Block& block, char* stacks, std::mt19937& random) {
  for (std::size_t i = 0; i < block.threads.size(); ++i) {
    ucontext_t& context = block.threads[i].context;
    getcontext(&context);
    context.uc_stack = {};
    context.uc_stack.ss_sp = stacks + i * kStackBytes;
    context.uc_stack.ss_size = kStackBytes;
    context.uc_link = &launch->scheduler;
    makecontext(&context, run_thread, 0);
  }
  std::vector<int> order(block.warps.size());
  std::iota(order.begin(), order.end(), 0);
  for (bool progress = true; progress;) {
    progress = false;
    std::shuffle(order.begin(), order.end(), random);
    // Only one warp runs before the next shuffle, so some get far ahead of others.
    for (std::size_t i = 0; i < order.size() && !progress; ++i) {
      const int scramble = random() % kWarp;
      for (int lane = 0; lane < kWarp; ++lane) {
        launch->thread = order[i] * kWarp + (lane ^ scramble);
        if (self().done || (self().watched && *self().watched == self().seen)) continue;
        swapcontext(&launch->scheduler, &self().context);
        if (!launch->fault.empty()) return;
        progress = true;
      }
    }
  }
  const std::string where = " in block " + std::to_string(block.index);
  for (const Rendezvous& barrier : block.named)
    if (barrier.arrived) launch->fault = "exit with a named barrier half passed" + where;
  for (const Thread& thread : block.threads)
    if (!thread.done) launch->fault = "deadlock" + where;
}

}  // namespace

int thread_index() { return launch->thread; }
int block_index() { return launch->block->index; }
unsigned shared_base() { return kSharedBase; }
void sync_block() { named_barrier(0, launch->block->threads.size(), true); }

void named_barrier(int barrier, int threads, bool wait) {
  require(barrier >= 0 && barrier < 16, "no such named barrier");
  meet(launch->block->named[barrier], threads, wait);
}

const uint32_t* exchange(const uint32_t* offer, int count) {
  Warp& warp = launch->block->warps[thread_index() / kWarp];
  uint32_t* offers = warp.offers[warp.generation % 2];
  std::copy_n(offer, count, offers + thread_index() % kWarp * kOfferWords);
  meet(warp, kWarp, true);
  return offers;
}

void read_global(void* to, const void* from, int bytes) {
  check_global(from, bytes, bytes);
  std::memcpy(to, from, bytes);
}

void write_global(void* to, const void* from, int bytes) {
  check_global(to, bytes, bytes);
  std::memcpy(to, from, bytes);
}

void read_shared(void* to, unsigned from, int bytes) {
  std::memcpy(to, &launch->block->shared[shared_offset(from, bytes, bytes)], bytes);
}

void write_shared(unsigned to, const void* from, int bytes) {
  const unsigned offset = shared_offset(to, bytes, bytes);
  std::memcpy(&launch->block->shared[offset], from, bytes);
  std::memset(&launch->block->published[offset], 0xff, bytes);
  self().unpublished.emplace_back(offset, bytes);
}

void start_copy(unsigned to, const char* from, int bytes) {
  if (from) check_global(from, bytes, bytes);
  const uint32_t poison[] = {~0u, ~0u, ~0u, ~0u};
  write_shared(to, poison, bytes);
  self().copies.push_back({to, from, bytes});
}

void finish_copies() {
  const char zeros[kCellBytes] = {};
  for (const Copy& copy : self().copies) write_shared(copy.to, copy.from ? copy.from : zeros, copy.bytes);
  self().copies.clear();
}

void publish_shared() {
  for (const auto& [offset, bytes] : self().unpublished)
    std::memcpy(&launch->block->published[offset], &launch->block->shared[offset], bytes);
  self().unpublished.clear();
}

void init_barrier(unsigned barrier, int arrivals) {
  launch->block->barriers[shared_offset(barrier, 8, 8)].expected = arrivals;
}

void arrive(unsigned address) {
  Barrier& barrier = barrier_at(address);
  if (++barrier.arrived < barrier.expected) return;
  require(barrier.landing.empty(), "nothing waited for an asynchronous copy");
  barrier.arrived = 0;
  barrier.landing.swap(barrier.in_flight);
  ++barrier.phase;
}

void wait_phase(unsigned address, unsigned parity) {
  Barrier& barrier = barrier_at(address);
  while (barrier.phase % 2 == parity) block_while(barrier.phase, barrier.phase);
  for (const Copy& copy : barrier.landing)
    for (std::vector<char>* view : {&launch->block->shared, &launch->block->published})
      std::memcpy(view->data() + copy.to, copy.from, copy.bytes);
  barrier.landing.clear();
}

void copy_async(unsigned to, const char* from, int bytes, unsigned barrier) {
  require(bytes > 0 && bytes % kCellBytes == 0, "asynchronous copy of no whole number of cells");
  check_global(from, bytes, kCellBytes);
  const unsigned offset = shared_offset(to, bytes, kCellBytes);
  for (std::vector<char>* view : {&launch->block->shared, &launch->block->published})
    std::memset(view->data() + offset, 0xff, bytes);
  barrier_at(barrier).in_flight.push_back({offset, from, bytes});
}

float widen_half(uint16_t bits) {
  const uint32_t sign = uint32_t(bits & 0x8000) << 16, rest = uint32_t(bits & 0x7fff) << 13;
  return (bits & 0x7c00) == 0x7c00 ? as_float(sign | 0x7f800000 | rest) : as_float(sign | rest) * 0x1p112f;
}

uint16_t narrow_half(float value) {
  if (std::isnan(value)) return 0x7fff;
  const float size = std::min(std::fabs(value), 65536.f);
  const int exponent = size < 0x1p-14f ? -14 : std::ilogb(size);
  return std::signbit(value) << 15 | (((exponent + 14) << 10) + int(std::nearbyint(std::ldexp(size, 10 - exponent))));
}

void mma(Operand type, float* d, const uint32_t* a, const uint32_t* b) {
  const uint32_t offer[] = {a[0], a[1], a[2], a[3], b[0], b[1]};
  const uint32_t* offers = exchange(offer, 6);
  const int quad = thread_index() % kWarp / 4;
  multiply(d, {Line(type, offered(offers, quad, 0, 2)), Line(type, offered(offers, quad, 1, 3))},
           [&](int column) { return Line(type, offered(offers, column, 4, 5)); }, true);
}

void wgmma_begin() { self().wgmma_open = true; }
void wgmma_commit() { self().committed = self().wgmmas.size(); }

void wgmma(Operand type, int columns, float* d, uint64_t a, uint64_t b, bool keep) {
  require(self().wgmma_open, "wgmma without its fence");
  self().wgmmas.push_back({type, columns, d, a, b, keep, false, {}});
}

void wgmma_transposed(Operand type, int columns, float* d, const uint32_t* a, uint64_t b) {
  require(self().wgmma_open, "wgmma without its fence");
  const uint32_t* offers = exchange(a, 4);
  const int quad = thread_index() % kWarp / 4;
  self().wgmmas.push_back({type, columns, d, 0, b, true, true, {offered(offers, quad, 0, 2), offered(offers, quad, 1, 3)}});
}

void wgmma_wait() {
  require(self().committed == self().wgmmas.size(), "wait for a wgmma that was not committed");
  const int row = thread_index() / kWarp % 4 * 16 + thread_index() % kWarp / 4;
  for (const Wgmma& product : self().wgmmas) {
    const auto row_at = [&](int half) {
      return Line(product.type, product.transposed ? product.rows[half] : described(product.a, row + 8 * half, false));
    };
    const Line rows[] = {row_at(0), row_at(1)};
    for (int first = 0; first < product.columns; first += 8)
      multiply(product.d + first / 2, rows,
               [&](int column) { return Line(product.type, described(product.b, first + column, product.transposed)); },
               product.keep);
  }
  self().wgmmas.clear();
  self().committed = 0;
  self().wgmma_open = false;
  exchange(nullptr, 0);
}

// Returns what went wrong, or an empty string. `spans` holds the first and the end address of each tensor.
extern "C" const char* emulator_launch(void (*kernel)(const void*), const void* arguments, int blocks, int threads,
                                       int shared_bytes, const Span* spans, int span_count, unsigned seed) {
  thread_local Launch current;
  current = {kernel, arguments, {spans, spans + span_count}, {}, nullptr, 0, {}};
  launch = &current;
  const std::unique_ptr<char[]> stacks(new char[std::size_t(threads) * kStackBytes]);
  const std::vector<char> poison(shared_bytes, char(0xff));
  std::mt19937 random(seed);
  for (int index = 0; index < blocks && current.fault.empty(); ++index) {
    Block block{index, std::vector<Thread>(threads), std::vector<Warp>(threads / kWarp), poison, poison, {}, {}};
    current.block = &block;
    run_block(block, stacks.get(), random);
  }
  return current.fault.c_str();
}

}  // namespace emulator
