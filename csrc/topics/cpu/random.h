// Uniform numbers from a seed, by SplitMix64.
#pragma once

#include <cstdint>

namespace crf::topics {

class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  uint64_t bits() {
    uint64_t z = state_ += 0x9e3779b97f4a7c15;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
    z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
    return z ^ (z >> 31);
  }

  // In [0, 1).
  double uniform() { return double(int64_t(bits() >> 11)) * 0x1p-53; }

  float coarse() { return float(int32_t(bits() >> 40)) * 0x1p-24f; }

  void mix(uint64_t value) { state_ = bits() ^ value; }

 private:
  uint64_t state_;
};

}  // namespace crf::topics
