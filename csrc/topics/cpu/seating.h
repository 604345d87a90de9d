// Draws each token's table. With f_k(w) = (n_kw + beta) / (n_k + V beta), m_k tables of topic k
// among m in all, and s = alpha / (m + gamma), a token takes
//
//   a table of its own document   in proportion to  its size * f_k(w)
//   a new table of topic k                          s m_k f_k(w)
//   a new table of a new topic                      s gamma / V.
//
// A document has few tables, and new ones are rare. So the sum over topics is replaced by a bound,
//
//   sum_k m_k f_k(w) <= rho (n_w + K beta),  where rho >= m_k / (n_k + V beta) for every k,
//
// and is worked out only when a draw lands under that bound. A draw that lands in the slack is
// rejected and made again, so the distribution is exact.
#pragma once

#include "topics/cpu/menu.h"
#include "topics/cpu/random.h"

namespace crf::topics {

class Seating {
 public:
  // `frequencies` [vocabulary] are at least each word's count.
  Seating(Menu& menu, const float* frequencies, Concentrations settings)
      : menu_(menu),
        frequencies_(frequencies),
        settings_(settings),
        beta_(float(settings.beta)),
        smoothing_(float(settings.beta * double(menu.counts.vocabulary))) {}

  // `tables` come numbered in order of their first tokens, or kUnseated, and leave in any order.
  void reseat(std::span<const int32_t> words, std::span<int32_t> tables,
              std::span<const int32_t> topics, Random& random) {
    enter(tables, topics);
    for (size_t i = 0; i < words.size(); ++i) {
      if (i + kAhead < words.size()) menu_.counts.prefetch(words[i + kAhead], menu_.used);
      tables[i] = draw(words[i], tables[i], random);
    }
  }

  int tables() const { return int(tables_.size()); }
  int topic_of(int table) const { return tables_[table].topic; }

 private:
  static constexpr size_t kAhead = 4;
  static constexpr float kMargin = 1.001f;  // over the rounding of the bound and of the true sum

  struct Table {
    int32_t topic, size;
    float weight;  // its size, but 0 during a draw for one of its own tokens
    float through;
  };

  CRF_INLINE int draw(int32_t word, int own, Random& random) {
    int32_t* const row = menu_.counts.row(word);
    if (own == kUnseated || tables_[own].size == 1) [[unlikely]] {
      if (own != kUnseated) close(own, row);
      const double others = weigh_tables(row);
      return move(word, random.uniform() * (others + bound(word)), others, random);
    }
    // Most tokens stay. Trying that first makes no store wait for the draw, so tokens overlap.
    Table& table = tables_[own];
    const int topic = table.topic;
    const float inverse = inverses_[topic], weight = table.weight;
    const float without = 1 / (float(menu_.counts.of_tokens[topic] - 1) + smoothing_);
    const double stay = (weight - 1) * without * (float(--row[topic]) + beta_);
    inverses_[topic] = without;
    table.weight = 0;
    const double others = weigh_tables(row);
    const double point = random.uniform() * (stay + others + bound(word)) - stay;
    if (point < 0) {
      ++row[topic];
      inverses_[topic] = inverse;
      table.weight = weight;
      return own;
    }
    --menu_.counts.of_tokens[topic];
    table.weight = float(--table.size);
    return move(word, point, others, random);
  }

  // Seats a token that is out of the counts. `others` is what `weigh_tables` gave.
  CRF_INLINE int move(int32_t word, double point, double others, Random& random) {
    const int table = point < others ? table_at(point) : beyond(word, point - others, random);
    const int topic = tables_[table].topic;
    tables_[table].weight = float(++tables_[table].size);
    ++menu_.counts.row(word)[topic];
    inverses_[topic] = 1 / (float(++menu_.counts.of_tokens[topic]) + smoothing_);
    return table;
  }

  CRF_INLINE float weigh_tables(const int32_t* row) {
    const float *const inverses = inverses_.data(), beta = beta_;
    float sum = 0;
    for (Table& table : tables_) {
      sum += table.weight * inverses[table.topic] * (float(row[table.topic]) + beta);
      table.through = sum;
    }
    return sum;
  }

  CRF_INLINE int table_at(double point) const {
    int below = 0;
    for (const Table& table : tables_) below += table.through <= point;
    return below;
  }

  CRF_INLINE double bound(int32_t word) const { return slope_ * frequencies_[word] + intercept_; }

  // For a point under the bound.
  __attribute__((noinline)) int beyond(int32_t word, double point, Random& random) {
    const int32_t* const row = menu_.counts.row(word);
    const double old = share_ * lottery_.fill(menu_.used, [&](int k) {
      return load_as_floats(menu_.counts.of_tables + k) * simd::load(&inverses_[k]) *
             (load_as_floats(row + k) + beta_);
    });
    if (point >= old + new_topic_) {
      const double seated = weigh_tables(row);
      point = random.uniform() * (seated + old + new_topic_);
      if (point < seated) return table_at(point);
      point -= seated;
    }
    return open(point < old ? lottery_.slot_at(float(point / share_)) : menu_.fresh);
  }

  int open(int topic) {
    menu_.count_table(topic, 1);
    fit_slots();
    rho_ = std::max(rho_, float(menu_.counts.of_tables[topic]) / floors_[topic]);
    refresh_bound();
    const auto empty = std::ranges::find(tables_, 0, &Table::size);
    const int table = int(empty - tables_.begin());
    (empty == tables_.end() ? tables_.emplace_back() : *empty).topic = topic;
    return table;
  }

  void close(int table, int32_t* row) {
    const int topic = tables_[table].topic;
    tables_[table].weight = float(tables_[table].size = 0);
    --row[topic];
    inverses_[topic] = 1 / (float(--menu_.counts.of_tokens[topic]) + smoothing_);
    menu_.count_table(topic, -1);  // which never widens, so `row` stays
    refresh_bound();
  }

  void enter(std::span<const int32_t> tables, std::span<const int32_t> topics) {
    tables_.clear();
    for (size_t i = 0; i < tables.size(); ++i) {
      if (tables[i] == this->tables()) tables_.push_back({topics[i], 0, 0, 0});
      if (tables[i] != kUnseated) ++tables_[tables[i]].size;
    }
    fit_slots();
    const Counts& counts = menu_.counts;
    outside_.assign(counts.of_tokens, counts.of_tokens + counts.slots);
    for (Table& table : tables_) {
      table.weight = float(table.size);
      outside_[table.topic] -= table.size;
    }
    Floats rho{};
    for (int k = 0; k < counts.slots; k += kLanes) {
      const Floats floors = load_as_floats(&outside_[k]) + smoothing_;
      simd::store(&floors_[k], floors);
      simd::store(&inverses_[k], 1 / (load_as_floats(counts.of_tokens + k) + smoothing_));
      rho = simd::max(rho, load_as_floats(counts.of_tables + k) / floors);
    }
    rho_ = simd::max_across(rho)[0];
    refresh_bound();
  }

  void fit_slots() {
    inverses_.resize(menu_.counts.slots, 1 / smoothing_);
    floors_.resize(menu_.counts.slots, smoothing_);
    lottery_.reserve(menu_.counts.slots);
  }

  void refresh_bound() {
    share_ = settings_.alpha / (double(menu_.tables) + settings_.gamma);
    new_topic_ = share_ * settings_.gamma / double(menu_.counts.vocabulary);
    slope_ = share_ * rho_ * kMargin;
    intercept_ = slope_ * menu_.used * beta_ + new_topic_;
  }

  Menu& menu_;
  const float* const frequencies_;
  const Concentrations settings_;
  const float beta_, smoothing_;  // beta, and V beta
  float rho_;
  double share_, new_topic_, slope_, intercept_;  // s; s gamma / V; the bound as a line in n_w
  std::vector<Table> tables_;                     // an empty one waits to be used again
  std::vector<float> inverses_;                   // 1 / (n_k + V beta)
  std::vector<float> floors_;  // n_k + V beta without this document, so the least that it can be
  std::vector<int32_t> outside_;
  Lottery lottery_;
};

}  // namespace crf::topics
