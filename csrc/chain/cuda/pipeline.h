// The loop over time. A step is only some tens of instructions on one or two warps, so a branch or
// a wait for memory inside it would double its cost.
#pragma once

#include "chain/cuda/work.h"

namespace crf::chain::cuda {

// Runs step(load(true)) `count` times, and maintain() before every Period-th step.
//
// Loads run a batch of Ahead steps early, so they must not depend on earlier steps. Each call of
// load moves it on by one; past the end it is called with false, and must then read nothing.
template <int Ahead, int Period = 1, class Load, class Step, class Maintain = void (*)()>
CRF_DEVICE void pipelined(int64_t count, const Load& load, const Step& step,
                          const Maintain& maintain = nullptr) {
  constexpr int kBatch = Ahead ? Ahead : 1;
  static_assert(Period == 1 || Period % kBatch == 0);
  decltype(load(true)) current[kBatch], next[kBatch];
  CRF_UNROLL
  for (int n = 0; n < Ahead; ++n) next[n] = load(n < count);
  for (unsigned done = kBatch; count >= kBatch; count -= kBatch, done += kBatch) {
    const int coming = int(std::min<int64_t>(count - kBatch, kBatch));
    CRF_UNROLL
    for (int n = 0; n < kBatch; ++n) current[n] = Ahead ? next[n] : load(true);
    CRF_UNROLL
    for (int n = 0; n < Ahead; ++n) next[n] = load(n < coming);
    if constexpr (Period > 1) {
      if (done % Period == 0) maintain();
    }
    CRF_UNROLL
    for (int n = 0; n < kBatch; ++n) step(current[n]);
  }
  if constexpr (Ahead > 1) {
    CRF_UNROLL_BY(1)
    for (int left = int(count); left > 0; --left) {
      step(next[0]);
      CRF_UNROLL
      for (int n = 1; n < Ahead; ++n) next[n - 1] = next[n];
    }
  }
}

inline constexpr int kTileLabels = 512;

// A thread's part of a vector over labels: labels threadIdx.x + n * kTileLabels, for n < Owned.
template <class Value, int Owned>
struct Part {
  Value at[Owned];

  CRF_DEVICE Value& operator[](int n) { return at[n]; }
  CRF_DEVICE const Value& operator[](int n) const { return at[n]; }
};

// Which of a thread's Owned labels exist. Threads compute on all of them alike, and only their
// reads and writes are conditional. `own` points at the thread's first label in a row.
template <int Owned>
class Owner {
 public:
  CRF_DEVICE explicit Owner(int labels) : left_(labels - int(threadIdx.x)) {}

  CRF_DEVICE bool has(int n) const { return n * kTileLabels < left_; }

  template <class Visit>
  static CRF_DEVICE void each(const Visit& visit) {
    CRF_UNROLL
    for (int n = 0; n < Owned; ++n) visit(n);
  }

  template <class Value, class Stored>
  CRF_DEVICE Part<Value, Owned> read(const Stored* own, Value missing, bool wanted = true) const {
    Part<Value, Owned> part;
    each([&](int n) { part[n] = wanted && has(n) ? Value(own[n * kTileLabels]) : missing; });
    return part;
  }

  template <class Value>
  CRF_DEVICE void write(Value* own, int n, Value value, bool wanted = true) const {
    if (wanted && has(n)) own[n * kTileLabels] = value;
  }

 private:
  int left_;
};

// Reads, slot after slot, where per-position transitions are and what to take out of them.
template <class Number>
class EdgeCursor {
 public:
  struct Edge {
    int64_t token = 0;
    Plain<Number> shift = 0;
  };

  CRF_DEVICE EdgeCursor(const Work<Number>& work, int64_t slot) : work_(work), slot_(slot) {}

  CRF_DEVICE Edge next(bool wanted, int direction) {
    const int64_t slot = (slot_ += direction) - direction;
    return wanted ? Edge{work_.tokens[slot], work_.matrix_shifts[slot]} : Edge{};
  }

 private:
  const Work<Number>& work_;
  int64_t slot_;
};

}  // namespace crf::chain::cuda
