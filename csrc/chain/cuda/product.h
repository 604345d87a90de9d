// The step of every recursion: a block multiplies a vector, spread over its threads, by a matrix.
//
// Thread n owns labels n, n + kTileLabels, ...: kOwned of them. apply() takes the vector's owned
// entries and gives those of the product. With a key, it also returns the block's largest key,
// which rides on the same barrier.
#pragma once

#include "chain/cuda/work.h"

namespace crf::chain::cuda {

inline constexpr int kTileLabels = 512;

// Calls visit(n, label) for each label that this thread owns.
template <int Owned, class Visit>
CRF_DEVICE void for_owned(int labels, const Visit& visit) {
  const int first = threadIdx.x, left = labels - first;
  CRF_UNROLL
  for (int n = 0; n < Owned; ++n) {
    if (n * kTileLabels < left) visit(n, int64_t(first) + n * kTileLabels);
  }
}

template <class Scalar>
struct Total {
  static constexpr Scalar kNothing = 0;
  Scalar value = 0;

  static CRF_DEVICE Scalar element(Scalar stored, Scalar) { return stored; }
  CRF_DEVICE void add(Scalar left, Scalar right, int) { value += left * right; }
  CRF_DEVICE void merge(Total later) { value += later.value; }
};

// Terms come in rising order of index, so the lowest index wins a tie. The matrix loses its peak,
// so that a common offset costs no precision.
template <class Scalar>
struct Best {
  static constexpr Scalar kNothing = -kInfinity<Scalar>;
  Scalar value = kNothing;
  int index = 0;

  static CRF_DEVICE Scalar element(Scalar stored, Scalar peak) { return stored - peak; }
  CRF_DEVICE void add(Scalar left, Scalar right, int at) { merge({left + right, at}); }
  CRF_DEVICE void merge(Best later) {
    const bool better = later.value > value;
    value = better ? later.value : value;
    index = better ? later.index : index;
  }
};

template <class Scalar>
struct alignas(16) Quad {
  Scalar at[4];
};

// The matrix lives in registers, a column a thread. Up to 32 labels, the block is a single warp.
template <class Scalar, class Sum, int Padded>
class RegisterProduct {
 public:
  static constexpr int kThreads = round_up(Padded, kWarp), kOwned = 1, kAhead = 4;
  static constexpr bool kStreams = false;

  static Grid grid(const Queue&, int64_t blocks, int, bool) {
    return {blocks, kThreads, sizeof(ReductionSpace) + 2 * sizeof(Board)};
  }

  CRF_DEVICE RegisterProduct(int labels, size_t) : labels_(labels) {}

  CRF_DEVICE void load(const Scalar* matrix, Scalar peak = 0) {
    CRF_UNROLL
    for (int i = 0; i < Padded; ++i) {
      const bool inside = i < labels_ && int(threadIdx.x) < labels_;
      column_[i] = inside ? Sum::element(matrix[i * labels_ + threadIdx.x], peak) : 0;
    }
  }

  template <bool Keyed>
  CRF_DEVICE unsigned apply(const Scalar (&vector)[1], Sum (&product)[1], unsigned key) {
    // Two boards take turns, so one barrier a step is enough.
    Board& board = shared_after_reduction<Board>()[turn_ ^= 1];
    board.quads[threadIdx.x / 4].at[threadIdx.x % 4] = vector[0];
    if constexpr (Keyed) key = warp_max(key);
    if constexpr (kThreads == kWarp) {
      sync_warp();
    } else {
      if (Keyed && lane_index() == 0) board.keys[warp_index()] = key;
      sync_block();
      CRF_UNROLL
      for (int warp = 0; Keyed && warp < kThreads / kWarp; ++warp) {
        key = std::max(key, board.keys[warp]);
      }
    }
    constexpr int kChains = 4;  // independent sums, each over a run of rows
    Sum sums[kChains];
    CRF_UNROLL
    for (int q = 0; q < Padded / 4; ++q) {
      const Quad<Scalar> quad = board.quads[q];
      CRF_UNROLL
      for (int i = 4 * q; i < 4 * q + 4; ++i) {
        sums[i / (Padded / kChains)].add(quad.at[i % 4], column_[i], i);
      }
    }
    sums[0].merge(sums[1]), sums[2].merge(sums[3]), sums[0].merge(sums[2]);
    product[0] = sums[0];
    return key;
  }

 private:
  struct Board {
    Quad<Scalar> quads[kThreads / 4];
    unsigned keys[4];
  };

  Scalar column_[Padded];
  int labels_, turn_ = 0;
};

// As many rows of the matrix as fit stay in shared memory, and the rest stream in at every step.
// With few labels, groups of threads split the rows; with many, a thread takes a tile of columns.
template <class Scalar, class Sum, int Owned>
class MemoryProduct {
 public:
  static constexpr int kThreads = Owned == 1 ? 1024 : kTileLabels;
  static constexpr int kOwned = Owned, kAhead = Owned == 1 ? 1 : 0;
  static constexpr bool kStreams = true;  // load() may be called at every step

  static Grid grid(const Queue& queue, int64_t blocks, int labels, bool resident) {
    const int threads = std::min(kThreads + 0, groups(labels) * round_up(labels, kWarp));
    const size_t row_bytes = labels * sizeof(Scalar), fixed = fixed_bytes(labels);
    const size_t rows = std::min<size_t>(labels, (queue.shared_bytes - fixed) / row_bytes);
    if (fixed > queue.shared_bytes) {
      throw std::invalid_argument("this GPU has too little shared memory for so many labels");
    }
    return {blocks, threads, fixed + (resident && Owned == 1 ? rows * row_bytes : 0)};
  }

  CRF_DEVICE MemoryProduct(int labels, size_t shared_bytes) : labels_(labels) {
    const int rows = int((shared_bytes - fixed_bytes(labels)) / (labels * sizeof(Scalar)));
    resident_ = rows / 4 * 4;
  }

  CRF_DEVICE void load(const Scalar* matrix, Scalar peak = 0) {
    matrix_ = matrix, peak_ = peak;
    for (int n = threadIdx.x; n < resident_ * labels_; n += blockDim.x) cache()[n] = matrix[n];
  }

  template <bool Keyed>
  CRF_DEVICE unsigned apply(const Scalar (&vector)[Owned], Sum (&product)[Owned], unsigned key) {
    for_owned<Owned>(labels_, [&](int n, int64_t j) { entries()[j] = vector[n]; });
    if constexpr (Keyed) {
      key = warp_max(key);
      if (lane_index() == 0) keys()[warp_index()] = key;
    }
    sync_block();
    if constexpr (Keyed) key = warp_max(lane_index() < warp_count() ? keys()[lane_index()] : 0u);

    if constexpr (Owned == 1) {
      const int width = round_up(labels_, kWarp), count = groups(labels_);
      const int group = threadIdx.x / width, column = threadIdx.x % width;
      // Every group takes its share of both parts, so that all wait on memory equally.
      Sum near, far;
      if (column < labels_) {
        add_share(far, matrix_, column, resident_, labels_, group, count);
        add_share(near, cache(), column, 0, resident_, group, count);
      }
      partials()[threadIdx.x] = near;
      partials()[blockDim.x + threadIdx.x] = far;
      sync_block();
      product[0] = Sum{};
      for (int n = 0; group == 0 && n < 2 * count; ++n) {
        product[0].merge(partials()[n * width + column]);
      }
    } else {
      for_owned<Owned>(labels_, [&](int n, int64_t) { product[n] = Sum{}; });
      const Scalar* row = matrix_;
      CRF_UNROLL_BY(1)
      for (int i = 0; i < labels_; ++i, row += labels_) {
        const Scalar entry = entries()[i];
        for_owned<Owned>(labels_, [&](int n, int64_t j) {
          product[n].add(entry, Sum::element(row[j], peak_), i);
        });
      }
      sync_block();
    }
    return key;
  }

 private:
  static CRF_HOST_DEVICE int groups(int labels) {
    return std::max(1, std::min(kThreads / round_up(labels, kWarp), std::min(labels / 16, 4)));
  }
  static CRF_HOST_DEVICE size_t partial_count(int labels) {
    return Owned == 1 ? 2 * groups(labels) * round_up(labels, kWarp) : 0;
  }
  static CRF_HOST_DEVICE size_t fixed_bytes(int labels) {
    return sizeof(ReductionSpace) + kWarp * sizeof(unsigned) +
           round_up(labels, 4) * sizeof(Scalar) + partial_count(labels) * sizeof(Sum);
  }

  CRF_DEVICE unsigned* keys() const { return shared_after_reduction<unsigned>(); }
  CRF_DEVICE Scalar* entries() const { return reinterpret_cast<Scalar*>(keys() + kWarp); }
  CRF_DEVICE Sum* partials() const {
    return reinterpret_cast<Sum*>(entries() + round_up(labels_, 4));
  }
  CRF_DEVICE Scalar* cache() const {
    return reinterpret_cast<Scalar*>(partials() + partial_count(labels_));
  }

  // Adds one of `parts` runs of the rows [first, last), where `first` is a multiple of 4.
  CRF_DEVICE void add_share(Sum& sum, const Scalar* matrix, int column, int first, int last,
                            int part, int parts) const {
    const int size = round_up(ceil_div(last - first, parts), 4);
    int i = first + part * size;
    const int end = std::min(i + size, last);
    const Scalar* element = matrix + i * labels_ + column;
    CRF_UNROLL_BY(4)
    for (; i + 4 <= end; i += 4, element += 4 * labels_) {
      const Quad<Scalar> quad = *reinterpret_cast<const Quad<Scalar>*>(entries() + i);
      CRF_UNROLL
      for (int n = 0; n < 4; ++n) {
        sum.add(quad.at[n], Sum::element(element[n * labels_], peak_), i + n);
      }
    }
    for (; i < end; ++i, element += labels_)
      sum.add(entries()[i], Sum::element(*element, peak_), i);
  }

  const Scalar* matrix_ = nullptr;
  Scalar peak_ = 0;
  int labels_, resident_;
};

// Calls body(static_cast<Product*>(nullptr)) with the product that suits the problem.
template <class Sum, class Scalar, class Body>
void with_product(const Problem<Scalar>& problem, const Body& body) {
  const auto in_registers = [&]<int Padded>() {
    const bool fits = !problem.per_position && problem.labels <= Padded;
    if (fits) body(static_cast<RegisterProduct<Scalar, Sum, Padded>*>(nullptr));
    return fits;
  };
  if (in_registers.template operator()<8>() || in_registers.template operator()<16>() ||
      in_registers.template operator()<24>() || in_registers.template operator()<32>() ||
      in_registers.template operator()<64>()) {
    return;
  }
  if (problem.labels <= 1024) return body(static_cast<MemoryProduct<Scalar, Sum, 1>*>(nullptr));
  body(static_cast<MemoryProduct<Scalar, Sum, kMaxLabels / kTileLabels>*>(nullptr));
}

}  // namespace crf::chain::cuda
