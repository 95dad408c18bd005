// Tensors, and the typed references through which kernels access them.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/dtypes.h"

namespace fastnn {

using Shape = std::vector<Index>;

inline Index count_elements(const Shape& shape) {
  Index count = 1;
  for (const Index size : shape) {
    count = checked_multiply(count, size);
  }
  return count;
}

// Contiguous elements of type `dtype`. `data` is set before each step.
struct Tensor {
  Shape shape;
  DType dtype = DType::float32;
  Index size = 0;
  void* data = nullptr;
  bool is_state = false;  // outlives the run, and may be updated in place
  // For a ragged tensor, whose sequences are concatenated along axis 0: the first row of each sequence, then
  // the total row count. Otherwise empty.
  std::vector<Index> starts = {};

  Index byte_count() const { return size * get_item_bytes(dtype); }
  // The capacity that the tensor needs in a `Buffer`, which counts floats.
  Index buffer_size() const { return ceil_div(byte_count(), sizeof(float)); }
  void* get_element_address(Index index) const {
    return static_cast<char*>(data) + index * get_item_bytes(dtype);
  }
};

using Tensors = std::map<std::string, const Tensor*>;

// A kernel's reference to a tensor. Converts to false if an optional tensor is absent.
template <class Element>
class Operand {
 public:
  Operand() = default;
  explicit Operand(const Tensor* tensor) : tensor_(tensor) {}

  explicit operator bool() const { return tensor_ != nullptr; }
  Element* data() const { return tensor_ != nullptr ? static_cast<Element*>(tensor_->data) : nullptr; }
  const Shape& shape() const { return tensor_->shape; }
  Index size() const { return tensor_->size; }
  const std::vector<Index>& starts() const { return tensor_->starts; }
  // The dimensions of the tensor as a matrix whose columns are its last axis.
  Index column_count() const { return shape().empty() ? 1 : shape().back(); }
  Index row_count() const { return size() / column_count(); }

  // Returns a reference whose `data` has another type. Its sizes still count the tensor's own elements.
  template <class Other>
  Operand<Other> reinterpret_as() const {
    return Operand<Other>(tensor_);
  }

 private:
  const Tensor* tensor_ = nullptr;
};

using In = Operand<const float>;
using Out = Operand<float>;
using IndicesIn = Operand<const std::int32_t>;
using IndicesOut = Operand<std::int32_t>;

}  // namespace fastnn
