// Steps of SGD, pipelined over threads within each mini-batch.
//
// A mini-batch is cut into a few parts. One thread, the leader, owns the weights: it sums the
// scores of each part, and then adds each part's gradient to the rows. So the rows stay in one
// core's cache and need no locks. In between, the chain of a part is solved by whichever thread
// claims it, the leader included. So the leader needs no helper, and the weights are the same for
// any number of threads.
#pragma once

#include <time.h>

#include <atomic>
#include <exception>
#include <thread>
#include <vector>

#include "chain/cpu/forward_backward.h"
#include "sparse/cpu/rows.h"

namespace crf::sparse::cpu {

// Whether the calling thread has had to share its core since this was made.
class CoreWatch {
 public:
  bool is_shared() const {
    const double elapsed = seconds(CLOCK_MONOTONIC) - began_;
    const double running = seconds(CLOCK_THREAD_CPUTIME_ID) - ran_before_;
    return elapsed - running > kGrace + elapsed / 8;
  }

 private:
  static constexpr double kGrace = 1e-3;

  static double seconds(clockid_t clock) {
    timespec now{};
    clock_gettime(clock, &now);
    return now.tv_sec + 1e-9 * now.tv_nsec;
  }

  const double began_ = seconds(CLOCK_MONOTONIC), ran_before_ = seconds(CLOCK_THREAD_CPUTIME_ID);
};

// Offsets, attributes and labels must be in range.
template <class Scalar>
class Trainer {
  using Solver = chain::cpu::ForwardBackward<Scalar>;
  static constexpr int64_t kMostParts = 16;
  static constexpr int64_t kPartsBetweenChecks = 16;
  static constexpr int kSpinsBeforeYield = 1000;

 public:
  explicit Trainer(const Training<Scalar>& training)
      : training_(training),
        part_size_(
            round_up<int64_t>(ceil_div(training.batch_size, kMostParts), chain::cpu::kGroup)),
        parts_(ceil_div(training.batch_size, part_size_)) {}

  // The helpers are threads of its own: OpenMP's spin when idle, which slows a busy machine.
  void run(int most_threads) {
    // The chain's work grows with the square of the labels, and the leader's only in proportion.
    const int threads =
        std::min({most_threads, int(parts_.size()), 2 + training_.table.columns / 16});
    std::vector<std::thread> helpers;
    guarded([&](Solver& solver) {
      while (int(helpers.size()) < threads - 1) {
        helpers.emplace_back([this] { guarded([this](Solver& own) { help(own); }); });
      }
      for (int64_t step = 0; step < training_.steps() && !stopped_; ++step) lead(step, solver);
    });
    stopped_ = true;
    for (std::thread& helper : helpers) helper.join();
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  struct Sequence {
    int64_t position;  // in the order
    int64_t first_token, length;
  };

  struct alignas(64) Part {
    std::span<const Sequence> sequences;
    std::vector<int64_t> offsets, labels;
    std::vector<Scalar> scores, gradients;  // [tokens, stride]; the gradients' padding stays 0
    std::vector<Scalar> transition_gradients;
    std::vector<double> likelihoods;
    alignas(64) std::atomic<bool> solved;
  };

  // The first exception on any thread stops them all.
  template <class Work>
  void guarded(const Work& work) noexcept {
    try {
      const simd::FlushDenormals flush;
      Solver solver;
      work(solver);
    } catch (...) {
      if (!stopped_.exchange(true)) failure_ = std::current_exception();
    }
  }

  // A helper that loses its core in the middle of a part stalls the leader, so it then leaves.
  void help(Solver& solver) {
    const CoreWatch core;
    while (!stopped_ && !core.is_shared()) {
      const int64_t enough = claimed_ + kPartsBetweenChecks;
      help_until([&] { return stopped_ || claimed_ >= enough; }, solver);
    }
  }

  void lead(int64_t step, Solver& solver) {
    std::swap(sequences_, upcoming_);
    if (step == 0) list_sequences(step, sequences_);
    list_sequences(step + 1, upcoming_);
    const int64_t count = sequences_.size(), parts = ceil_div(count, part_size_);
    const int64_t first_ticket = step * parts_.size();
    for (int64_t n = 0; n < parts; ++n) {
      const int64_t first = n * part_size_;
      score(parts_[n], first, std::min(part_size_, count - first));
      scored_.store(first_ticket + n + 1, std::memory_order_release);
    }
    const Scalar rate = training_.rate(step);
    for (int64_t n = 0; n < parts; ++n) {
      const Part& part = parts_[n];
      help_until([&] { return part.solved.load(std::memory_order_acquire) || stopped_; }, solver);
      if (stopped_) return;
      update_rows(part, rate);
    }
    for (int64_t n = 0; n < parts; ++n) update_transitions(parts_[n], rate);
    if (training_.decay(step) != 0) shrink(training_.decay(step));
  }

  // The chain kernels run sequences of like length together. Short ones come first, so that the
  // leader has rows to update while the long ones are solved.
  void list_sequences(int64_t step, std::vector<Sequence>& sequences) const {
    const Layout& corpus = training_.corpus;
    sequences.clear();
    for (int64_t n = training_.step_begin(step); n < training_.step_begin(step + 1); ++n) {
      const int64_t index = training_.order[n];
      sequences.push_back({n, corpus.tokens_before(index), corpus.length(index)});
      prefetch(training_.bags.offsets + corpus.tokens_before(index), corpus.length(index) + 1);
    }
    std::sort(sequences.begin(), sequences.end(), [](const Sequence& a, const Sequence& b) {
      return a.length != b.length ? a.length < b.length : a.position < b.position;
    });
  }

  // Shuffled sequences lie far apart, so the work on each fetches what its successor will need:
  // the sequence of the same rank in the next step, which has about the same length.
  Bags<Scalar> successor_of(const Sequence& sequence) const {
    const size_t rank = &sequence - sequences_.data();
    if (rank >= upcoming_.size()) return training_.bags.slice(training_.bags.tokens, 0);
    return training_.bags.slice(upcoming_[rank].first_token, upcoming_[rank].length);
  }

  template <class Element>
  static void prefetch(const Element* begin, int64_t count) {
    const int64_t bytes = std::min<int64_t>(count * sizeof(Element), 4096);
    for (int64_t at = 0; at < bytes; at += 64) {
      __builtin_prefetch(reinterpret_cast<const char*>(begin) + at, 0, kToSecondCache);
    }
  }

  void score(Part& part, int64_t first, int64_t count) const {
    const Bags<Scalar>& bags = training_.bags;
    const int64_t stride = training_.table.stride;
    part.solved.store(false, std::memory_order_relaxed);
    part.sequences = {&sequences_[first], size_t(count)};
    part.offsets.assign(1, 0);
    for (const Sequence& each : part.sequences) {
      part.offsets.push_back(part.offsets.back() + each.length);
    }
    grow(part.scores, part.offsets.back() * stride);
    for (int64_t n = 0; n < count; ++n) {
      const Sequence& sequence = part.sequences[n];
      sum_bags(bags.slice(sequence.first_token, sequence.length), training_.table.with_padding(),
               part.scores.data() + part.offsets[n] * stride);
      const Bags<Scalar> next = successor_of(sequence);
      prefetch(next.attributes + next.offsets[0], next.offsets[next.tokens] - next.offsets[0]);
    }
  }

  template <class Done>
  void help_until(const Done& done, Solver& solver) {
    for (int idle = 0; !done();) {
      int64_t ticket = claimed_.load(std::memory_order_relaxed);
      if (ticket < scored_.load(std::memory_order_acquire) &&
          claimed_.compare_exchange_strong(ticket, ticket + 1, std::memory_order_relaxed)) {
        solve(parts_[ticket % parts_.size()], solver);
        idle = 0;
      } else if (idle < kSpinsBeforeYield) {
        ++idle;
        pause();
      } else {
        std::this_thread::yield();
      }
    }
  }

  void solve(Part& part, Solver& solver) const {
    const Table<Scalar>& table = training_.table;
    const int64_t count = part.sequences.size(), tokens = part.offsets.back();
    part.labels.clear();
    for (const Sequence& sequence : part.sequences) {
      const int64_t* labels = training_.labels + sequence.first_token;
      part.labels.insert(part.labels.end(), labels, labels + sequence.length);
    }
    grow(part.gradients, tokens * table.stride);
    grow(part.transition_gradients, int64_t(table.columns) * table.columns);
    grow(part.likelihoods, count);
    solver.run(
        {.layout = Layout::packed(count, tokens, part.offsets.data()),
         .labels = table.columns,
         .emissions = part.scores.data(),
         .row_stride = table.stride,
         .transitions = training_.transitions,
         .tags = part.labels.data()},
        {.emissions = part.gradients.data(), .transitions = part.transition_gradients.data()},
        part.likelihoods.data());
    for (int64_t n = 0; n < count; ++n) {
      training_.likelihoods[part.sequences[n].position] = part.likelihoods[n];
    }
    part.solved.store(true, std::memory_order_release);
  }

  // The parts hold gradients of the log-likelihood, so they are added.
  void update_rows(const Part& part, Scalar rate) const {
    const Table<Scalar> table = training_.table;
    for (size_t n = 0; n < part.sequences.size(); ++n) {
      const Sequence& sequence = part.sequences[n];
      spread_bags(
          training_.bags.slice(sequence.first_token, sequence.length),
          part.gradients.data() + part.offsets[n] * table.stride, table.with_padding(),
          [=](int32_t attribute) { return rate * table.rate_share(attribute); },
          successor_of(sequence).offsets[0]);
    }
  }

  void update_transitions(const Part& part, Scalar rate) const {
    const std::vector<Scalar>& gradients = part.transition_gradients;
    for (size_t n = 0; n < gradients.size(); ++n) {
      training_.transitions[n] += rate * training_.transition_shares[n] * gradients[n];
    }
  }

  void shrink(Scalar decay) const {
    const Table<Scalar> table = training_.table;
    for (int64_t index = 0; index < table.rows; ++index) {
      const Scalar scale = 1 / (1 + decay * table.rate_share(index));
      Scalar* row = table.row(index);
      for (int j = 0; j < table.columns; ++j) row[j] *= scale;
    }
    for (int64_t n = 0; n < int64_t(table.columns) * table.columns; ++n) {
      training_.transitions[n] /= 1 + decay * training_.transition_shares[n];
    }
  }

  template <class Element>
  static void grow(std::vector<Element>& buffer, size_t size) {
    if (buffer.size() < size) buffer.resize(size);
  }

  static void pause() {
#if defined(__SSE2__)
    _mm_pause();
#endif
  }

  const Training<Scalar> training_;
  const int64_t part_size_;
  std::vector<Part> parts_;
  std::exception_ptr failure_;
  std::atomic<bool> stopped_ = false;
  alignas(64) std::vector<Sequence> sequences_;
  std::vector<Sequence> upcoming_;
  // Parts are numbered on from step to step. These count those with scores, and those taken.
  alignas(64) std::atomic<int64_t> scored_ = 0;
  std::atomic<int64_t> claimed_ = 0;
};

}  // namespace crf::sparse::cpu
