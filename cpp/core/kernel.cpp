#include "core/kernel.h"

#include <array>
#include <cmath>

#include "base/buffer.h"

namespace fastnn {
namespace {

// Distributing work and moving its data between cores takes about a microsecond.
constexpr double min_cycles_per_thread = 8000;
// More than one task per thread lets the other threads steal from one that is delayed.
constexpr double min_cycles_per_task = 40000;
constexpr double max_tasks_per_thread = 8;

}  // namespace

void throw_index_out_of_range(Index index, Index count, const char* operand_name) {
  throw IndexOutOfRange(format_message("'", operand_name, "' contains index ", index,
                                       ", expected an integer in [0, ", count, ")"));
}

std::vector<Index> gather_sizes(std::span<const SizeIndex> indices, const std::vector<Size>& sizes) {
  std::vector<Index> values;
  values.reserve(indices.size());
  for (const SizeIndex index : indices) {
    values.insert(values.end(), sizes.at(index).begin(), sizes.at(index).end());
  }
  return values;
}

Call::Call(const CallDescriptor& descriptor, const TensorLookup& get_tensor, const std::vector<Size>& sizes,
           Threading threading)
    : threading(threading), descriptor_(&descriptor), get_tensor_(&get_tensor), sizes_(&sizes) {
  constexpr std::size_t typical_read_count = 32;
  read_entries_.reserve(typical_read_count);
}

void Call::mark_as_read(const void* entry) const { read_entries_.push_back(entry); }

bool Call::is_read(const void* entry) const {
  return std::ranges::find(read_entries_, entry) != read_entries_.end();
}

template <class Map>
const Map::mapped_type* Call::find_entry(const Map& entries, const std::string& name) const {
  const auto entry = entries.find(name);
  if (entry == entries.end()) {
    return nullptr;
  }
  mark_as_read(&entry->second);
  return &entry->second;
}

const Tensor* Call::resolve_tensor(std::optional<TensorIndex> index, std::string_view name, DType dtype,
                                   Index size) const {
  if (!index) {
    return nullptr;
  }
  const Tensor* tensor = (*get_tensor_)(*index);
  require(tensor->dtype == dtype, "'", name, "' has dtype ", get_dtype_name(tensor->dtype), ", expected ",
          get_dtype_name(dtype));
  require(size == any_size || tensor->size == size, "'", name, "' has ", tensor->size, " elements, expected ",
          size);
  return tensor;
}

const Tensor* Call::find_tensor(const TensorIndices& indices, const std::string& name, DType dtype,
                                Index size, bool is_required) const {
  const TensorIndex* index = find_entry(indices, name);
  if (index == nullptr) {
    require(!is_required, "the required ", &indices == &descriptor_->inputs ? "input '" : "output '", name,
            "' is missing");
    return nullptr;
  }
  return resolve_tensor(*index, name, dtype, size);
}

const Tensor* Call::validate_state(const Tensor* tensor, std::string_view name) const {
  require(tensor->is_state, "'", name, "' cannot be updated in place, expected a tensor with state storage");
  return tensor;
}

bool Call::has_input(const std::string& name) const {
  return find_entry(descriptor_->inputs, name) != nullptr;
}

bool Call::has_output(const std::string& name) const {
  return find_entry(descriptor_->outputs, name) != nullptr;
}

bool Call::has_attribute(const std::string& name) const {
  return find_entry(descriptor_->attributes, name) != nullptr;
}

Tensors Call::get_all_tensors(const TensorIndices& indices) const {
  Tensors tensors;
  for (const auto& [name, index] : indices) {
    tensors[name] = find_tensor(indices, name, DType::float32, any_size, true);
  }
  return tensors;
}

FusedEpilogue Call::get_epilogue(Index size) const {
  const EpilogueDescriptor& epilogue = descriptor_->fused.epilogue;
  mark_as_read(&epilogue);
  return {In(resolve_tensor(epilogue.addend, "addend", DType::float32, size)), epilogue.has_relu,
          In(resolve_tensor(epilogue.mask, "mask", DType::float32, size))};
}

std::optional<BroadcastView> Call::find_broadcast_view(const std::string& input_name) const {
  const BroadcastView* view = find_entry(descriptor_->fused.broadcast_inputs, input_name);
  if (view == nullptr) {
    return std::nullopt;
  }
  const auto sizes =
      evaluate_integers(std::array{view->repeat_count, view->inner_size}, "broadcast_inputs", 2, 1);
  return BroadcastView{sizes[0], sizes[1], view->is_mean};
}

std::optional<SliceView> Call::find_slice_view(const std::string& input_name) const {
  const SliceView* view = find_entry(descriptor_->fused.sliced_inputs, input_name);
  if (view == nullptr) {
    return std::nullopt;
  }
  const auto sizes =
      evaluate_integers(std::array{view->run_length, view->stride, view->offset}, "sliced_inputs", 3, 0);
  return SliceView{sizes[0], sizes[1], sizes[2]};
}

std::optional<PoolSizes> Call::find_pool() const {
  const std::optional<PoolSizes>& pool = descriptor_->fused.pool;
  if (!pool) {
    return std::nullopt;
  }
  mark_as_read(&pool);
  return PoolSizes{evaluate_integers(pool->window_size, "window_size", 2, 1),
                   evaluate_integers(pool->unpooled_size, "unpooled_size", 2, 1)};
}

std::optional<FusedUpdate> Call::find_update(const std::string& gradient_name, Index size) const {
  const UpdateDescriptor* descriptor = find_entry(descriptor_->fused.updates, gradient_name);
  if (descriptor == nullptr) {
    return std::nullopt;
  }
  const auto resolve_state = [&](TensorIndex index, std::string_view name) {
    return Out(validate_state(resolve_tensor(index, name, DType::float32, size), name));
  };
  FusedUpdate update{
      .algorithm = descriptor->algorithm,
      .parameter = resolve_state(descriptor->parameter, "parameter"),
      .slots = {},
      .coefficients = In(resolve_tensor(descriptor->coefficients, "coefficients", DType::float32, any_size)),
      .scale = In(resolve_tensor(descriptor->scale, "scale", DType::float32, 1)),
      .adjustments = descriptor->adjustments};
  update.slots.reserve(descriptor->slots.size());
  for (const TensorIndex slot : descriptor->slots) {
    update.slots.push_back(resolve_state(slot, "slots"));
  }
  return update;
}

Precision Call::get_precision() const {
  mark_as_read(&descriptor_->fused.precision);
  return descriptor_->fused.precision;
}

template <class Value>
const Value& Call::get_attribute(const std::string& name) const {
  constexpr std::array type_names{"integers", "a float", "a string"};
  const Attribute* attribute = find_entry(descriptor_->attributes, name);
  require(attribute != nullptr, "the required attribute '", name, "' is missing");
  require(std::holds_alternative<Value>(*attribute), "the attribute '", name, "' holds ",
          type_names.at(attribute->index()), ", expected ", type_names.at(Attribute(Value()).index()));
  return std::get<Value>(*attribute);
}

std::vector<Index> Call::evaluate_integers(std::span<const SizeIndex> indices, std::string_view name,
                                           Index count, Index min_value) const {
  constexpr Index limit = Index{1} << 31;
  const Index lower_bound = std::max(min_value, -limit);
  std::vector<Index> values = gather_sizes(indices, *sizes_);
  const auto is_in_range = [&](Index value) { return value >= lower_bound && value < limit; };
  require(std::ssize(values) == count && std::ranges::all_of(values, is_in_range), "'", name,
          "' is out of range: got ", values, ", expected ", count, " integer(s) in [", lower_bound,
          ", 2**31)");
  return values;
}

std::vector<Index> Call::get_integers(const std::string& name, Index count, Index min_value) const {
  return evaluate_integers(get_attribute<std::vector<SizeIndex>>(name), name, count, min_value);
}

std::vector<Index> Call::get_integers_per_sequence(const std::string& name, Index sequence_count) const {
  const auto& indices = get_attribute<std::vector<SizeIndex>>(name);
  const bool is_shared = indices.size() == 1 && sizes_->at(indices[0]).size() == 1;
  return evaluate_integers(indices, name, is_shared ? 1 : sequence_count, -max_size);
}

bool Call::get_flag(const std::string& name) const {
  return has_attribute(name) && get_integer(name, 0) != 0;
}

float Call::get_float(const std::string& name) const {
  return static_cast<float>(get_attribute<double>(name));
}

float Call::get_float(const std::string& name, float default_value) const {
  return has_attribute(name) ? get_float(name) : default_value;
}

const std::string& Call::get_string(const std::string& name) const {
  return get_attribute<std::string>(name);
}

void Call::validate_all_read() const {
  std::string unread_names;
  const auto report_if_unread = [&](const void* entry, const auto&... description) {
    if (!is_read(entry)) {
      unread_names += format_message(unread_names.empty() ? "" : ", ", description...);
    }
  };
  const auto report_unread_entries = [&](const char* role, const auto& entries) {
    for (const auto& [name, value] : entries) {
      report_if_unread(&value, role, " '", name, "'");
    }
  };
  const FusedWork& fused = descriptor_->fused;
  report_unread_entries("input", descriptor_->inputs);
  report_unread_entries("output", descriptor_->outputs);
  report_unread_entries("attribute", descriptor_->attributes);
  report_unread_entries("broadcast of", fused.broadcast_inputs);
  report_unread_entries("slice of", fused.sliced_inputs);
  report_unread_entries("optimizer update of", fused.updates);
  if (fused.epilogue.addend || fused.epilogue.has_relu || fused.epilogue.mask) {
    report_if_unread(&fused.epilogue, "epilogue");
  }
  if (fused.pool) {
    report_if_unread(&fused.pool, "fused max pool");
  }
  if (fused.precision != Precision::float32) {
    report_if_unread(&fused.precision, "precision bfloat16");
  }
  require(unread_names.empty(), "unexpected ", unread_names, ", which the kernel does not read");
}

int Call::request_threads(double cycles) {
  const double profitable_count =
      threading.force_parallel ? threading.thread_count : cycles / min_cycles_per_thread;
  const auto thread_count = static_cast<int>(std::clamp<double>(profitable_count, 1, threading.thread_count));
  requirements.thread_count = std::max(requirements.thread_count, thread_count);
  requirements.cycles = threading.force_parallel ? HUGE_VAL : std::max(requirements.cycles, cycles);
  return thread_count;
}

ParallelRange Call::create_parallel_range(Index count, double cycles_per_item, Index grain) {
  const double cycles = static_cast<double>(count) * cycles_per_item;
  const int thread_count = request_threads(cycles);
  const double tasks_per_thread =
      std::clamp(cycles / thread_count / min_cycles_per_task, 1.0, max_tasks_per_thread);
  return {
      Partition(count, thread_count == 1 ? 1 : thread_count * static_cast<Index>(tasks_per_thread), grain),
      thread_count};
}

Index Call::reserve_shared(Index float_count) {
  const Index offset = requirements.shared_size;
  requirements.shared_size += round_up(float_count, cache_line_floats);
  return offset;
}

}  // namespace fastnn
