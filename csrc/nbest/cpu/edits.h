// Where later paths differ from the best. Tags of every rank begin as one streaming copy of the
// best paths, whatever the layout and the mask, and are then edited in a few places.
#pragma once

#include <vector>

#include "chain/cpu/schedule.h"

namespace crf::nbest::cpu {

// One worker's edits of tags [k, tokens]. Workers share no cache line.
class alignas(64) Edits {
 public:
  Edits(int k, int64_t tokens) : tokens_(tokens), ends_(k) {}

  // A sequence's paths are added in order of rank, each by inherit(), add() and close().
  void begin_sequence() { ends_[0] = edits_.size(); }

  // Takes over the parent's edits, except at tokens `first` to `last`.
  void inherit(int rank, int parent, int64_t first, int64_t last) {
    if (parent == 0) return;
    for (size_t n = ends_[parent - 1]; n < ends_[parent]; ++n) {
      const int64_t token = int64_t(edits_[n] / chain::kMaxLabels) - parent * tokens_;
      if (token < first || token > last) add(rank, token, edits_[n] % chain::kMaxLabels);
    }
  }
  void add(int rank, int64_t token, int label) {
    edits_.push_back((rank * tokens_ + token) * chain::kMaxLabels + label);
  }
  void close(int rank) { ends_[rank] = edits_.size(); }

  // The sequence has only this many paths.
  void blank_from(int rank, chain::cpu::Sequence sequence) { blanks_.push_back({rank, sequence}); }

  void apply(int64_t* tags) const {
    for (const uint64_t edit : edits_) tags[edit / chain::kMaxLabels] = edit % chain::kMaxLabels;
    for (const auto& [first_rank, sequence] : blanks_) {
      for (int64_t rank = first_rank; rank < int64_t(ends_.size()); ++rank) {
        int64_t* const row = tags + rank * tokens_;
        for (int64_t t = 0; t < sequence.length; ++t) row[sequence.tokens[t]] = chain::kIgnoredTag;
      }
    }
  }

 private:
  int64_t tokens_;
  std::vector<uint64_t> edits_;  // the place in tags, times kMaxLabels, plus the label
  std::vector<size_t> ends_;     // [k], of each of the present sequence's paths in edits_
  std::vector<std::pair<int, chain::cpu::Sequence>> blanks_;
};

}  // namespace crf::nbest::cpu
