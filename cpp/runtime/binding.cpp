#include "runtime/binding.h"

#include "runtime/sizes.h"

namespace fastnn {
namespace {

// Returns the size of the largest tensor of `call` if that has many short rows, and otherwise 0. Every kernel
// partitions such a tensor by rows.
Index find_tall_tensor_size(const CallDescriptor& call, const std::vector<Tensor>& tensors) {
  constexpr Index min_aspect_ratio = 16;
  const Tensor* largest = nullptr;
  for (const auto* operands : {&call.inputs, &call.outputs}) {
    for (const auto& [name, tensor_index] : *operands) {
      if (largest == nullptr || tensors[tensor_index].size > largest->size) {
        largest = &tensors[tensor_index];
      }
    }
  }
  const bool is_tall = largest != nullptr && largest->shape.size() == 2 &&
                       largest->shape[0] >= min_aspect_ratio * largest->shape[1];
  return is_tall ? largest->size : 0;
}

// Gives equally many threads to the calls that pass tall tensors of one size to each other, so that each row
// stays in the cache of one core. Measured on Zen 3: a serial elementwise kernel between two parallel GEMMs
// of 1024 x 32 x 32 takes three times as long as it does alone, and halves their speed.
void equalize_thread_counts(std::vector<BoundCall>& calls, const std::vector<Tensor>& tensors,
                            const TensorLookup& get_tensor, const std::vector<Size>& sizes) {
  constexpr Index min_floats_per_thread = 4096;
  std::map<Index, int> thread_counts;  // by tensor size
  for (const BoundCall& call : calls) {
    if (const int thread_count = call.requirements().thread_count; thread_count > 1) {
      const Index size = find_tall_tensor_size(call.descriptor(), tensors);
      const auto limited_count =
          static_cast<int>(std::min<Index>(thread_count, size / min_floats_per_thread));
      thread_counts[size] = std::max(thread_counts[size], limited_count);
    }
  }
  for (BoundCall& call : calls) {
    const auto entry = thread_counts.find(find_tall_tensor_size(call.descriptor(), tensors));
    if (entry != thread_counts.end() && entry->second > call.requirements().thread_count) {
      call = BoundCall(call.descriptor(), get_tensor, sizes,
                       {.thread_count = entry->second, .force_parallel = true});
    }
  }
}

}  // namespace

Binding::Binding(const ProgramDescriptor& descriptor, const PreparationGraph& preparation,
                 std::vector<Size> variables, const std::vector<Size>& sizes, Threading threading)
    : variables(std::move(variables)), threading(threading) {
  create_tensors(descriptor, preparation, sizes);
  compute_memory_layout(descriptor, preparation);
  bind_calls(descriptor, sizes);
  find_feed_views(descriptor);
}

void Binding::create_tensors(const ProgramDescriptor& descriptor, const PreparationGraph& preparation,
                             const std::vector<Size>& sizes) {
  for (const TensorDescriptor& tensor : descriptor.tensors) {
    if (tensor.storage == Storage::result) {
      result_tensors.push_back(std::ssize(tensors));
    }
    tensors.push_back(create_tensor(tensor, sizes));
  }
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    if (const PreparationGraph::Producer& producer = preparation.producers[index]; producer.call_index >= 0) {
      const Index slot_bytes = tensors[producer.tensor_index].byte_count();
      require(tensors[index].byte_count() <= slot_bytes, "'tensors[", index, "]' has ",
              tensors[index].byte_count(), " bytes, expected at most the ", slot_bytes,
              " of its cached slot");
    }
  }
}

// A slot is as large as its largest tensor.
void Binding::compute_memory_layout(const ProgramDescriptor& descriptor,
                                    const PreparationGraph& preparation) {
  std::map<std::pair<Storage, Index>, Index> slot_sizes;
  for (Index index = 0; index < std::ssize(tensors); ++index) {
    const TensorDescriptor& tensor = descriptor.tensors[index];
    if (tensor.storage != Storage::cached || preparation.is_retained(index)) {
      Index& slot_size = slot_sizes[{tensor.storage, tensor.index}];
      slot_size = std::max(slot_size, tensors[index].buffer_size());
    }
  }
  Index total_size = 0;
  std::map<Index, Index> slot_offsets;
  for (const auto& [slot, size] : slot_sizes) {
    total_size += size;
    cached_size += slot.first == Storage::cached ? size : 0;
    if (slot.first == Storage::arena) {
      // Keeps tensors that are streamed together from mapping to the same cache sets.
      const Index stagger = size >= 1024 ? 17 * cache_line_floats : 0;
      slot_offsets[slot.second] = arena_size;
      arena_size = validate_size(arena_size + round_up(size, cache_line_floats) + stagger + redzone_size);
    }
  }
  require_memory(total_size, "a step at this batch size");
  for (const TensorDescriptor& tensor : descriptor.tensors) {
    arena_offsets.push_back(tensor.storage == Storage::arena ? slot_offsets.at(tensor.index) : 0);
  }
}

void Binding::bind_calls(const ProgramDescriptor& descriptor, const std::vector<Size>& sizes) {
  constexpr double feed_cycles_per_element = 0.5;
  Call feed_call;
  feed_call.threading = threading;
  for (const Index tensor_index : descriptor.feeds) {
    feed_ranges.push_back(feed_call.create_parallel_range(tensors[tensor_index].size, feed_cycles_per_element,
                                                          cache_line_floats));
  }
  feed_requirements = feed_call.requirements;
  accumulate_requirements(requirements, feed_requirements);

  const TensorLookup get_tensor = [&](Index tensor_index) { return &tensors[tensor_index]; };
  for (const CallDescriptor& call : descriptor.step_calls()) {
    accumulate_requirements(requirements,
                            calls.emplace_back(call, get_tensor, sizes, threading).requirements());
  }
  const double cycles = requirements.cycles;  // which a call with forced threads does not estimate
  equalize_thread_counts(calls, tensors, get_tensor, sizes);
  for (const BoundCall& call : calls) {
    accumulate_requirements(requirements, call.requirements());
  }
  requirements.cycles = cycles;
}

// A feed can alias the caller's array if no call writes its slot, no other feed shares the slot, and all
// tensors in the slot have its size in bytes.
void Binding::find_feed_views(const ProgramDescriptor& descriptor) {
  const auto get_slot = [&](Index tensor_index) { return descriptor.tensors[tensor_index].index; };
  std::map<Index, std::vector<Tensor*>> tensors_by_slot;
  for (Index index = 0; index < std::ssize(tensors); ++index) {
    if (descriptor.tensors[index].storage == Storage::arena) {
      tensors_by_slot[get_slot(index)].push_back(&tensors[index]);
    }
  }
  for (const CallDescriptor& call : descriptor.step_calls()) {
    for (const auto& [name, tensor_index] : call.outputs) {
      if (descriptor.tensors[tensor_index].storage == Storage::arena) {
        tensors_by_slot.erase(get_slot(tensor_index));
      }
    }
  }
  for (const Index feed : descriptor.feeds) {
    const std::vector<Tensor*>& views = tensors_by_slot[get_slot(feed)];
    const auto has_feed_size = [&](const Tensor* view) {
      return view->byte_count() == tensors[feed].byte_count();
    };
    const bool is_only_feed = std::ranges::count(descriptor.feeds, get_slot(feed), get_slot) == 1;
    feed_views.push_back(is_only_feed && std::ranges::all_of(views, has_feed_size) ? views
                                                                                   : std::vector<Tensor*>());
  }
}

}  // namespace fastnn
