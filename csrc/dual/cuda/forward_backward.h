// Values, gradients and the tangents of both, in one pass on CUDA. Like the plain pass, it gives
// the same bits every time and never waits for the device.
#pragma once

#include "chain/cuda/forward_backward.h"
#include "dual/problem.h"

namespace crf::dual::cuda {

using crf::cuda::Arena;
using crf::cuda::Queue;

// Depends on sizes alone, and on which gradients are wanted.
template <class Scalar>
size_t forward_backward_bytes(const Queue& queue, const chain::Problem<Scalar>& problem,
                              const chain::Gradients<Scalar>& gradients) {
  Arena arena;
  arena.take<Scalar>(problem.layout.sequences + 1);
  chain::cuda::ForwardBackward<Dual<Scalar>>(queue, along(problem, Direction<Scalar>{}),
                                             paired(gradients, gradients), arena);
  return arena.bytes();
}

// value_tangents: shaped like values, optional.
template <class Scalar>
void forward_backward(const Queue& queue, const chain::Problem<Scalar>& problem,
                      const Direction<Scalar>& direction, const chain::Gradients<Scalar>& gradients,
                      const chain::Gradients<Scalar>& gradient_tangents, Scalar* values,
                      void* scratch, chain::cuda::Report report = {},
                      Scalar* value_tangents = nullptr) {
  Arena arena(scratch);
  Scalar* const unwanted = arena.take<Scalar>(problem.layout.sequences + 1);
  chain::cuda::ForwardBackward<Dual<Scalar>>(queue, along(problem, direction),
                                             paired(gradients, gradient_tangents), arena)
      .run({values, value_tangents ? value_tangents : unwanted}, report);
}

}  // namespace crf::dual::cuda
