// The check of CSR offsets that are in host memory.
#pragma once

#include "core/binding.h"

namespace crf {

// offsets: [count + 1]
inline void check_offsets(const int64_t* offsets, int64_t count, int64_t total, const char* name) {
  int64_t falls = 0;
  for (int64_t n = 0; n < count; ++n) falls += offsets[n + 1] < offsets[n];
  require(offsets[0] == 0 && offsets[count] == total && falls == 0, name, " must rise from 0 to ",
          total);
}

}  // namespace crf
