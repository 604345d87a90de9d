// Draws one of many weights without a serial scan.
//
// The weights come a vector at a time, and each lane keeps a running sum of its own. A draw picks a
// lane by the lanes' totals, and then counts the running sums in that lane that lie below it.
#pragma once

#include <bit>

#include "core/simd.h"

namespace crf::topics {

using Floats = simd::Vector<float>;
using Integers = simd::Vector<int32_t>;
inline constexpr int kLanes = simd::kLanes<float>;

CRF_INLINE Floats as_floats(Integers counts) { return __builtin_convertvector(counts, Floats); }
CRF_INLINE Floats load_as_floats(const int32_t* counts) { return as_floats(simd::load(counts)); }

CRF_INLINE Integers lane_numbers() {
  Integers numbers{};
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

template <int Step>
constexpr unsigned lane_before(int lane) {
  return lane >= Step ? lane - Step : kLanes;
}

// Each lane gets the sum of the lanes up to it.
template <int Step = 1>
CRF_INLINE Floats running_total(Floats x) {
  if constexpr (Step == kLanes) {
    return x;
  } else {
    return running_total<2 * Step>(x + simd::permute<lane_before<Step>>(x, Floats{}));
  }
}

class Lottery {
 public:
  // `weights(k)` gives those from slot k on. `sums` [slots] is scratch, which it goes on using.
  template <class Weights>
  CRF_INLINE Lottery(float* sums, int slots, const Weights& weights) : sums_(sums), slots_(slots) {
    for (int k = 0; k < slots; k += kLanes) {
      lanes_ = k == 0 ? weights(k) : lanes_ + weights(k);
      simd::store(sums + k, lanes_);
    }
    through_ = running_total(lanes_);
  }

  CRF_INLINE float total() const { return through_[kLanes - 1]; }

  // The slot at `point`, from 0 to the total, which must be above 0. Its weight is never 0.
  CRF_INLINE int slot_at(float point) const {
    // Rounding may put the point past an end, or on a lane that has no weight.
    const Floats zero{}, ahead = Floats((through_ > point) & (lanes_ > 0));
    const unsigned found = ~simd::equal_lanes(ahead, zero) & kAllLanes;
    const int lane = found ? std::countr_zero(found) : last_lane();
    if (slots_ == kLanes) return lane;
    const Floats last = Floats(Integers(lanes_) - 1);  // the float just below each total
    const Floats within = simd::min(simd::max(point - (through_ - lanes_), zero), last);
    Integers below{};
    for (int k = 0; k < slots_ - kLanes; k += kLanes) below -= simd::load(&sums_[k]) <= within;
    return below[lane] * kLanes + lane;
  }

 private:
  static constexpr unsigned kAllLanes = (1u << kLanes) - 1;

  CRF_INLINE int last_lane() const {
    return std::bit_width((~simd::equal_lanes(lanes_, Floats{}) & kAllLanes) | 1) - 1;
  }

  const float* const sums_;
  const int slots_;
  Floats lanes_{}, through_{};
};

}  // namespace crf::topics
