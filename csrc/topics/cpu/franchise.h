// A Gibbs sweep over one document of the Chinese restaurant franchise: every token's table, and
// then every table's topic, in proportion to m_k f_k(its words), or to gamma for a new one.
#pragma once

#include "topics/cpu/likelihood.h"
#include "topics/cpu/seating.h"

namespace crf::topics {

class Franchise {
 public:
  Franchise(Menu& menu, const float* frequencies, Concentrations settings, uint64_t seed)
      : menu_(menu),
        seating_(menu, frequencies, settings, Random(~seed)),
        beta_(settings.beta),
        random_(seed) {}

  // Equal words must be adjacent. Tokens that are kUnseated take their first seat.
  void sweep(std::span<const int32_t> words, std::span<int32_t> tables, std::span<int32_t> topics) {
    seating_.reseat(words, tables, topics, random_);
    group_by_table(words, tables);
    for (size_t t = 0; t < served_.size(); ++t) {
      served_[t] = serve({&grouped_[starts_[t]], size_t(starts_[t + 1] - starts_[t])}, served_[t]);
    }
    for (size_t i = 0; i < words.size(); ++i) topics[i] = served_[tables[i]];
  }

 private:
  // Draws the topic of a table that had `topic`.
  int serve(std::span<const int32_t> words, int topic) {
    count(words, topic, -1);
    topic = likelihood_.draw(random_.uniform(), menu_.counts, menu_.used, words, menu_.prior.data(),
                             beta_);
    count(words, topic, 1);
    return topic;
  }

  void count(std::span<const int32_t> words, int topic, int change) {
    const Counts counts = menu_.counts;
    for (const int32_t word : words) counts.row(word)[topic] += change;
    counts.of_tokens[topic] += change * int(words.size());
    menu_.count_table(topic, change);
  }

  // Renumbers the tables by their first tokens, so that the order of the scan has no memory.
  void group_by_table(std::span<const int32_t> words, std::span<int32_t> tables) {
    numbers_.assign(seating_.tables(), kUnseated);
    next_.resize(seating_.tables());
    served_.clear();
    starts_.assign(1, 0);
    grouped_.resize(words.size());
    for (size_t i = 0; i < words.size(); ++i) {
      const int table = tables[i];
      if (numbers_[table] == kUnseated) {
        numbers_[table] = int(served_.size());
        served_.push_back(seating_.topic_of(table));
        next_[table] = starts_.back();
        starts_.push_back(starts_.back() + seating_.size_of(table));
      }
      tables[i] = numbers_[table];
      grouped_[next_[table]++] = words[i];
    }
  }

  Menu& menu_;
  Seating seating_;
  const float beta_;
  Random random_;
  std::vector<int32_t> numbers_, served_, starts_, next_, grouped_;
  TableLikelihood likelihood_;
};

}  // namespace crf::topics
