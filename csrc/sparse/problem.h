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
  CRF_HOST_DEVICE Table with_padding() const { return {data, rows, stride, int(stride)}; }
  // In training, the padding after a row's weights begins with its share of the learning rate.
  CRF_HOST_DEVICE Scalar rate_share(int64_t index) const { return row(index)[columns]; }
};

// Steps of stochastic gradient descent on the summed negative log-likelihood. Step s takes the
// sequences order[s * batch_size, (s + 1) * batch_size), and moves each weight w, whose share of
// the rate is r, to (w - rate(s) r gradient) / (1 + decay(s) r).
template <class Scalar>
struct Training {
  Table<Scalar> table;
  Scalar* transitions = nullptr;              // [columns, columns]
  const Scalar* transition_shares = nullptr;  // [columns, columns]
  Bags<Scalar> bags;
  Layout corpus;
  const int64_t* labels = nullptr;  // [tokens]
  Scalar* likelihoods = nullptr;    // [count]: of each sequence in order, before its step

  // These arrays are on the host.
  int64_t count = 0;
  int64_t batch_size = 1;
  const int64_t* order = nullptr;           // [count]
  const int64_t* tokens_before = nullptr;   // [count + 1]: in earlier sequences of the order
  const int64_t* entries_before = nullptr;  // [count + 1]
  const double* schedule = nullptr;         // [steps, 2]

  // A plan is those first three arrays, each of count + 1 elements.
  void use_plan(const int64_t* plan) {
    order = plan;
    tokens_before = order + count + 1;
    entries_before = tokens_before + count + 1;
  }
  int64_t steps() const { return ceil_div(count, batch_size); }
  int64_t step_begin(int64_t step) const { return step < steps() ? step * batch_size : count; }
  double rate(int64_t step) const { return schedule[2 * step]; }
  double decay(int64_t step) const { return schedule[2 * step + 1]; }
};

}  // namespace crf::sparse
