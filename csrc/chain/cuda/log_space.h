// Forward-backward on logarithms, a block a span: the redo of what rescaling left unsettled.
// The recurrence is in cpu/log_space.h.
//
// Scores are added in double, and only their differences from a peak are exponentiated in Scalar.
// A slot's row is reused for its alpha, as K doubles.
#pragma once

#include "chain/cuda/work.h"

namespace crf::chain::cuda {

template <class Scalar>
class LogSpaceSpan {
 public:
  static constexpr int kScratchRows = 3;

  CRF_DEVICE LogSpaceSpan(const Work<Scalar>& work, int64_t index, double* scratch)
      : work_(work),
        index_(index),
        span_(work.span(index)),
        labels_(work.problem.labels),
        marginals_(scratch),
        peaks_(scratch + labels_),
        flow_(scratch + 2 * labels_) {}

  // Returns log Z, if the span is a whole sequence.
  CRF_DEVICE double forward() {
    double log_z = 0;
    for (int64_t slot = span_.begin; slot < span_.end; ++slot) {
      const bool first = is_first(slot), last = span_.closes && slot == span_.end - 1;
      double* alpha = alphas(slot);
      double top = -kInfinity<double>;
      for (int j = threadIdx.x; j < labels_; j += blockDim.x) {
        double score = work_.state(work_.tokens[slot], j, first, last);
        if (!first) {
          const Arrivals arrivals = collect(slot, j);
          score += arrivals.peak + std::log(arrivals.total);
        }
        top = std::fmax(top, alpha[j] = score);
      }
      top = block_reduce(top, Max{});
      top = top == -kInfinity<double> ? 0 : top;
      for (int j = threadIdx.x; j < labels_; j += blockDim.x) alpha[j] -= top;
      log_z += top;
      sync_block();
    }

    const auto final_score = [&](int j) {
      return alphas(span_.end - 1)[j] + (span_.closes ? 0 : work_.exits[index_ * labels_ + j]);
    };
    double top = -kInfinity<double>, total = 0;
    for (int j = threadIdx.x; j < labels_; j += blockDim.x) top = std::fmax(top, final_score(j));
    top = finite_or_zero(block_reduce(top, Max{}));
    for (int j = threadIdx.x; j < labels_; j += blockDim.x) {
      total += marginals_[j] = std::exp(final_score(j) - top);
    }
    return log_z + top + std::log(block_reduce(total, Add{}));
  }

  // `pairs` is added to: [K, K] for shared transitions, and shaped like them otherwise. Optional.
  CRF_DEVICE void backward(const Gradients<Scalar>& gradients, Scalar* pairs) {
    const Problem<Scalar>& problem = work_.problem;
    const Scalar weight = gradients.weight(span_.sequence);
    const Scalar marginal_weight = problem.tags ? -weight : weight;
    for (int64_t slot = span_.end - 1; slot >= span_.begin; --slot) {
      const int64_t token = work_.tokens[slot];
      const int tag = problem.tags ? work_.tags[slot] : -1;
      double mass = 0;
      for (int j = threadIdx.x; j < labels_; j += blockDim.x) mass += marginals_[j];
      const Scalar inverse = 1 / Scalar(block_reduce(mass, Add{}));
      for (int j = threadIdx.x; j < labels_; j += blockDim.x) {
        const Scalar marginal = Scalar(marginals_[j]) * inverse;
        gradients.emissions[token * problem.row_stride + j] =
            marginal * marginal_weight + (j == tag ? weight : 0);
        if (is_first(slot)) continue;
        const Arrivals arrivals = collect(slot, j);
        peaks_[j] = arrivals.peak;
        flow_[j] = marginal > 0 ? marginal / arrivals.total : 0;
      }
      if (is_first(slot)) break;
      sync_block();

      const int64_t offset = problem.matrix_offset(span_.sequence, token);
      const int previous_tag = problem.tags ? work_.tags[slot - 1] : -1;
      for (int i = warp_index(); i < labels_; i += warp_count()) {
        const int64_t from = offset + int64_t(i) * labels_;
        const double before = alphas_before(slot)[i];
        Scalar sum = 0;
        for (int j = lane_index(); j < labels_; j += kWarp) {
          const Scalar share = std::exp(Scalar(before + problem.transitions[from + j] - peaks_[j]));
          const Scalar pair = share * Scalar(flow_[j]);
          sum += pair;
          if (!pairs) continue;
          const Scalar term = pair * marginal_weight + (i == previous_tag && j == tag ? weight : 0);
          pairs[from + j] += term;
        }
        sum = warp_reduce(sum, Add{});
        if (lane_index() == 0) marginals_[i] = sum;
      }
      sync_block();
    }
  }

  CRF_DEVICE void fill(const Gradients<Scalar>& gradients, Scalar value) const {
    for (int64_t slot = span_.begin + warp_index(); slot < span_.end; slot += warp_count()) {
      Scalar* out = gradients.emissions + work_.tokens[slot] * work_.problem.row_stride;
      for (int j = lane_index(); j < labels_; j += kWarp) out[j] = value;
    }
  }

 private:
  struct Arrivals {
    double peak;
    Scalar total;
  };

  CRF_DEVICE bool is_first(int64_t slot) const { return span_.opens && slot == span_.begin; }
  CRF_DEVICE double* alphas(int64_t slot) const {
    return reinterpret_cast<double*>(work_.row(slot));
  }
  CRF_DEVICE const double* alphas_before(int64_t slot) const {
    return slot == span_.begin ? work_.entries + index_ * labels_ : alphas(slot - 1);
  }

  CRF_DEVICE Arrivals collect(int64_t slot, int j) const {
    const double* before = alphas_before(slot);
    const Scalar* column = work_.matrix_into(span_.sequence, slot) + j;
    Arrivals arrivals{-kInfinity<double>, 0};
    CRF_UNROLL_BY(8)
    for (int i = 0; i < labels_; ++i) {
      arrivals.peak = std::fmax(arrivals.peak, before[i] + column[i * labels_]);
    }
    if (arrivals.peak == -kInfinity<double>) arrivals.peak = 0;
    CRF_UNROLL_BY(8)
    for (int i = 0; i < labels_; ++i) {
      arrivals.total += std::exp(Scalar(before[i] + column[i * labels_] - arrivals.peak));
    }
    return arrivals;
  }

  const Work<Scalar>& work_;
  const int64_t index_;
  const Span span_;
  const int labels_;
  double *const marginals_, *const peaks_, *const flow_;  // [K] each
};

inline constexpr int kLogSpaceThreads = 512;

// Block n takes spans n, n + gridDim.x, ..., and adds their pairs at pairs + n * pair_step.
template <class Scalar>
CRF_KERNEL(kLogSpaceThreads)
void log_space_kernel(Work<Scalar> work, Gradients<Scalar> gradients, const bool* settled,
                      Scalar* pairs, int64_t pair_step, double* scratch) {
  scratch += int64_t(blockIdx.x) * LogSpaceSpan<Scalar>::kScratchRows * work.problem.labels;
  for (int64_t index = blockIdx.x; index < work.spans(); index += gridDim.x) {
    const Span span = work.span(index);
    if (span.empty() || settled[index]) continue;
    LogSpaceSpan<Scalar> recursion(work, index, scratch);
    Sequence& sequence = work.sequences[span.sequence];
    double value = recursion.forward();
    if (work.chunks == 1) {
      value = sequence_value(work.problem.tags, sequence.gold, value);
      if (threadIdx.x == 0) sequence.value = value;
    } else {
      value = sequence.value;
    }
    if (gradients.emissions && std::isfinite(value)) {
      recursion.backward(gradients, pairs ? pairs + blockIdx.x * pair_step : nullptr);
    } else if (gradients.emissions) {
      recursion.fill(gradients, std::isnan(value) ? NAN : 0);
    }
    sync_block();
  }
}

}  // namespace crf::chain::cuda
