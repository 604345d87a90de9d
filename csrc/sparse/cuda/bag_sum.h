// Attribute rows to token scores: a warp for each token and each 32 columns.
#pragma once

#include <algorithm>
#include <cmath>

#include "core/cuda/reduce.h"
#include "sparse/problem.h"

namespace crf::sparse::cuda {

using namespace crf::cuda;

inline constexpr int kThreads = 128;

inline Grid grid_of_threads(int64_t threads) {
  return {ceil_div<int64_t>(threads, kThreads), kThreads};
}
inline Grid grid_of_warps(int64_t warps) { return grid_of_threads(warps * kWarp); }
CRF_DEVICE int64_t thread_in_grid() { return int64_t(blockIdx.x) * kThreads + threadIdx.x; }

// The item (a token or a tile) of the calling warp, and the column of the calling lane.
struct WarpTask {
  int64_t item;
  int column;

  CRF_DEVICE explicit WarpTask(int columns) {
    const int64_t warp = thread_in_grid() / kWarp;
    const int groups = ceil_div(columns, kWarp);
    item = groups == 1 ? warp : warp / groups;
    column = int(warp - item * groups) * kWarp + lane_index();
  }
  static Grid grid(int64_t items, int columns) {
    return grid_of_warps(items * ceil_div(columns, kWarp));
  }
};

// loaded[n] = table[lane n's row][column], or 0 where that row is negative. All the
// loads are issued before any is used, so the warp waits for memory once and not 32 times.
template <class Scalar>
CRF_DEVICE void load_rows(const Table<Scalar>& table, int32_t row, int column,
                          Scalar (&loaded)[kWarp]) {
  CRF_UNROLL
  for (int n = 0; n < kWarp; ++n) {
    const int32_t wanted = shuffle(row, n);
    loaded[n] = wanted >= 0 && column < table.columns ? table.row(wanted)[column] : Scalar(0);
  }
}

template <class Scalar>
CRF_KERNEL(kThreads)
void sum_bags_kernel(Bags<Scalar> bags, Table<Scalar> table, Table<Scalar> scores) {
  const auto [token, column] = WarpTask(table.columns);
  if (token >= bags.tokens) return;
  const int64_t begin = bags.offsets[token], end = bags.offsets[token + 1];
  const bool has_range = begin >= 0 && begin <= end && end <= bags.entries;
  Scalar sum = has_range ? 0 : NAN;
  for (int64_t first = begin; has_range && first < end; first += kWarp) {
    const int64_t entry = first + lane_index();
    const int32_t attribute = entry < end ? bags.attributes[entry] : -1;
    const Scalar value = entry < end ? bags.value(entry) : 0;
    if (ballot(entry < end && !table.has_row(attribute))) sum = NAN;
    Scalar weights[kWarp];
    load_rows(table, table.has_row(attribute) ? attribute : -1, column, weights);
    CRF_UNROLL
    for (int n = 0; n < kWarp; ++n)
      sum += bags.values ? shuffle(value, n) * weights[n] : weights[n];
  }
  if (column < table.columns) scores.row(token)[column] = sum;
}

// A token with a bad attribute or bad offsets gets NaN scores.
template <class Scalar>
void sum_bags(const Queue& queue, const Bags<Scalar>& bags, const Table<Scalar>& table,
              const Table<Scalar>& scores) {
  launch(queue, WarpTask::grid(bags.tokens, table.columns), sum_bags_kernel<Scalar>, bags, table,
         scores);
}

}  // namespace crf::sparse::cuda
