// Reductions in a fixed order, so that results are repeatable. Every thread gets the result.
#pragma once

#include <cmath>
#include <cstring>

#include "core/cuda/primitives.h"

#ifdef __CUDACC__
#define CRF_PRAGMA(text) _Pragma(#text)
#define CRF_UNROLL_BY(count) CRF_PRAGMA(unroll count)
#else
#define CRF_UNROLL_BY(count)
#endif

namespace crf::cuda {

CRF_DEVICE int lane_index() { return threadIdx.x % kWarp; }
CRF_DEVICE int warp_index() { return threadIdx.x / kWarp; }
CRF_DEVICE int warp_count() { return blockDim.x / kWarp; }

struct Add {
  template <class Value>
  CRF_DEVICE Value operator()(Value a, Value b) const {
    return a + b;
  }
};

// Skips NaN.
struct Max {
  template <class Value>
  CRF_DEVICE Value operator()(Value a, Value b) const {
    return std::fmax(a, b);
  }
};

template <class Value, class Combine>
CRF_DEVICE Value warp_reduce(Value value, Combine combine) {
  CRF_UNROLL
  for (int mask = kWarp / 2; mask > 0; mask /= 2) value = combine(value, shuffle_xor(value, mask));
  return value;
}

// One instruction, on bits that are flipped to sort as the numbers do.
CRF_DEVICE float warp_reduce(float value, Max) {
  constexpr unsigned kSign = 0x80000000u;
  unsigned bits;
  value = std::fmax(value, -INFINITY);
  memcpy(&bits, &value, sizeof bits);
  bits = warp_max(bits & kSign ? ~bits : bits | kSign);
  bits = bits & kSign ? bits ^ kSign : ~bits;
  memcpy(&value, &bits, sizeof bits);
  return value;
}

// Shared memory for block_reduce. Kernels put it first in theirs.
struct alignas(16) ReductionSpace {
  double slots[kWarp];
};

// It is no barrier for a block of one warp.
template <class Value, class Combine>
CRF_DEVICE Value block_reduce(Value value, Combine combine) {
  value = warp_reduce(value, combine);
  if (warp_count() == 1) return value;
  double* slots = shared_memory<ReductionSpace>()->slots;
  if (lane_index() == 0) slots[warp_index()] = value;
  sync_block();
  value = Value(slots[0]);
  for (int warp = 1; warp < warp_count(); ++warp) value = combine(value, Value(slots[warp]));
  sync_block();
  return value;
}

template <class Element>
CRF_DEVICE Element* shared_after_reduction() {
  return reinterpret_cast<Element*>(shared_memory<ReductionSpace>() + 1);
}

}  // namespace crf::cuda
