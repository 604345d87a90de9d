// Where the positions of a batch of sequences lie in memory.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define CRF_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define CRF_HOST_DEVICE inline
#endif

namespace crf {

template <class Integer>
CRF_HOST_DEVICE constexpr Integer ceil_div(Integer value, Integer divisor) {
  return (value + divisor - 1) / divisor;
}

template <class Integer>
CRF_HOST_DEVICE constexpr Integer round_up(Integer value, Integer multiple) {
  return ceil_div(value, multiple) * multiple;
}

// Position t of a sequence is row token(sequence, t) of every per-token array.
struct Layout {
  int64_t sequences = 0;
  int64_t tokens = 0;                // rows in a per-token array
  int64_t padded_length = 0;         // unused when packed
  bool time_major = false;           // [T, B, ...] instead of [B, T, ...]
  const int64_t* offsets = nullptr;  // [sequences + 1] when packed

  static Layout padded(int64_t sequences, int64_t length, bool time_major = false) {
    return {sequences, sequences * length, length, time_major, nullptr};
  }
  static Layout packed(int64_t sequences, int64_t tokens, const int64_t* offsets) {
    return {sequences, tokens, 0, false, offsets};
  }

  CRF_HOST_DEVICE int64_t length(int64_t sequence) const {
    return offsets ? offsets[sequence + 1] - offsets[sequence] : padded_length;
  }
  // Tokens in earlier sequences.
  CRF_HOST_DEVICE int64_t tokens_before(int64_t sequence) const {
    return offsets ? offsets[sequence] : sequence * padded_length;
  }
  CRF_HOST_DEVICE int64_t token(int64_t sequence, int64_t t) const {
    return time_major ? t * sequences + sequence : tokens_before(sequence) + t;
  }
};

}  // namespace crf
