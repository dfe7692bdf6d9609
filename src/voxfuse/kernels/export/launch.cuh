// A Queue launches a routine's kernels on one stream, and keeps the first failure for the caller to report.
#pragma once
#include "../common/base.cuh"

#ifdef __CUDACC__
#include <cuda_runtime.h>

namespace voxfuse {

struct Queue {
  void* stream;
  const char* failure = nullptr;

  bool succeeds(cudaError_t status) {
    if (status != cudaSuccess && !failure) failure = cudaGetErrorString(status);
    return !failure;
  }

  int multiprocessors() {
    int device = 0, count = 1;
    if (succeeds(cudaGetDevice(&device))) succeeds(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device));
    return count;
  }

  template <class Arguments>
  void launch(void (*kernel)(Arguments), long long blocks, int threads, int shared_bytes, Arguments arguments) {
    const void* function = reinterpret_cast<const void*>(kernel);
    void* parameters[] = {&arguments};
    if (shared_bytes) succeeds(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
    if (!failure)
      succeeds(cudaLaunchKernel(function, dim3(unsigned(blocks)), dim3(threads), parameters, shared_bytes, cudaStream_t(stream)));
  }
};

}  // namespace voxfuse
#endif
