// Runs a kernel on the CPU, one block at a time, with a fiber for each thread.
// It is built to expose what a GPU would forgive by luck: shared memory starts as NaN, asynchronous work lands
// only when it is waited for, warps run in random order, and every address and every proxy fence is checked.

// This header comes first, because it sets a macro for those of the C library.
#include "fiber.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <map>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "machine.h"
#include "tensor_core.h"

namespace emulator {
namespace {

using std::uint16_t, std::uint32_t, std::uint64_t;

constexpr int kWarp = 32, kCellBytes = 16;
constexpr unsigned kSharedBase = 1024;  // On a GPU, the driver keeps the first kilobyte.

struct Span {
  const char *begin, *end;
};

// One thread's part in a matrix instruction.
struct MatrixInstruction {
  Operand type;
  int columns;
  float* d;
  uint64_t a_descriptor, b_descriptor;
  bool accumulate, transposed;
  uint32_t registers[6];  // Four words of A, if that comes from registers, and then two of B for mma.sync.
};

struct Copy {
  unsigned to;
  const char* from;
  int bytes;
};

// A set of cells of shared memory, with one bit for each.
class CellSet {
 public:
  void insert(unsigned cell) {
    if (cell / 64 >= words_.size()) words_.resize(cell / 64 + 1);
    words_[cell / 64] |= uint64_t(1) << cell % 64;
  }

  bool has_any(unsigned first, unsigned end) const {
    for (unsigned cell = first; cell < end && cell / 64 < words_.size(); cell = (cell / 64 + 1) * 64)
      if (const uint64_t rest = words_[cell / 64] >> cell % 64; rest && cell + __builtin_ctzll(rest) < end) return true;
    return false;
  }

  void clear() { words_.clear(); }

 private:
  std::vector<uint64_t> words_;
};

struct Thread {
  bool done = false, wgmma_open = false;
  // The thread is blocked while *watched == seen.
  const unsigned* watched = nullptr;
  unsigned seen = 0;
  // What the thread has written, and what it has read or written, since its last proxy fence.
  std::vector<std::pair<unsigned, int>> unfenced_writes;
  CellSet unfenced_cells;
  std::vector<Copy> copies;
  std::vector<MatrixInstruction> wgmmas;
  std::size_t committed = 0;
  // The thread's operands and results in the instruction that its warp is gathering for.
  unsigned word = 0, results[4] = {};
  int source_lane = 0;
  const MatrixInstruction* mma = nullptr;
};

struct Rendezvous {
  int arrived = 0;
  unsigned generation = 0;
};

struct Barrier {
  int expected = 0, arrived = 0;
  unsigned phase = 0;
  std::vector<Copy> in_flight, landing;
};

struct Block {
  int index;
  std::vector<Thread> threads;
  std::vector<Rendezvous> warps;
  // Shared memory as ordinary loads see it (the generic proxy), and as wgmma sees it (the async proxy).
  std::vector<char> generic_view, async_view;
  Rendezvous named[16];
  std::map<unsigned, Barrier> barriers;
};

struct Launch {
  void (*kernel)(const void*);
  const void* arguments;
  std::vector<Span> tensors;
  Block* block;
  int thread;
  std::string fault;
};

// Starting a fiber takes system calls and page faults, so each one serves block after block and launch after launch.
struct Machine : Launch {
  Fiber scheduler;
  std::deque<Fiber> fibers;
};

thread_local Machine* machine;

Thread& self() { return machine->block->threads[machine->thread]; }
void yield() { machine->fibers[machine->thread].switch_to(machine->scheduler); }

void stop(const char* fault) {
  machine->fault =
      fault + (" in block " + std::to_string(block_index())) + ", thread " + std::to_string(thread_index());
  yield();  // The scheduler stops at a fault, and never resumes this fiber.
}

inline void require(bool condition, const char* fault) {
  if (!condition) stop(fault);
}

void block_while(const unsigned& counter, unsigned value) {
  if (counter != value) return;
  Thread& thread = self();
  thread.watched = &counter;
  thread.seen = value;
  yield();
  thread.watched = nullptr;
}

void meet(Rendezvous& rendezvous, int threads, bool wait) {
  const unsigned generation = rendezvous.generation;
  if (++rendezvous.arrived == threads) rendezvous = {0, generation + 1};
  if (wait) block_while(rendezvous.generation, generation);
}

// Waits for the whole warp. The last lane to arrive calls execute(lanes) for all, so operands are decoded only once.
template <class Execute>
void as_warp(const Execute& execute) {
  Block& block = *machine->block;
  const int warp = machine->thread / kWarp;
  if (block.warps[warp].arrived == kWarp - 1) execute(&block.threads[warp * kWarp]);
  meet(block.warps[warp], kWarp, true);
}

void check_global(const void* address, int bytes, int alignment) {
  const char* at = static_cast<const char*>(address);
  require((reinterpret_cast<std::uintptr_t>(at) & (alignment - 1)) == 0, "misaligned global access");
  const auto holds = [&](const Span& span) { return span.begin <= at && at + bytes <= span.end; };
  require(std::any_of(machine->tensors.begin(), machine->tensors.end(), holds), "global access outside every tensor");
}

unsigned shared_offset(unsigned address, int bytes, int alignment) {
  require((address & (alignment - 1)) == 0, "misaligned shared access");
  require(address >= kSharedBase && address - kSharedBase + bytes <= machine->block->generic_view.size(),
          "shared access out of range");
  return address - kSharedBase;
}

// Checks an access of at most one cell through the generic proxy, and notes it until the thread's next proxy fence.
unsigned generic_access(Thread& thread, unsigned address, int bytes) {
  const unsigned offset = shared_offset(address, bytes, bytes);
  thread.unfenced_cells.insert(offset / kCellBytes);
  return offset;
}

Barrier& barrier_at(unsigned address) {
  Barrier& barrier = machine->block->barriers[shared_offset(address, 8, 8)];
  require(barrier.expected > 0, "barrier used before it was initialised");
  return barrier;
}

// Reads one row or column of a wgmma operand. If transposed, it takes one 16-bit element from each of 16 cells.
Cells described(uint64_t descriptor, int line, bool transposed) {
  require((descriptor & ~0x00003fff3fff3fffull) == 0, "wgmma descriptor overflows its fields");
  Cells cells;
  for (int half = 0; half < 2; ++half) {
    const unsigned first = (descriptor & 0x3fff) + line / 8 * (descriptor >> 32) + half * (descriptor >> 16 & 0x3fff);
    const char* core_matrix =
        &machine->block->async_view[shared_offset(first * kCellBytes, 8 * kCellBytes, kCellBytes)];
    char* to = reinterpret_cast<char*>(&cells[4 * half]);
    if (!transposed) std::memcpy(to, core_matrix + line % 8 * kCellBytes, kCellBytes);
    else for (int i = 0; i < 8; ++i) std::memcpy(to + 2 * i, core_matrix + i * kCellBytes + line % 8 * 2, 2);
  }
  return cells;
}

// Reads one row or column that the four lanes of a quad hold, in two registers each.
Cells held(const MatrixInstruction* const* lanes, int quad, int first_register, int second_register) {
  Cells cells;
  for (int i = 0; i < 8; ++i) cells[i] = lanes[4 * quad + i % 4]->registers[i < 4 ? first_register : second_register];
  return cells;
}

Cells held_row(const MatrixInstruction* const* lanes, int row) { return held(lanes, row % 8, row / 8, row / 8 + 2); }

// Computes a warp's 16 rows of the wgmma that each of its lanes has queued at `index`.
void execute_wgmma(const Thread* threads, std::size_t index) {
  const MatrixInstruction& first = threads->wgmmas[index];
  const MatrixInstruction* lanes[kWarp];
  float* accumulators[kWarp];
  for (int lane = 0; lane < kWarp; ++lane) {
    lanes[lane] = &threads[lane].wgmmas[index];
    accumulators[lane] = lanes[lane]->d;
    require(lanes[lane]->a_descriptor == first.a_descriptor && lanes[lane]->b_descriptor == first.b_descriptor,
            "the lanes of a warp disagree on a wgmma descriptor");
  }
  const int first_row = thread_index() / kWarp % 4 * 16;
  const Matrix<16> a(first.type, [&](int row) {
    return first.transposed ? held_row(lanes, row) : described(first.a_descriptor, first_row + row, false);
  });
  for (int column = 0; column < first.columns; column += 8) {
    const Matrix<8> b(first.type, [&](int i) { return described(first.b_descriptor, column + i, first.transposed); });
    multiply(accumulators, column / 2, a, b, first.accumulate);
  }
}

void run_threads() {
  while (true) {
    machine->kernel(machine->arguments);
    require(self().wgmmas.empty(), "exit with a wgmma in flight");
    self().done = true;
    yield();
  }
}

void run_block(Machine& own, Block& block, std::mt19937& random) {
  std::vector<int> order(block.warps.size());
  std::iota(order.begin(), order.end(), 0);
  for (bool progress = true; progress;) {
    progress = false;
    std::shuffle(order.begin(), order.end(), random);
    // Only one warp runs before the next shuffle, so some get far ahead of others.
    for (std::size_t i = 0; i < order.size() && !progress; ++i) {
      const int scramble = random() % kWarp;
      for (int lane = 0; lane < kWarp; ++lane) {
        const int index = order[i] * kWarp + (lane ^ scramble);
        const Thread& thread = block.threads[index];
        if (thread.done || (thread.watched && *thread.watched == thread.seen)) continue;
        own.thread = index;
        own.scheduler.switch_to(own.fibers[index]);
        if (!own.fault.empty()) return;
        progress = true;
      }
    }
  }
  const std::string where = " in block " + std::to_string(block.index);
  for (const Rendezvous& barrier : block.named)
    if (barrier.arrived) own.fault = "exit with a named barrier half passed" + where;
  for (const Thread& thread : block.threads)
    if (!thread.done) own.fault = "deadlock" + where;
}

}  // namespace

int thread_index() { return machine->thread; }
int block_index() { return machine->block->index; }
unsigned shared_base() { return kSharedBase; }
void sync_block() { named_barrier(0, machine->block->threads.size(), true); }

void named_barrier(int barrier, int threads, bool wait) {
  require(barrier >= 0 && barrier < 16, "no such named barrier");
  meet(machine->block->named[barrier], threads, wait);
}

unsigned shuffle(unsigned word, int lane) {
  Thread& thread = self();
  thread.word = word;
  thread.source_lane = lane;
  as_warp([](Thread* lanes) {
    for (int i = 0; i < kWarp; ++i) lanes[i].results[0] = lanes[lanes[i].source_lane].word;
  });
  return thread.results[0];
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
  std::memcpy(to, &machine->block->generic_view[generic_access(self(), from, bytes)], bytes);
}

void write_shared(unsigned to, const void* from, int bytes) {
  Thread& thread = self();
  const unsigned offset = generic_access(thread, to, bytes);
  std::memcpy(&machine->block->generic_view[offset], from, bytes);
  std::memset(&machine->block->async_view[offset], 0xff, bytes);
  thread.unfenced_writes.emplace_back(offset, bytes);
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

void fence_async_proxy() {
  Thread& thread = self();
  Block& block = *machine->block;
  for (const auto& [offset, bytes] : thread.unfenced_writes)
    std::memcpy(&block.async_view[offset], &block.generic_view[offset], bytes);
  thread.unfenced_writes.clear();
  thread.unfenced_cells.clear();
}

void init_barrier(unsigned barrier, int arrivals) {
  machine->block->barriers[shared_offset(barrier, 8, 8)].expected = arrivals;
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
    for (std::vector<char>* view : {&machine->block->generic_view, &machine->block->async_view})
      std::memcpy(view->data() + copy.to, copy.from, copy.bytes);
  barrier.landing.clear();
}

void bulk_copy(unsigned to, const char* from, int bytes, unsigned barrier) {
  require(bytes > 0 && bytes % kCellBytes == 0, "bulk copy of no whole number of cells");
  check_global(from, bytes, kCellBytes);
  const unsigned offset = shared_offset(to, bytes, kCellBytes);
  // A barrier orders accesses within one proxy only, so on a GPU this copy could overtake an unfenced load.
  for (const Thread& thread : machine->block->threads)
    require(!thread.unfenced_cells.has_any(offset / kCellBytes, (offset + bytes) / kCellBytes),
            "bulk copy over shared memory that a thread has used since its last proxy fence");
  for (std::vector<char>* view : {&machine->block->generic_view, &machine->block->async_view})
    std::memset(view->data() + offset, 0xff, bytes);
  barrier_at(barrier).in_flight.push_back({offset, from, bytes});
}

float widen_half(uint16_t bits) { return half_value(bits); }

uint16_t narrow_half(float value) {
  if (std::isnan(value)) return 0x7fff;
  const float size = std::min(std::fabs(value), 65536.f);
  const int exponent = size < 0x1p-14f ? -14 : std::ilogb(size);
  return std::signbit(value) << 15 | (((exponent + 14) << 10) + int(std::nearbyint(std::ldexp(size, 10 - exponent))));
}

void load_matrices(unsigned* to, int matrices, bool transposed, unsigned row) {
  Thread& thread = self();
  thread.word = row;
  as_warp([&](Thread* lanes) {
    const char* shared = machine->block->generic_view.data();
    for (int matrix = 0; matrix < matrices; ++matrix) {
      uint16_t elements[8][8];
      for (int i = 0; i < 8; ++i) {
        Thread& owner = lanes[8 * matrix + i];
        std::memcpy(elements[i], shared + generic_access(owner, owner.word, kCellBytes), kCellBytes);
      }
      const auto at = [&](int down, int across) -> unsigned {
        return transposed ? elements[across][down] : elements[down][across];
      };
      for (int lane = 0; lane < kWarp; ++lane)
        lanes[lane].results[matrix] = at(lane / 4, lane % 4 * 2) | at(lane / 4, lane % 4 * 2 + 1) << 16;
    }
  });
  for (int matrix = 0; matrix < matrices; ++matrix) to[matrix] = thread.results[matrix];
}

void mma(Operand type, float* d, const unsigned* a, const unsigned* b) {
  const MatrixInstruction own{type, 8, d, 0, 0, true, false, {a[0], a[1], a[2], a[3], b[0], b[1]}};
  self().mma = &own;
  as_warp([&](Thread* threads) {
    const MatrixInstruction* lanes[kWarp];
    float* accumulators[kWarp];
    for (int lane = 0; lane < kWarp; ++lane) {
      lanes[lane] = threads[lane].mma;
      require(lanes[lane], "only some lanes of a warp reached an mma.sync");
      accumulators[lane] = lanes[lane]->d;
      threads[lane].mma = nullptr;
    }
    multiply(accumulators, 0, Matrix<16>(type, [&](int row) { return held_row(lanes, row); }),
             Matrix<8>(type, [&](int column) { return held(lanes, column, 4, 5); }), true);
  });
}

void wgmma_begin() { self().wgmma_open = true; }
void wgmma_commit() { self().committed = self().wgmmas.size(); }

void wgmma(Operand type, int columns, float* d, unsigned long long a, unsigned long long b, bool accumulate) {
  require(self().wgmma_open, "wgmma without its fence");
  self().wgmmas.push_back({type, columns, d, a, b, accumulate, false, {}});
}

void wgmma_transposed(Operand type, int columns, float* d, const unsigned* a, unsigned long long b) {
  require(self().wgmma_open, "wgmma without its fence");
  self().wgmmas.push_back({type, columns, d, 0, b, true, true, {a[0], a[1], a[2], a[3]}});
}

void wgmma_wait() {
  Thread& thread = self();
  require(thread.committed == thread.wgmmas.size(), "wait for a wgmma that was not committed");
  as_warp([&](const Thread* lanes) {
    for (int lane = 0; lane < kWarp; ++lane)
      require(lanes[lane].wgmmas.size() == thread.committed, "only some lanes of a warp issued a wgmma");
    for (std::size_t index = 0; index < thread.committed; ++index) execute_wgmma(lanes, index);
  });
  thread.wgmmas.clear();
  thread.committed = 0;
  thread.wgmma_open = false;
}

// Returns what went wrong, or an empty string. `spans` holds the first and the end address of each tensor.
extern "C" const char* emulator_launch(void (*kernel)(const void*), const void* arguments, int blocks, int threads,
                                       int shared_bytes, const Span* spans, int span_count, unsigned seed) {
  thread_local Machine own;
  machine = &own;
  // A fault leaves fibers in the middle of a kernel.
  if (!own.fault.empty()) own.fibers.clear();
  while (int(own.fibers.size()) < threads) own.fibers.emplace_back(run_threads);
  static_cast<Launch&>(own) = {kernel, arguments, {spans, spans + span_count}, nullptr, 0, {}};
  const std::vector<char> poison(shared_bytes, char(0xff));
  std::mt19937 random(seed);
  for (int index = 0; index < blocks && own.fault.empty(); ++index) {
    Block block{index, std::vector<Thread>(threads), std::vector<Rendezvous>(threads / kWarp), poison, poison, {}, {}};
    own.block = &block;
    run_block(own, block, random);
  }
  return own.fault.c_str();
}

}  // namespace emulator
