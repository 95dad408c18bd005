// Validates and prefetches the rows that steps read from the caller's arrays.
#pragma once

#include "base/buffer.h"
#include "runtime/run_request.h"

namespace fastnn {

inline Index get_rows_per_step(const Tensor& tensor) { return tensor.shape.empty() ? 1 : tensor.shape[0]; }

// Returns true if every step reads the same rows of `feed` into `tensor`.
inline bool is_constant_feed(const Feed& feed, const Tensor& tensor) {
  return !feed.is_ordered && feed.array.shape.at(0) == get_rows_per_step(tensor);
}

// Returns true if the rows of `feed` need no conversion: they are consecutive, contiguous and aligned, and
// have the dtype of `tensor`.
inline bool has_tensor_layout(const Feed& feed, const Tensor& tensor) {
  const ArrayView& array = feed.array;
  const Index item_bytes = get_item_bytes(tensor.dtype);
  Index stride = item_bytes;
  for (Index axis = std::ssize(array.shape) - 1; axis >= 0; stride *= array.shape[axis--]) {
    if (array.shape[axis] > 1 && array.strides[axis] != stride) {
      return false;
    }
  }
  return !feed.is_ordered && !array.reads_residuals &&
         array.kind == (tensor.dtype == DType::int32 ? 'i' : 'f') && array.item_bytes == item_bytes &&
         !array.swapped && reinterpret_cast<std::uintptr_t>(array.data) % alignof(float) == 0;
}

// Throws std::invalid_argument unless `feed` can fill `tensor` for `step_count` steps from `first_row` on.
inline void validate_feed(const Feed& feed, std::size_t feed_index, const Tensor& tensor, Index first_row,
                          Index step_count) {
  const Index rows_per_step = get_rows_per_step(tensor);
  const Index row_size = tensor.size / rows_per_step;
  const Shape& shape = feed.array.shape;
  require(!shape.empty() && count_elements(shape) == checked_multiply(shape[0], row_size), "'feeds[",
          feed_index, "]' has shape ", shape, ", expected rows of ", row_size, " elements");
  const Index row_count = feed.is_ordered ? std::ssize(feed.order) : shape[0];
  const Index min_row_count =
      first_row + checked_multiply(rows_per_step, is_constant_feed(feed, tensor) ? 1 : step_count);
  require(row_count >= min_row_count, "'feeds[", feed_index, "]' has ", row_count,
          " rows, expected at least ", min_row_count);
}

// Shuffled rows miss the cache, which would stall a tiny model at the start of each step. So a few rows of
// the next step are prefetched before each call.
class RowPrefetcher {
 public:
  RowPrefetcher(const Feed& feed, const Tensor& tensor, Index call_count)
      : feed_(feed),
        rows_per_step_(get_rows_per_step(tensor)),
        rows_per_call_(ceil_div(rows_per_step_, std::max<Index>(call_count, 1))),
        bytes_per_row_(std::min(tensor.size / rows_per_step_ * feed.array.item_bytes,
                                max_bytes_per_call / rows_per_call_)) {}

  void prefetch_rows(Index step, Index call_index) const {
    const Index step_begin = step * rows_per_step_;
    const Index end = std::min(step_begin + std::min((call_index + 1) * rows_per_call_, rows_per_step_),
                               std::ssize(feed_.order));
    for (Index index = step_begin + call_index * rows_per_call_; index < end; ++index) {
      const Index row = std::clamp<Index>(feed_.order[index], 0, feed_.array.shape[0] - 1);
      for (Index offset = 0; offset < bytes_per_row_; offset += cache_line_floats * Index{sizeof(float)}) {
        __builtin_prefetch(feed_.array.data + row * feed_.array.strides[0] + offset, 0, 2);
      }
    }
  }

 private:
  static constexpr Index max_bytes_per_call = 2048;  // more would stall the core

  const Feed& feed_;
  Index rows_per_step_;
  Index rows_per_call_;
  Index bytes_per_row_;
};

}  // namespace fastnn
