// Draws among a few weights by a race. Each runs for an exponential time over its weight, and the
// first to finish has won in proportion to its weight. The times can be made ahead, so a draw waits
// for only a division and a minimum, where a lottery needs running sums.
#pragma once

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "core/simd_log.h"
#include "topics/cpu/lottery.h"
#include "topics/cpu/random.h"

namespace crf::topics {

// A supply of times, all above 0, from a xoshiro128+ generator in each lane.
class Exponentials {
 public:
  explicit Exponentials(Random random) {
    for (Words& words : state_) {
      for (int lane = 0; lane < kLanes; ++lane) words[lane] = uint32_t(random.bits()) | 1;
    }
  }

  // At least so many that haven't been used.
  std::span<const float> unused(size_t least) {
    if (times_.size() - used_ < least) refill(std::max(kBatch, 2 * least));
    return std::span(times_).subspan(used_);
  }

  void use_up_to(const float* end) { used_ = end - times_.data(); }

 private:
  using Words = simd::Vector<uint32_t>;
  static constexpr size_t kBatch = 1024;

  __attribute__((noinline)) void refill(size_t count) {
    times_.resize(count / kLanes * kLanes);
    used_ = 0;
    auto [a, b, c, d] = state_;
    float* const times = times_.data();
    for (size_t n = 0, size = times_.size(); n < size; n += kLanes) {
      simd::store(times + n, as_floats(Integers((a + d) >> 8 | 1)) * 0x1p-24f);
      const Words shifted = b << 9;
      c ^= a, d ^= b, b ^= c, a ^= d, c ^= shifted;
      d = d << 11 | d >> 21;
    }
    state_[0] = a, state_[1] = b, state_[2] = c, state_[3] = d;
#pragma GCC unroll 2
    for (size_t n = 0, size = times_.size(); n < size; n += kLanes) {
      simd::store(times + n, -simd::log_of_positive(simd::load(times + n)));
    }
  }

  Words state_[4];
  std::vector<float> times_;
  size_t used_ = 0;
};

// The winner's time, table and topic. After `finish`, every lane has them.
struct Race {
  Floats time = simd::broadcast(float(INFINITY));
  Integers table{}, topic{};

  CRF_INLINE Race against(const Race& other) const {
    const auto leads = other.time < time;
    return {leads ? other.time : time, leads ? other.table : table, leads ? other.topic : topic};
  }

  // Times that aren't negative sort like their bits, whose last few can carry the lane.
  CRF_INLINE void finish(Integers lanes) {
    const Integers first = simd::min_across((Integers(time) & -kLanes) | lanes);
    const auto lane = simd::Vector<uint32_t>(first & (kLanes - 1));
    *this = {Floats(first & -kLanes), simd::pick(table, table, lane),
             simd::pick(topic, topic, lane)};
  }
};

}  // namespace crf::topics
