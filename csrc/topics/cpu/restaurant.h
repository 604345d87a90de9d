// The tables of one document, a lane for each, with the counts of their topics beside them.
//
// A change is a comparison and an addition on whole vectors. So a draw has no branch to guess, and
// no vector is loaded from a store that was narrower than itself.
#pragma once

#include <vector>

#include "topics/cpu/lottery.h"
#include "topics/cpu/problem.h"

namespace crf::topics {

struct Tables {
  Integers numbers{}, topics{}, sizes{};  // a table of size 0 is free
  Integers of_tokens{}, of_word{};        // n_k, and n_kw for the word at hand

  // Of one token of that word. A true comparison is -1.
  CRF_INLINE void add(Integers table, Integers topic) {
    sizes -= numbers == table;
    of_tokens -= topics == topic;
    of_word -= topics == topic;
  }

  CRF_INLINE void remove(int table, int topic) {
    sizes += numbers == table;
    of_tokens += topics == topic;
    of_word += topics == topic;
  }

  CRF_INLINE bool is_free(int table) const {
    return simd::equal_lanes(as_floats(sizes), Floats{}) >> table % kLanes & 1;
  }

  CRF_INLINE Floats weights(float beta, float smoothing) const {
    return as_floats(sizes) * (as_floats(of_word) + beta) / (as_floats(of_tokens) + smoothing);
  }

  // `exponentials` over the weights, in one division.
  CRF_INLINE Floats times(Floats exponentials, float beta, float smoothing) const {
    return exponentials * (as_floats(of_tokens) + smoothing) /
           (as_floats(sizes) * (as_floats(of_word) + beta));
  }
};

class Restaurant {
 public:
  void clear() {
    blocks.clear();
    topics.clear();
  }

  // `table` is a free one, or the next.
  void lay(int table, int topic) {
    if (table == std::ssize(topics)) {
      topics.resize(table + kLanes, 0);
      blocks.push_back({.numbers = lane_numbers() + table});
    }
    blocks[table / kLanes].topics[table % kLanes] = topics[table] = topic;
  }

  // Each table's entry of a row of the counts.
  CRF_INLINE Integers gather(const int32_t* row, int block) const {
    const int32_t* const own = &topics[block * kLanes];
    return [&]<int... Lane>(std::integer_sequence<int, Lane...>) CRF_INLINE_LAMBDA {
      return Integers{row[own[Lane]]...};
    }(std::make_integer_sequence<int, kLanes>{});
  }

  std::vector<Tables> blocks;
  std::vector<int32_t> topics;  // the blocks' again, to be read one at a time
};

}  // namespace crf::topics
