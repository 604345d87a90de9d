// Scratch memory for CPU kernels.
#pragma once

#include <cstdint>
#include <memory>
#include <new>

namespace crf {

// Uninitialised and aligned to a cache line. It only grows, and growing drops the contents.
template <class Element>
class Buffer {
 public:
  Element* reserve(int64_t count) {
    if (count > capacity_) {
      data_.reset();
      capacity_ = 0;
      data_.reset(static_cast<Element*>(::operator new(count * sizeof(Element), kAlignment)));
      capacity_ = count;
    }
    return data();
  }

  Element* data() const { return data_.get(); }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Release {
    void operator()(Element* data) const { ::operator delete(data, kAlignment); }
  };
  std::unique_ptr<Element, Release> data_;
  int64_t capacity_ = 0;
};

}  // namespace crf
