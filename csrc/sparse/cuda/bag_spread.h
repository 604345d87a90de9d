// Token gradients to attribute rows, as segmented sums over entries sorted by row.
//
// A frequent attribute is hit by most tokens, and adding to its row from each would queue them
// all on one address, in no fixed order. Instead a warp takes a tile of 32 sorted entries, however
// many rows they belong to, so a long segment is split over many warps:
//
//   1. sum_tiles adds each segment that begins in the tile to its row. What continues a segment of
//      the tile before goes to the tile's carry.
//   2. add_carries sums the carries of each segment, and adds them to its row.
//
// Each launch adds to a weight at most once, so the result is repeatable. The additions are atomic
// only because an atomic needn't wait for the old value.
#pragma once

#include "sparse/cuda/sorted_entries.h"

namespace crf::sparse::cuda {

// table[row] = sum of value * per_token[token] over its entries.
template <class Scalar>
struct Spread : SortedEntries<Scalar> {
  Table<Scalar> per_token;
  Table<Scalar> table;
  Scalar* carries = nullptr;  // [tiles, columns], scratch

  CRF_HOST_DEVICE int64_t tiles() const { return ceil_div<int64_t>(this->count, kWarp); }
  CRF_DEVICE bool continues(int64_t tile) const {
    return tile > 0 && this->keys[tile * kWarp] == this->keys[tile * kWarp - 1];
  }
};

template <class Scalar>
CRF_KERNEL(kThreads)
void sum_tiles_kernel(Spread<Scalar> spread) {
  const Table<Scalar>& table = spread.table;
  const auto [tile, column] = WarpTask(table.columns);
  if (tile >= spread.tiles()) return;
  const int64_t position = tile * kWarp + lane_index();
  const int64_t entry = position < spread.count ? spread.entries[position] : 0;
  int32_t row = position < spread.count ? spread.keys[position] : -1;
  bool carries = spread.continues(tile);
  if (!table.has_row(row)) row = -1;
  const int32_t token = row >= 0 ? spread.tokens[entry] : -1;
  const Scalar factor = row >= 0 ? spread.value(entry) : 0;

  const int32_t next_row = shuffle(row, (lane_index() + 1) % kWarp);
  const unsigned segment_ends = ballot(lane_index() == kWarp - 1 || row != next_row);
  Scalar gradients[kWarp], sum = 0;
  load_rows(spread.per_token, token, column, gradients);
  CRF_UNROLL
  for (int n = 0; n < kWarp; ++n) {
    sum += shuffle(factor, n) * gradients[n];
    const int32_t target = shuffle(row, n);
    if (segment_ends >> n & 1) {
      if (column < table.columns && carries) {
        spread.carries[tile * table.columns + column] = sum;
      } else if (column < table.columns && target >= 0) {
        atomic_add(table.row(target) + column, sum);
      }
      sum = 0;
      carries = false;
    }
  }
}

// The warp of a segment's first carry takes them all, 32 at a time.
template <class Scalar>
CRF_KERNEL(kThreads)
void add_carries_kernel(Spread<Scalar> spread) {
  const Table<Scalar>& table = spread.table;
  const auto [tile, column] = WarpTask(table.columns);
  if (tile == 0 || tile >= spread.tiles()) return;
  const int32_t key = spread.keys[tile * kWarp], before = spread.keys[tile * kWarp - 1];
  const bool began_earlier = tile > 1 && spread.keys[(tile - 1) * kWarp - 1] == key;
  if (key != before || began_earlier || !table.has_row(key)) return;
  Scalar sum = 0;
  int count = kWarp;
  for (int64_t first = tile; count == kWarp; first += kWarp) {
    const int64_t other = first + lane_index();
    count = count_bits(ballot(other < spread.tiles() && spread.keys[other * kWarp] == key));
    Scalar carries[kWarp];
    CRF_UNROLL
    for (int n = 0; n < kWarp; ++n) {
      const bool exists = n < count && column < table.columns;
      carries[n] = exists ? spread.carries[(first + n) * table.columns + column] : Scalar(0);
    }
    CRF_UNROLL
    for (int n = 0; n < kWarp; ++n) sum += carries[n];
  }
  if (column < table.columns) atomic_add(table.row(key) + column, sum);
}

template <class Scalar>
void spread_bags(const Queue& queue, const Spread<Scalar>& spread) {
  const Table<Scalar>& table = spread.table;
  const Grid grid = WarpTask::grid(spread.tiles(), table.columns);
  fill_zero(queue, table.data, table.rows * table.stride * sizeof(Scalar));
  launch(queue, grid, sum_tiles_kernel<Scalar>, spread);
  launch(queue, grid, add_carries_kernel<Scalar>, spread);
}

}  // namespace crf::sparse::cuda
