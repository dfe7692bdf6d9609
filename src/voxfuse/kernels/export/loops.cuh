// These plain loops compute the arithmetic around a convolution that does not fit into its epilogue.
#pragma once
#include "../epilogue/reductions.cuh"

namespace voxfuse {

template <int Tensors>
struct LoopArguments {
  long long batch;
  char* data[Tensors];
};

// `lanes` threads compute one element together. A thread that works alone takes several, to keep more loads in flight.
VF_CONSTEXPR int elements_per_thread(int lanes) { return lanes == 1 ? 4 : 1; }

VF_CONSTEXPR long long loop_blocks(long long elements, int lanes) {
  const int per_block = kWarpgroup / lanes * elements_per_thread(lanes);
  return (elements + per_block - 1) / per_block;
}

template <class T>
VF_DEVICE float element(const char* data, long long offset) {
  return load_one<T>(data + offset * (long long)sizeof(T), true);
}

template <class T, int Lanes, class Index, class Value>
VF_DEVICE void fill(char* data, Index elements, const Value& value) {
  constexpr int kEach = elements_per_thread(Lanes), kAcross = kWarpgroup / Lanes;
  const Index first = Index(block_index()) * kAcross * kEach + thread_index() / Lanes;
  float values[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) values[i] = value(smaller<Index>(first + i * kAcross, elements - 1));
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const Index index = first + i * kAcross;
    store_one<T>(data + (long long)index * (long long)sizeof(T), values[i], index < elements && thread_index() % Lanes == 0);
  }
}

// Reduces `count` values in short runs, so that rounding errors grow more slowly than in one long sum.
template <class Reduction, int Lanes, class Index, class Value>
VF_DEVICE float reduce(Index count, const Value& value) {
  constexpr int kRun = 256 * Lanes;
  float total = Reduction::identity();
  for (Index start = 0; start < count; start += kRun) {
    float run = Reduction::identity();
#pragma unroll 4
    for (Index i = start + thread_index() % Lanes; i < smaller<Index>(start + kRun, count); i += Lanes)
      run = Reduction::apply(run, value(i));
    total = Reduction::apply(total, run);
  }
  return Reduction::finish(across_lanes<Reduction, 1, Lanes>(total), float(count));
}

template <int Correction, int Lanes, class Index, class Value>
VF_DEVICE float variance(Index count, const Value& value) {
  const float mean = reduce<Mean, Lanes>(count, value);
  const auto square = [&](Index i) {
    const float deviation = value(i) - mean;
    return deviation * deviation;
  };
  return reduce<Sum, Lanes>(count, square) / (float(count) - Correction);
}

}  // namespace voxfuse
