// The output of the Python planner: a flat list of kernel calls over symbolic sizes.
#pragma once

#include "core/kernel.h"

namespace fastnn {

// One entry of the size table. `left` and `right` are indices of earlier entries, except that `constant`
// stores its value in `left`, and `variable` the index of a run-time variable. `total` sums entry `left`.
struct SizeExpression {
  enum class Kind : std::uint8_t { constant, variable, add, subtract, multiply, divide, maximum, total };

  Kind kind;
  Index left;
  Index right;
};

// Where a tensor is stored. `TensorDescriptor::index` selects a slot or an array within the storage.
enum class Storage : std::uint8_t {
  arena,   // a slot, shared by tensors whose lifetimes do not overlap
  cached,  // the output of a preparation call, which the WeightCache retains between runs
  state,   // an array of the caller, which kernels may update in place
  result,  // an array of the caller, with a slice for each step of the run
};

struct TensorDescriptor {
  Storage storage;
  Index index;
  std::vector<Index> shape;  // indices into the size table
  Index lengths = -1;        // the size entry with the sequence lengths, or -1 if the tensor is not ragged
  DType dtype = DType::float32;
};

struct ProgramDescriptor {
  std::vector<SizeExpression> sizes;
  std::vector<TensorDescriptor> tensors;
  std::vector<Index> feeds;  // the tensors that each step fills from the caller's arrays
  std::vector<CallDescriptor> calls;
  // The leading calls that depend only on states that the program does not write, such as weight packing.
  Index preparation_call_count = 0;

  std::span<const CallDescriptor> step_calls() const {
    return std::span(calls).subspan(preparation_call_count);
  }
};

// Returns `descriptor`. Throws std::invalid_argument if one of its indices is out of range, or a tensor's
// storage does not suit its role.
ProgramDescriptor validate_descriptor(ProgramDescriptor descriptor);

}  // namespace fastnn
