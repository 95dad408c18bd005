#include "kernels/attention/schedule.h"

#include <cmath>

namespace fastnn::FASTNN_ISA {
namespace {

// Returns the number of scores of one head of `sequence` that "causal" allows.
double count_allowed_scores(const AttentionProblem& problem, Index sequence) {
  const auto query_count = static_cast<double>(problem.query_layout.get_length(sequence));
  const auto key_count = static_cast<double>(problem.key_layout.get_length(sequence));
  const double side = std::min(query_count, key_count);
  return problem.is_causal ? side * key_count - side * (side - 1) / 2 : query_count * key_count;
}

}  // namespace

AttentionSchedule::AttentionSchedule(Call& call, const AttentionProblem& problem, Index terms_per_score) {
  // Copying a position and the calls around it take about as long as this many of its scores.
  constexpr double overhead_scores = 8;
  // The last task of a thread then delays the others by at most an eighth of the time.
  constexpr double tasks_per_thread = 8;
  // Each part of a split head copies its operands again, so parts are larger than other tasks.
  constexpr double parts_per_thread = 4;
  constexpr double min_task_cycles = 10000;

  const Index batch_size = problem.query_layout.batch_size;
  const Index head_count = problem.key_layout.head_count;
  const auto flops_per_score = static_cast<double>(2 * terms_per_score * problem.group_size);
  const auto estimate_head_cycles = [&](Index sequence) {
    const Index position_count =
        problem.query_layout.get_length(sequence) + problem.key_layout.get_length(sequence);
    return (count_allowed_scores(problem, sequence) + overhead_scores * static_cast<double>(position_count)) *
           flops_per_score / (4 * lanes);
  };
  double total_cycles = 0;
  bool is_uniform = true;
  for (Index sequence = 0; sequence < batch_size; ++sequence) {
    total_cycles += estimate_head_cycles(sequence) * static_cast<double>(head_count);
    call.requirements.flops +=
        count_allowed_scores(problem, sequence) * flops_per_score * static_cast<double>(head_count);
    is_uniform = is_uniform && estimate_head_cycles(sequence) == estimate_head_cycles(0);
  }
  thread_count = call.request_threads(total_cycles);

  const bool is_balanced = thread_count == 1 || (is_uniform && batch_size * head_count % thread_count == 0);
  const double min_cycles = call.threading.force_parallel ? 1 : min_task_cycles;
  const double task_cycles = std::max(total_cycles / thread_count / tasks_per_thread, min_cycles);
  const double part_cycles = std::max(total_cycles / thread_count / parts_per_thread, min_cycles);
  groups.reserve(batch_size);
  for (Index sequence = 0; sequence < batch_size; ++sequence) {
    const double head_cycles = estimate_head_cycles(sequence);
    const auto split_count = is_balanced ? 1 : static_cast<Index>(std::ceil(head_cycles / part_cycles));
    const Partition heads(
        head_count,
        static_cast<Index>(std::ceil(head_cycles * static_cast<double>(head_count) / task_cycles)));
    for (Index chunk = 0; chunk < heads.chunk_count(); ++chunk) {
      groups.push_back({sequence, heads[chunk], split_count});
    }
  }
}

}  // namespace fastnn::FASTNN_ISA
