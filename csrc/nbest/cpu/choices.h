// Vector searches for the next choice, among a position's labels or a path's forks.
#pragma once

#include "chain/cpu/matrix.h"
#include "nbest/search.h"

namespace crf::nbest::cpu {

using namespace crf::chain::cpu;

// The first label. worth(i) is the vector at label i, with -inf past the last label.
template <class Scalar, int Fixed, class Worth>
CRF_INLINE Choice<Scalar> best_label(Width<Scalar, Fixed> width, const Worth& worth) {
  Vector<Scalar> top = worth(0);
  for (int i = kLanes<Scalar>; i < width.padded(); i += kLanes<Scalar>) {
    top = simd::max(worth(i), top);
  }
  top = simd::max_across(top);
  for (int first = 0; first < width.padded(); first += 64) {
    uint64_t peaks = 0;
    for (int i = first; i < std::min(first + 64, width.padded()); i += kLanes<Scalar>) {
      peaks |= uint64_t(simd::equal_lanes(worth(i), top)) << (i - first);
    }
    if (peaks) return {top[0], std::min(first + std::countr_zero(peaks), width.labels - 1)};
  }
  return {};
}

// The first label that follows `own`. If that is the first of all, any other follows it.
template <bool OwnIsFirst, class Scalar, int Fixed, class Worth>
CRF_INLINE Choice<Scalar> label_after(Choice<Scalar> own, Width<Scalar, Fixed> width,
                                      const Worth& worth) {
  using Index = std::make_signed_t<simd::Bits<Scalar>>;
  Vector<Index> lanes;
  for (int n = 0; n < kLanes<Scalar>; ++n) lanes[n] = n;
  const Vector<Scalar> nothing = simd::broadcast(-kInfinity<Scalar>);
  return best_label(width, [&](int i) CRF_INLINE_LAMBDA {
    const Vector<Scalar> some = worth(i);
    if constexpr (OwnIsFirst) return lanes + i == Index(own.index) ? nothing : some;
    const Vector<Scalar> lower = some < own.value ? some : nothing;
    const Vector<Scalar> no_higher = some <= own.value ? some : nothing;
    return lanes + i > Index(own.index) ? no_higher : lower;
  });
}

// The first fork that follows `last`. The path's margins are padded with -inf to whole vectors.
template <class Scalar>
__attribute__((noinline)) Choice<Scalar> fork_after(Choice<Scalar> last, Path<Scalar> path,
                                                    int64_t count) {
  const Vector<Scalar> nothing = simd::broadcast(-kInfinity<Scalar>);
  const Vector<Scalar> bound = simd::broadcast(last.value);
  Vector<Scalar> below = nothing;
  for (int64_t t = 0; t < count; t += kLanes<Scalar>) {
    const Vector<Scalar> some = simd::load(path.margins + t);
    below = simd::max(some < bound ? some : nothing, below);
  }
  below = simd::max_across(below);
  below = below == nothing ? bound : below;

  // Only margins equal to the last or just below it can win, and there is usually one of each.
  Choice<Scalar> best;
  for (int64_t first = 0; first < count; first += 64) {
    uint64_t near = 0;
    for (int n = 0; n < std::min<int64_t>(count - first, 64); n += kLanes<Scalar>) {
      const Vector<Scalar> some = simd::load(path.margins + first + n);
      near |= uint64_t(simd::equal_lanes(some, bound) | simd::equal_lanes(some, below)) << n;
    }
    for (; near; near &= near - 1) best.offer(path.fork(first + std::countr_zero(near)), last);
  }
  return best;
}

}  // namespace crf::nbest::cpu
