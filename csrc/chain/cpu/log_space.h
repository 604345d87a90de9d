// Forward-backward on logarithms in double, for the sequences that rescaling cannot be trusted on.
//
//   peak_t[j] = max_i (alpha_{t-1}[i] + transitions[i, j])
//   share_t[i, j] = exp(alpha_{t-1}[i] + transitions[i, j] - peak_t[j]),  total_t[j] = sum_i share
//   alpha_t[j] = peak_t[j] + log total_t[j] + emissions_t[j], less its maximum
//   pair marginals_t[i, j] = marginals_t[j] * share_t[i, j] / total_t[j]
//
// Marginals flow backwards as probabilities, so they sum to 1 however large the scores are.
#pragma once

#include "chain/cpu/rescaled.h"

namespace crf::chain::cpu {

template <class Scalar>
class LogSpace {
  using V = Vector<double>;
  static constexpr int kStep = kLanes<double>;

 public:
  LogSpace(const Problem<Scalar>& problem, const Sequence& sequence, Buffer<double>& memory)
      : problem_(problem), sequence_(sequence), width_{problem.labels} {
    rows_ = memory.reserve((3 * sequence.length + 2) * width_.padded());
  }

  // Returns log Z.
  double forward() {
    const int labels = width_.labels;
    double log_z = 0;
    for (int64_t t = 0; t < sequence_.length; ++t) {
      if (t > 0) collect(t);
      const Scalar* emissions = emission_row(problem_, sequence_.tokens[t]);
      const Scalar* start = t == 0 ? problem_.start : nullptr;
      const Scalar* end = t == sequence_.length - 1 ? problem_.end : nullptr;
      double* alpha = alphas(t);
      for (int j = 0; j < labels; ++j) {
        alpha[j] = double(emissions[j]) + (start ? start[j] : 0) + (end ? end[j] : 0);
        if (t > 0) alpha[j] += peaks(t)[j] + std::log(totals(t)[j]);
      }
      std::fill(alpha + labels, alpha + width_.padded(), -kInfinity<double>);
      const double top = finite_or_zero(width_.max(alpha))[0];
      for (int j = 0; j < labels; ++j) alpha[j] -= top;
      log_z += top;
    }
    double* marginals = scratch(0);
    for (int j = 0; j < width_.padded(); j += kStep) {
      simd::store(marginals + j, simd::exp(simd::load(alphas(sequence_.length - 1) + j)));
    }
    return log_z + std::log(width_.sum(marginals));
  }

  // After a forward pass that gave a finite log Z.
  void backward(Scalar weight, const MarginalSink<Scalar>& sink) {
    const int labels = width_.labels;
    double *marginals = scratch(0), *flow = scratch(1);
    for (int64_t t = sequence_.length - 1;; --t) {
      const double scale = weight / width_.sum(marginals);
      Scalar* out = sink.states + sequence_.tokens[t] * problem_.row_stride;
      for (int j = 0; j < labels; ++j) out[j] = marginals[j] * scale;
      if (t == 0) return;

      for (int j = 0; j < width_.padded(); ++j) {
        flow[j] = marginals[j] > 0 ? marginals[j] / totals(t)[j] : 0;
      }
      const int64_t offset = problem_.matrix_offset(sequence_.index, sequence_.tokens[t]);
      for (int64_t i = 0; i < labels; ++i) {
        V sum{};
        for (int j = 0; j < width_.padded(); j += kStep) {
          const V pairs =
              simd::exp(arriving(t, i, j) - simd::load(peaks(t) + j)) * simd::load(flow + j);
          sum += pairs;
          if (sink.pairs) simd::add_widened(sink.pairs + i * sink.pair_stride + j, pairs * scale);
          for (int n = 0; sink.edges && n < std::min(kStep, labels - j); ++n) {
            sink.edges[offset + i * labels + j + n] = pairs[n] * scale;
          }
        }
        marginals[i] = simd::sum_across(sum)[0];
      }
    }
  }

 private:
  double* scratch(int n) const { return rows_ + n * width_.padded(); }
  double* alphas(int64_t t) const { return rows_ + (3 * t + 2) * width_.padded(); }
  double* peaks(int64_t t) const { return alphas(t) + width_.padded(); }
  double* totals(int64_t t) const { return peaks(t) + width_.padded(); }

  // alpha_{t-1}[i] + transitions[i, j...]
  CRF_INLINE V arriving(int64_t t, int64_t i, int j) const {
    const Scalar* row = matrix_into(problem_, sequence_, t) + i * width_.labels + j;
    const auto scores = simd::load_first(row, width_.labels - j, -kInfinity<Scalar>);
    V wide;
    for (int n = 0; n < kStep; ++n) wide[n] = scores[n];
    return alphas(t - 1)[i] + wide;
  }

  void collect(int64_t t) const {
    for (int j = 0; j < width_.padded(); j += kStep) {
      V peak = arriving(t, 0, j), total{};
      for (int i = 1; i < width_.labels; ++i) peak = simd::max(arriving(t, i, j), peak);
      peak = finite_or_zero(peak);
      for (int i = 0; i < width_.labels; ++i) total += simd::exp(arriving(t, i, j) - peak);
      simd::store(peaks(t) + j, peak);
      simd::store(totals(t) + j, total);
    }
  }

  const Problem<Scalar>& problem_;
  const Sequence sequence_;
  const Width<double> width_;
  double* rows_;
};

}  // namespace crf::chain::cpu
