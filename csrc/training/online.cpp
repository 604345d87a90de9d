// The CPU engine for the averaged perceptron and passive-aggressive updates. It shares the working
// copy's layout, and the sums of scores, with the engine for SGD.
#include "training/cpu/online.h"

#include "training/cpu/decoder.h"
#include "training/cpu/rows.h"

namespace crf::training::cpu {
namespace {

class Corrector final : public OnlineEngine {
 public:
  Corrector(const Task<float>& task, const OnlineRule& rule, const Threads& threads,
            std::vector<Owned> owned = {})
      : rule_(rule),
        offsets_(task.corpus.offsets, task.corpus.offsets + task.corpus.sequences + 1),
        tags_(task.tags, task.tags + task.corpus.tokens),
        ends_(task.ends, task.ends + (task.ends ? 2 * task.labels : 0)),
        sequence_weights_(task.weights, task.weights + (task.weights ? task.corpus.sequences : 0)),
        free_pairs_(rule.free_pairs, rule.free_pairs + task.labels * task.labels),
        slots_(task, owned),
        entries_(task, slots_, owned, threads),
        decoder_(slots_) {
    std::fill_n(weights_.reserve(slots_.size), slots_.size, 0.f);
    std::fill_n(sums_.reserve(slots_.size), slots_.size, 0.0);
    std::fill_n(difference_.reserve(slots_.size), slots_.size, 0.f);
  }

  void load(Weights<const float> weights, Weights<const double> sums,
            const Threads& threads) override {
    slots_.for_each_weight(threads, [&](int64_t n, int64_t slot) {
      weights_.data()[slot] = weights.weight[n], sums_.data()[slot] = sums.weight[n];
    });
    slots_.for_each_transition([&](int pair, int column) {
      transitions()[column] = weights.transitions[pair];
      sums_.data()[slots_.transitions.first_slot + column] = sums.transitions[pair];
      if (!slots_.has_edges()) decoder_.set_transition(pair, weights.transitions[pair]);
    });
  }

  void store(Weights<float> weights, Weights<double> sums, const Threads& threads) const override {
    slots_.for_each_weight(threads, [&](int64_t n, int64_t slot) {
      weights.weight[n] = weights_.data()[slot], sums.weight[n] = sums_.data()[slot];
    });
    std::fill_n(weights.transitions, free_pairs_.size(), 0.f);
    std::fill_n(sums.transitions, free_pairs_.size(), 0.0);
    slots_.for_each_transition([&](int pair, int column) {
      weights.transitions[pair] = transitions()[column];
      sums.transitions[pair] = sums_.data()[slots_.transitions.first_slot + column];
    });
  }

  double run(std::span<const int64_t> order, int64_t first_step) override {
    double loss = 0;
    for (size_t n = 0; n < order.size(); ++n) {
      if (n + 2 < order.size()) {
        entries_.prefetch_offsets(order[n + 2]);
        __builtin_prefetch(&offsets_[order[n + 2]]);
        entries_.prefetch_start(order[n + 1]);
        __builtin_prefetch(tags_.data() + offsets_[order[n + 1]]);
      }
      loss += step(order[n], first_step + n);
    }
    return loss;
  }

 private:
  // The gold labels of a sequence, and the best ones under the present weights.
  struct Paths {
    const int32_t *gold, *best;
    int64_t length;

    bool differ_at(int64_t t) const { return gold[t] != best[t]; }
    bool differ_into(int64_t t) const { return t > 0 && (differ_at(t - 1) || differ_at(t)); }
  };

  struct Change {
    int64_t slot;
    float amount;
  };

  float* transitions() const { return weights_.data() + slots_.transitions.first_slot; }

  // Returns the sequence's loss.
  double step(int64_t sequence, int64_t number) {
    const int64_t length = offsets_[sequence + 1] - offsets_[sequence];
    const double weight = sequence_weights_.empty() ? 1 : sequence_weights_[sequence];
    if (length == 0 || weight == 0) return 0;
    int32_t* const best = path_.reserve(length);
    const float* const scores = score(sequence, length);
    if (!decoder_.decode(scores, length, best)) return NAN;
    const Paths paths{tags_.data() + offsets_[sequence], best, length};
    int64_t wrong = 0;
    for (int64_t t = 0; t < length; ++t) wrong += paths.differ_at(t);
    if (wrong == 0) return 0;

    const double norm = subtract(sequence, paths);
    if (rule_.is_perceptron) {
      move(weight, number);
      return weight * wrong / length;
    }
    const double cost = lead(scores, paths) + (rule_.error_sensitive ? std::sqrt(wrong) : 1);
    if (norm > 0) move(weight * std::min(rule_.most, cost / (norm + rule_.slack)), number);
    return weight * cost;
  }

  // [length, row_width]
  const float* score(int64_t sequence, int64_t length) {
    const int width = slots_.row_width, labels = slots_.labels;
    float* const scores = scores_.reserve(length * width);
    std::fill_n(scores, length * width, 0.f);
    for (int64_t t = 1; slots_.has_edges() && t < length; ++t) {
      std::copy_n(transitions(), slots_.transitions.width, scores + t * width);
    }
    for (int kind = 0; kind < kKinds; ++kind) {
      const EntryList<float> list = entries_.of(sequence, kind, 0, entries_.shards());
      if (list.count) UnitPass<float>(slots_, kind, list, weights_.data(), scores).sum();
    }
    float *const first = scores + slots_.first_state(), *const last = first + (length - 1) * width;
    for (int j = 0; j < labels && !ends_.empty(); ++j) {
      first[j] += ends_[j];
      last[j] += ends_[labels + j];
    }
    return scores;
  }

  // The best path's score less the gold one's.
  double lead(const float* scores, Paths paths) const {
    double total = 0;
    for (int64_t t = 0; t < paths.length; ++t, scores += slots_.row_width) {
      const auto score_of = [&](const int32_t* path) {
        const int column = t > 0 ? decoder_.column_of(path[t - 1], path[t]) : -1;
        const double pair = column < 0 ? 0 : (slots_.has_edges() ? scores : transitions())[column];
        return pair + scores[slots_.first_state() + path[t]];
      };
      if (paths.differ_at(t) || paths.differ_into(t)) {
        total += score_of(paths.best) - score_of(paths.gold);
      }
    }
    return std::max(total, 0.0);
  }

  // Lists the gold path's features less the best one's in changes_, and returns their squared norm.
  double subtract(int64_t sequence, Paths paths) {
    changes_.clear();
    for (int kind = 0; kind < kKinds; ++kind) {
      const auto [entries, values, count] = entries_.of(sequence, kind, 0, entries_.shards());
      for (int64_t n = 0; n < count; ++n) {
        const auto [unit, t] = entries[n];
        const bool states = kind != kPairRow && paths.differ_at(t);
        const bool pairs = kind != kStateRow && slots_.has_edges() && paths.differ_into(t);
        if (!states && !pairs) continue;
        const float value = values ? values[n] : 1;
        for (const auto [path, amount] : {std::pair(paths.gold, value), {paths.best, -value}}) {
          if (states) note(kind, unit, slots_.first_state() + path[t], amount);
          if (pairs) note(kind, unit, decoder_.column_of(path[t - 1], path[t]), amount);
        }
      }
    }
    for (int64_t t = 1; t < paths.length; ++t) {
      if (!paths.differ_into(t)) continue;
      for (const auto [path, amount] : {std::pair(paths.gold, 1.f), {paths.best, -1.f}}) {
        if (!free_pairs_[path[t - 1] * slots_.labels + path[t]]) continue;
        note(slots_.transitions.first_slot + decoder_.column_of(path[t - 1], path[t]), amount);
      }
    }
    return merge_changes();
  }

  // For the unit's weight that scores this column of a token's scores, if it has one.
  void note(int kind, int64_t unit, int column, float amount) {
    if (column < 0) return;
    const Units& units = slots_.units[kind];
    if (kind == kPiece) {
      for (int n = 0; n < kPieceWidth; ++n) {
        if (slots_.piece_columns[unit * kPieceWidth + n] != column) continue;
        note(units.slot(unit) + n, amount);
      }
      return;
    }
    const unsigned at = column - units.first_column;
    if (units.masks.empty() ||
        units.masks[unit * units.mask_words() + at / kMaskBits] >> at % kMaskBits & 1) {
      note(units.slot(unit) + at, amount);
    }
  }

  void note(int64_t slot, float amount) {
    __builtin_prefetch(difference_.data() + slot, 1);
    __builtin_prefetch(sums_.data() + slot, 1);
    changes_.push_back({slot, amount});
  }

  // The first change of each slot takes the amounts of all. Returns the sum of their squares.
  double merge_changes() {
    float* const difference = difference_.data();
    for (const Change change : changes_) difference[change.slot] += change.amount;
    double norm = 0;
    for (Change& change : changes_) {
      change.amount = std::exchange(difference[change.slot], 0);
      norm += double(change.amount) * change.amount;
    }
    return norm;
  }

  void move(double size, int64_t number) {
    for (const auto [slot, amount] : changes_) {
      const float moved = weights_.data()[slot] += float(size * amount);
      sums_.data()[slot] += size * amount * number;
      const int64_t pair = slot - slots_.transitions.first_slot;  // they come last
      if (pair >= 0 && !slots_.has_edges()) decoder_.set_transition(pair, moved);
    }
  }

  const OnlineRule rule_;
  const std::vector<int64_t> offsets_;
  const std::vector<int32_t> tags_;
  const std::vector<float> ends_, sequence_weights_;
  const std::vector<uint8_t> free_pairs_;
  const Slots slots_;
  const Entries<float> entries_;
  Decoder decoder_;
  Buffer<float> weights_, difference_;  // [slots]; the second is all 0 between steps
  Buffer<double> sums_;
  Buffer<float> scores_;
  Buffer<int32_t> path_;
  std::vector<Change> changes_;
};

}  // namespace

std::unique_ptr<OnlineEngine> make_online_engine(const Task<float>& task, const OnlineRule& rule,
                                                 const Threads& threads) {
  return std::make_unique<Corrector>(task, rule, threads);
}

}  // namespace crf::training::cpu
