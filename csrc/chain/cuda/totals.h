// Sums over the batch: the gradients of shared transitions, start and end, and the loss.
// Each is summed in a fixed order, with no floating-point atomics, so results are repeatable.
#pragma once

#include "chain/cuda/pairs.h"

namespace crf::chain::cuda {

// How the sequences' values are written: times `factor`, one each or as their sum.
struct Report {
  double factor = 1;
  bool reduce = false;
};

// term(0) + ... + term(count - 1) for each lane, split over the warps. Warp 0 gets the sum.
template <class Term>
CRF_DEVICE double sum_over_warps(int64_t count, bool active, const Term& term) {
  double* sums = shared_after_reduction<double>();
  double sum = 0;
  CRF_UNROLL_BY(4)
  for (int64_t n = warp_index(); active && n < count; n += warp_count()) sum += term(n);
  sums[threadIdx.x] = sum;
  sync_block();
  for (int warp = 1; warp_index() == 0 && warp < warp_count(); ++warp) {
    sum += sums[warp * kWarp + lane_index()];
  }
  return sum;
}

// Block 0 writes the values. Each of the others sums 32 entries of start, end or the transitions.
template <class Scalar>
CRF_KERNEL(1024)
void total_kernel(Work<Scalar> work, Gradients<Scalar> gradients, PartialPairs<Scalar> partial,
                  Scalar* values, Report report, int boundary_blocks) {
  const int64_t sequences = work.problem.layout.sequences, labels = work.problem.labels;
  if (blockIdx.x == 0) {
    double sum = 0;
    for (int64_t b = threadIdx.x; b < sequences; b += blockDim.x) {
      sum += work.sequences[b].value;
      if (!report.reduce) values[b] = report.factor * work.sequences[b].value + 0.0;  // never -0
    }
    sum = block_reduce(sum, Add{});
    if (report.reduce && threadIdx.x == 0) *values = report.factor * sum + 0.0;
    return;
  }
  const int block = blockIdx.x - 1;
  if (block < 2 * boundary_blocks) {
    const bool at_end = block >= boundary_blocks;
    const int j = block % boundary_blocks * kWarp + lane_index();
    Scalar* out = at_end ? gradients.end : gradients.start;
    const double sum = sum_over_warps(sequences, out && j < labels, [&](int64_t b) -> double {
      const Sequence& sequence = work.sequences[b];
      const int64_t token = at_end ? sequence.last_token : sequence.first_token;
      const bool counts = (sequence.length > 0) & std::isfinite(sequence.value);
      return counts ? gradients.emissions[token * work.problem.row_stride + j] : 0;
    });
    if (warp_index() == 0 && out && j < labels) out[j] = sum;
    return;
  }
  const int64_t size = labels * labels;
  const int64_t entry = int64_t(block - 2 * boundary_blocks) * kWarp + lane_index();
  const double sum = sum_over_warps(partial.count, entry < size,
                                    [&](int64_t n) { return partial.sums[n * size + entry]; });
  if (warp_index() == 0 && entry < size) gradients.transitions[entry] = sum;
}

template <class Scalar>
void sum_totals(const Queue& queue, const Work<Scalar>& work, const Gradients<Scalar>& gradients,
                PartialPairs<Scalar> partial, Scalar* values, Report report) {
  const int64_t labels = work.problem.labels;
  const int boundary_blocks = gradients.start || gradients.end ? ceil_div<int>(labels, kWarp) : 0;
  const int64_t pair_blocks = partial.count ? ceil_div<int64_t>(labels * labels, kWarp) : 0;
  const int64_t terms = std::max<int64_t>(partial.count, work.problem.layout.sequences);
  const int threads = kWarp * int(std::clamp<int64_t>(terms / 4, 1, 32));
  const size_t shared_bytes = sizeof(ReductionSpace) + threads * sizeof(double);
  launch(queue, {1 + 2 * boundary_blocks + pair_blocks, threads, shared_bytes},
         total_kernel<Scalar>, work, gradients, partial, values, report, boundary_blocks);
}

}  // namespace crf::chain::cuda
