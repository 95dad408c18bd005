#include "runtime/program.h"

namespace fastnn {

Program::Program(ProgramDescriptor descriptor)
    : descriptor_(validate_descriptor(std::move(descriptor))), preparation_(descriptor_) {}

Program::~Program() {
  for (const auto& slot : idle_workspaces_) {
    delete slot.load();
  }
}

RunResult Program::run(const RunRequest& run) const {
  std::unique_ptr<Workspace> workspace;
  for (std::size_t slot = 0; slot < idle_workspaces_.size() && !workspace; ++slot) {
    workspace.reset(idle_workspaces_[slot].exchange(nullptr));
  }
  if (!workspace) {
    workspace = std::make_unique<Workspace>(descriptor_, preparation_);
  }
  const RunResult result = workspace->run(run);
  for (std::size_t slot = 0; slot < idle_workspaces_.size() && workspace; ++slot) {
    workspace.reset(idle_workspaces_[slot].exchange(workspace.release()));
  }
  return result;
}

}  // namespace fastnn
