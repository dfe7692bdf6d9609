// Under split-K, each block leaves a partial of the whole result in the workspace, and a second launch adds them up.
#pragma once
#include "tensor.cuh"

namespace voxfuse {

struct Reduced {
  long long index;
  float sum;
  bool is_ours;  // If set, this thread is the one to store the sum.
};

// The four lanes of a quad add up one element of `count` partials, which lie along the tensor's samples.
VF_DEVICE Reduced sum_of_partials(const Tensor& partials, int count) {
  const long long index = ((long long)block_index() * kWarpgroup + thread_index()) / 4;
  const bool exists = index < partials.sample;
  float sum = 0;
#pragma unroll 8
  for (int partial = thread_index() % 4; partial < count; partial += 4)
    sum += load_one<float>(element_at<float>(partials, partial * partials.sample + index), exists);
  sum += shuffle_xor(sum, 1);
  sum += shuffle_xor(sum, 2);
  return {index, sum, bool(exists & (thread_index() % 4 == 0))};
}

}  // namespace voxfuse
