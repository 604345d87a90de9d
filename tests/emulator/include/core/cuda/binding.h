// Stands in for csrc/core/cuda/binding.h: the CUDA operators take CPU tensors.
#pragma once

#include "core/binding.h"
#include "core/cuda/primitives.h"

#define CRF_CUDA_LIBRARY_IMPL(m) CRF_LIBRARY_IMPL(CPU, m)

namespace crf::cuda {

class DeviceScope {
 public:
  explicit DeviceScope(const Tensor& tensor) : queue(Queue::on(0, nullptr)) {
    require(tensor.is_cpu(), "the emulator takes CPU tensors");
  }

  Queue queue;
};

}  // namespace crf::cuda
