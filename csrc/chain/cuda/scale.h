// Multiplies the gradients by a number that only the device knows.
#pragma once

#include "chain/cuda/work.h"

namespace crf::chain::cuda {

inline constexpr int kScaleThreads = 256;

template <class Scalar>
CRF_KERNEL(kScaleThreads)
void scale_kernel(Arrays<Scalar> arrays, const Scalar* factor) {
  const Scalar by = *factor;
  if (by == 1) return;
  const int64_t first = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  CRF_UNROLL
  for (int array = 0; array < 4; ++array) {
    for (int64_t n = first; n < arrays.sizes[array]; n += gridDim.x * blockDim.x) {
      arrays.data[array][n] *= by;
    }
  }
}

template <class Scalar>
void scale_arrays(const Queue& queue, const Arrays<Scalar>& arrays, const Scalar* factor) {
  const int64_t largest = *std::max_element(arrays.sizes, arrays.sizes + 4);
  const int64_t blocks =
      std::min<int64_t>(ceil_div<int64_t>(largest, kScaleThreads), 8 * queue.multiprocessors);
  launch(queue, {blocks, kScaleThreads}, scale_kernel<Scalar>, arrays, factor);
}

}  // namespace crf::chain::cuda
