// The memory and bindings that one run of a Program uses. Cached weights are shared, not owned.
#pragma once

#include <list>
#include <memory>

#include "runtime/binding.h"

namespace fastnn {

// A Workspace must be discarded after `run` has thrown.
class Workspace {
 public:
  Workspace(const ProgramDescriptor& descriptor, const PreparationGraph& preparation)
      : descriptor_(descriptor), preparation_(preparation) {}

  RunResult run(const RunRequest& run);

 private:
  class StepExecutor;

  // The progress of a run.
  struct Cursor {
    Index step = 0;
    bool diverged = false;
    std::vector<Index> feed_rows;       // the next row of each feed
    std::vector<Index> result_offsets;  // the next element of each result
  };

  Binding& get_or_create_binding(const RunRequest& run, Index step, Threading threading);
  Cursor create_cursor(const Binding& binding, const RunRequest& run, Index step) const;
  void assign_tensor_data(Binding& binding, const RunRequest& run, Index step_count, const Cursor& cursor);
  void run_uniform_steps(ThreadTeam& team, Binding& binding, const RunRequest& run, Index step_count,
                         Cursor& cursor);
  void run_steps_until(ThreadTeam& team, Threading threading, const RunRequest& run, Index end_step,
                       Cursor& cursor);
  void run_steps_in_parallel(const Binding& binding, const RunRequest& run, int thread_count);
  void unpin_weights();

  const ProgramDescriptor& descriptor_;
  const PreparationGraph& preparation_;
  std::list<Binding> bindings_;                                // most recently used first
  std::vector<std::unique_ptr<Workspace>> thread_workspaces_;  // for `run_steps_in_parallel`
  Buffer arena_;
  ScratchMemory scratch_;
};

}  // namespace fastnn
