#include "runtime/program_descriptor.h"

#include <array>

namespace fastnn {
namespace {

const char* get_storage_name(Storage storage) {
  constexpr std::array names{"arena", "cached", "state", "result"};
  return names.at(static_cast<std::size_t>(storage));
}

void validate_size_indices(std::span<const Index> indices, const ProgramDescriptor& descriptor) {
  for (const Index index : indices) {
    require(index >= 0 && index < std::ssize(descriptor.sizes), "'sizes' has no entry ", index,
            ", expected an index in [0, ", descriptor.sizes.size(), ")");
  }
}

Storage get_tensor_storage(Index index, const ProgramDescriptor& descriptor) {
  require(index >= 0 && index < std::ssize(descriptor.tensors), "'tensors' has no entry ", index,
          ", expected an index in [0, ", descriptor.tensors.size(), ")");
  return descriptor.tensors[index].storage;
}

void validate_call(const CallDescriptor& call, bool is_preparation, const ProgramDescriptor& descriptor) {
  for (const auto& [name, tensor_index] : call.list_operands()) {
    const Storage storage = get_tensor_storage(tensor_index, descriptor);
    require(!is_preparation || storage == Storage::state || storage == Storage::cached, call.kernel,
            ": input '", name, "' has ", get_storage_name(storage),
            " storage, expected state or cached in a preparation call");
  }
  for (const auto& [name, tensor_index] : call.outputs) {
    const Storage storage = get_tensor_storage(tensor_index, descriptor);
    require(
        is_preparation ? storage == Storage::cached : storage == Storage::arena || storage == Storage::result,
        call.kernel, ": output '", name, "' has ", get_storage_name(storage), " storage, expected ",
        is_preparation ? "cached in a preparation call" : "arena or result");
  }
  require(!is_preparation || call.fused.updates.empty(), call.kernel, ": 'updates' has ",
          call.fused.updates.size(), " entries, expected none in a preparation call");
  validate_size_indices(call.list_size_indices(), descriptor);
}

}  // namespace

ProgramDescriptor validate_descriptor(ProgramDescriptor descriptor) {
  const Index preparation_count = descriptor.preparation_call_count;
  require(preparation_count >= 0 && preparation_count <= std::ssize(descriptor.calls),
          "'preparation_call_count' is ", preparation_count, ", expected an integer in [0, ",
          descriptor.calls.size(), "]");
  for (const TensorDescriptor& tensor : descriptor.tensors) {
    validate_size_indices(tensor.shape, descriptor);
    if (tensor.lengths >= 0) {
      validate_size_indices({&tensor.lengths, 1}, descriptor);
    }
  }
  for (const Index tensor_index : descriptor.feeds) {
    const Storage storage = get_tensor_storage(tensor_index, descriptor);
    require(storage == Storage::arena, "'feeds' contains tensor ", tensor_index, " with ",
            get_storage_name(storage), " storage, expected arena");
    const DType dtype = descriptor.tensors[tensor_index].dtype;
    require(dtype == DType::float32 || dtype == DType::int32, "'feeds' contains tensor ", tensor_index,
            " with dtype ", get_dtype_name(dtype), ", expected float32 or int32");
  }
  for (Index call_index = 0; call_index < std::ssize(descriptor.calls); ++call_index) {
    validate_call(descriptor.calls[call_index], call_index < preparation_count, descriptor);
  }
  return descriptor;
}

}  // namespace fastnn
