#include "core/call_descriptor.h"

namespace fastnn {

std::vector<std::pair<std::string_view, TensorIndex>> CallDescriptor::list_operands() const {
  std::vector<std::pair<std::string_view, TensorIndex>> operands(inputs.begin(), inputs.end());
  const auto add_operand = [&](std::string_view name, std::optional<TensorIndex> tensor_index) {
    if (tensor_index) {
      operands.emplace_back(name, *tensor_index);
    }
  };
  add_operand("addend", fused.epilogue.addend);
  add_operand("mask", fused.epilogue.mask);
  for (const auto& [name, update] : fused.updates) {
    add_operand("parameter", update.parameter);
    for (const TensorIndex slot : update.slots) {
      add_operand("slots", slot);
    }
    add_operand("coefficients", update.coefficients);
    add_operand("scale", update.scale);
  }
  return operands;
}

std::vector<SizeIndex> CallDescriptor::list_size_indices() const {
  std::vector<SizeIndex> indices;
  const auto add_indices = [&](const std::vector<SizeIndex>& additional) {
    std::ranges::copy(additional, std::back_inserter(indices));
  };
  for (const auto& [name, attribute] : attributes) {
    if (const auto* integers = std::get_if<std::vector<SizeIndex>>(&attribute)) {
      add_indices(*integers);
    }
  }
  for (const auto& [name, view] : fused.broadcast_inputs) {
    add_indices({view.repeat_count, view.inner_size});
  }
  for (const auto& [name, view] : fused.sliced_inputs) {
    add_indices({view.run_length, view.stride, view.offset});
  }
  if (fused.pool) {
    add_indices(fused.pool->window_size);
    add_indices(fused.pool->unpooled_size);
  }
  return indices;
}

}  // namespace fastnn
