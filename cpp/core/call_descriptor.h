// One kernel call as the Python planner describes it: operands, attributes and fused work.
#pragma once

#include <limits>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "core/dtypes.h"

namespace fastnn {

// One integer, or one for each sequence of a ragged batch.
using Size = std::vector<Index>;

using TensorIndex = Index;  // into the program's tensors
using SizeIndex = Index;    // into the program's size table

using Attribute = std::variant<std::vector<SizeIndex>, double, std::string>;
using AttributeMap = std::map<std::string, Attribute>;

// Applied to the output "y" in order: add `addend`, ReLU, and zero it where `mask` is not positive.
struct EpilogueDescriptor {
  std::optional<TensorIndex> addend = {};
  bool has_relu = false;
  std::optional<TensorIndex> mask = {};
};

// An input of shape (outer, inner_size) that the kernel reads as (outer, repeat_count, inner_size).
struct BroadcastView {
  Index repeat_count;
  Index inner_size;
  bool is_mean;  // whether the values are divided by `repeat_count`
};

// An input of which the kernel reads `run_length` elements every `stride`, starting at `offset`.
struct SliceView {
  Index run_length = 0;
  Index stride = 0;
  Index offset = 0;
};

// A max pool whose windows tile a convolution's output. Each size is (height, width).
struct PoolSizes {
  std::vector<Index> window_size;
  std::vector<Index> unpooled_size;
};

// Applied before an optimizer update: the gradient is clipped to `clip_limit`, and then gains
// `l2_decay * parameter + l1_decay * sign(parameter)`.
struct GradientAdjustments {
  float clip_limit = std::numeric_limits<float>::infinity();
  float l2_decay = 0;
  float l1_decay = 0;
};

// An optimizer update that consumes a gradient, which it first multiplies by `scale`.
struct UpdateDescriptor {
  std::string algorithm;
  TensorIndex parameter;
  std::vector<TensorIndex> slots;
  TensorIndex coefficients;
  std::optional<TensorIndex> scale = {};
  GradientAdjustments adjustments = {};
};

// The integers of the views and the pool are indices into the size table, which `Call` evaluates.
struct FusedWork {
  EpilogueDescriptor epilogue = {};
  std::map<std::string, BroadcastView> broadcast_inputs = {};  // by input name
  std::map<std::string, SliceView> sliced_inputs = {};         // by input name
  std::optional<PoolSizes> pool = {};
  std::map<std::string, UpdateDescriptor> updates = {};  // by gradient name
  Precision precision = Precision::float32;
};

struct CallDescriptor {
  std::string kernel;
  std::map<std::string, TensorIndex> inputs;
  std::map<std::string, TensorIndex> outputs;
  AttributeMap attributes;
  FusedWork fused = {};

  // Returns the name and index of each tensor that the call reads: its inputs, then those of its fused work.
  std::vector<std::pair<std::string_view, TensorIndex>> list_operands() const;
  // Returns the entries of the size table that the attributes and the fused work refer to.
  std::vector<SizeIndex> list_size_indices() const;
};

}  // namespace fastnn
