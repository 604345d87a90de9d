// Carves a kernel pipeline's scratch arrays out of one allocation.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/layout.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace crf::cuda {

// Lay the arrays out twice: on an empty arena to learn bytes(), then on memory of that size.
class Arena {
 public:
  Arena() = default;
  explicit Arena(void* memory) : memory_(static_cast<char*>(memory)) {}

  template <class Element>
  Element* take(int64_t count) {
    const size_t begin = bytes_, end = begin + count * sizeof(Element);
    bytes_ = round_up(end + 1, kAlignment);
    if (!memory_) return nullptr;
#ifdef __SANITIZE_ADDRESS__  // under emulation, the gap after each array is a red zone
    ASAN_UNPOISON_MEMORY_REGION(memory_ + begin, end - begin);
    ASAN_POISON_MEMORY_REGION(memory_ + end, bytes_ - end);
#endif
    return reinterpret_cast<Element*>(memory_ + begin);
  }

  size_t bytes() const { return bytes_; }

 private:
  static constexpr size_t kAlignment = 256;
  char* memory_ = nullptr;
  size_t bytes_ = 0;
};

}  // namespace crf::cuda
