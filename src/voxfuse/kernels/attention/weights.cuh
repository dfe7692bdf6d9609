// Turns rows of attention scores into the weights of a softmax, between two matrix products of cuBLAS.
#pragma once
#include "../epilogue/reductions.cuh"

namespace voxfuse {

// Both matrices are dense, and their rows are padded from `keys` to `pitch` elements.
struct Scores {
  char *scores, *weights, *totals;
  long long keys, pitch;
  double scale;
};

// `scratch` has a float for each warp. Every thread gets the result.
template <class Reduction, int Threads>
VF_DEVICE float across_block(float value, unsigned scratch) {
  constexpr int kWarps = Threads / kWarp;
  const int lane = thread_index() % kWarp, warp = thread_index() / kWarp;
  store_shared(scratch + warp * sizeof(float), across_lanes<Reduction, 1, kWarp>(value), lane == 0);
  sync_block();
  return across_lanes<Reduction, 1, kWarps>(load_shared(scratch + lane % kWarps * sizeof(float)));
}

// A block takes one row, and finds it in the cache when it reads it again. The weights are not divided by their total,
// since in a long row they would then underflow in float16.
template <class T, int Threads>
VF_DEVICE void attention_weights(const Scores& matrix) {
  constexpr int kRun = kCellBytes / sizeof(float), kStep = Threads * kRun;
  constexpr int kLoads = 4;  // A thread has this many in flight, which hides their latency.
  const long long start = block_index() * matrix.pitch;
  const int keys = matrix.keys, pitch = matrix.pitch;
  const float scale = matrix.scale;
  const auto for_each_run = [&](const auto& body) {
    for (int batch = thread_index() * kRun; batch < pitch; batch += kLoads * kStep) {
      Cell cells[kLoads];
#pragma unroll
      for (int load = 0, first = batch; load < kLoads; ++load, first += kStep)
        cells[load] = load_global<kCellBytes>(matrix.scores + (start + first) * sizeof(float), first < pitch);
#pragma unroll
      for (int load = 0, first = batch; load < kLoads; ++load, first += kStep) {
        float values[kRun];
#pragma unroll
        for (int i = 0; i < kRun; ++i) values[i] = first + i < keys ? unpack<float>(cells[load], i) : Max::identity();
        if (first < pitch) body(first, values);
      }
    }
  };

  float top = Max::identity(), total = 0;
  for_each_run([&](int, float (&values)[kRun]) {
    for (const float value : values) top = Max::apply(top, value);
  });
  top = across_block<Max, Threads>(top, shared_base());
  for_each_run([&](int first, float (&values)[kRun]) {
    for (float& value : values) total += value = exponential((value - top) * scale);
    store_global<kRun * sizeof(T)>(matrix.weights + (start + first) * sizeof(T), pack<T>(values), true);
  });
  total = across_block<Sum, Threads>(total, shared_base() + Threads / kWarp * sizeof(float));
  store_one<float>(matrix.totals + block_index() * sizeof(float), total, thread_index() == 0);
}

}  // namespace voxfuse
