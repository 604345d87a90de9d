// Updates that take each weight on its own.
#pragma once

#include "sparse/cuda/bag_sum.h"

namespace crf::sparse::cuda {

// table[row] = keep * scale * table[row] - rate * gradient. A row that is no row is skipped.
template <class Scalar>
CRF_KERNEL(kThreads)
void update_rows_kernel(Table<Scalar> table, const int64_t* rows, Table<Scalar> gradients,
                        const Scalar* scales, Scalar keep, Scalar rate) {
  const int64_t n = thread_in_grid() / table.columns, column = thread_in_grid() % table.columns;
  if (n >= gradients.rows || !table.has_row(rows[n])) return;
  Scalar& weight = table.row(rows[n])[column];
  weight = (scales ? keep * scales[n] : keep) * weight - rate * gradients.row(n)[column];
}

// The penalty's step, on a warp for each row and each 32 columns.
template <class Scalar>
CRF_KERNEL(kThreads)
void shrink_rows_kernel(Table<Scalar> table, Scalar decay) {
  const auto [row, column] = WarpTask(table.columns);
  if (row >= table.rows || column >= table.columns) return;
  table.row(row)[column] /= 1 + decay * table.rate_share(row);
}

// The transitions' part of a training step. The gradients are those of the log-likelihood.
template <class Scalar>
struct TransitionStep {
  int64_t count;
  Scalar* weights;
  const Scalar* shares;
  const Scalar* gradients;
  Scalar rate, decay;

  CRF_DEVICE void apply(int64_t n) const {
    if (n >= count) return;
    weights[n] = (weights[n] + rate * shares[n] * gradients[n]) / (1 + decay * shares[n]);
  }
};

}  // namespace crf::sparse::cuda
