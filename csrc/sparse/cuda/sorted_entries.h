// A batch's entries in the order of their attributes, and the searches that go with them.
#pragma once

#include "sparse/cuda/bag_sum.h"

namespace crf::sparse::cuda {

template <class Scalar>
struct SortedEntries {
  int64_t count = 0;
  const int32_t* keys = nullptr;     // [count]: the attributes, rising. Some may be out of range
  const int64_t* entries = nullptr;  // [count]: each one's index in `tokens` and `values`
  const int32_t* tokens = nullptr;   // -1 if the batch has none
  const Scalar* values = nullptr;    // null if all are 1

  CRF_DEVICE Scalar value(int64_t entry) const { return values ? values[entry] : Scalar(1); }
};

// How many of `count` rising numbers are under `bound`. It is in range whatever they hold.
template <class Number>
CRF_DEVICE int64_t count_under(const Number* numbers, int64_t count, int64_t bound) {
  int64_t low = 0, high = count;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (numbers[middle] < bound) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// Which of `count` ranges holds `index`, or -1 if there are none.
CRF_DEVICE int64_t range_of(const int64_t* offsets, int64_t count, int64_t index) {
  return count ? count_under(offsets + 1, count - 1, index + 1) : -1;
}

template <class Scalar>
CRF_KERNEL(kThreads)
void find_tokens_kernel(Bags<Scalar> bags, int32_t* tokens) {
  const int64_t entry = thread_in_grid();
  if (entry < bags.entries) tokens[entry] = int32_t(range_of(bags.offsets, bags.tokens, entry));
}

}  // namespace crf::sparse::cuda
