// A program's step calls, specialized for concrete sizes and a thread count.
#pragma once

#include "runtime/weight_preparer.h"

namespace fastnn {

// Kernels keep the addresses of `tensors`, so a Binding cannot be copied.
struct Binding {
  Binding(const ProgramDescriptor& descriptor, const PreparationGraph& preparation,
          std::vector<Size> variables, const std::vector<Size>& sizes, Threading threading);
  Binding(const Binding&) = delete;
  Binding& operator=(const Binding&) = delete;

  std::vector<Size> variables;
  Threading threading;

  std::vector<Tensor> tensors;
  std::vector<Index> arena_offsets;   // for each tensor, if it has arena storage
  std::vector<Index> result_tensors;  // the indices of the tensors with result storage
  Index arena_size = 0;
  Index cached_size = 0;  // of the cached tensors that steps read

  std::vector<ParallelRange> feed_ranges;
  ResourceRequirements feed_requirements;
  // For each feed, all tensors in its slot if they can alias the caller's array, and otherwise none.
  std::vector<std::vector<Tensor*>> feed_views;

  std::vector<BoundCall> calls;       // one for each of `ProgramDescriptor::step_calls`
  ResourceRequirements requirements;  // of the feeds and all of `calls`
  std::shared_ptr<WeightPreparer> weights;

 private:
  void create_tensors(const ProgramDescriptor& descriptor, const PreparationGraph& preparation,
                      const std::vector<Size>& sizes);
  void compute_memory_layout(const ProgramDescriptor& descriptor, const PreparationGraph& preparation);
  void bind_calls(const ProgramDescriptor& descriptor, const std::vector<Size>& sizes);
  void find_feed_views(const ProgramDescriptor& descriptor);
};

}  // namespace fastnn
