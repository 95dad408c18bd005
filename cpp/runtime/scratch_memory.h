// The scratch memory of a list of kernels: one shared region, then a region for each thread.
#pragma once

#include "runtime/memory_poisoning.h"

namespace fastnn {

// Extends `total`, which describes kernels that run in sequence, by one kernel's `requirements`.
inline void accumulate_requirements(ResourceRequirements& total, const ResourceRequirements& requirements) {
  total.cycles += requirements.cycles;
  total.thread_count = std::max(total.thread_count, requirements.thread_count);
  // Adjacent cache lines are fetched in pairs, so threads must not share a pair.
  total.scratch_size =
      std::max(total.scratch_size, round_up(requirements.scratch_size, 2 * cache_line_floats) + redzone_size);
  total.shared_size = std::max(total.shared_size, requirements.shared_size + redzone_size);
}

class ScratchMemory {
 public:
  // Allocates for `total`, a result of `accumulate_requirements`, and assigns the regions to `team`.
  void assign_to_team(ThreadTeam& team, const ResourceRequirements& total) {
    total_ = total;
    thread_count_ = team.size();
    buffer_.reserve(total.shared_size + checked_multiply(thread_count_, total.scratch_size));
    team.set_scratch(get_thread_data(0), total.scratch_size);
  }

  float* shared_data() const { return buffer_.data(); }

  // Poisons all but the memory that one kernel's `requirements` cover.
  void poison_except(const ResourceRequirements& requirements) const {
    poison_buffer(buffer_);
    unpoison_and_fill_nan(shared_data(), requirements.shared_size);
    for (int thread = 0; thread < thread_count_; ++thread) {
      unpoison_and_fill_nan(get_thread_data(thread), requirements.scratch_size);
    }
  }

 private:
  float* get_thread_data(int thread) const {
    return buffer_.data() + total_.shared_size + thread * total_.scratch_size;
  }

  Buffer buffer_;
  ResourceRequirements total_;
  int thread_count_ = 0;
};

}  // namespace fastnn
