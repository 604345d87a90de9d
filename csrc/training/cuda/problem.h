// What the CUDA engine's kernels read and write. No pointer here is owned, and the corpus and the
// pattern have been checked.
#pragma once

#include <algorithm>

#include "core/cuda/reduce.h"
#include "sparse/cuda/bag_sum.h"

namespace crf::training::cuda {

using namespace crf::cuda;
using sparse::Bags;
using sparse::Scores;  // without edges, `pairs` is here the one matrix that all tokens share
using sparse::cuda::grid_of_threads;
using sparse::cuda::grid_of_warps;
using sparse::cuda::kThreads;
using sparse::cuda::thread_in_grid;

// Which weights each attribute owns. A plain model has no offsets or columns: every row holds
// columns 0 to K - 1.
struct Rows {
  int64_t count, weights;
  const int64_t* offsets;  // [count + 1]
  const int32_t* columns;  // [weights]
  int labels;
  int widest;  // the most weights in a row
  bool has_edges;

  CRF_HOST_DEVICE int pairs() const { return labels * labels; }
  CRF_HOST_DEVICE int width() const { return has_edges ? labels + pairs() : labels; }
  CRF_DEVICE int64_t first(int64_t row) const { return offsets ? offsets[row] : row * labels; }
  CRF_DEVICE int size(int64_t row) const { return int(first(row + 1) - first(row)); }
};

// A number for each weight.
template <class Scalar>
struct Weights {
  Scalar* rows;
  Scalar* transitions;  // [K, K]
};

// A gradient g alone, or g and Hv.
template <class Element, int kParts>
struct Parts {
  Element at[kParts];

  CRF_DEVICE void operator+=(const Parts& other) {
    CRF_UNROLL
    for (int part = 0; part < kParts; ++part) at[part] += other.at[part];
  }
};

// term(0) + ... + term(count - 1). No load is under a condition, so kAtOnce wait together.
template <int kAtOnce, class Term>
CRF_DEVICE auto sum_of(int count, const Term& term) {
  using Sum = decltype(term(0));
  Sum total{};
  for (int first = 0; first < count; first += kAtOnce) {
    Sum terms[kAtOnce];
    CRF_UNROLL
    for (int n = 0; n < kAtOnce; ++n) terms[n] = term(std::min(first + n, count - 1));
    CRF_UNROLL
    for (int n = 1; n < kAtOnce; ++n) terms[0] += first + n < count ? terms[n] : Sum{};
    total += terms[0];
  }
  return total;
}

// The last of `count` rising numbers that is at most `value`. The first one is.
template <class Integer>
CRF_DEVICE int last_at_most(const Integer* numbers, int count, Integer value) {
  int low = 0, high = count;
  while (high - low > 1) {
    const int middle = low + (high - low) / 2;
    (numbers[middle] <= value ? low : high) = middle;
  }
  return low;
}

}  // namespace crf::training::cuda
