// Supplies a workspace with its cached tensors, and runs the preparation calls whose results are stale.
#pragma once

#include "runtime/bound_call.h"
#include "runtime/preparation_graph.h"
#include "runtime/run_request.h"
#include "runtime/scratch_memory.h"
#include "runtime/weight_cache.h"

namespace fastnn {

// One instance serves all bindings of a workspace for which `is_compatible` holds. It is not thread-safe.
class WeightPreparer {
 public:
  WeightPreparer(const ProgramDescriptor& descriptor, const PreparationGraph& graph,
                 const std::vector<Size>& sizes, Threading threading);
  WeightPreparer(const WeightPreparer&) = delete;
  WeightPreparer& operator=(const WeightPreparer&) = delete;

  bool is_compatible(const std::vector<Size>& sizes, Threading threading) const;

  // Makes the retained tensors match the weights of `run`, and keeps them constant until `unpin_tensors`.
  void pin_tensors(const RunRequest& run);
  void unpin_tensors();

  // Returns the data of a pinned tensor, for which `PreparationGraph::is_retained` holds.
  float* get_tensor_data(Index tensor_index) const;

 private:
  struct PreparationCall {
    BoundCall bound_call;
    std::vector<Index> output_sizes;
    std::string signature;  // the part of the cache key that does not depend on weight identities
    Index lookup_index;     // into `lookups_`, if the call is retained
  };

  // The memory that exists only while stale tensors are recomputed.
  struct Temporaries {
    std::map<Index, PreparedTensors> outputs;  // by call index
    ScratchMemory scratch;
  };

  std::string create_signature(const CallDescriptor& call, const std::vector<Size>& sizes) const;
  void resolve_entries(std::span<const std::uint64_t> weight_identities);
  void compute_stale_tensors(const RunRequest& run);
  void compute_temporary_inputs(Index call_index, const RunRequest& run, Temporaries& temporaries);
  void run_call(Index call_index, const PreparedTensors& outputs, const RunRequest& run,
                Temporaries& temporaries);

  const ProgramDescriptor& descriptor_;
  const PreparationGraph& graph_;
  Threading threading_;
  std::map<Index, Size> symbolic_size_values_;
  std::map<Index, Tensor> tensors_;  // the operands of `calls_`, by tensor index
  std::vector<PreparationCall> calls_;
  std::vector<Index> retained_calls_;

  std::optional<std::vector<std::uint64_t>> weight_identities_;  // for which `entries_` were resolved
  std::vector<std::shared_ptr<WeightCache::Entry>> entries_;     // one for each call
  std::vector<WeightCache::Lookup> lookups_;                     // one for each of `retained_calls_`
  bool is_pinned_ = false;
};

}  // namespace fastnn
