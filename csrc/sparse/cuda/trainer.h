// Steps of SGD, launched from the host without waiting for the device.
//
// A stretch of steps, usually a whole epoch, is prepared at once: its sequences are copied out in
// training order, so each mini-batch is a contiguous slice, and its entries are sorted by step and
// attribute. The host knows every size from the plan. A step is then the scores, the chain, and
// the two launches of the segmented sum.
#pragma once

#include "chain/cuda/forward_backward.h"
#include "sparse/cuda/bag_spread.h"
#include "sparse/cuda/update.h"

namespace crf::sparse::cuda {

// Steps [first_step, end_step), and how many sequences, tokens and entries lie before and in them.
struct Stretch {
  int64_t first_step, end_step;
  int64_t first_sequence, first_token, first_entry;
  int64_t sequences, tokens, entries;

  template <class Scalar>
  Stretch(const Training<Scalar>& training, int64_t first_step, int64_t end_step)
      : first_step(first_step),
        end_step(end_step),
        first_sequence(training.step_begin(first_step)),
        first_token(training.tokens_before[first_sequence]),
        first_entry(training.entries_before[first_sequence]),
        sequences(training.step_begin(end_step) - first_sequence),
        tokens(training.tokens_before[first_sequence + sequences] - first_token),
        entries(training.entries_before[first_sequence + sequences] - first_entry) {}

  int64_t steps() const { return end_step - first_step; }
};

// A sort key is step * keys_per_step + attribute, with one spare key for bad attributes.
template <class Scalar>
CRF_HOST_DEVICE int64_t keys_per_step(const Table<Scalar>& table) {
  return table.rows + 1;
}

// As many steps as keep the keys in 32 bits, and the sort's memory near 600 MB.
template <class Scalar>
Stretch longest_stretch(const Training<Scalar>& training, int64_t first_step) {
  constexpr int64_t kMostItems = int64_t(1) << 24;
  const int64_t most_steps = (int64_t(1) << 31) / keys_per_step(training.table);
  int64_t end = first_step + 1;
  for (; end < std::min(training.steps(), first_step + most_steps); ++end) {
    const Stretch longer(training, first_step, end + 1);
    if (std::max(longer.entries, longer.tokens) > kMostItems) break;
  }
  return {training, first_step, end};
}

// A stretch's sequences in training order.
template <class Scalar>
struct Shuffled {
  int64_t* sequence_offsets;  // [sequences + steps]: each step's own, from 0 to its tokens
  int64_t* token_offsets;     // [tokens + 1]
  int64_t* labels;            // [tokens]
  int32_t* attributes;        // [entries]
  Scalar* values;             // [entries], optional
  int32_t* tokens;            // [entries]: each one's token, counted from the start of its step
  int32_t* keys;              // [entries]
};

// A block for each sequence. `training` must point to the device's copy of the plan. Sizes come
// from the plan, so everything is written; a sequence that disagrees with it gets bad indices.
template <class Scalar>
CRF_KERNEL(kThreads)
void shuffle_kernel(Training<Scalar> training, Stretch stretch, Shuffled<Scalar> out) {
  const Bags<Scalar>& bags = training.bags;
  const int64_t n = stretch.first_sequence + blockIdx.x, sequence = training.order[n];
  const int64_t step = blockIdx.x / training.batch_size, rank = blockIdx.x % training.batch_size;
  const int64_t length = training.tokens_before[n + 1] - training.tokens_before[n];
  const int64_t entries = training.entries_before[n + 1] - training.entries_before[n];
  const int64_t to_token = training.tokens_before[n] - stretch.first_token;
  const int64_t to_entry = training.entries_before[n] - stretch.first_entry;
  const int64_t token_in_step = training.tokens_before[n] - training.tokens_before[n - rank];

  const int64_t from_token = training.corpus.offsets[sequence];
  bool agrees = from_token >= 0 && from_token <= bags.tokens - length &&
                training.corpus.offsets[sequence + 1] == from_token + length;
  const int64_t from_entry = agrees ? bags.offsets[from_token] : -1;
  agrees = from_entry >= 0 && from_entry <= bags.entries - entries &&
           bags.offsets[from_token + length] == from_entry + entries;

  if (threadIdx.x == 0) {
    if (rank == 0) out.sequence_offsets[blockIdx.x + step] = 0;
    out.sequence_offsets[blockIdx.x + step + 1] = token_in_step + length;
    if (blockIdx.x == gridDim.x - 1) out.token_offsets[stretch.tokens] = stretch.entries;
  }
  for (int64_t t = threadIdx.x; t < length; t += kThreads) {
    const int64_t offset = agrees ? bags.offsets[from_token + t] : -1;
    const bool inside = agrees && offset >= from_entry && offset <= from_entry + entries;
    out.token_offsets[to_token + t] = to_entry + (inside ? offset - from_entry : 0);
    out.labels[to_token + t] = inside ? training.labels[from_token + t] : -1;
  }
  for (int64_t e = threadIdx.x; e < entries; e += kThreads) {
    const int32_t attribute = agrees ? bags.attributes[from_entry + e] : -1;
    const int64_t t = agrees ? token_of(bags.offsets + from_token, length, from_entry + e) : 0;
    const int64_t row = training.table.has_row(attribute) ? attribute : training.table.rows;
    out.attributes[to_entry + e] = attribute;
    out.tokens[to_entry + e] = int32_t(token_in_step + t);
    out.keys[to_entry + e] = int32_t(step * keys_per_step(training.table) + row);
    if (out.values) out.values[to_entry + e] = agrees ? bags.values[from_entry + e] : 0;
  }
}

// The last blocks move the transitions, which saves a launch.
template <class Scalar>
CRF_KERNEL(kThreads)
void finish_step_kernel(Spread<Scalar> spread, int64_t carry_blocks,
                        TransitionStep<Scalar> transitions) {
  if (blockIdx.x < carry_blocks) return add_carries(spread);
  transitions.apply(thread_in_grid() - carry_blocks * kThreads);
}

// One mini-batch of a prepared stretch, and its scratch memory.
template <class Scalar>
class Step {
 public:
  // `sorted_keys` and `sorted_entries` are the result of sorting shuffled.keys.
  Step(const Queue& queue, const Training<Scalar>& training, const Stretch& stretch,
       const Shuffled<Scalar>& shuffled, const int32_t* sorted_keys, const int64_t* sorted_entries,
       int64_t step, Arena& arena)
      : queue_(queue) {
    const Stretch own(training, step, step + 1);
    const Table<Scalar>& table = training.table;
    const int64_t index = step - stretch.first_step, pairs = int64_t(table.columns) * table.columns;
    const int64_t token = own.first_token - stretch.first_token;
    const int64_t entry = own.first_entry - stretch.first_entry;
    const int64_t* offsets = shuffled.sequence_offsets + index * (training.batch_size + 1);
    const auto take_rows = [&] {
      Scalar* data = arena.take<Scalar>(own.tokens * table.stride);
      return Table<Scalar>{data, own.tokens, table.stride, table.columns};
    };

    bags_ = {own.tokens, stretch.entries, shuffled.token_offsets + token, shuffled.attributes,
             shuffled.values};
    scores_ = take_rows();
    spread_ = Spread<Scalar>{.count = own.entries,
                             .keys = sorted_keys + entry,
                             .first_key = int32_t(index * keys_per_step(table)),
                             .entries = sorted_entries + entry,
                             .tokens = shuffled.tokens,
                             .values = shuffled.values,
                             .per_token = take_rows(),
                             .table = table,
                             .factor = Scalar(training.rate(step)),
                             .uses_shares = true};
    spread_.carries = arena.take<Scalar>(spread_.tiles() * table.columns);
    problem_ = chain::Problem<Scalar>{.layout = Layout::packed(own.sequences, own.tokens, offsets),
                                      .labels = table.columns,
                                      .emissions = scores_.data,
                                      .row_stride = table.stride,
                                      .transitions = training.transitions,
                                      .tags = shuffled.labels + token};
    gradients_ = chain::Gradients<Scalar>{.emissions = spread_.per_token.data,
                                          .transitions = arena.take<Scalar>(pairs)};
    transitions_ = {pairs,
                    training.transitions,
                    training.transition_shares,
                    gradients_.transitions,
                    spread_.factor,
                    Scalar(training.decay(step))};
    likelihoods_ = training.likelihoods + own.first_sequence;

    // An arena that only counts hands out nulls, which would ask the chain for no gradients.
    const chain::Gradients<Scalar> wanted{table.data, training.transitions};
    chain_scratch_ = arena.take<char>(chain::cuda::forward_backward_bytes(queue, problem_, wanted));
  }

  void run() const {
    const Table<Scalar>& table = spread_.table;
    sum_bags(queue_, bags_, table, scores_);
    chain::cuda::forward_backward(queue_, problem_, gradients_, likelihoods_, chain_scratch_);
    const Grid tiles = grid_of_tiles(spread_);
    launch(queue_, tiles, sum_tiles_kernel<Scalar>, spread_);
    launch(queue_, grid_of_threads(tiles.blocks * kThreads + transitions_.count),
           finish_step_kernel<Scalar>, spread_, tiles.blocks, transitions_);
    if (transitions_.decay != 0) {
      launch(queue_, WarpTask::grid(table.rows, table.columns), shrink_rows_kernel<Scalar>, table,
             transitions_.decay);
    }
  }

 private:
  const Queue queue_;
  Bags<Scalar> bags_;
  Table<Scalar> scores_;
  chain::Problem<Scalar> problem_;
  chain::Gradients<Scalar> gradients_;
  Scalar* likelihoods_;
  void* chain_scratch_;
  Spread<Scalar> spread_;
  TransitionStep<Scalar> transitions_;
};

}  // namespace crf::sparse::cuda
