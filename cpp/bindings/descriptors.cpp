#include "bindings/descriptors.h"

#include <pybind11/native_enum.h>

namespace fastnn {
namespace {

template <class Struct, class Tuple>
Struct convert_to_struct(const Tuple& fields) {
  return std::apply([](const auto&... values) { return Struct{values...}; }, fields);
}

FusedWork convert_fused_work(const FusedWorkTuple& fields) {
  const auto& [epilogue, broadcast_inputs, sliced_inputs, pool, updates, precision] = fields;
  FusedWork fused{.epilogue = convert_to_struct<EpilogueDescriptor>(epilogue), .precision = precision};
  for (const auto& [name, view] : broadcast_inputs) {
    fused.broadcast_inputs[name] = convert_to_struct<BroadcastView>(view);
  }
  for (const auto& [name, view] : sliced_inputs) {
    fused.sliced_inputs[name] = convert_to_struct<SliceView>(view);
  }
  if (pool) {
    fused.pool = convert_to_struct<PoolSizes>(*pool);
  }
  for (const auto& [name, update] : updates) {
    const auto& [algorithm, parameter, slots, coefficients, scale, adjustments] = update;
    fused.updates[name] = {algorithm,    parameter, slots,
                           coefficients, scale,     convert_to_struct<GradientAdjustments>(adjustments)};
  }
  return fused;
}

}  // namespace

std::unique_ptr<Program> create_program(const std::vector<SizeExpressionTuple>& sizes,
                                        const std::vector<TensorTuple>& tensors,
                                        const std::vector<TensorIndex>& feeds,
                                        const std::vector<CallTuple>& calls, Index preparation_call_count) {
  ProgramDescriptor descriptor{.sizes = {},
                               .tensors = {},
                               .feeds = feeds,
                               .calls = {},
                               .preparation_call_count = preparation_call_count};
  for (const SizeExpressionTuple& size : sizes) {
    descriptor.sizes.push_back(convert_to_struct<SizeExpression>(size));
  }
  for (const TensorTuple& tensor : tensors) {
    descriptor.tensors.push_back(convert_to_struct<TensorDescriptor>(tensor));
  }
  for (const auto& [kernel, inputs, outputs, attributes, fused] : calls) {
    descriptor.calls.push_back(
        {kernel, inputs, outputs, attributes, fused ? convert_fused_work(*fused) : FusedWork()});
  }
  return std::make_unique<Program>(std::move(descriptor));
}

void bind_descriptor_enums(const pybind11::module_& module) {
  using Kind = SizeExpression::Kind;
  pybind11::native_enum<Kind>(module, "SizeKind", "enum.Enum")
      .value("constant", Kind::constant)
      .value("variable", Kind::variable)
      .value("add", Kind::add)
      .value("subtract", Kind::subtract)
      .value("multiply", Kind::multiply)
      .value("divide", Kind::divide)
      .value("maximum", Kind::maximum)
      .value("total", Kind::total)
      .finalize();
  pybind11::native_enum<Storage>(module, "Storage", "enum.Enum")
      .value("arena", Storage::arena)
      .value("cached", Storage::cached)
      .value("state", Storage::state)
      .value("result", Storage::result)
      .finalize();
  pybind11::native_enum<DType>(module, "DType", "enum.Enum")
      .value("float32", DType::float32)
      .value("int32", DType::int32)
      .value("int8", DType::int8)
      .value("bfloat16", DType::bfloat16)
      .finalize();
  pybind11::native_enum<Precision>(module, "Precision", "enum.Enum")
      .value("float32", Precision::float32)
      .value("bfloat16", Precision::bfloat16)
      .finalize();
}

}  // namespace fastnn
