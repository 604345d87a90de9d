// Forward-backward on rescaled probabilities. With E = exp(transitions) and e_t = exp(emissions):
//
//   u_t = (u_{t-1} E) * e_t r_t    r_t is the power of two that brings max u_{t-1} into [1, 2)
//   w_t = e_t r_t * b_t            b_{t-1} = E w_t, from b_last = 1 / sum u_last
//   marginals_t = u_t * b_t        pair marginals_t = outer(u_{t-1}, w_t) * E
//
// Scaling by a power of two is exact and needs no logarithm, and since r_t comes from the step
// before, finding it overlaps with the product. The smallest entry of u_{t-1} E is checked against
// kMassFloor.
#pragma once

#include <numbers>

#include "chain/cpu/schedule.h"

namespace crf::chain::cpu {

// The exponentials that all sequences share, each taken after subtracting a maximum.
template <class Scalar>
class Exponentials {
 public:
  PanelMatrix<Scalar> matrix, transposed;  // each column of `matrix` peaks at 1

  void prepare(const Problem<Scalar>& problem, int64_t longest, bool for_backward) {
    const Width<Scalar> width{problem.labels};
    padded_ = width.padded();
    std::fill_n(biases_.reserve(4 * padded_), 4 * padded_, Scalar(0));
    Scalar *first = bias(true, false), *middle = bias(false, false);
    Scalar *only = bias(true, true), *last = bias(false, true);
    shift_per_step_ = 0;
    if (!problem.per_position && longest > 1) {
      exponentiate_transitions(problem, middle);
      if (for_backward) transposed.assign_transpose(matrix, 0);
    }
    shift_per_sequence_ = subtract_max(problem.start, width, first);
    shift_per_sequence_ += subtract_max(problem.end, width, last);
    for (int j = 0; j < padded_; ++j) {
      only[j] = first[j] + last[j];
      last[j] += middle[j];
    }
  }

  // What is added to a position's emissions: start or the columns' maxima, and end. All <= 0.
  CRF_INLINE Scalar* bias(bool first, bool last) const {
    return biases_.data() + (2 * first + last) * padded_;
  }

  // The maxima taken out of a path of this length.
  double shift(int64_t length) const {
    return shift_per_sequence_ + (length > 1 ? (length - 1) * shift_per_step_ : 0);
  }

 private:
  static double subtract_max(const Scalar* scores, Width<Scalar> width, Scalar* out) {
    if (!scores) return 0;
    const Scalar top = width.max_score(scores)[0];
    for (int j = 0; j < width.labels; ++j) out[j] = scores[j] - top;
    return top;
  }

  // A barred or padding column becomes all ones, and its bias of -inf does the barring.
  void exponentiate_transitions(const Problem<Scalar>& problem, Scalar* peaks) {
    const Width<Scalar> width{problem.labels};
    const auto row = [&](int64_t i) { return problem.transitions + i * width.labels; };
    matrix.resize(width.labels);
    std::fill_n(peaks, padded_, -kInfinity<Scalar>);
    for (int i = 0; i < width.labels; ++i) {
      for (int j = 0; j < padded_; j += kLanes<Scalar>) {
        simd::store(peaks + j, simd::max(width.scores(row(i), j), simd::load(peaks + j)));
      }
    }
    for (int i = 0; i < width.labels; ++i) {
      for (int j = 0; j < padded_; j += kLanes<Scalar>) {
        const Vector<Scalar> scores = width.scores(row(i), j), peak = simd::load(peaks + j);
        simd::store(matrix.at(i, j), simd::exp(scores == peak ? Vector<Scalar>{} : scores - peak));
      }
    }
    shift_per_step_ = subtract_max(peaks, width, peaks);
  }

  Buffer<Scalar> biases_;
  int padded_ = 0;
  double shift_per_step_ = 0, shift_per_sequence_ = 0;
};

// Where a sequence's weighted marginals go.
template <class Scalar>
struct MarginalSink {
  Scalar* states;  // [tokens, row_stride]; overwritten
  double* pairs;   // [labels, pair_stride]; added to. For shared transitions; optional
  int pair_stride;
  Scalar* edges;  // shaped like per-position transitions; overwritten; optional
};

// One group's passes. Scalar rows u and w live in the caller's buffers.
template <class Scalar, int Fixed>
class Rescaled {
  using V = Vector<Scalar>;
  using Integers = Vector<simd::Bits<Scalar>>;
  static constexpr int kStep = kLanes<Scalar>;
  static constexpr int kMantissa = std::numeric_limits<Scalar>::digits - 1;
  static constexpr int kExponentBias = std::numeric_limits<Scalar>::max_exponent - 1;

 public:
  Rescaled(const Problem<Scalar>& problem, const Exponentials<Scalar>& exponentials, Group group,
           Width<Scalar, Fixed> width, Buffer<Scalar> (&memory)[3])
      : problem_(problem),
        exponentials_(exponentials),
        group_(group),
        width_(width),
        u_(memory[0], group, width.stride()),
        w_(memory[1], group, width.stride()),
        marginals_(memory[2].reserve(kGroup * width.padded())) {}

  // log_z[row] is NaN where this recursion cannot be trusted.
  void forward(double* log_z) {
    const int size = group_.size();
    for (int row = 0; row < size; ++row) {
      log_z[row] = exponentiate_emissions(row) + exponentials_.shift(group_[row].length);
      std::copy_n(w_.at(row, 0), width_.padded(), u_.at(row, 0));
    }
    if (problem_.per_position) {
      log_z[0] += forward_by_edges();
    } else {
      for (int rows = size; rows > 0; --rows) {
        with_count<kGroup>(rows, [&](auto count) { forward_steps<count>(Stretch(group_, rows)); });
      }
    }
    for (int row = 0; row < size; ++row) {
      const Scalar mass = width_.sum(u_.at(row, group_[row].length - 1));
      const bool trusted = mass >= kMassFloor<Scalar> && !underflowed_[row];
      inverse_mass_[row] = 1 / mass;
      log_z[row] += trusted ? std::log(double(mass)) + exponents_[row] * std::numbers::ln2 : NAN;
    }
  }

  // Give an untrusted row weight 0: it then writes rubbish to sink.states, and nothing elsewhere.
  void backward(const Scalar* weights, const MarginalSink<Scalar>& sink) {
    const int size = group_.size();
    for (int row = 0; row < size; ++row) {
      const int64_t last = group_[row].length - 1;
      for (int j = 0; j < width_.padded(); j += kStep) {
        absorb(row, last, j, simd::broadcast(inverse_mass_[row]));
      }
      emit(row, last, weights[row], sink);
    }
    if (problem_.per_position) return backward_by_edges(weights[0], sink);
    for (int rows = 1; rows <= size; ++rows) {
      with_count<kGroup>(
          rows, [&](auto count) { backward_steps<count>(Stretch(group_, rows), weights, sink); });
    }
    for (int row = 0; row < size; ++row) {
      if (sink.pairs && weights[row] != 0) add_pairs(row, weights[row], sink);
    }
  }

 private:
  // w_t = e_t. Returns the sum of the maxima taken out.
  double exponentiate_emissions(int row) const {
    const Sequence sequence = group_[row];
    const auto width = width_;
    double shift = 0;
    for (int64_t t = 0; t < sequence.length; ++t) {
      const Scalar* scores = emission_row(problem_, sequence.tokens[t]);
      const Scalar* bias = exponentials_.bias(t == 0, t == sequence.length - 1);
      const V top = width.max_score(scores);
      shift += top[0];
      for (int j = 0; j < width.padded(); j += kStep) {
        simd::store(w_.at(row, t) + j,
                    simd::exp((width.scores(scores, j) - top) + simd::load(bias + j)));
      }
    }
    return shift;
  }

  // r_t, in every lane. Its exponent is counted for log Z.
  CRF_INLINE V next_scale(int row, int64_t t) {
    const Integers exponent = Integers(width_.max(u_.at(row, t - 1))) >> kMantissa;
    exponents_[row] += int64_t(exponent[0]) - kExponentBias;
    return V((2 * kExponentBias - exponent) << kMantissa);
  }

  // From one vector of u_{t-1} E: u_t, and w_t = e_t r_t.
  CRF_INLINE void advance(int row, int64_t t, int j, V incoming, V scale) const {
    const V emission = simd::load(w_.at(row, t) + j) * scale;
    simd::store(w_.at(row, t) + j, emission);
    simd::store(u_.at(row, t) + j, incoming * emission);
  }

  template <int Rows>
  __attribute__((noinline)) void forward_steps(Stretch stretch) {
    const RightFactor<Scalar> matrix = exponentials_.matrix.factor();
    V least[Rows], scale[Rows];
    for (V& mass : least) mass = simd::broadcast(Scalar(1));
    for (int64_t t = stretch.begin; t < stretch.end; ++t) {
#pragma GCC unroll 4
      for (int row = 0; row < Rows; ++row) scale[row] = next_scale(row, t);
      multiply<SumProduct, Rows>(u_.rows_at(t - 1), matrix, width_.labels, width_,
                                 [&](int row, int j, V incoming) CRF_INLINE_LAMBDA {
                                   least[row] = simd::min(incoming, least[row]);
                                   advance(row, t, j, incoming, scale[row]);
                                 });
    }
    for (int row = 0; row < Rows; ++row) {
      underflowed_[row] |= simd::min_across(least[row])[0] < kMassFloor<Scalar>;
    }
  }

  // From one vector of b_t: w_t and the marginals.
  CRF_INLINE void absorb(int row, int64_t t, int j, V b) const {
    simd::store(w_.at(row, t) + j, simd::load(w_.at(row, t) + j) * b);
    simd::store(marginals_ + row * width_.padded() + j, simd::load(u_.at(row, t) + j) * b);
  }

  CRF_INLINE void emit(int row, int64_t t, Scalar weight, const MarginalSink<Scalar>& sink) const {
    const Scalar* marginals = marginals_ + row * width_.padded();
    if (t % 32 == 31) {  // the marginals sum to 1, which stops rounding from drifting
      const Scalar correction = 1 / width_.sum(marginals);
      for (int j = 0; j < width_.padded(); j += kStep) {
        simd::store(w_.at(row, t) + j, simd::load(w_.at(row, t) + j) * correction);
      }
    }
    Scalar* out = sink.states + group_[row].tokens[t] * problem_.row_stride;
    for (int j = 0; j < width_.padded(); j += kStep) {
      simd::store_first(out + j, width_.labels - j, simd::load(marginals + j) * weight);
    }
    if (Fixed == 0 && t >= 2) {  // the hardware is slow to foresee rows that run backwards
      const Scalar* soon = sink.states + group_[row].tokens[t - 2] * problem_.row_stride;
      for (int j = 0; j < width_.labels; j += 64 / sizeof(Scalar)) __builtin_prefetch(soon + j, 1);
    }
  }

  template <int Rows>
  __attribute__((noinline)) void backward_steps(Stretch stretch, const Scalar* weights,
                                                MarginalSink<Scalar> sink) const {
    const RightFactor<Scalar> matrix = exponentials_.transposed.factor();
    for (int64_t t = stretch.end - 1; t >= stretch.begin; --t) {
      multiply<SumProduct, Rows>(w_.rows_at(t), matrix, width_.labels, width_,
                                 [&](int row, int j, V b)
                                     CRF_INLINE_LAMBDA { absorb(row, t - 1, j, b); });
#pragma GCC unroll 4
      for (int row = 0; row < Rows; ++row) emit(row, t - 1, weights[row], sink);
    }
  }

  // pairs += weight * E * (U^T W), in runs short enough for the cache and for Scalar's precision.
  __attribute__((noinline)) void add_pairs(int row, Scalar weight,
                                           MarginalSink<Scalar> sink) const {
    constexpr int64_t kRun = 128;
    for (int64_t t = 1; t < group_[row].length; t += kRun) {
      const int depth = std::min(kRun, group_[row].length - t);
      const RightFactor<Scalar> after{w_.at(row, t), kPanel * kStep, w_.stride};
      const auto add_rows = [&](auto rows, int i) CRF_INLINE_LAMBDA {
        const LeftFactor<Scalar> before{u_.at(row, t - 1) + i, 1, u_.stride};
        multiply<SumProduct, rows>(
            before, after, depth, width_, [&](int n, int j, V sum) CRF_INLINE_LAMBDA {
              simd::add_widened(sink.pairs + int64_t(i + n) * sink.pair_stride + j,
                                sum * simd::load(exponentials_.matrix.at(i + n, j)) * weight);
            });
      };
      int i = 0;
      for (; i + kGroup <= width_.labels; i += kGroup) {
        add_rows(std::integral_constant<int, kGroup>{}, i);
      }
      for (; i < width_.labels; ++i) add_rows(std::integral_constant<int, 1>{}, i);
    }
  }

  // Per-position transitions have no E to keep: both passes exponentiate each matrix as they go.
  CRF_INLINE V matrix_peak(const Scalar* matrix) const {
    const int size = width_.labels * width_.labels;
    return Width<Scalar>{size}.max_score(matrix);
  }

  double forward_by_edges() {
    const int labels = width_.labels;
    Scalar* incoming = marginals_;
    double shift = 0;
    for (int64_t t = 1; t < group_[0].length; ++t) {
      const Scalar* matrix = matrix_into(problem_, group_[0], t);
      const V peak = matrix_peak(matrix), scale = next_scale(0, t);
      shift += peak[0];
      std::fill_n(incoming, width_.padded(), Scalar(0));
      for (int i = 0; i < labels; ++i) {
        const Scalar before = u_.at(0, t - 1)[i];
        for (int j = 0; j < width_.padded(); j += kStep) {
          const V edges = simd::exp(width_.scores(matrix + i * labels, j) - peak);
          simd::store(incoming + j, simd::load(incoming + j) + before * edges);
        }
      }
      underflowed_[0] |= *std::min_element(incoming, incoming + labels) < kMassFloor<Scalar>;
      for (int j = 0; j < width_.padded(); j += kStep) {
        advance(0, t, j, simd::load(incoming + j), scale);
      }
    }
    return shift;
  }

  void backward_by_edges(Scalar weight, const MarginalSink<Scalar>& sink) const {
    const int labels = width_.labels;
    Scalar* b = marginals_ + width_.padded();
    std::fill_n(b, width_.padded(), Scalar(0));
    for (int64_t t = group_[0].length - 1; t > 0; --t) {
      const int64_t offset = problem_.matrix_offset(group_[0].index, group_[0].tokens[t]);
      const V peak = matrix_peak(problem_.transitions + offset);
      for (int i = 0; i < labels; ++i) {
        const int64_t from = offset + i * labels;
        const Scalar before = u_.at(0, t - 1)[i];
        V sum{};
        for (int j = 0; j < width_.padded(); j += kStep) {
          const V onward = simd::exp(width_.scores(problem_.transitions + from, j) - peak) *
                           simd::load(w_.at(0, t) + j);
          sum += onward;
          if (sink.edges && weight != 0) {
            simd::store_first(sink.edges + from + j, labels - j, onward * before * weight);
          }
        }
        b[i] = simd::sum_across(sum)[0];
      }
      for (int j = 0; j < width_.padded(); j += kStep) absorb(0, t - 1, j, simd::load(b + j));
      emit(0, t - 1, weight, sink);
    }
  }

  const Problem<Scalar> problem_;
  const Exponentials<Scalar>& exponentials_;
  const Group group_;
  const Width<Scalar, Fixed> width_;
  const Trellis<Scalar> u_, w_;
  Scalar* const marginals_;  // [kGroup, padded], of the position in hand
  int64_t exponents_[kGroup] = {};
  bool underflowed_[kGroup] = {};
  Scalar inverse_mass_[kGroup] = {};
};

}  // namespace crf::chain::cpu
