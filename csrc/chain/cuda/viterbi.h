// The best path: delta_t[j] = max_i (delta_{t-1}[i] + transitions[i, j]) + emissions_t[j], with a
// back-pointer for each slot and label. Ties go to the lowest label, with or without chunks.
#pragma once

#include "chain/cuda/chunks.h"
#include "chain/cuda/prepare.h"
#include "chain/cuda/product.h"

namespace crf::chain::cuda {

struct BackPointers {
  uint16_t* steps;    // [slots, K]
  uint16_t* origins;  // [spans, K] with chunks: from a span's last label to the one before it
  int* last_labels;   // [B]
};

template <class Scalar, class Product>
CRF_KERNEL(Product::kThreads)
void viterbi_kernel(Work<Scalar> work, BackPointers pointers, size_t shared_bytes) {
  constexpr int kOwned = Product::kOwned;
  const int labels = work.problem.labels;
  const Span span = work.span(blockIdx.x);
  if (span.empty()) return;
  const int64_t begin = span.begin + span.opens;

  const Owner<kOwned> owner(labels);
  constexpr Scalar kNothing = Best<Scalar>::kNothing;
  const double* entry = work.entries + int64_t(blockIdx.x) * labels + threadIdx.x;
  Part<Scalar, kOwned> delta = span.opens ? owner.read(work.row(span.begin) + threadIdx.x, kNothing)
                                          : owner.read(entry, kNothing);
  const auto largest = [&] {
    Scalar top = kNothing;
    owner.each([&](int n) { top = std::fmax(top, delta[n]); });
    return block_reduce(top, Max{});
  };
  const auto recentre = [&] {  // keeps delta near zero, where Scalar is finest
    const Scalar top = finite_or_zero(largest());
    owner.each([&](int n) { delta[n] -= top > kLargestOrdinaryScore ? 0 : top; });
  };

  const bool streams = Product::kStreams && work.problem.per_position;
  Product product(labels, shared_bytes);
  if (!streams && begin < span.end)
    product.load(work.problem.transitions, work.matrix_shifts[begin]);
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
  uint16_t* out = pointers.steps + begin * labels + threadIdx.x;
  const auto step = [&](const Slot& slot) {
    if constexpr (Product::kStreams) {
      const Scalar* matrix = work.problem.matrix_into(span.sequence, slot.edge.token);
      if (streams) product.stream(matrix, slot.edge.shift, false);
    }
    Part<Best<Scalar>, kOwned> best;
    product.template apply<false>(delta, best, 0);
    owner.each([&](int n) {
      delta[n] = best[n].value + slot.emissions[n];
      owner.write(out, n, uint16_t(best[n].index));
    });
    if constexpr (Product::kThreads == kWarp) origin = shuffle(origin, best[0].index);
    out += labels;
  };
  pipelined<Product::kAhead, 16>(span.end - begin, load, step, recentre);

  if (work.chunks > 1 && int(threadIdx.x) < labels) {
    pointers.origins[int64_t(blockIdx.x) * labels + threadIdx.x] = uint16_t(origin);
  }
  if (!span.closes) return;
  const Scalar top = largest();
  float lowest = -float(labels - 1);  // negated, to be found as a maximum
  owner.each([&](int n) {
    if (delta[n] == top) lowest = std::fmax(lowest, -float(threadIdx.x + n * kTileLabels));
  });
  lowest = block_reduce(lowest, Max{});
  if (threadIdx.x == 0) pointers.last_labels[span.sequence] = -int(lowest);
}

// One block: the score of a sequence's decoded path, summed in double.
template <class Scalar>
CRF_DEVICE void score_path(const Work<Scalar>& work, int64_t b, Scalar* scores) {
  const auto sequence = work.sequences[b];
  double score = threadIdx.x == 0 ? sequence.gold : 0;  // 0, or NaN after bad offsets
  for (int64_t n = threadIdx.x; n < sequence.length; n += blockDim.x) {
    const int64_t slot = sequence.first + n;
    score += std::isnan(work.shifts[slot])
                 ? NAN
                 : work.path_term(b, sequence.first, sequence.length, slot);
  }
  score = block_reduce(score, Add{});
  if (threadIdx.x == 0) scores[b] = score;
}

template <class Scalar>
CRF_KERNEL(1024)
void score_kernel(Work<Scalar> work, Scalar* scores) {
  score_path(work, blockIdx.x, scores);
}

inline constexpr int kWalkThreads = 256, kWalkPointers = 2 * kMaxLabels;

// A block a span. It copies runs of back-pointers to shared memory, where one thread follows them.
template <class Scalar>
CRF_KERNEL(kWalkThreads)
void walk_back_kernel(Work<Scalar> work, BackPointers pointers, int run, int64_t* tags,
                      Scalar* scores) {
  const int labels = work.problem.labels;
  const Span span = work.span(blockIdx.x);
  uint16_t* path = shared_after_reduction<uint16_t>();
  uint16_t* steps = path + run;

  int label = 0;
  if (threadIdx.x == 0 && !span.empty()) {
    label = pointers.last_labels[span.sequence];
    const int64_t last_span = span.sequence * work.chunks + work.chunks_in(span.sequence) - 1;
    for (int64_t index = last_span; index > blockIdx.x; --index) {
      label = pointers.origins[index * labels + label];
    }
  }
  for (int64_t end = span.end; end > span.begin; end -= run) {
    const int64_t begin = std::max(end - run, span.begin);
    const int count = int(end - begin), skipped = begin == span.begin;  // its pointer leads out
    CRF_UNROLL_BY(8)
    for (int n = skipped * labels + threadIdx.x; n < count * labels; n += kWalkThreads) {
      steps[n] = pointers.steps[begin * labels + n];
    }
    sync_block();
    for (int n = count - 1; threadIdx.x == 0 && n >= 0; --n) {
      path[n] = uint16_t(label);
      if (n >= skipped) label = std::min<int>(steps[n * labels + label], labels - 1);
    }
    sync_block();
    for (int n = threadIdx.x; n < count; n += kWalkThreads) {
      tags[work.tokens[begin + n]] = work.tags[begin + n] = path[n];
    }
  }
  if (work.chunks > 1) return;
  sync_block();
  score_path(work, span.sequence, scores);
}

// Lays out its scratch memory on `arena`; run() needs an arena that has memory.
template <class Scalar>
class Viterbi {
 public:
  Viterbi(const Queue& queue, const Problem<Scalar>& problem, Arena& arena)
      : queue_(queue), work_(problem, chunks_for(queue, problem), problem.labels, arena) {
    pointers_.steps = arena.take<uint16_t>(problem.layout.tokens * problem.labels);
    pointers_.origins = arena.take<uint16_t>(work_.chunks > 1 ? work_.spans() * problem.labels : 0);
    pointers_.last_labels = arena.take<int>(problem.layout.sequences);
  }

  // tags: [tokens], kIgnoredTag where masked. scores: [sequences].
  void run(int64_t* tags, Scalar* scores) const {
    const Problem<Scalar>& problem = work_.problem;
    index(queue_, work_, {});
    gather<Recursion::viterbi>(queue_, work_, {nullptr, tags});
    if (work_.chunks > 1) find_borders<true>(queue_, work_, false);
    with_product<Best<Scalar>>(problem, [&]<class Product>(Product*) {
      const Grid grid = Product::grid(queue_, work_.spans(), problem);
      launch(queue_, grid, viterbi_kernel<Scalar, Product>, work_, pointers_, grid.shared_bytes);
    });
    const int run = std::min(kWalkPointers / problem.labels, 256);
    const size_t shared_bytes =
        sizeof(ReductionSpace) + run * (problem.labels + 1) * sizeof(uint16_t);
    launch(queue_, {work_.spans(), kWalkThreads, shared_bytes}, walk_back_kernel<Scalar>, work_,
           pointers_, run, tags, scores);
    if (work_.chunks > 1) {
      launch(queue_, {problem.layout.sequences, 1024, sizeof(ReductionSpace)}, score_kernel<Scalar>,
             work_, scores);
    }
  }

 private:
  const Queue queue_;
  const Work<Scalar> work_;
  BackPointers pointers_;
};

}  // namespace crf::chain::cuda
