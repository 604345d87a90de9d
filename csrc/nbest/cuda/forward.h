// Viterbi's forward pass, keeping the deltas. It must round exactly as chain/cuda/viterbi.h does,
// or a near tie would give topk another first path than viterbi.
#pragma once

#include "chain/cuda/viterbi.h"

namespace crf::nbest::cuda {

using namespace crf::chain::cuda;

// deltas: [slots, K]. A row is written by the step that reads it, so it has been recentred, or
// come from a chunk's border, just as the back-pointers saw it.
template <class Scalar, class Product>
CRF_KERNEL(Product::kThreads)
void forward_kernel(Work<Scalar> work, BackPointers pointers, Scalar* deltas, size_t shared_bytes) {
  constexpr int kOwned = Product::kOwned;
  constexpr Scalar kNothing = Best<Scalar>::kNothing;
  const int labels = work.problem.labels;
  const Span span = work.span(blockIdx.x);
  if (span.empty()) return;
  const int64_t begin = span.begin + span.opens;

  const Owner<kOwned> owner(labels);
  const double* entry = work.entries + int64_t(blockIdx.x) * labels + threadIdx.x;
  Part<Scalar, kOwned> delta = span.opens ? owner.read(work.row(span.begin) + threadIdx.x, kNothing)
                                          : owner.read(entry, kNothing);
  const auto largest = [&] {
    Scalar top = kNothing;
    owner.each([&](int n) { top = std::fmax(top, delta[n]); });
    return block_reduce(top, Max{});
  };
  const auto recentre = [&] {
    const Scalar top = finite_or_zero(largest());
    owner.each([&](int n) { delta[n] -= top > chain::kLargestOrdinaryScore ? 0 : top; });
  };
  int64_t own = (begin - 1) * labels + threadIdx.x;  // this thread's first label, at delta's slot
  const auto keep = [&] { owner.each([&](int n) { owner.write(deltas + own, n, delta[n]); }); };

  const bool streams = Product::kStreams && work.problem.per_position;
  Product product(labels, shared_bytes);
  if (!streams && begin < span.end) {
    product.load(work.problem.transitions, work.matrix_shifts[begin]);
  }
  struct Slot {
    Part<Scalar, kOwned> emissions;
    typename EdgeCursor<Scalar>::Edge edge;
  };
  const Scalar* ahead = work.row(begin - 1) + threadIdx.x;
  EdgeCursor<Scalar> edges(work, begin);
  const auto load = [&](bool wanted) {
    return Slot{owner.read(ahead += labels, kNothing, wanted), edges.next(streams && wanted, 1)};
  };
  int origin = threadIdx.x;
  const auto step = [&](const Slot& slot) {
    if constexpr (Product::kStreams) {
      const Scalar* matrix = work.problem.matrix_into(span.sequence, slot.edge.token);
      if (streams) product.stream(matrix, slot.edge.shift, false);
    }
    keep();
    own += labels;
    Part<Best<Scalar>, kOwned> best;
    product.template apply<false>(delta, best, 0);
    owner.each([&](int n) {
      delta[n] = best[n].value + slot.emissions[n];
      owner.write(pointers.steps + own, n, uint16_t(best[n].index));
    });
    if constexpr (Product::kThreads == kWarp) origin = shuffle(origin, best[0].index);
  };
  pipelined<Product::kAhead, 16>(span.end - begin, load, step, recentre);

  if (work.chunks > 1 && int(threadIdx.x) < labels) {
    pointers.origins[int64_t(blockIdx.x) * labels + threadIdx.x] = uint16_t(origin);
  }
  if (!span.closes) return;
  keep();
  const Scalar top = largest();
  float lowest = -float(labels - 1);  // negated, to be found as a maximum
  owner.each([&](int n) {
    if (delta[n] == top) lowest = std::fmax(lowest, -float(threadIdx.x + n * kTileLabels));
  });
  lowest = block_reduce(lowest, Max{});
  if (threadIdx.x == 0) pointers.last_labels[span.sequence] = -int(lowest);
}

}  // namespace crf::nbest::cuda
