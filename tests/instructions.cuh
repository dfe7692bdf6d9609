// Calls every function of ptx.cuh that computes or moves something, and writes down what each thread got.
namespace voxfuse::instructions {

constexpr int kCells = 256;

struct Arguments {
  const char* specials;   // two floats for each thread
  const char* operands;   // kCells cells of float32, then of float16, then of bfloat16
  char* results;
};

struct Recorder {
  char* next;

  VF_DEVICE void operator()(float value) {
    store_global<4>(next, {{float_bits(value)}}, true);
    next += kWarpgroup * sizeof(float);
  }

  template <int Count>
  VF_DEVICE void halves(const Words<Count>& words) {
    for (unsigned word : words.at) (*this)(word & 0xffff), (*this)(word >> 16);
  }
};

VF_DEVICE void numbers(Recorder& record, float a, float b) {
  const unsigned halves = narrow_pair<Half>(a, b), brains = narrow_pair<BFloat16>(a, b);
  record(round_tf32(a)), record(widen_half(halves)), record(widen_half(halves >> 16));
  record(bits_float(brains << 16)), record(bits_float(brains & 0xffff0000u));
  record(max_keeping_nan(a, b)), record(min_keeping_nan(a, b));
  const unsigned bytes = narrow_to_bytes<Float8>(a, b);
  record(widen_byte<Float8>(bytes)), record(widen_byte<Float8>(bytes >> 8));
  const unsigned negated = 0x80008000u, half = narrow_pair<Half>(0.5f, 0.5f), brain = narrow_pair<BFloat16>(0.5f, 0.5f);
  record(widen_half(fma_pair<Half>(halves, half, (halves >> 16) ^ negated)));
  record(bits_float(fma_pair<BFloat16>(brains, brain, (brains >> 16) ^ negated) << 16));
  record(flushing_exp2(a)), record(flushing_reciprocal(a)), record(approximate_reciprocal(a)), record(approximate_rsqrt(a));
  record(shuffle_xor(a, 5)), record(uniform(thread_index()));
}

template <int Bytes>
VF_DEVICE void moves(Recorder& record, const char* from, unsigned cell, bool wanted) {
  record.halves(load_global<Bytes>(from, wanted));
  if constexpr (Bytes > 2) {
    store_shared(cell, Cell{{1, 2, 3, 4}}, true);
    start_copy<Bytes>(cell, from, wanted);
    finish_copies();
    record.halves(load_shared<Cell>(cell));
  }
}

template <class T>
VF_DEVICE void products(Recorder& record, const char* from, unsigned barrier, unsigned parity) {
  const unsigned tile = shared_base() + 128, thread = thread_index(), cell = tile / kCellBytes;
  fence_async_proxy();
  sync_block();
  copy_to_shared<kWarpgroup>(tile, from, kCells * kCellBytes, barrier, thread);
  arrive(barrier);
  wait_phase(barrier, parity);

  const unsigned row = tile + thread * 7 % kCells * kCellBytes;
  const Words<4> rows = load_matrices<4>(row);
  const Words<2> columns = load_matrices<2>(row + kCellBytes * (thread < 32));
  record.halves(rows), record.halves(columns), record.halves(load_matrices<4, true>(row)), record.halves(load_matrices<2, true>(row));
  float sums[8] = {1, 2, 3, 4, 5, 6, 7, 8};
  mma<T>(sums, rows, columns);

  const auto descriptor = [&](unsigned first, unsigned half, unsigned long long eight) { return eight << 32 | half << 16 | (cell + first); };
  for (int accumulate = 1; accumulate >= 0; --accumulate) {
    for (float& sum : sums) pin(sum);
    wgmma_begin();
    wgmma<T, 16>(sums, descriptor(3, 101, 11), descriptor(130, 33, 8), accumulate);
    if constexpr (sizeof(T) == 2) wgmma_transposed<T, 16>(sums, rows, descriptor(5, 19, 42));
    wgmma_commit();
    wgmma_wait();
    for (float& sum : sums) pin(sum), record(sum);
  }
}

VF_KERNEL(run_instructions, 128, Arguments) {
  const int thread = thread_index();
  const unsigned barrier = shared_base(), cell = barrier + 128 + thread * kCellBytes;
  const char* own = arguments.operands + thread * kCellBytes;
  Recorder record{arguments.results + thread * sizeof(float)};
  if (thread == 0) init_barrier(barrier, kWarpgroup);

  const Packet<8> pair = load_global<8>(arguments.specials + thread * 8, true);
  numbers(record, bits_float(pair.at[0]), bits_float(pair.at[1]));
  moves<2>(record, own, cell, thread % 3), moves<4>(record, own, cell, thread % 3);
  moves<8>(record, own, cell, thread % 3), moves<16>(record, own, cell, thread % 3);
  products<float>(record, arguments.operands, barrier, 0);
  products<Half>(record, arguments.operands + kCells * kCellBytes, barrier, 1);
  products<BFloat16>(record, arguments.operands + 2 * kCells * kCellBytes, barrier, 0);
}

}  // namespace voxfuse::instructions
