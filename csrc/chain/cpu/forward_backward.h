// Values and gradients of a batch: the rescaled recursion, the log-space redo and the gold path.
#pragma once

#include "chain/cpu/log_space.h"
#include "chain/cpu/rescaled.h"

namespace crf::chain::cpu {

// Keeps its buffers from one run to the next. Live tags must be in range.
template <class Scalar>
class ForwardBackward {
 public:
  // for_each(count, work) calls work(0), ..., work(count - 1), each on any thread.
  template <class ForEach = Serially>
  void run(const Problem<Scalar>& problem, const Gradients<Scalar>& gradients, double* values,
           int threads = 1, const ForEach& for_each = {}) {
    schedule_.plan(problem, threads);
    const simd::FlushDenormals flush;
    const int labels = problem.labels, stride = Width<Scalar>{labels}.padded();
    const bool wants_pairs = gradients.transitions && !problem.per_position;
    const int64_t sum_count = (2 + wants_pairs * labels) * stride;
    std::fill_n(values, problem.layout.sequences, 0.0);
    exponentials_.prepare(problem, schedule_.longest(), gradients.emissions);
    if (gradients.emissions) clear_unreached(problem, gradients);
    if (int(workers_.size()) < schedule_.workers()) workers_.resize(schedule_.workers());

    for_each(schedule_.workers(), [&](int index) {
      const simd::FlushDenormals flush_in_worker;
      Worker& worker = workers_[index];
      double* sums = worker.sums.reserve(sum_count);
      std::fill_n(sums, sum_count, 0.0);
      const MarginalSink<Scalar> sink{gradients.emissions,
                                      wants_pairs ? sums + 2 * stride : nullptr, stride,
                                      problem.per_position ? gradients.transitions : nullptr};
      const Task task{problem, gradients, values, worker, sink};
      schedule_.for_each_group(index, [&](Group group) {
        with_width<Scalar>(labels, [&](auto width) { solve(task, group, width); });
      });
    });

    double* sums = workers_[0].sums.data();
    for (int index = 1; index < schedule_.workers(); ++index) {
      const double* other = workers_[index].sums.data();
      for (int64_t n = 0; n < sum_count; ++n) sums[n] += other[n];
    }
    if (gradients.start) std::copy_n(sums, labels, gradients.start);
    if (gradients.end) std::copy_n(sums + stride, labels, gradients.end);
    for (int64_t i = 0; wants_pairs && i < labels; ++i) {
      std::copy_n(sums + (2 + i) * stride, labels, gradients.transitions + i * labels);
    }
  }

 private:
  struct Worker {
    Buffer<Scalar> rows[3];
    Buffer<double> log_rows;
    Buffer<double> sums;  // gradients of start, end, and each row of shared transitions
  };

  struct Task {
    const Problem<Scalar>& problem;
    const Gradients<Scalar>& gradients;
    double* values;
    Worker& worker;
    MarginalSink<Scalar> sink;
  };

  void clear_unreached(const Problem<Scalar>& problem, const Gradients<Scalar>& gradients) const {
    const Layout& layout = problem.layout;
    if (problem.per_position && gradients.transitions) {
      const int64_t size = problem.matrices() * problem.labels * problem.labels;
      std::fill_n(gradients.transitions, size, Scalar(0));
    }
    if (schedule_.live_tokens() == layout.tokens) return;
    for (int64_t token = 0; token < layout.tokens; ++token) {
      if (problem.is_live(token)) continue;
      std::fill_n(gradients.emissions + token * problem.row_stride, problem.labels, Scalar(0));
    }
  }

  template <int Fixed>
  void solve(const Task& task, Group group, Width<Scalar, Fixed> width) const {
    const Problem<Scalar>& problem = task.problem;
    const int size = group.size();
    // A likelihood's gradient is the gold path's counts less the marginals.
    const auto marginal_weight = [&](const Sequence& sequence) {
      return task.gradients.weight(sequence.index) * (problem.tags ? -1 : 1);
    };
    const auto record = [&](const Sequence& sequence, double log_z) {
      const double gold = problem.tags ? path_score(problem, sequence, problem.tags) : 0;
      task.values[sequence.index] = sequence_value(problem.tags, gold, log_z);
      return std::isfinite(task.values[sequence.index]);
    };

    Rescaled<Scalar, Fixed> rescaled(problem, exponentials_, group, width, task.worker.rows);
    double log_z[kGroup];
    Scalar weights[kGroup];
    rescaled.forward(log_z);
    for (int row = 0; row < size; ++row) {
      weights[row] = record(group[row], log_z[row]) ? marginal_weight(group[row]) : 0;
    }
    if (task.gradients.emissions) rescaled.backward(weights, task.sink);

    for (int row = 0; row < size; ++row) {
      const Sequence& sequence = group[row];
      if (std::isnan(log_z[row])) {
        LogSpace<Scalar> redo(problem, sequence, task.worker.log_rows);
        if (record(sequence, redo.forward()) && task.gradients.emissions) {
          redo.backward(marginal_weight(sequence), task.sink);
        }
      }
      if (task.gradients.emissions) complete_gradients(task, sequence);
    }
  }

  // Adds the gold path, and copies out what belongs to start and end.
  static void complete_gradients(const Task& task, const Sequence& sequence) {
    const Problem<Scalar> problem = task.problem;
    const MarginalSink<Scalar> sink = task.sink;
    const auto states = [&](int64_t t) {
      return sink.states + sequence.tokens[t] * problem.row_stride;
    };
    const double value = task.values[sequence.index];
    if (!std::isfinite(value)) {
      for (int64_t t = 0; t < sequence.length; ++t) {
        std::fill_n(states(t), problem.labels, std::isnan(value) ? Scalar(NAN) : Scalar(0));
      }
      return;
    }
    const Scalar weight = task.gradients.weight(sequence.index);
    for (int64_t t = 0, tag = 0; problem.tags && t < sequence.length; ++t) {
      const int64_t previous = std::exchange(tag, problem.tags[sequence.tokens[t]]);
      states(t)[tag] += weight;
      if (t > 0 && sink.pairs) sink.pairs[previous * sink.pair_stride + tag] += weight;
      if (t > 0 && sink.edges) {
        const int64_t offset = problem.matrix_offset(sequence.index, sequence.tokens[t]);
        sink.edges[offset + previous * problem.labels + tag] += weight;
      }
    }
    double *start = task.worker.sums.data(), *end = start + sink.pair_stride;
    const Scalar *first = states(0), *last = states(sequence.length - 1);
    for (int j = 0; j < problem.labels; ++j) start[j] += first[j], end[j] += last[j];
  }

  Schedule schedule_;
  Exponentials<Scalar> exponentials_;
  std::vector<Worker> workers_;
};

}  // namespace crf::chain::cpu
