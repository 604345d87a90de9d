// Runs a kernel's workers on PyTorch's thread pool.
#pragma once

#include <exception>

#include "core/binding.h"

namespace crf {

// Runs work(0), ..., work(count - 1). An exception, such as std::bad_alloc, reaches the caller.
struct OnThreadPool {
  static int threads() { return torch::stable::get_num_threads(); }

  template <class Work>
  void operator()(int count, const Work& work) const {
    if (count == 1) return work(0);
    std::vector<std::exception_ptr> failures(count);
    torch::stable::parallel_for(0, count, 1, [&](int64_t begin, int64_t end) {
      try {
        for (int64_t worker = begin; worker < end; ++worker) work(int(worker));
      } catch (...) {
        failures[begin] = std::current_exception();
      }
    });
    for (const std::exception_ptr& failure : failures) {
      if (failure) std::rethrow_exception(failure);
    }
  }
};

}  // namespace crf
