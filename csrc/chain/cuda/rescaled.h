// Forward-backward on rescaled probabilities, a block a span. The recurrence is in cpu/rescaled.h.
//
// A slot's row holds w_t (e_t, then e_t r_t, then e_t r_t * b_t) and then u_{t-1}, so that the pair
// marginals of a slot are the outer product of its own two halves.
#pragma once

#include <limits>

#include "chain/cuda/prepare.h"
#include "chain/cuda/product.h"

namespace crf::chain::cuda {

// The biased exponent of a number that is not negative, and the power of two that cancels it.
template <class Scalar>
struct Exponent {
  using Bits = std::conditional_t<sizeof(Scalar) == 4, uint32_t, uint64_t>;
  static constexpr int kMantissa = std::numeric_limits<Scalar>::digits - 1;
  static constexpr int kBias = std::numeric_limits<Scalar>::max_exponent - 1;

  static CRF_DEVICE unsigned of(Scalar value) {
    Bits bits;
    memcpy(&bits, &value, sizeof bits);
    return unsigned(bits >> kMantissa);
  }
  static CRF_DEVICE Scalar cancel(unsigned exponent) {
    const Bits bits = Bits(2 * kBias - exponent) << kMantissa;
    Scalar value;
    memcpy(&value, &bits, sizeof bits);
    return value;
  }
};

template <class Scalar, class Product>
class RescaledSpan {
  static constexpr int kOwned = Product::kOwned;

 public:
  CRF_DEVICE RescaledSpan(const Work<Scalar>& work, Span span, size_t shared_bytes)
      : work_(work), span_(span), labels_(work.problem.labels), product_(labels_, shared_bytes) {}

  // Returns log Z less the shifts, which is NaN if the recursion cannot be trusted.
  CRF_DEVICE double forward(const Scalar* matrix, bool keep) {
    const int64_t begin = span_.begin + span_.opens;
    const double* entry = work_.entries + int64_t(blockIdx.x) * labels_;
    for_owned<kOwned>(labels_, [&](int n, int64_t j) {
      u_[n] = span_.opens ? work_.row(span_.begin)[j] : std::exp(Scalar(entry[j]));
      if (span_.opens) work_.row(span_.begin)[labels_ + j] = 0;
    });
    if (begin < span_.end) product_.load(matrix);

    struct Emissions {
      Scalar at[kOwned] = {};
    };
    int64_t exponents = 0;
    Scalar least = 1;
    Scalar* row = work_.row(begin);
    pipelined<Product::kAhead>(
        span_.end - begin,
        [&](int64_t step) {
          Emissions emissions;
          const Scalar* from = work_.row(begin + step);
          for_owned<kOwned>(labels_, [&](int n, int64_t j) { emissions.at[n] = from[j]; });
          return emissions;
        },
        [&](int64_t, const Emissions& emissions) {
          unsigned exponent = 0;
          CRF_UNROLL
          for (int n = 0; n < kOwned; ++n) {
            exponent = std::max(exponent, Exponent<Scalar>::of(u_[n]));
          }
          Total<Scalar> incoming[kOwned];
          exponent = product_.template apply<true>(u_, incoming, exponent);
          exponents += exponent;
          const Scalar scale = Exponent<Scalar>::cancel(exponent);
          for_owned<kOwned>(labels_, [&](int n, int64_t j) {
            const Scalar emission = emissions.at[n] * scale;
            if (keep) row[j] = emission, row[labels_ + j] = u_[n];
            least = std::fmin(least, incoming[n].value);
            u_[n] = incoming[n].value * emission;
          });
          row += work_.row_size;
        });

    const double* exit = work_.exits + int64_t(blockIdx.x) * labels_;
    for_owned<kOwned>(labels_, [&](int n, int64_t j) {
      b_[n].value = span_.closes || !keep ? 1 : std::exp(Scalar(exit[j]));
    });
    const Scalar mass = normalise(least >= kMassFloor<Scalar> ? 0 : NAN);
    if (!(mass >= kMassFloor<Scalar>)) return NAN;
    exponents -= (span_.end - begin) * Exponent<Scalar>::kBias;
    return std::log(double(mass)) + exponents * 0.6931471805599453;
  }

  CRF_DEVICE void backward(const Scalar* transposed, const Gradients<Scalar>& gradients) {
    const Problem<Scalar>& problem = work_.problem;
    const Scalar weight = gradients.weight(span_.sequence);
    const Scalar marginal_weight = problem.tags ? -weight : weight;
    const int64_t last = span_.end - 1, steps = span_.end - span_.begin;
    if (steps > 1) product_.load(transposed);

    struct Slot {
      Scalar emissions[kOwned] = {}, before[kOwned] = {};
      int64_t token = 0;
      int tag = -1;
    };
    Scalar* row = work_.row(last);
    pipelined<Product::kAhead>(
        steps,
        [&](int64_t step) {
          Slot slot;
          const Scalar* from = work_.row(last - step);
          for_owned<kOwned>(labels_, [&](int n, int64_t j) {
            slot.emissions[n] = from[j], slot.before[n] = from[labels_ + j];
          });
          slot.token = work_.tokens[last - step];
          if (problem.tags) slot.tag = work_.tags[last - step];
          return slot;
        },
        [&](int64_t step, const Slot& slot) {
          if (int(step) % 64 == 63) normalise(0);  // stops rounding from drifting
          Scalar w[kOwned] = {};
          Scalar* out = gradients.emissions + slot.token * problem.row_stride;
          for_owned<kOwned>(labels_, [&](int n, int64_t j) {
            row[j] = w[n] = slot.emissions[n] * b_[n].value;
            out[j] = u_[n] * b_[n].value * marginal_weight + (j == slot.tag ? weight : 0);
            u_[n] = slot.before[n];
          });
          if (step + 1 < steps) product_.template apply<false>(w, b_, 0);
          row -= work_.row_size;
        });
  }

 private:
  // Scales b so that the marginals u * b sum to 1. Returns what they, and `extra`, summed to.
  CRF_DEVICE Scalar normalise(Scalar extra) {
    for_owned<kOwned>(labels_, [&](int n, int64_t) { extra += u_[n] * b_[n].value; });
    const Scalar mass = block_reduce(extra, Add{}), inverse = 1 / mass;
    for_owned<kOwned>(labels_, [&](int n, int64_t) { b_[n].value *= inverse; });
    return mass;
  }

  const Work<Scalar>& work_;
  const Span span_;
  const int labels_;
  Product product_;
  Scalar u_[kOwned] = {};
  Total<Scalar> b_[kOwned];
};

// settled[span] is false where the log-space kernel must take over: on underflow, and wherever
// the value is not finite.
template <class Scalar, class Product>
CRF_KERNEL(Product::kThreads)
void rescaled_kernel(Work<Scalar> work, Exponentials<Scalar> exponentials,
                     Gradients<Scalar> gradients, bool* settled, size_t shared_bytes) {
  const Span span = work.span(blockIdx.x);
  if (span.empty()) return;
  Sequence& sequence = work.sequences[span.sequence];
  const bool whole = work.chunks == 1;
  double shift = 0;
  for (int64_t slot = span.begin + threadIdx.x; whole && slot < span.end; slot += blockDim.x) {
    shift += work.shifts[slot];
  }
  const double known = whole ? sequence.gold : sequence.value;

  RescaledSpan<Scalar, Product> recursion(work, span, shared_bytes);
  const double log_mass = recursion.forward(exponentials.matrix, gradients.emissions);
  const double log_z = log_mass + block_reduce(shift, Add{});
  const bool finite = std::isfinite(log_z) && std::isfinite(known);
  if (threadIdx.x == 0) {
    settled[blockIdx.x] = finite;
    if (whole) sequence.value = sequence_value(work.problem.tags, known, log_z);
  }
  if (finite && gradients.emissions) recursion.backward(exponentials.transposed, gradients);
}

template <class Scalar>
void run_rescaled(const Queue& queue, const Work<Scalar>& work, Exponentials<Scalar> exponentials,
                  const Gradients<Scalar>& gradients, bool* settled) {
  with_product<Total<Scalar>>(work.problem, [&]<class Product>(Product*) {
    const Grid grid = Product::grid(queue, work.spans(), work.problem.labels, true);
    launch(queue, grid, rescaled_kernel<Scalar, Product>, work, exponentials, gradients, settled,
           grid.shared_bytes);
  });
}

}  // namespace crf::chain::cuda
