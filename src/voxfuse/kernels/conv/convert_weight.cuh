// Moves a filter into channels-last or out of it, with a cast, for a layer that is left to cuDNN.
#pragma once
#include "../common/tensor.cuh"

namespace voxfuse {

constexpr int kConvertedChannels = 8;

// Both filters are [output][channel][tap]. `dense` is the channels-last one, and in `strided` the taps are adjacent.
struct Conversion {
  char *dense, *strided;
  long long output_stride, channel_stride;
  long long outputs, channels, taps;
};

// A thread moves eight channels of one tap, which are whole vectors in channels-last. Neighbouring threads take
// neighbouring taps, so that a warp also covers runs of the other filter.
template <class Dense, class Strided, bool ToDense>
VF_DEVICE void convert_weight(const Conversion& filters) {
  constexpr int kRun = kCellBytes / sizeof(Dense);
  const unsigned index = block_index() * kWarpgroup + thread_index();
  const unsigned taps = filters.taps, chunks = filters.channels / kConvertedChannels;
  const long long tap = index % taps, channel = index / taps % chunks * kConvertedChannels, output = index / taps / chunks;
  if (output >= filters.outputs) return;
  const auto dense = [&](int i) {
    return filters.dense + ((output * taps + tap) * filters.channels + channel + i) * sizeof(Dense);
  };
  const auto strided = [&](int i) {
    const long long offset = output * filters.output_stride + (channel + i) * filters.channel_stride + tap;
    return filters.strided + offset * sizeof(Strided);
  };

  float values[kConvertedChannels / kRun][kRun];
#pragma unroll
  for (int first = 0; first < kConvertedChannels; first += kRun) {
    const Cell cell = ToDense ? Cell{} : load_global<kCellBytes>(dense(first), true);
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      values[first / kRun][i] = ToDense ? load_one<Strided>(strided(first + i), true) : unpack<Dense>(cell, i);
  }
#pragma unroll
  for (int first = 0; first < kConvertedChannels; first += kRun) {
    if constexpr (ToDense) store_global<kCellBytes>(dense(first), pack<Dense>(values[first / kRun]), true);
    else
#pragma unroll
      for (int i = 0; i < kRun; ++i) store_one<Strided>(strided(first + i), values[first / kRun][i], true);
  }
}

}  // namespace voxfuse
