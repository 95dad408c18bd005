// Runs kernels on random tensors, without Python. The benchmarks use this too.
#pragma once

#include <random>

#include "runtime/program.h"

namespace fastnn {

using Shapes = std::map<std::string, Shape>;
using Integers = std::vector<Index>;
using Attributes = std::map<std::string, Attribute>;

inline Attributes merge_attributes(Attributes attributes, const Attributes& additional) {
  attributes.insert(additional.begin(), additional.end());
  return attributes;
}

inline Attributes create_transposed_attribute(bool is_transposed = true) {
  return {{"transposed", Integers{is_transposed ? 1 : 0}}};
}

// An optimizer update of the gradient "gradient". Its tensors are named "parameter", "coefficients", and
// `slot_names`.
struct NamedUpdate {
  std::string algorithm;
  Index coefficient_count;
  std::vector<std::string> slot_names;
};

// An input with the name of an earlier call's output refers to that output. Other inputs are shared between
// calls by name and shape.
struct NamedCall {
  std::string kernel;
  Shapes inputs;
  Shapes outputs;
  Attributes attributes = {};
  std::optional<NamedUpdate> update = {};
};

class Fixture {
 public:
  // Float inputs are sampled uniformly from [low, high), and indices are 0. Outputs are readable only if
  // `outputs` is `Storage::result`.
  Fixture(const std::vector<NamedCall>& calls, Storage outputs, float low, float high) : uniform_(low, high) {
    std::map<std::string, Index> output_indices;
    std::map<std::pair<std::string, Shape>, Index> input_indices;
    for (const NamedCall& call : calls) {
      CallDescriptor call_descriptor{call.kernel, {}, {}, call.attributes};
      for (const auto& [name, shape] : call.inputs) {
        if (!output_indices.contains(name) && !input_indices.contains({name, shape})) {
          input_indices[{name, shape}] = add_tensor(name, Storage::state, shape);
        }
        call_descriptor.inputs[name] =
            output_indices.contains(name) ? output_indices[name] : input_indices[{name, shape}];
      }
      for (const auto& [name, shape] : call.outputs) {
        output_indices[name] = call_descriptor.outputs[name] = add_tensor(name, outputs, shape);
      }
      for (auto& [name, attribute] : call_descriptor.attributes) {
        if (auto* values = std::get_if<Integers>(&attribute)) {
          *values = add_sizes(*values);
        }
      }
      if (const auto update = call.update) {
        call_descriptor.fused.updates.emplace("gradient", add_update(*update, call.inputs.at("gradient")));
      }
      descriptor.calls.push_back(call_descriptor);
    }
  }

  template <class Element = float>
  std::span<Element> get_array(const std::string& name) const {
    return {static_cast<Element*>(arrays_.at(name).data), static_cast<std::size_t>(arrays_.at(name).size)};
  }
  std::span<float> operator[](const std::string& name) const { return get_array(name); }

  ProgramDescriptor descriptor;
  RunRequest run;
  double byte_count = 0;

 private:
  Integers add_sizes(Integers values) {
    for (Index& value : values) {
      descriptor.sizes.push_back({SizeExpression::Kind::constant, value, 0});
      value = std::ssize(descriptor.sizes) - 1;
    }
    return values;
  }

  UpdateDescriptor add_update(const NamedUpdate& update, const Shape& shape) {
    UpdateDescriptor result{update.algorithm,
                            add_tensor("parameter", Storage::state, shape),
                            {},
                            add_tensor("coefficients", Storage::state, {update.coefficient_count})};
    for (const std::string& name : update.slot_names) {
      result.slots.push_back(add_tensor(name, Storage::state, shape));
    }
    return result;
  }

  Index add_tensor(const std::string& name, Storage storage, const Shape& shape) {
    const DType dtype =
        name == "tokens" || name == "labels" || name == "argmax" ? DType::int32 : DType::float32;
    const Index size = count_elements(shape);
    Index index = std::ssize(descriptor.tensors);
    if (storage != Storage::arena) {
      auto& arrays = storage == Storage::state ? run.states : run.results;
      index = std::ssize(arrays);
      buffers_.emplace_back().reserve(size);
      std::generate_n(buffers_.back().data(), size,
                      [&] { return dtype == DType::int32 ? 0 : uniform_(generator_); });
      arrays_[name] = arrays.emplace_back(TypedSpan{buffers_.back().data(), size, dtype});
    }
    byte_count += static_cast<double>(size) * sizeof(float);
    descriptor.tensors.push_back({storage, index, add_sizes(shape), -1, dtype});
    return std::ssize(descriptor.tensors) - 1;
  }

  std::vector<Buffer> buffers_;
  std::map<std::string, TypedSpan> arrays_;
  std::minstd_rand generator_{1};  // NOLINT(bugprone-random-generator-seed): reproducible
  std::uniform_real_distribution<float> uniform_;
};

}  // namespace fastnn
