// The two kernels that run before any recursion, and take from it all that is parallel.
#pragma once

#include "chain/cuda/work.h"

namespace crf::chain::cuda {

// exp(transitions - peaks) and its transpose, each [K, K], and 0 only at bars. Null for Viterbi.
template <class Number>
struct Exponentials {
  Number* matrix = nullptr;
  Number* transposed = nullptr;
};

// One block: numbers the live tokens of a sequence, and scores its gold path.
template <class Number>
CRF_DEVICE void index_sequence(const Work<Number>& work, int64_t b) {
  const Problem<Number>& problem = work.problem;
  const int64_t first = problem.layout.tokens_before(b);
  int64_t positions = problem.layout.length(b);
  const bool sound = first >= 0 && positions >= 0 && positions <= problem.layout.tokens - first;
  if (!sound) positions = 0;

  int* warp_totals = shared_after_reduction<int>();
  int64_t length = 0;
  using Real = Wide<Number>;
  Real gold = constant<Real>(sound ? 0 : NAN);
  for (int64_t base = 0; base < positions; base += blockDim.x) {
    const bool inside = base + threadIdx.x < positions;
    const int64_t token = problem.layout.token(b, base + threadIdx.x);
    const bool live = inside && problem.is_live(token);
    const unsigned votes = ballot(live);
    if (lane_index() == 0) warp_totals[warp_index()] = count_bits(votes);
    sync_block();
    int64_t slot = first + length + count_bits(votes & ((1u << lane_index()) - 1));
    for (int warp = 0; warp < warp_count(); ++warp) {
      if (warp < warp_index()) slot += warp_totals[warp];
      length += warp_totals[warp];
    }
    if (inside && !live) work.places[token] = Place::masked();
    if (live) work.tokens[slot] = token;
    if (live && problem.per_position) work.owners[slot] = int(b);
    if (live && problem.tags) {
      const bool in_range = uint64_t(problem.tags[token]) < uint64_t(problem.labels);
      work.tags[slot] = in_range ? int(problem.tags[token]) : 0;
      if (!in_range) gold = constant<Real>(NAN);
    }
    sync_block();
  }

  for (int64_t slot = first + threadIdx.x; slot < first + length; slot += blockDim.x) {
    work.places[work.tokens[slot]] = Place::at(slot, slot == first, slot == first + length - 1);
    if (problem.tags) gold += work.path_term(b, first, length, slot);
  }
  gold = block_reduce(gold, Add{});
  if (threadIdx.x != 0) return;
  const int64_t first_token = length ? work.tokens[first] : 0;
  const int64_t last_token = length ? work.tokens[first + length - 1] : 0;
  work.sequences[b] = {first,       length,    gold, length ? filler<Real>(NAN) : gold,
                       first_token, last_token};
}

// One block: the peaks and exponentials of 32 columns. A barred column becomes all ones, and its
// peak of -inf does the barring. A column that holds a NaN peaks at +inf.
template <class Number>
CRF_DEVICE void prepare_columns(const Work<Number>& work, Exponentials<Number> out, int column) {
  using Scalar = Plain<Number>;
  const int64_t labels = work.problem.labels;
  const Input<Number> scores = work.problem.transitions + column;
  Scalar* warp_peaks = shared_after_reduction<Scalar>();
  Scalar peak = -kInfinity<Scalar>;
  for (int64_t i = warp_index(); i < labels && column < labels; i += warp_count()) {
    const Scalar score = value_of(scores)[i * labels];
    peak = score == score ? std::fmax(peak, score) : kInfinity<Scalar>;
  }
  warp_peaks[threadIdx.x] = peak;
  sync_block();
  if (column >= labels) return;
  for (int warp = 0; warp < warp_count(); ++warp) {
    peak = std::fmax(peak, warp_peaks[warp * kWarp + lane_index()]);
  }
  if (warp_index() == 0) work.peaks[column] = peak;
  for (int64_t i = warp_index(); i < labels && out.matrix; i += warp_count()) {
    const Number score = scores[i * labels];
    const Scalar below = value_of(score) == peak ? 0 : value_of(score) - peak;
    const Number element = positive_exponential(with_value(score, below), value_of(score));
    out.matrix[i * labels + column] = element;
    if (out.transposed) out.transposed[column * labels + i] = element;
  }
}

template <class Number>
CRF_KERNEL(1024)
void index_kernel(Work<Number> work, Exponentials<Number> exponentials) {
  const int64_t past = int64_t(blockIdx.x) - work.problem.layout.sequences;
  if (past < 0) return index_sequence(work, blockIdx.x);
  prepare_columns(work, exponentials, int(past) * kWarp + lane_index());
}

template <class Number>
void index(const Queue& queue, const Work<Number>& work, Exponentials<Number> exponentials) {
  const int labels = work.problem.labels;
  const int64_t wanted = std::max<int64_t>(work.mean_length(), 4 * labels);
  const int threads = int(std::clamp<int64_t>(round_up<int64_t>(wanted, kWarp), 64, 1024));
  const int column_blocks = work.problem.per_position ? 0 : ceil_div(labels, kWarp);
  const size_t shared_bytes = sizeof(ReductionSpace) + threads * sizeof(Plain<Number>);
  launch(queue, {work.problem.layout.sequences + column_blocks, threads, shared_bytes},
         index_kernel<Number>, work, exponentials);
}

// A warp's maximum of score(0), ..., score(count - 1), in which a NaN counts as +inf.
template <class Scalar, class Score>
CRF_DEVICE Scalar warp_peak(int count, const Score& score) {
  Scalar peak = -kInfinity<Scalar>;
  CRF_UNROLL_BY(4)
  for (int j = lane_index(); j < count; j += kWarp) {
    const Scalar value = score(j);
    peak = value == value ? std::fmax(peak, value) : kInfinity<Scalar>;
  }
  return warp_reduce(peak, Max{});
}

enum class Recursion { rescaled, viterbi };

// What a warp takes out of a set of scores. See kLargestOrdinaryScore for Viterbi's rule.
template <class Scalar, Recursion kFor>
struct Shift {
  Scalar peak = 0, amount = 0;

  Shift() = default;

  template <class Score>
  CRF_DEVICE Shift(int count, const Score& score) {
    amount = peak = warp_peak<Scalar>(count, score);
    if constexpr (kFor == Recursion::viterbi) {
      if (peak > kLargestOrdinaryScore) {
        const auto negated = [&](int j) { return std::isfinite(score(j)) ? -score(j) : -peak; };
        amount = std::fmax(-warp_peak<Scalar>(count, negated), Scalar(0));
      }
      amount = finite_or_zero(amount);
    }
  }

  static CRF_DEVICE Shift of(const Scalar* scores, int count) {
    return scores ? Shift(count, [&](int j) { return scores[j]; }) : Shift();
  }
};

// What a masked token gets. Both are optional.
template <class Number>
struct MaskedOutputs {
  Pointer<Number> gradients{};  // a row of zeros
  int64_t* tags = nullptr;      // kIgnoredTag
};

inline constexpr int kGatherThreads = 256;

// A warp a token: writes its slot's row and shift. Each term loses its own maximum before the
// terms are added, so a large common offset costs no precision.
template <class Number, Recursion kFor>
CRF_KERNEL(kGatherThreads)
void gather_kernel(Work<Number> work, MaskedOutputs<Number> masked) {
  using Scalar = Plain<Number>;
  const Problem<Number>& problem = work.problem;
  const Layout& layout = problem.layout;
  const int labels = problem.labels;
  const int64_t token = int64_t(blockIdx.x) * warp_count() + warp_index();
  if (token >= layout.tokens) return;
  const Place place = work.place_of(token);
  const int64_t slot = place.slot();
  if (slot < 0) {
    for (int j = lane_index(); masked.gradients && j < labels; j += kWarp) {
      put(masked.gradients + (token * problem.row_stride + j), Number{});
    }
    if (masked.tags && lane_index() == 0) masked.tags[token] = kIgnoredTag;
    return;
  }

  // Shared transitions are known by their columns' peaks, which rescaling moves into the row.
  using Taken = Shift<Scalar, kFor>;
  const bool has_matrix = !place.first() && problem.per_position;
  Input<Number> before =
      place.first() ? problem.start : Input<Number>{has_matrix ? nullptr : work.peaks};
  const Input<Number> after = place.last() ? problem.end : Input<Number>{};
  const Taken own(labels, [&](int j) { return work.emission_value(token, j); });
  Taken from_before = Taken::of(value_of(before), labels);
  const bool may_be_outlier =
      kFor == Recursion::viterbi && from_before.peak > kLargestOrdinaryScore;
  if (has_matrix || (may_be_outlier && !place.first())) {
    const int64_t sequence = has_matrix && !layout.offsets ? token / layout.padded_length : 0;
    from_before = Taken::of(value_of(problem.matrix_into(sequence, token)), labels * labels);
  }
  const Taken from_after = Taken::of(value_of(after), labels);
  if (kFor == Recursion::viterbi && !place.first()) before = {};

  const bool valid = double(own.peak) + from_before.peak + from_after.peak < kInfinity<double>;
  const double shift = valid ? double(own.amount) + from_before.amount + from_after.amount : NAN;
  if (lane_index() == 0) work.shifts[slot] = shift, work.matrix_shifts[slot] = from_before.amount;
  for (int j = lane_index(); j < labels; j += kWarp) {
    const Number score = (work.emission(token, j) - own.amount) +
                         (before ? before[j] - from_before.amount : Number{}) +
                         (after ? after[j] - from_after.amount : Number{});
    work.row(slot)[j] = kFor == Recursion::rescaled ? marked_exponential(score) : score;
    if (work.chunks > 1) {
      work.log_states[slot * labels + j] =
          value_of(work.state(token, j, place.first(), place.last())) - finite_or_zero(shift);
    }
  }
}

template <Recursion kFor, class Number>
void gather(const Queue& queue, const Work<Number>& work, MaskedOutputs<Number> masked) {
  const int64_t blocks = ceil_div<int64_t>(work.problem.layout.tokens, kGatherThreads / kWarp);
  launch(queue, {blocks, kGatherThreads}, gather_kernel<Number, kFor>, work, masked);
}

}  // namespace crf::chain::cuda
