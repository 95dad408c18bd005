// Divides attention into tasks of similar cost. No result depends on the division.
#pragma once

#include "kernels/attention/problem.h"

namespace fastnn::FASTNN_ISA {

// Some key heads of one sequence, with the query heads that share them.
struct HeadGroup {
  Index sequence;
  Range key_heads;
  Index split_count;  // the number of tasks that should share the work of the group
};

struct AttentionSchedule {
  // Requests threads for GEMMs that take `terms_per_score` multiplications for each query and key.
  AttentionSchedule(Call& call, const AttentionProblem& problem, Index terms_per_score);

  std::vector<HeadGroup> groups;
  int thread_count;
};

}  // namespace fastnn::FASTNN_ISA
