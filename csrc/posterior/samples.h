// Backward sampling: each label is the inverse of its distribution function, at its own uniform.
#pragma once

#include "posterior/filter.h"

namespace crf::posterior {

// A share of 0 is never chosen. Where rounding leaves the sum short, the largest is.
template <class Share>
CRF_TEAM int invert(int labels, double target, const Share& share) {
  double sum = 0;
  for (int i = 0; i < labels; ++i) {
    sum += share(i);
    if (sum > target) return i;
  }
  int best = 0;
  for (int i = 1; i < labels; ++i) best = share(i) > share(best) ? i : best;
  return best;
}

template <class Scalar>
struct Samples {
  static constexpr int kRows = Filter<Scalar>::kRows, kNotes = 0;

  Model<Scalar> model;
  int64_t count;
  const double* uniforms;  // [count, tokens]
  int64_t* tags;           // [count, tokens]

  int64_t parallelism() const { return count; }

  CRF_TEAM void run(const Sequence& sequence) const {
    if (!sequence.sound) return;
    const Layout& layout = model.problem.layout;
    const Filter<Scalar> filter(model, sequence, sequence.memory);
    const double mass = sequence.length ? filter.run() : 0;
    const int64_t positions = layout.length(sequence.index);
    team::items(0, count, [&](int64_t n) {
      int64_t* const out = tags + n * layout.tokens;
      for (int64_t t = 0; (sequence.length < positions || !(mass > 0)) && t < positions; ++t) {
        const int64_t token = layout.token(sequence.index, t);
        out[token] = mass != mass && model.problem.is_live(token) ? 0 : chain::kIgnoredTag;
      }
      if (mass > 0) draw(filter, mass, uniforms + n * layout.tokens, out);
    });
  }

  CRF_TEAM_LOOP static void draw(const Filter<Scalar>& filter, double mass, const double* uniforms,
                                 int64_t* out) {
    const int labels = filter.labels;
    const Exponentials shared = filter.model.exponentials;
    int64_t token = filter.token(filter.last);
    const double* const masses = filter.masses(filter.last);
    int j = invert(labels, uniforms[token] * mass, [&](int i) { return masses[i]; });
    out[token] = j;
    for (int64_t t = filter.last; t > 0; --t) {
      const Step<Scalar> step = filter.step_into(t);
      token = filter.token(t - 1);
      const double target = uniforms[token] * step.totals[j], peak = step.peaks[j];
      if (shared.matrix && peak == shared.peaks[j]) {
        j = invert(labels, target, [&](int64_t i) {
          return step.masses[i] * shared.matrix[i * shared.stride + j];
        });
      } else {
        j = invert(labels, target, [&](int64_t i) {
          return std::exp(step.logs[i] + step.transitions[i * labels + j] - peak);
        });
      }
      out[token] = j;
    }
  }
};

}  // namespace crf::posterior
