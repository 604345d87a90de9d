// The topics of the franchise: which slots are live, and where a new topic would go.
#pragma once

#include <algorithm>
#include <functional>
#include <numeric>
#include <span>
#include <vector>

#include "topics/cpu/lottery.h"
#include "topics/cpu/problem.h"

namespace crf::topics {

class Menu {
 public:
  // Gives the same counts with more slots.
  using Widen = std::function<Counts()>;

  // A `pinned` slot stays empty if its topic dies, since another worker may be using that topic.
  Menu(Counts counts, std::span<const bool> pinned, double gamma, Widen widen)
      : counts(counts), pinned_(pinned), gamma_(float(gamma)), widen_(widen) {
    tables = std::accumulate(counts.of_tables, counts.of_tables + counts.slots, int64_t(0));
    survey();
  }

  // It may move `counts`.
  void count_table(int topic, int change) {
    tables += change;
    prior[topic] = float(counts.of_tables[topic] += change);
    if (topic == fresh || counts.of_tables[topic] == 0) survey();
  }

  Counts counts;
  int64_t tables;
  int fresh;                 // the first free slot
  int used;                  // a multiple of kLanes, above every live slot and the fresh one
  std::vector<float> prior;  // each topic's tables, and gamma in the fresh slot

 private:
  void survey() {
    const auto is_free = [&](int k) {
      return counts.of_tables[k] == 0 && !(k < std::ssize(pinned_) && pinned_[k]);
    };
    for (fresh = 0; fresh < counts.slots && !is_free(fresh);) ++fresh;
    if (fresh == counts.slots) counts = widen_();
    int last = counts.slots - 1;
    while (last > fresh && counts.of_tables[last] == 0) --last;
    used = (last / kLanes + 1) * kLanes;
    prior.assign(counts.of_tables, counts.of_tables + counts.slots);
    prior[fresh] = gamma_;
  }

  const std::span<const bool> pinned_;
  const float gamma_;
  const Widen widen_;
};

}  // namespace crf::topics
