// Sums over the batch: the gradients of shared transitions, start and end, and the loss.
// Each is summed in a fixed order, with no floating-point atomics, so results are repeatable.
#pragma once

#include "chain/cuda/work.h"

namespace crf::chain::cuda {

// Sequences are cut into `parts` pieces each, and piece n goes to partial sum n % count.
template <class Scalar>
struct PartialPairs {
  Scalar* sums = nullptr;  // [count, K, K]
  int count = 0, parts = 1;
};

inline constexpr int kPairSide = 16, kPairThreads = kPairSide * kPairSide;

// A block sums a tile of Each * kPairSide labels squared, kSlots slots at a time.
template <class Scalar, int Each>
struct PairStage {
  static constexpr int kTile = Each * kPairSide, kSlots = 32;
  struct alignas(16) Row {
    Scalar at[kTile];
  };
  Row before[kSlots], after[kSlots];
  int gold[kTile][kTile];
};

// sums[n] = the sum over its pieces of weight * (gold counts - E * U^T W), or weight * E * U^T W.
template <class Scalar, int Each>
CRF_KERNEL(kPairThreads)
void pair_kernel(Work<Scalar> work, Gradients<Scalar> gradients, const Scalar* matrix,
                 const bool* settled, PartialPairs<Scalar> partial) {
  using Stage = PairStage<Scalar, Each>;
  constexpr int kTile = Stage::kTile, kSlots = Stage::kSlots;
  Stage& stage = *shared_memory<Stage>();
  const int labels = work.problem.labels, tiles = ceil_div(labels, kTile);
  const int share = blockIdx.x / (tiles * tiles);
  const int top = blockIdx.x / tiles % tiles * kTile, left = blockIdx.x % tiles * kTile;
  const int row = threadIdx.x / kPairSide * Each, column = threadIdx.x % kPairSide * Each;
  const auto for_cells = [&](const auto& visit) {
    CRF_UNROLL
    for (int cell = 0; cell < Each * Each; ++cell)
      visit(cell, row + cell / Each, column + cell % Each);
  };
  const auto inside = [&](int i, int j) { return top + i < labels && left + j < labels; };

  Scalar exponentials[Each * Each], totals[Each * Each] = {};
  for_cells([&](int cell, int i, int j) {
    exponentials[cell] = inside(i, j) ? matrix[(top + i) * labels + left + j] : 0;
    stage.gold[i][j] = 0;
  });

  const int64_t pieces = work.problem.layout.sequences * partial.parts;
  for (int64_t index = share; index < pieces; index += partial.count) {
    const Span piece = work.piece(index, partial.parts);
    if (piece.empty() || !settled[work.chunks > 1 ? index : piece.sequence]) continue;
    const Scalar weight = gradients.weight(piece.sequence);
    const Scalar marginal_weight = work.problem.tags ? -weight : weight;
    for (int64_t base = piece.begin + piece.opens; base < piece.end; base += kSlots) {
      const int slots = int(std::min<int64_t>(kSlots, piece.end - base));
      sync_block();
      CRF_UNROLL
      for (int n = threadIdx.x; n < kSlots * kTile; n += kPairThreads) {
        const int slot = n / kTile, j = n % kTile;
        if (slot >= slots) continue;
        const Scalar* from = work.row(base + slot);
        stage.before[slot].at[j] = top + j < labels ? from[labels + top + j] : 0;
        stage.after[slot].at[j] = left + j < labels ? from[left + j] : 0;
      }
      if (work.problem.tags && int(threadIdx.x) < slots) {
        const unsigned i = work.tags[base + threadIdx.x - 1] - top;
        const unsigned j = work.tags[base + threadIdx.x] - left;
        if (i < kTile && j < kTile) atomic_add(&stage.gold[i][j], 1);
      }
      sync_block();
      Scalar sums[Each * Each] = {};
      CRF_UNROLL_BY(4)
      for (int slot = 0; slot < slots; ++slot) {
        for_cells([&](int cell, int i, int j) {
          sums[cell] += stage.before[slot].at[i] * stage.after[slot].at[j];
        });
      }
      for_cells([&](int cell, int i, int j) {
        totals[cell] +=
            sums[cell] * exponentials[cell] * marginal_weight + stage.gold[i][j] * weight;
        stage.gold[i][j] = 0;
      });
    }
  }
  Scalar* out = partial.sums + int64_t(share) * labels * labels;
  for_cells([&](int cell, int i, int j) {
    if (inside(i, j)) out[(top + i) * labels + left + j] = totals[cell];
  });
}

template <class Scalar>
void sum_pairs(const Queue& queue, const Work<Scalar>& work, const Gradients<Scalar>& gradients,
               const Scalar* matrix, const bool* settled, PartialPairs<Scalar> partial) {
  const auto run = [&]<int Each>() {
    const int64_t tiles = ceil_div(work.problem.labels, PairStage<Scalar, Each>::kTile);
    launch(queue, {tiles * tiles * partial.count, kPairThreads, sizeof(PairStage<Scalar, Each>)},
           pair_kernel<Scalar, Each>, work, gradients, matrix, settled, partial);
  };
  work.problem.labels <= 32 ? run.template operator()<2>() : run.template operator()<4>();
}

// How the sequences' values are written: times `factor`, one each or as their sum.
struct Report {
  double factor = 1;
  bool reduce = false;
};

// term(0) + ... + term(count - 1) for each lane, split over the warps. Warp 0 gets the sum.
template <class Term>
CRF_DEVICE double sum_over_warps(int64_t count, bool active, const Term& term) {
  double* sums = shared_after_reduction<double>();
  double sum = 0;
  CRF_UNROLL_BY(4)
  for (int64_t n = warp_index(); active && n < count; n += warp_count()) sum += term(n);
  sums[threadIdx.x] = sum;
  sync_block();
  for (int warp = 1; warp_index() == 0 && warp < warp_count(); ++warp) {
    sum += sums[warp * kWarp + lane_index()];
  }
  return sum;
}

// Block 0 writes the values. Each of the others sums 32 entries of start, end or the transitions.
template <class Scalar>
CRF_KERNEL(1024)
void total_kernel(Work<Scalar> work, Gradients<Scalar> gradients, PartialPairs<Scalar> partial,
                  Scalar* values, Report report, int boundary_blocks) {
  const int64_t sequences = work.problem.layout.sequences, labels = work.problem.labels;
  if (blockIdx.x == 0) {
    double sum = 0;
    for (int64_t b = threadIdx.x; b < sequences; b += blockDim.x) {
      sum += work.sequences[b].value;
      if (!report.reduce) values[b] = report.factor * work.sequences[b].value + 0.0;  // never -0
    }
    sum = block_reduce(sum, Add{});
    if (report.reduce && threadIdx.x == 0) *values = report.factor * sum + 0.0;
    return;
  }
  const int block = blockIdx.x - 1;
  if (block < 2 * boundary_blocks) {
    const bool at_end = block >= boundary_blocks;
    const int j = block % boundary_blocks * kWarp + lane_index();
    Scalar* out = at_end ? gradients.end : gradients.start;
    const double sum = sum_over_warps(sequences, out && j < labels, [&](int64_t b) -> double {
      const Sequence sequence = work.sequences[b];
      if (sequence.length == 0 || !std::isfinite(sequence.value)) return 0;
      const int64_t token = work.tokens[sequence.first + (at_end ? sequence.length - 1 : 0)];
      return gradients.emissions[token * work.problem.row_stride + j];
    });
    if (warp_index() == 0 && out && j < labels) out[j] = sum;
    return;
  }
  const int64_t size = labels * labels;
  const int64_t entry = int64_t(block - 2 * boundary_blocks) * kWarp + lane_index();
  const double sum = sum_over_warps(partial.count, entry < size,
                                    [&](int64_t n) { return partial.sums[n * size + entry]; });
  if (warp_index() == 0 && entry < size) gradients.transitions[entry] = sum;
}

template <class Scalar>
void sum_totals(const Queue& queue, const Work<Scalar>& work, const Gradients<Scalar>& gradients,
                PartialPairs<Scalar> partial, Scalar* values, Report report) {
  const int64_t labels = work.problem.labels;
  const int boundary_blocks = gradients.start || gradients.end ? ceil_div<int>(labels, kWarp) : 0;
  const int64_t pair_blocks = partial.count ? ceil_div<int64_t>(labels * labels, kWarp) : 0;
  const int64_t terms = std::max<int64_t>(partial.count, work.problem.layout.sequences);
  const int threads = kWarp * int(std::clamp<int64_t>(terms / 4, 1, 32));
  const size_t shared_bytes = sizeof(ReductionSpace) + threads * sizeof(double);
  launch(queue, {1 + 2 * boundary_blocks + pair_blocks, threads, shared_bytes},
         total_kernel<Scalar>, work, gradients, partial, values, report, boundary_blocks);
}

}  // namespace crf::chain::cuda
