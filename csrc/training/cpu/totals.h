// A corpus's gradient for the weights that have very many terms. One float would round each term
// the same way, and so be biased. After each step their sums move here, into doubles.
#pragma once

#include "training/cpu/slots.h"

namespace crf::training::cpu {

class Totals {
 public:
  explicit Totals(const Slots& slots) {
    add_run(slots.transitions, 0, 1);
    for (const Owned& own : slots.busy) {
      for (int kind = 0; kind < kKinds; ++kind) {
        if (own.count[kind]) add_run(slots.units[kind], own.first[kind], own.count[kind]);
      }
    }
  }

  template <class Scalar>
  void take_from(Scalar* gradients) {
    for_each(gradients,
             [](Scalar& gradient, double& total) { total += std::exchange(gradient, 0); });
  }

  template <class Scalar>
  void give_to(Scalar* gradients) {
    for_each(gradients,
             [](Scalar& gradient, double& total) { gradient = std::exchange(total, 0); });
  }

 private:
  struct Run {
    int64_t first_slot, size;
  };

  void add_run(const Units& units, int64_t first, int64_t count) {
    runs_.push_back({units.slot(first), count * units.width});
    totals_.resize(totals_.size() + runs_.back().size);
  }

  template <class Scalar, class Visit>
  void for_each(Scalar* gradients, const Visit& visit) {
    double* totals = totals_.data();
    for (const Run run : runs_) {
      for (int64_t n = 0; n < run.size; ++n) visit(gradients[run.first_slot + n], totals[n]);
      totals += run.size;
    }
  }

  std::vector<Run> runs_;
  std::vector<double> totals_;
};

}  // namespace crf::training::cpu
