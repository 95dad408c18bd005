// The interface between kernels and the runtime, independent of the instruction set.
//
// A kernel has two phases. Its factory receives a `Call` with concrete shapes, validates them, chooses the
// blocking and reserves scratch memory. The closure that it returns computes, any number of times, and
// allocates nothing.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "base/errors.h"
#include "base/thread_team.h"
#include "core/call_descriptor.h"
#include "core/tensor.h"

namespace fastnn {

// A label or token outside its range. The runtime prefixes the message with the name of the kernel.
struct IndexOutOfRange : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

[[noreturn]] void throw_index_out_of_range(Index index, Index count, const char* operand_name);

// Returns `index`, an element of the input `operand_name`, if it is in [0, count). Python validates the
// user's data, but not the values that a graph computes.
inline Index validate_index(Index index, Index count, const char* operand_name) {
  if (index >= 0 && index < count) {
    return index;
  }
  throw_index_out_of_range(index, count, operand_name);
}

// Returns the error of rounding `value` to float32.
inline float get_rounding_residual(double value) {
  return static_cast<float>(value - static_cast<float>(value));
}

// Invokes the caller's functions by index.
struct Callback {
  std::function<void(Index function_index, const Tensors& inputs, const Tensors& outputs)> compute;
  std::function<void(Index function_index, std::span<float> values)> transform_in_place;
};

// The resources of a running kernel.
struct Context {
  ThreadTeam& team;
  float* shared = nullptr;  // scratch memory that is shared by all tasks of the kernel
  std::uint64_t seed = 0;
  std::uint64_t step = 0;
  const Callback* callback = nullptr;
  std::atomic<bool> diverged{false};  // set by a kernel to end the run after this step
};

// A range of items that is partitioned into tasks.
struct ParallelRange {
  Partition partition;
  int thread_count = 1;

  // Calls body(range, scratch) for each chunk.
  template <class Body>
  void run(Context& context, const Body& body) const {
    context.team.parallel_for(partition.chunk_count(), thread_count,
                              [&](Index chunk, float* scratch) { body(partition[chunk], scratch); });
  }
};

struct Threading {
  int thread_count = 1;
  bool force_parallel = false;  // parallelizes even the smallest work, so that tests reach every partition

  bool operator==(const Threading&) const = default;
};

// The resources that a kernel requests from the runtime.
struct ResourceRequirements {
  int thread_count = 1;
  Index scratch_size = 0;  // floats for each thread
  Index shared_size = 0;   // floats shared by all threads
  double cycles = 0;       // estimate for a single core
  double flops = 0;        // of the direct algorithm, for profiles
};

// Returns the values of the entries `indices` of the size table, concatenated.
std::vector<Index> gather_sizes(std::span<const SizeIndex> indices, const std::vector<Size>& sizes);

// Returns a tensor of the program. Kernels keep its address.
using TensorLookup = std::function<const Tensor*(TensorIndex)>;

// The operands of an `EpilogueDescriptor`.
struct FusedEpilogue {
  In addend;
  bool has_relu = false;
  In mask;
};

// The operands of an `UpdateDescriptor`.
struct FusedUpdate {
  std::string_view algorithm;
  Out parameter;
  std::vector<Out> slots;
  In coefficients;
  In scale;
  GradientAdjustments adjustments;
};

// One invocation of a kernel: its tensors, attributes and fused work. An accessor throws
// std::invalid_argument if the name is missing, the dtype is not `Element`, or the size differs from `size`.
// Every accessor, `has_*` included, marks its entry as read. A factory must read all entries: see
// `validate_all_read`.
class Call {
 public:
  static constexpr Index any_size = -1;

  // Creates a call without entries, which only collects `requirements`.
  Call() = default;
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  // The arguments must outlive the call.
  Call(const CallDescriptor& descriptor, const TensorLookup& get_tensor, const std::vector<Size>& sizes,
       Threading threading);

  Threading threading;
  ResourceRequirements requirements;

  template <class Element = float>
  Operand<const Element> input(const std::string& name, Index size = any_size) const {
    return Operand<const Element>(find_tensor(descriptor_->inputs, name, get_dtype<Element>(), size, true));
  }
  template <class Element = float>
  Operand<const Element> optional_input(const std::string& name, Index size = any_size) const {
    return Operand<const Element>(find_tensor(descriptor_->inputs, name, get_dtype<Element>(), size, false));
  }
  template <class Element = float>
  Operand<Element> output(const std::string& name, Index size = any_size) const {
    return Operand<Element>(find_tensor(descriptor_->outputs, name, get_dtype<Element>(), size, true));
  }
  template <class Element = float>
  Operand<Element> optional_output(const std::string& name, Index size = any_size) const {
    return Operand<Element>(find_tensor(descriptor_->outputs, name, get_dtype<Element>(), size, false));
  }
  // Returns an input that the kernel updates in place.
  template <class Element = float>
  Operand<Element> get_state(const std::string& name, Index size = any_size) const {
    return Operand<Element>(
        validate_state(find_tensor(descriptor_->inputs, name, get_dtype<Element>(), size, true), name));
  }

  bool has_input(const std::string& name) const;
  bool has_output(const std::string& name) const;
  bool has_attribute(const std::string& name) const;
  std::size_t input_count() const { return descriptor_->inputs.size(); }
  // For a kernel that accepts float32 tensors of any names.
  Tensors get_all_inputs() const { return get_all_tensors(descriptor_->inputs); }
  Tensors get_all_outputs() const { return get_all_tensors(descriptor_->outputs); }

  // The fused work. `size` is that of the output "y", or of the gradient.
  FusedEpilogue get_epilogue(Index size) const;
  std::optional<BroadcastView> find_broadcast_view(const std::string& input_name) const;
  std::optional<SliceView> find_slice_view(const std::string& input_name) const;
  std::optional<PoolSizes> find_pool() const;
  std::optional<FusedUpdate> find_update(const std::string& gradient_name, Index size) const;
  Precision get_precision() const;

  // Integers are within +-2^31, so that the product of two cannot overflow.
  std::vector<Index> get_integers(const std::string& name, Index count, Index min_value) const;
  Index get_integer(const std::string& name, Index min_value) const {
    return get_integers(name, 1, min_value)[0];
  }
  // Returns one integer for all sequences, or one for each of `sequence_count`.
  std::vector<Index> get_integers_per_sequence(const std::string& name, Index sequence_count) const;
  // Returns false if the attribute is absent.
  bool get_flag(const std::string& name) const;
  float get_float(const std::string& name) const;
  float get_float(const std::string& name, float default_value) const;
  const std::string& get_string(const std::string& name) const;

  // Unless `condition` holds, throws std::invalid_argument with the kernel's name and the concatenation of
  // `parts`, which are strings, numbers or shapes:
  //
  //     call.require(x.shape().size() == 2, "'x' has shape ", x.shape(), ", expected 2 axes");
  template <class... Parts>
  void require(bool condition, const Parts&... parts) const {
    fastnn::require(condition, descriptor_->kernel, ": ", parts...);
  }

  // Throws std::invalid_argument if an input, output, attribute or fused work has not been read.
  void validate_all_read() const;

  // Requests and returns the number of threads that is profitable for `cycles` of single-core work.
  int request_threads(double cycles);
  // Partitions `count` items into tasks that start at multiples of `grain`, and requests threads for them.
  ParallelRange create_parallel_range(Index count, double cycles_per_item, Index grain = 1);

  // Reserves `float_count` floats for each thread. The largest reservation applies.
  void reserve_scratch(Index float_count) {
    requirements.scratch_size = std::max(requirements.scratch_size, float_count);
  }
  // Returns the offset in `Context::shared` of a new region of `float_count` floats.
  Index reserve_shared(Index float_count);

 private:
  using TensorIndices = std::map<std::string, TensorIndex>;

  void mark_as_read(const void* entry) const;
  bool is_read(const void* entry) const;
  template <class Map>
  const Map::mapped_type* find_entry(const Map& entries, const std::string& name) const;
  const Tensor* resolve_tensor(std::optional<TensorIndex> index, std::string_view name, DType dtype,
                               Index size) const;
  const Tensor* find_tensor(const TensorIndices& indices, const std::string& name, DType dtype, Index size,
                            bool is_required) const;
  const Tensor* validate_state(const Tensor* tensor, std::string_view name) const;
  Tensors get_all_tensors(const TensorIndices& indices) const;
  template <class Value>
  const Value& get_attribute(const std::string& name) const;
  std::vector<Index> evaluate_integers(std::span<const SizeIndex> indices, std::string_view name, Index count,
                                       Index min_value) const;

  const CallDescriptor* descriptor_ = nullptr;
  const TensorLookup* get_tensor_ = nullptr;
  const std::vector<Size>* sizes_ = nullptr;
  mutable std::vector<const void*> read_entries_;  // addresses within `descriptor_`
};

using Kernel = std::function<void(Context&)>;
using Registry = std::map<std::string, Kernel (*)(Call&)>;

// The factory of a kernel that is implemented as a class.
template <class Class>
Kernel create_kernel(Call& call) {
  return Class(call);
}

}  // namespace fastnn
