// Values, gradients and the tangents of both, in one pass on the CPU.
#pragma once

#include "chain/cpu/forward_backward.h"
#include "dual/problem.h"

namespace crf::dual::cpu {

// Keeps its buffers from one run to the next. Live tags must be in range.
template <class Scalar>
class ForwardBackward {
 public:
  // value_tangents: [sequences], optional. threads, for_each: as in the chain's ForwardBackward.
  template <class ForEach = chain::cpu::Serially>
  void run(const chain::Problem<Scalar>& problem, const Direction<Scalar>& direction,
           const chain::Gradients<Scalar>& gradients,
           const chain::Gradients<Scalar>& gradient_tangents, double* values,
           double* value_tangents = nullptr, int threads = 1, const ForEach& for_each = {}) {
    if (!value_tangents) value_tangents = unwanted_.reserve(problem.layout.sequences);
    solver_.run(along(problem, direction), paired(gradients, gradient_tangents),
                {values, value_tangents}, threads, for_each);
  }

 private:
  chain::cpu::ForwardBackward<Dual<Scalar>> solver_;
  Buffer<double> unwanted_;
};

}  // namespace crf::dual::cpu
