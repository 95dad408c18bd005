#include "runtime/weight_preparer.h"

#include "runtime/sizes.h"

namespace fastnn {
namespace {

// Keys are exact serializations, not hashes. Each sequence has a length prefix, so no two keys collide.
template <class Value>
  requires std::is_arithmetic_v<Value> || std::is_enum_v<Value>
void append_to_key(std::string& key, Value value) {
  key.append(reinterpret_cast<const char*>(&value), sizeof(value));
}

template <std::ranges::contiguous_range Sequence>
void append_to_key(std::string& key, const Sequence& values) {
  append_to_key(key, values.size());
  key.append(reinterpret_cast<const char*>(values.data()), std::span(values).size_bytes());
}

// The operands and sizes of `fused` are appended with those of its call.
void append_to_key(std::string& key, const FusedWork& fused) {
  append_to_key(key, fused.precision);
  append_to_key(key, fused.epilogue.has_relu);
  append_to_key(key, fused.pool.has_value());
  append_to_key(key, fused.broadcast_inputs.size());
  for (const auto& [name, view] : fused.broadcast_inputs) {
    append_to_key(key, name);
    append_to_key(key, view.is_mean);
  }
  append_to_key(key, fused.sliced_inputs.size());
  for (const auto& [name, view] : fused.sliced_inputs) {
    append_to_key(key, name);
  }
}

}  // namespace

WeightPreparer::WeightPreparer(const ProgramDescriptor& descriptor, const PreparationGraph& graph,
                               const std::vector<Size>& sizes, Threading threading)
    : descriptor_(descriptor), graph_(graph), threading_(threading) {
  for (const Index size_index : graph.symbolic_sizes) {
    symbolic_size_values_.emplace(size_index, sizes[size_index]);
  }
  const TensorLookup get_tensor = [&](Index tensor_index) {
    return &tensors_.try_emplace(tensor_index, create_tensor(descriptor.tensors[tensor_index], sizes))
                .first->second;
  };
  for (Index call_index = 0; call_index < descriptor.preparation_call_count; ++call_index) {
    const CallDescriptor& call = descriptor.calls[call_index];
    BoundCall bound_call(call, get_tensor, sizes, threading);
    std::vector<Index> output_sizes;
    for (const auto& [name, tensor_index] : call.outputs) {
      output_sizes.push_back(tensors_.at(tensor_index).buffer_size());
    }
    calls_.push_back(
        {std::move(bound_call), output_sizes, create_signature(call, sizes), std::ssize(retained_calls_)});
    if (graph.nodes[call_index].is_retained) {
      retained_calls_.push_back(call_index);
    }
  }
  lookups_.resize(retained_calls_.size());
}

bool WeightPreparer::is_compatible(const std::vector<Size>& sizes, Threading threading) const {
  return threading == threading_ && std::ranges::all_of(symbolic_size_values_, [&](const auto& item) {
           return sizes[item.first] == item.second;
         });
}

// The thread count is omitted, since no kernel's result depends on it.
std::string WeightPreparer::create_signature(const CallDescriptor& call,
                                             const std::vector<Size>& sizes) const {
  std::string signature;
  append_to_key(signature, call.kernel);
  const auto append_tensors = [&](const auto& operands) {
    append_to_key(signature, operands.size());
    for (const auto& [name, tensor_index] : operands) {
      const Tensor& tensor = tensors_.at(tensor_index);
      append_to_key(signature, name);
      append_to_key(signature, tensor.dtype);
      append_to_key(signature, tensor.shape);
      append_to_key(signature, tensor.starts);
      append_to_key(signature, tensor.is_state);
      append_to_key(signature, graph_.producers[tensor_index].output_index);
    }
  };
  append_tensors(call.list_operands());
  append_tensors(call.outputs);
  append_to_key(signature, call.attributes.size());
  for (const auto& [name, attribute] : call.attributes) {
    append_to_key(signature, name);
    append_to_key(signature, attribute.index());
    if (const auto* size_indices = std::get_if<std::vector<SizeIndex>>(&attribute)) {
      append_to_key(signature, size_indices->size());
    } else {
      std::visit([&](const auto& value) { append_to_key(signature, value); }, attribute);
    }
  }
  append_to_key(signature, call.fused);
  for (const SizeIndex size_index : call.list_size_indices()) {
    append_to_key(signature, sizes[size_index]);
  }
  if (call.attributes.contains("function")) {  // the index of a callback is meaningful only in its program
    append_to_key(signature, graph_.id);
  }
  return signature;
}

// A temporary has an entry too, without a value, so that keys are linear in the size of the graph.
void WeightPreparer::resolve_entries(std::span<const std::uint64_t> weight_identities) {
  std::vector<std::shared_ptr<WeightCache::Entry>> entries;
  for (Index call_index = 0; call_index < std::ssize(calls_); ++call_index) {
    std::string key = calls_[call_index].signature;
    for (const auto& [name, tensor_index] : descriptor_.calls[call_index].list_operands()) {
      const Index input_call = graph_.producers[tensor_index].call_index;
      append_to_key(
          key, input_call >= 0
                   ? entries[input_call]->id()
                   : weight_identities[graph_.weight_indices.at(descriptor_.tensors[tensor_index].index)]);
    }
    std::vector<std::uint64_t> dependencies;
    for (const Index weight_index : graph_.nodes[call_index].weight_indices) {
      dependencies.push_back(weight_identities[weight_index]);
    }
    entries.push_back(WeightCache::get_instance().get_or_create_entry(key, std::move(dependencies)));
  }
  for (std::size_t index = 0; index < lookups_.size(); ++index) {
    lookups_[index].entry = entries[retained_calls_[index]];
  }
  entries_ = std::move(entries);
  weight_identities_.emplace(weight_identities.begin(), weight_identities.end());
}

void WeightPreparer::pin_tensors(const RunRequest& run) {
  if (is_pinned_ || lookups_.empty()) {
    return;
  }
  const std::size_t weight_count = graph_.weight_indices.size();
  require(run.weight_identities.size() == weight_count && run.weight_versions.size() == weight_count,
          "'weights' has ", run.weight_identities.size(), " identities and ", run.weight_versions.size(),
          " versions, expected ", weight_count, " of each");
  if (!weight_identities_ || !std::ranges::equal(*weight_identities_, run.weight_identities)) {
    resolve_entries(run.weight_identities);
  }
  for (std::size_t index = 0; index < lookups_.size(); ++index) {
    lookups_[index].versions.clear();
    for (const Index weight_index : graph_.nodes[retained_calls_[index]].weight_indices) {
      lookups_[index].versions.push_back(run.weight_versions[weight_index]);
    }
  }
  if (!WeightCache::get_instance().pin_current_values(lookups_)) {
    compute_stale_tensors(run);
  }
  is_pinned_ = true;
}

void WeightPreparer::unpin_tensors() {
  for (WeightCache::Lookup& lookup : lookups_) {
    lookup.pin.reset();
  }
  is_pinned_ = false;
}

float* WeightPreparer::get_tensor_data(Index tensor_index) const {
  const PreparationGraph::Producer& producer = graph_.producers[tensor_index];
  return lookups_[calls_[producer.call_index].lookup_index].pin->get_data(producer.output_index);
}

// A thread claims one entry at a time, so threads cannot deadlock.
void WeightPreparer::compute_stale_tensors(const RunRequest& run) {
  Temporaries temporaries;
  for (const Index call_index : retained_calls_) {
    const PreparationCall& call = calls_[call_index];
    if (WeightCache::Lookup& lookup = lookups_[call.lookup_index]; !lookup.pin) {
      WeightCache::get_instance().pin_or_compute(lookup, call.output_sizes,
                                                 [&](const PreparedTensors& outputs) {
                                                   compute_temporary_inputs(call_index, run, temporaries);
                                                   run_call(call_index, outputs, run, temporaries);
                                                 });
    }
    std::erase_if(temporaries.outputs,
                  [&](const auto& item) { return graph_.nodes[item.first].last_use <= call_index; });
  }
}

// Retained inputs precede `call_index`, so they are already pinned.
void WeightPreparer::compute_temporary_inputs(Index call_index, const RunRequest& run,
                                              Temporaries& temporaries) {
  std::set<Index> missing_calls;
  std::vector<Index> stack{call_index};
  while (!stack.empty()) {
    const PreparationGraph::Node& node = graph_.nodes[stack.back()];
    stack.pop_back();
    for (const Index input_call : node.input_calls) {
      if (!graph_.nodes[input_call].is_retained && !temporaries.outputs.contains(input_call) &&
          missing_calls.insert(input_call).second) {
        stack.push_back(input_call);
      }
    }
  }
  for (const Index missing_call : missing_calls) {
    const auto position =
        temporaries.outputs.try_emplace(missing_call, calls_[missing_call].output_sizes).first;
    run_call(missing_call, position->second, run, temporaries);
  }
}

void WeightPreparer::run_call(Index call_index, const PreparedTensors& outputs, const RunRequest& run,
                              Temporaries& temporaries) {
  const BoundCall& call = calls_[call_index].bound_call;
  for (const auto& [name, tensor_index] : call.descriptor().list_operands()) {
    Tensor& tensor = tensors_.at(tensor_index);
    const PreparationGraph::Producer& producer = graph_.producers[tensor_index];
    if (tensor.is_state) {
      tensor.data = run.get_state_data(descriptor_.tensors[tensor_index].index, tensor);
    } else if (graph_.is_retained(tensor_index)) {
      tensor.data = get_tensor_data(tensor_index);
    } else {
      tensor.data = temporaries.outputs.at(producer.call_index).get_data(producer.output_index);
    }
  }
  for (const auto& [name, tensor_index] : call.descriptor().outputs) {
    Tensor& tensor = tensors_.at(tensor_index);
    tensor.data = outputs.get_data(graph_.producers[tensor_index].output_index);
    if constexpr (is_sanitized) {
      unpoison_and_fill_nan(tensor);
    }
  }

  ResourceRequirements total;
  accumulate_requirements(total, call.requirements());
  CallProfiler profiler(run.profile);
  ThreadTeam::run_parallel_region(total.thread_count, total.cycles, [&](ThreadTeam& team) {
    temporaries.scratch.assign_to_team(team, total);
    if constexpr (is_sanitized) {
      temporaries.scratch.poison_except(call.requirements());
    }
    Context context{.team = team, .shared = temporaries.scratch.shared_data(), .callback = &run.callback};
    profiler.begin_call(team, call_index);
    call.run(context);
  });
  profiler.end_call(call_index);
  if (CallProfile* entry = profiler.find_entry(call_index)) {
    entry->flops += call.requirements().flops / static_cast<double>(run.step_count);
    entry->thread_count = total.thread_count;
  }
}

}  // namespace fastnn
