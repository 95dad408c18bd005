// Assigns the sequences and units of a recurrent layer to threads, and iterates over the time steps.
#pragma once

#include "gemm/gemm.h"
#include "kernels/common/axes.h"

namespace fastnn::FASTNN_ISA {

// One sequence of the batch.
struct Sequence {
  Index row;
  Index length;
  Index origin;  // index, among all time steps of the batch, of the first step to process
};

// Rows are independent, so a thread can process its rows through all time steps without synchronization. Only
// if there are too few rows are the units partitioned instead, with a barrier after each step: transferring
// the state between cores costs more than streaming the weights.
//
// Each row chunk is sorted by descending length, so its active sequences are always a prefix.
class TimeLoop {
 public:
  TimeLoop(Call& call, In tensor, const char* name, Index gate_count, double cell_cycles)
      : direction(call.get_flag("reverse") ? -1 : 1) {
    const Axes axes(call, tensor, name);
    call.require(axes.inner % gate_count == 0, "'", name, "' has shape ", tensor.shape(),
                 ", expected a last axis that is a multiple of the gate count ", gate_count);
    row_count = axes.outer;
    unit_count = axes.inner / gate_count;
    const GemmShape step{row_count, gate_count * unit_count, unit_count};
    const double mean_length = static_cast<double>(axes.row_count()) / static_cast<double>(row_count);
    const double step_cycles = estimate_gemm_cycles(step) +
                               cell_cycles * static_cast<double>(row_count * ceil_div(unit_count, lanes));
    const int thread_count = call.request_threads(step_cycles * mean_length);
    const bool should_partition_units =
        row_count < (gate_count * unit_count * unit_count > l2_resident_size ? min_streaming_rows_per_thread
                                                                             : min_rows_per_thread) *
                        thread_count;
    unit_chunks_ =
        Partition(unit_count, should_partition_units ? call.request_threads(step_cycles) : 1, panel_width);
    const Index threads_per_unit_chunk = ceil_div(thread_count, unit_chunks_.chunk_count());
    thread_count_ = unit_chunks_.chunk_count() > 1 ? call.request_threads(step_cycles) : thread_count;
    row_chunks_ = Partition(row_count, round_up(ceil_div(row_count, max_chunk_rows), threads_per_unit_chunk));
    assign_sequences(axes);
    sum_buffer_size =
        row_chunks_.max_chunk_size() * gate_count * round_up(unit_chunks_.max_chunk_size(), lanes);
    call.reserve_scratch(sum_buffer_size +
                         row_chunks_.max_chunk_size() * get_paired_stride(gate_count * unit_count));
    call.requirements.flops = count_gemm_flops(step) * mean_length;
  }

  Index direction;  // 1, or -1 if "reverse"
  Index row_count;
  Index unit_count;
  Index sum_buffer_size;  // scratch floats before the bfloat16 copy of a step's rows
  std::vector<Sequence> sequences;

  // Returns the prefix of `candidates` whose length exceeds `step`.
  Range get_active_sequences(Range candidates, Index step) const {
    while (candidates.size() > 0 && sequences[candidates.end - 1].length <= step) {
      --candidates.end;
    }
    return candidates;
  }

  // Calls body(step, active sequences, units, scratch) for each time step from `first_step` on, in reverse
  // order if `is_backward`. A call sees all writes of earlier steps for its sequences.
  template <class Body>
  void run(Context& context, Index first_step, bool is_backward, const Body& body) const {
    const auto for_each_step = [&](Index length, const auto& visit) {
      for (Index count = first_step; count < length; ++count) {
        visit(is_backward ? length - 1 + first_step - count : count);
      }
    };
    if (unit_chunks_.chunk_count() == 1) {
      context.team.parallel_for(row_chunks_.chunk_count(), thread_count_, [&](Index chunk, float* scratch) {
        const Range chunk_rows = row_chunks_[chunk];
        for_each_step(sequences[chunk_rows.begin].length, [&](Index step) {
          body(step, get_active_sequences(chunk_rows, step), Range{0, unit_count}, scratch);
        });
      });
      return;
    }
    for_each_step(sequences[0].length, [&](Index step) {
      context.team.parallel_for(
          row_chunks_.chunk_count() * unit_chunks_.chunk_count(), thread_count_,
          [&](Index task, float* scratch) {
            if (const Range chunk_rows =
                    get_active_sequences(row_chunks_[task % row_chunks_.chunk_count()], step);
                chunk_rows.size() > 0) {
              body(step, chunk_rows, unit_chunks_[task / row_chunks_.chunk_count()], scratch);
            }
          });
    });
  }

  const Partition& row_chunks() const { return row_chunks_; }

 private:
  static constexpr Index l2_resident_size = Index{96} * 1024;  // floats that fit in any L2
  static constexpr Index min_rows_per_thread = 3;              // to hide FMA latency
  static constexpr Index min_streaming_rows_per_thread = 8;    // to hide reading weights from L3
  static constexpr Index max_chunk_rows = 2 * strip_rows;

  // Sorts ragged sequences by descending length and assigns them round-robin to `row_chunks_`, to balance the
  // load.
  void assign_sequences(const Axes& axes) {
    for (Index row = 0; row < row_count; ++row) {
      sequences.push_back(
          {row, axes.get_length(row), direction > 0 ? axes.get_start(row) : axes.get_start(row + 1) - 1});
    }
    if (!axes.is_ragged()) {
      return;
    }
    std::vector<Sequence> sorted = sequences;
    std::ranges::sort(sorted, {},
                      [](const Sequence& sequence) { return std::pair(-sequence.length, sequence.row); });
    for (Index rank = 0; rank < row_count; ++rank) {
      sequences[row_chunks_[rank % row_chunks_.chunk_count()].begin + rank / row_chunks_.chunk_count()] =
          sorted[rank];
    }
  }

  int thread_count_ = 1;
  Partition row_chunks_;
  Partition unit_chunks_;
};

}  // namespace fastnn::FASTNN_ISA
