// What the samplers read and write.
#pragma once

#include <cstdint>

namespace crf::topics {

// Slots come in multiples of the widest vector.
inline constexpr int kSlotMultiple = 16;
inline constexpr int32_t kUnseated = -1;

struct Concentrations {
  double alpha, gamma, beta;
};

// A topic lives in a slot, and is dead if it has no table.
struct Counts {
  int32_t* of_words;   // [vocabulary, slots]
  int32_t* of_tokens;  // [slots]
  int32_t* of_tables;  // [slots]
  int64_t vocabulary;
  int slots;

  int32_t* row(int32_t word) const { return of_words + int64_t(word) * slots; }

  void prefetch(int32_t word, int used) const {
    for (int k = 0; k < used; k += kSlotMultiple) __builtin_prefetch(row(word) + k);
  }
};

}  // namespace crf::topics
