#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/extension.h>

extern "C" const char* run_routine(int routine, long long batch, char* const* data, void* stream);

void run(int64_t routine, int64_t batch, const std::vector<at::Tensor>& tensors) {
  const c10::cuda::CUDAGuard guard(tensors[0].device());
  std::vector<char*> data;
  for (const at::Tensor& tensor : tensors) data.push_back(static_cast<char*>(tensor.data_ptr()));
  const char* failure = run_routine(int(routine), batch, data.data(), c10::cuda::getCurrentCUDAStream().stream());
  TORCH_CHECK(!failure, "ModelNew could not launch a kernel: ", failure);
}
