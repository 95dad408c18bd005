// An immutable list of kernel calls, which any number of threads may run concurrently.
#pragma once

#include <array>
#include <atomic>

#include "runtime/workspace.h"

namespace fastnn {

class Program {
 public:
  explicit Program(ProgramDescriptor descriptor);
  ~Program();
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;

  // Executes `run` in a workspace from the Program's pool.
  RunResult run(const RunRequest& run) const;

 private:
  const ProgramDescriptor descriptor_;
  const PreparationGraph preparation_;
  // Owning or null pointers. The pool has no lock, which a fork could leave held. Concurrent callers beyond
  // its size allocate a workspace for each run.
  mutable std::array<std::atomic<Workspace*>, 8> idle_workspaces_{};
};

}  // namespace fastnn
