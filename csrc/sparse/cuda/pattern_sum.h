// A pattern's weights to token scores: a warp for each token and each window of its columns.
//
// The window's sums are in shared memory. The lanes take one attribute's weights at a time, whose
// columns differ, so no sum needs an atomic and each has the order of the token's entries.
#pragma once

#include "sparse/cuda/sorted_entries.h"

namespace crf::sparse::cuda {

inline constexpr int kWindow = 1024;
// Attributes whose first 32 weights are loaded before any is used.
inline constexpr int kRowsInFlight = 8;

template <class Scalar>
struct Window {
  Scalar* sums;
  int first, size;

  // The weights of `row` whose columns are here.
  CRF_DEVICE Span span(const Pattern& pattern, int32_t row, int width) const {
    const Span all = pattern.span(row, width);
    if (size == width) return all;
    const int32_t* columns = pattern.columns + all.begin;
    const int before = int(count_under(columns, all.count, first));
    return {all.begin + before,
            int(count_under(columns + before, all.count - before, first + size))};
  }

  CRF_DEVICE void add(int32_t column, Scalar term) const {
    if (column >= first && column < first + size) sums[column - first] += term;
  }

  // Adds the weights of the first `count` lanes' spans, each times that lane's value.
  CRF_DEVICE void add_rows(const Pattern& pattern, const Scalar* weights, Span own, Scalar value,
                           int count) const {
    const int lane = lane_index();
    for (int source = 0; source < count; source += kRowsInFlight) {
      Span spans[kRowsInFlight];
      int32_t columns[kRowsInFlight];
      Scalar loaded[kRowsInFlight];
      CRF_UNROLL
      for (int n = 0; n < kRowsInFlight; ++n) {
        spans[n] = {shuffle(own.begin, source + n), shuffle(own.count, source + n)};
        columns[n] = lane < spans[n].count ? pattern.columns[spans[n].begin + lane] : -1;
        loaded[n] = lane < spans[n].count ? weights[spans[n].begin + lane] : Scalar(0);
      }
      CRF_UNROLL
      for (int n = 0; n < kRowsInFlight; ++n) {
        const Scalar factor = shuffle(value, source + n);
        add(columns[n], factor * loaded[n]);
        for (int k = lane + kWarp; k < spans[n].count; k += kWarp) {
          add(pattern.columns[spans[n].begin + k], factor * weights[spans[n].begin + k]);
        }
        sync_warp();
      }
    }
  }
};

template <class Scalar>
CRF_KERNEL(kThreads)
void sum_pattern_kernel(Bags<Scalar> bags, Pattern pattern, const Scalar* weights,
                        const Scalar* transitions, Scores<Scalar> scores, int window_size) {
  const int windows = ceil_div(scores.width, window_size);
  const int64_t warp = thread_in_grid() / kWarp, token = warp / windows;
  if (token >= bags.tokens) return;
  const int first = int(warp - token * windows) * window_size, left = scores.width - first;
  const Window<Scalar> window{shared_memory<Scalar>() + warp_index() * window_size, first,
                              left < window_size ? left : window_size};
  for (int n = lane_index(); n < window.size; n += kWarp) window.sums[n] = 0;
  sync_warp();

  const int64_t begin = bags.offsets[token], end = bags.offsets[token + 1];
  bool is_valid = begin >= 0 && begin <= end && end <= bags.entries;
  for (int64_t chunk = begin; is_valid && chunk < end; chunk += kWarp) {
    const int64_t entry = chunk + lane_index();
    const int32_t row = entry < end ? bags.attributes[entry] : -1;
    const unsigned present = ballot(entry < end);
    is_valid = ballot(pattern.has_row(row)) == present;
    const Span span = pattern.has_row(row) ? window.span(pattern, row, scores.width) : Span{};
    window.add_rows(pattern, weights, span, entry < end ? bags.value(entry) : 0,
                    count_bits(present));
  }

  for (int n = lane_index(); n < window.size; n += kWarp) {
    const int pair = first + n - scores.labels;
    const Scalar shared = pair >= 0 ? transitions[pair] : Scalar(0);
    scores.at(token, first + n) = is_valid ? window.sums[n] + shared : Scalar(NAN);
  }
}

// A token with a bad attribute or bad offsets gets NaN scores.
template <class Scalar>
void sum_pattern(const Queue& queue, const Bags<Scalar>& bags, const Pattern& pattern,
                 const Scalar* weights, const Scalar* transitions, const Scores<Scalar>& scores) {
  const int window_size = std::min(scores.width, kWindow);
  Grid grid = grid_of_warps(bags.tokens * ceil_div(scores.width, window_size));
  grid.shared_bytes = kThreads / kWarp * window_size * sizeof(Scalar);
  launch(queue, grid, sum_pattern_kernel<Scalar>, bags, pattern, weights, transitions, scores,
         window_size);
}

}  // namespace crf::sparse::cuda
