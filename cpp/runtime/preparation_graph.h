// The data flow among a program's preparation calls, independent of sizes.
#pragma once

#include <set>

#include "runtime/program_descriptor.h"

namespace fastnn {

struct PreparationGraph {
  // The output of a preparation call that a cached tensor views.
  struct Producer {
    Index call_index = -1;  // -1 if the tensor is not cached, or no call uses it
    Index output_index = 0;
    Index tensor_index = 0;
  };

  struct Node {
    std::vector<Index> input_calls;
    // The weights that the call depends on transitively, as indices into `RunRequest::weight_identities`.
    std::vector<Index> weight_indices;
    bool is_retained = false;  // a step reads an output; otherwise the outputs are temporaries
    Index last_use = -1;       // the last retained call that may need the outputs
  };

  // Throws std::invalid_argument unless each cached slot is written once, before it is read.
  explicit PreparationGraph(const ProgramDescriptor& descriptor);

  bool is_retained(Index tensor_index) const {
    return producers[tensor_index].call_index >= 0 && nodes[producers[tensor_index].call_index].is_retained;
  }

  std::uint64_t id;                       // unique in the process
  std::vector<Node> nodes;                // one for each preparation call
  std::vector<Producer> producers;        // one for each tensor
  std::map<Index, Index> weight_indices;  // by state index, for the states that preparation calls read
  std::set<Index> symbolic_sizes;         // the non-constant size entries that preparation calls use

 private:
  void find_producers(const ProgramDescriptor& descriptor);
  void find_dependencies(const ProgramDescriptor& descriptor);
  void find_last_uses();
  void find_symbolic_sizes(const ProgramDescriptor& descriptor);
};

}  // namespace fastnn
