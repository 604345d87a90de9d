// An optimizer's step on some rows.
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

}  // namespace crf::sparse::cuda
