// A view of a tensor with shape (outer, middle, inner). For ragged sequences, the length of the middle axis
// depends on the outer index.
#pragma once

#include <span>

#include "core/kernel.h"
#include "simd/vector.h"

namespace fastnn::FASTNN_ISA {

class Axes {
 public:
  Axes() = default;
  Axes(Index outer, Index middle, Index inner) : outer(outer), inner(inner), middle_(middle) {}

  template <class Value>
  Axes(const Call& call, Operand<Value> tensor, const char* name)
      : inner(tensor.column_count()), starts_(tensor.starts()) {
    call.require(tensor.shape().size() == (is_ragged() ? 2 : 3), "'", name, "' has shape ", tensor.shape(),
                 ", expected ",
                 is_ragged() ? "(total length, inner) for ragged sequences" : "(outer, middle, inner)");
    outer = is_ragged() ? std::ssize(starts_) - 1 : tensor.shape()[0];
    middle_ = tensor.row_count() / outer;
  }

  Index outer = 1;
  Index inner = 1;

  bool is_ragged() const { return !starts_.empty(); }
  // A row has `inner` elements. Rows are numbered consecutively across all outer indices.
  Index get_start(Index outer_index) const {
    return is_ragged() ? starts_[outer_index] : outer_index * middle_;
  }
  Index get_length(Index outer_index) const { return get_start(outer_index + 1) - get_start(outer_index); }
  Index row_count() const { return get_start(outer); }
  Index mean_length() const { return middle_; }

  Index max_length() const {
    Index maximum = middle_;
    for (Index outer_index = 0; is_ragged() && outer_index < outer; ++outer_index) {
      maximum = std::max(maximum, get_length(outer_index));
    }
    return maximum;
  }

  // Calls body(outer index, range of the middle axis) for each segment of `rows`.
  template <class Body>
  FASTNN_INLINE void for_each_segment(Range rows, const Body& body) const {
    Index outer_index = is_ragged() ? std::ranges::upper_bound(starts_, rows.begin) - starts_.begin() - 1
                                    : rows.begin / middle_;
    for (; get_start(outer_index) < rows.end; ++outer_index) {
      const Index first = get_start(outer_index);
      body(outer_index, Range{std::max(rows.begin, first) - first,
                              std::min(rows.end, get_start(outer_index + 1)) - first});
    }
  }

 private:
  Index middle_ = 1;
  std::span<const Index> starts_;
};

constexpr double estimate_copy_cycles(Index float_count) {
  return 2.0 * static_cast<double>(ceil_div(float_count, lanes));
}

FASTNN_INLINE void fill_floats(float* destination, Index count, float value) {
  for_each_vector(count, [=](Index index, auto access) { access.store(destination + index, Vector(value)); });
}

// Writes the row-major elements `values` of y[o, m, i] = x[o, i], divided by the length if `is_mean`.
void repeat_values(const Axes& axes, const float* x, bool is_mean, Range values, float* destination);

}  // namespace fastnn::FASTNN_ISA
