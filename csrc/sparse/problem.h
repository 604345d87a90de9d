// What the sparse kernels read and write, on any device. No pointer here is owned.
#pragma once

#include <cstdint>

#include "core/layout.h"

namespace crf::sparse {

// Token t holds entries [offsets[t], offsets[t + 1]): each an attribute and its value.
template <class Scalar>
struct Bags {
  int64_t tokens = 0;
  int64_t entries = 0;
  const int64_t* offsets = nullptr;     // [tokens + 1]
  const int32_t* attributes = nullptr;  // [entries]
  const Scalar* values = nullptr;       // [entries]; null if all are 1

  CRF_HOST_DEVICE Scalar value(int64_t entry) const { return values ? values[entry] : Scalar(1); }

  CRF_HOST_DEVICE Bags slice(int64_t first_token, int64_t count) const {
    return {count, entries, offsets + first_token, attributes, values};
  }
};

// A matrix with a row for each attribute.
template <class Scalar>
struct Table {
  Scalar* data = nullptr;
  int64_t rows = 0;
  int64_t stride = 0;
  int columns = 0;  // <= stride

  CRF_HOST_DEVICE Scalar* row(int64_t index) const { return data + index * stride; }
  CRF_HOST_DEVICE bool has_row(int64_t index) const { return uint64_t(index) < uint64_t(rows); }
};

struct Span {
  int64_t begin = 0;
  int count = 0;
};

// Attribute a owns weights [offsets[a], offsets[a + 1]), whose columns rise. A call's time must
// follow its batch, so none checks a whole pattern: kernels stay in range whatever it holds.
struct Pattern {
  int64_t rows = 0;
  int64_t weights = 0;
  const int64_t* offsets = nullptr;  // [rows + 1]
  const int32_t* columns = nullptr;  // [weights]

  CRF_HOST_DEVICE bool has_row(int64_t index) const { return uint64_t(index) < uint64_t(rows); }

  // The row's first `width` weights, which include all whose columns are under `width`.
  CRF_HOST_DEVICE Span span(int64_t row, int width) const {
    const int64_t begin = offsets[row], end = offsets[row + 1];
    if (begin < 0 || end < begin || end > weights) return {};
    return {begin, end - begin < width ? int(end - begin) : width};
  }
};

// Each token's scores, or their gradients. Columns number its states and then its pairs.
template <class Scalar>
struct Scores {
  Scalar* states = nullptr;  // [tokens, labels]
  Scalar* pairs = nullptr;   // [tokens, labels, labels]; unused if width == labels
  int labels = 0;
  int width = 0;

  CRF_HOST_DEVICE Scalar* states_of(int64_t token) const { return states + token * labels; }
  CRF_HOST_DEVICE Scalar* pairs_of(int64_t token) const { return pairs + token * (width - labels); }
  CRF_HOST_DEVICE Scalar& at(int64_t token, int column) const {
    return column < labels ? states_of(token)[column] : pairs_of(token)[column - labels];
  }
};

}  // namespace crf::sparse
