#include "runtime/preparation_graph.h"

#include "runtime/weight_cache.h"

namespace fastnn {

PreparationGraph::PreparationGraph(const ProgramDescriptor& descriptor)
    : id(create_unique_id()), nodes(descriptor.preparation_call_count), producers(descriptor.tensors.size()) {
  find_producers(descriptor);
  find_dependencies(descriptor);
  find_last_uses();
  find_symbolic_sizes(descriptor);
}

// Also marks the retained calls, and collects the keys of `weight_indices`.
void PreparationGraph::find_producers(const ProgramDescriptor& descriptor) {
  std::map<Index, Producer> producers_by_slot;
  for (Index call_index = 0; call_index < std::ssize(descriptor.calls); ++call_index) {
    const CallDescriptor& call = descriptor.calls[call_index];
    const bool is_preparation = call_index < descriptor.preparation_call_count;
    for (const auto& [name, tensor_index] : call.list_operands()) {
      const TensorDescriptor& tensor = descriptor.tensors[tensor_index];
      if (tensor.storage == Storage::cached) {
        const auto producer = producers_by_slot.find(tensor.index);
        require(producer != producers_by_slot.end(), call.kernel, ": input '", name, "' reads cached slot ",
                tensor.index, ", expected a slot that an earlier preparation call writes");
        producers[tensor_index] = producer->second;
        nodes[producer->second.call_index].is_retained |= !is_preparation;
      } else if (is_preparation) {
        weight_indices.emplace(tensor.index, 0);
      }
    }
    if (!is_preparation) {
      continue;
    }
    Index output_index = 0;
    for (const auto& [name, tensor_index] : call.outputs) {
      const Index slot = descriptor.tensors[tensor_index].index;
      producers[tensor_index] = {call_index, output_index++, tensor_index};
      require(producers_by_slot.emplace(slot, producers[tensor_index]).second, call.kernel, ": output '",
              name, "' writes cached slot ", slot, ", expected a slot that no other output writes");
    }
  }
}

// The order of a node's weights depends on operand names alone, so it is the same in every program.
void PreparationGraph::find_dependencies(const ProgramDescriptor& descriptor) {
  Index weight_count = 0;
  for (auto& [state_index, weight_index] : weight_indices) {
    weight_index = weight_count++;
  }
  std::vector<Index> last_reader(weight_count, -1);
  for (Index call_index = 0; call_index < std::ssize(nodes); ++call_index) {
    Node& node = nodes[call_index];
    const auto add_weight = [&](Index weight_index) {
      if (last_reader[weight_index] != call_index) {
        last_reader[weight_index] = call_index;
        node.weight_indices.push_back(weight_index);
      }
    };
    for (const auto& [name, tensor_index] : descriptor.calls[call_index].list_operands()) {
      if (const Index input_call = producers[tensor_index].call_index; input_call >= 0) {
        node.input_calls.push_back(input_call);
        std::ranges::for_each(nodes[input_call].weight_indices, add_weight);
      } else {
        add_weight(weight_indices.at(descriptor.tensors[tensor_index].index));
      }
    }
  }
}

void PreparationGraph::find_last_uses() {
  for (Index call_index = std::ssize(nodes) - 1; call_index >= 0; --call_index) {
    const Node& node = nodes[call_index];
    for (const Index input_call : node.input_calls) {
      nodes[input_call].last_use =
          std::max(nodes[input_call].last_use, node.is_retained ? call_index : node.last_use);
    }
  }
}

void PreparationGraph::find_symbolic_sizes(const ProgramDescriptor& descriptor) {
  const auto add_size = [&](Index size_index) {
    if (size_index >= 0 && descriptor.sizes[size_index].kind != SizeExpression::Kind::constant) {
      symbolic_sizes.insert(size_index);
    }
  };
  for (const CallDescriptor& call : std::span(descriptor.calls).first(nodes.size())) {
    const auto add_tensor_sizes = [&](const auto& operand) {
      std::ranges::for_each(descriptor.tensors[operand.second].shape, add_size);
      add_size(descriptor.tensors[operand.second].lengths);
    };
    std::ranges::for_each(call.list_operands(), add_tensor_sizes);
    std::ranges::for_each(call.outputs, add_tensor_sizes);
    std::ranges::for_each(call.list_size_indices(), add_size);
  }
}

}  // namespace fastnn
