// The device and stream of a CUDA operator. The emulator in tests/ has its own version.
#pragma once

#include <torch/csrc/stable/accelerator.h>

#include "core/binding.h"
#include "core/cuda/primitives.h"

#define CRF_CUDA_LIBRARY_IMPL(m) CRF_LIBRARY_IMPL(CUDA, m)

namespace crf::cuda {

// Makes the tensor's device current for its lifetime, and holds PyTorch's current stream there.
class DeviceScope {
 public:
  explicit DeviceScope(const Tensor& tensor) : guard_(device_of(tensor)) {
    void* stream = nullptr;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device_of(tensor), &stream));
    queue = Queue::on(device_of(tensor), stream);
  }

  Queue queue;

 private:
  static int device_of(const Tensor& tensor) {
    require(tensor.is_cuda(), "the inputs must all be on one CUDA device");
    return tensor.get_device_index();
  }

  torch::stable::accelerator::DeviceGuard guard_;
};

}  // namespace crf::cuda
