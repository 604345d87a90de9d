// The search of nbest/search.h on CUDA, a block a sequence. One thread keeps the heap and follows
// back-pointers; all of them share the work that is O(T) or O(K).
#pragma once

#include "nbest/cuda/forward.h"
#include "nbest/cuda/rivals.h"

namespace crf::nbest::cuda {

inline constexpr int kSearchThreads = 512;
inline constexpr int kMostSharedPaths = 512;  // up to this k, the heap is in shared memory

// The path being added, as thread 0 announces it. Its rivals are new from `merged` to `position`.
struct Branch {
  int parent;  // -1 if no path is left
  int64_t merged, position;
};

template <class Scalar>
class BlockSearch {
 public:
  CRF_DEVICE BlockSearch(const Work<Scalar>& work, const Scratch<Scalar>& scratch, int64_t* tags,
                         Scalar* scores)
      : work_(work),
        scratch_(scratch),
        first_(work.sequences[blockIdx.x].first),
        length_(work.sequences[blockIdx.x].length),
        paths_{scratch.best_path(first_), work.problem.layout.tokens},
        forks_(scratch.k <= kMostSharedPaths
                   ? reinterpret_cast<Fork*>(shared_after_reduction<Branch>() + 1)
                   : scratch.forks + 2 * int64_t(blockIdx.x) * scratch.k),
        tags_(tags),
        scores_(scores + blockIdx.x) {}

  // Rank 0 is written and has its rivals. The other ranks are blank.
  CRF_DEVICE void run() const {
    if (scores_[0] == -kInfinity<Scalar>) return write(0, nullptr);
    if (std::isnan(scores_[0])) {
      for (int rank = 1; rank < scratch_.k; ++rank) {
        write(rank, work_.tags + first_);
        report(rank, NAN);
      }
    } else if (length_ > 0 && scratch_.k > 1) {
      enumerate();
    }
  }

 private:
  CRF_DEVICE void enumerate() const {
    Frontier frontier(forks_, forks_ + scratch_.k);  // only thread 0 changes its copy
    const auto add_fork = [&](int rank, Choice<Scalar> last) {
      const Choice<Scalar> choice =
          fork_after(last, paths_[rank], frontier.forkable(rank, length_));
      if (threadIdx.x == 0) frontier.add(paths_, rank, choice);
    };

    if (threadIdx.x == 0) frontier.begin(length_);
    add_fork(0, Choice<Scalar>::before_all());

    Scalar score = scores_[0];
    Branch& announced = *shared_after_reduction<Branch>();
    for (int rank = 1; rank < scratch_.k; ++rank) {
      const Path<Scalar> path = paths_[rank];
      if (threadIdx.x == 0) {
        announced = frontier.empty() ? Branch{-1, 0, 0} : follow(frontier.take(rank), path);
      }
      sync_block();
      const Branch branch = announced;
      if (branch.parent < 0) return;
      const Path<Scalar> parent = paths_[branch.parent];
      inherit(branch, parent, path);
      sync_block();
      score = next_score(score, sum_along(rank));
      if (score == -kInfinity<Scalar>) return;  // it overflowed
      write(rank, path.labels);
      report(rank, score);
      if (rank + 1 == scratch_.k) return;
      find_rivals(work_, scratch_.deltas, blockIdx.x, path, branch.merged, branch.position + 1);
      sync_block();
      add_fork(branch.parent, parent.fork(branch.position));
      add_fork(rank, Choice<Scalar>::before_all());
    }
  }

  // One thread: writes the labels from the fork back to where they rejoin the parent's.
  CRF_DEVICE Branch follow(Fork fork, Path<Scalar> path) const {
    const int labels = work_.problem.labels;
    const int* const inherited = paths_[fork.parent].labels;
    int64_t t = fork.position;
    for (int label = fork.label;; --t) {
      path.labels[t] = label;
      if (t == 0 || label == inherited[t]) return {fork.parent, t, fork.position};
      label = std::min<int>(scratch_.pointers.steps[(first_ + t) * labels + label], labels - 1);
    }
  }

  // Copies what the path shares with its parent. Loads come in fours, ahead of the stores that
  // the compiler could not move them past.
  CRF_DEVICE void inherit(Branch branch, Path<Scalar> parent, Path<Scalar> path) const {
    for (int64_t base = threadIdx.x; base < length_; base += 4 * blockDim.x) {
      int labels[4] = {};
      uint16_t rivals[4] = {};
      Scalar margins[4] = {};
      CRF_UNROLL
      for (int n = 0; n < 4; ++n) {
        const int64_t t = base + n * blockDim.x;
        if (t < length_) labels[n] = parent.labels[t];
        if (t < branch.merged) rivals[n] = parent.rivals[t], margins[n] = parent.margins[t];
      }
      CRF_UNROLL
      for (int n = 0; n < 4; ++n) {
        const int64_t t = base + n * blockDim.x;
        if (t < branch.merged || (t > branch.position && t < length_)) path.labels[t] = labels[n];
        if (t < branch.merged) path.rivals[t] = rivals[n], path.margins[t] = margins[n];
      }
    }
  }

  // The best fork of this path that follows `last`.
  CRF_DEVICE Choice<Scalar> fork_after(Choice<Scalar> last, Path<Scalar> path,
                                       int64_t count) const {
    Choice<Scalar> best;
    CRF_UNROLL_BY(4)
    for (int64_t t = threadIdx.x; t < count; t += blockDim.x) best.offer(path.fork(t), last);
    const Scalar top = block_reduce(best.value, Max{});
    const double negated = best.value == top ? -double(best.index) : -kInfinity<double>;
    return {top, -int64_t(block_reduce(negated, Max{}))};
  }

  CRF_DEVICE double sum_along(int rank) const {
    Work<Scalar> tagged = work_;
    tagged.tags = paths_[rank].labels - first_;
    double sum = 0;
    CRF_UNROLL_BY(4)
    for (int64_t t = threadIdx.x; t < length_; t += blockDim.x) {
      sum += tagged.path_term(blockIdx.x, first_, length_, first_ + t);
    }
    return block_reduce(sum, Add{});
  }

  // Without labels, it writes kIgnoredTag.
  CRF_DEVICE void write(int rank, const int* labels) const {
    int64_t* const tags = tags_ + rank * work_.problem.layout.tokens;
    CRF_UNROLL_BY(4)
    for (int64_t t = threadIdx.x; t < length_; t += blockDim.x) {
      tags[work_.tokens[first_ + t]] = labels ? labels[t] : kIgnoredTag;
    }
  }

  CRF_DEVICE void report(int rank, Scalar score) const {
    if (threadIdx.x == 0) scores_[rank * work_.problem.layout.sequences] = score;
  }

  const Work<Scalar>& work_;
  const Scratch<Scalar>& scratch_;
  const int64_t first_, length_;  // in slots
  const Paths<Scalar> paths_;
  Fork* const forks_;
  int64_t* const tags_;
  Scalar* const scores_;
};

template <class Scalar>
CRF_KERNEL(kSearchThreads)
void search_kernel(Work<Scalar> work, Scratch<Scalar> scratch, int64_t* tags, Scalar* scores) {
  BlockSearch<Scalar>(work, scratch, tags, scores).run();
}

// Lays out its scratch memory on `arena`; run() needs an arena that has memory.
template <class Scalar>
class TopK {
 public:
  TopK(const Queue& queue, const Problem<Scalar>& problem, int k, Arena& arena)
      : queue_(queue), work_(problem, chunks_for(queue, problem), problem.labels, arena) {
    const int64_t slots = problem.layout.tokens, sequences = problem.layout.sequences;
    scratch_.k = k;
    scratch_.pointers = {
        arena.take<uint16_t>(slots * problem.labels),
        arena.take<uint16_t>(work_.chunks > 1 ? work_.spans() * problem.labels : 0),
        arena.take<int>(sequences)};
    scratch_.deltas = arena.take<Scalar>(slots * problem.labels);
    scratch_.paths = {arena.take<int>(k * slots), arena.take<uint16_t>(k * slots),
                      arena.take<Scalar>(k * slots)};
    scratch_.forks = arena.take<Fork>(k > kMostSharedPaths ? 2 * sequences * k : 0);
    work_.tags = scratch_.paths.labels;  // Viterbi decodes into rank 0
  }

  // tags: [k, tokens]. scores: [k, sequences].
  void run(int64_t* tags, Scalar* scores) const {
    const Layout& layout = work_.problem.layout;
    decode(tags, scores);
    const int64_t later = scratch_.k - 1, most = later * std::max(layout.tokens, layout.sequences);
    const int parts = int(std::max<int64_t>(work_.mean_length() / kSeedPositions, 1));
    const int64_t blocks = std::max(layout.sequences * parts, most / kMostBlanks);
    launch(queue_, {later ? blocks : 0, kSeedThreads}, seed_kernel<Scalar>, work_, scratch_, parts,
           tags, scores);

    // Up to 128 positions get one warp, whose reductions need no barrier.
    const int64_t wanted = round_up<int64_t>(work_.mean_length() / 4, kWarp);
    const int threads = int(std::clamp(wanted, int64_t(kWarp), int64_t(kSearchThreads)));
    const size_t forks = scratch_.k <= kMostSharedPaths ? 2 * scratch_.k : 0;
    const size_t shared_bytes = sizeof(ReductionSpace) + sizeof(Branch) + forks * sizeof(Fork);
    launch(queue_, {layout.sequences, threads, shared_bytes}, search_kernel<Scalar>, work_,
           scratch_, tags, scores);
  }

 private:
  // Rank 0, by Viterbi's own kernels around the forward pass.
  void decode(int64_t* tags, Scalar* scores) const {
    const Problem<Scalar>& problem = work_.problem;
    index(queue_, work_, {});
    gather<Recursion::viterbi>(queue_, work_, {nullptr, tags});
    if (work_.chunks > 1) find_borders<true>(queue_, work_, false);
    with_product<Best<Scalar>>(problem, [&]<class Product>(Product*) {
      const Grid grid = Product::grid(queue_, work_.spans(), problem);
      launch(queue_, grid, forward_kernel<Scalar, Product>, work_, scratch_.pointers,
             scratch_.deltas, grid.shared_bytes);
    });
    const int run = std::min(kWalkPointers / problem.labels, 256);
    const size_t shared_bytes =
        sizeof(ReductionSpace) + run * (problem.labels + 1) * sizeof(uint16_t);
    launch(queue_, {work_.spans(), kWalkThreads, shared_bytes}, walk_back_kernel<Scalar>, work_,
           scratch_.pointers, run, tags, scores);
    if (work_.chunks > 1) {
      launch(queue_, {problem.layout.sequences, 1024, sizeof(ReductionSpace)}, score_kernel<Scalar>,
             work_, scores);
    }
  }

  const Queue queue_;
  Work<Scalar> work_;
  Scratch<Scalar> scratch_;
};

}  // namespace crf::nbest::cuda
