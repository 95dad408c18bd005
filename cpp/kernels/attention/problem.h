// The operands and options of scaled dot-product attention, which its forward and backward kernels share:
//
//     y[n, i, h] = sum over j of dropout(softmax_j(scale * query[n, i, h] . key[n, j, g])) * value[n, j, g]
//
// where g = h / group_size, and j runs over the keys that "causal" and "mask" allow. Each tensor is (batch,
// length, heads, size), or (total length, heads, size) for ragged sequences.
#pragma once

#include <span>

#include "core/kernel.h"
#include "simd/vector.h"

namespace fastnn::FASTNN_ISA {

// The strides of one tensor of heads.
class HeadLayout {
 public:
  HeadLayout(const Call& call, In tensor, const char* name);

  Index batch_size = 0;
  Index head_count = 0;
  Index size = 0;

  Index get_start(Index sequence) const { return starts_.empty() ? sequence * length_ : starts_[sequence]; }
  Index get_length(Index sequence) const { return get_start(sequence + 1) - get_start(sequence); }
  Index row_count() const { return get_start(batch_size); }
  Index row_stride() const { return head_count * size; }
  Index element_count() const { return checked_multiply(row_count(), row_stride()); }
  Index get_offset(Index sequence, Index position, Index head) const {
    return (get_start(sequence) + position) * row_stride() + head * size;
  }
  HeadLayout replace_size(Index new_size) const {
    HeadLayout layout = *this;
    layout.size = new_size;
    return layout;
  }

 private:
  Index length_ = 0;
  std::span<const Index> starts_;
};

// The optional input "mask". Each of its axes (batch, heads, query length, key length) has the full size or
// 1. A ragged mask has one value for each key.
class AttentionMask {
 public:
  AttentionMask() = default;
  AttentionMask(const Call& call, const HeadLayout& queries, const HeadLayout& keys);

  In tensor;
  Index query_stride = 0;
  Index key_stride = 1;

  const float* get_address(Index sequence, Index head, Index query, Index key) const {
    const Index start = tensor.starts().empty() ? sequence * batch_stride_ : tensor.starts()[sequence];
    return tensor.data() + start + head * head_stride_ + query * query_stride + key * key_stride;
  }

  // Throws std::invalid_argument if one of `elements` is negative or NaN.
  void validate_values(Range elements) const;

 private:
  Index batch_stride_ = 0;
  Index head_stride_ = 0;
};

struct AttentionProblem {
  explicit AttentionProblem(const Call& call);

  In query;
  In key;
  In value;
  HeadLayout query_layout;
  HeadLayout key_layout;
  HeadLayout value_layout;
  HeadLayout output_layout;
  AttentionMask mask;
  Index group_size;  // query heads for each key head
  bool is_causal;
  bool is_paired;  // whether GEMM operands are rounded to bfloat16
  float scale;
  float dropout_rate;
  std::uint64_t stream;
  Index max_key_length = 0;

  // Query i of `sequence` may attend to key j only if j <= i + the result.
  Index get_diagonal(Index sequence) const {
    return key_layout.get_length(sequence) - (is_causal ? query_layout.get_length(sequence) : 0);
  }

  // For each sequence and head, "statistics" holds the maximum score of each query, in units of log(2), and
  // then the reciprocal of each query's sum of exponentials.
  Index count_statistics() const { return 2 * query_layout.row_count() * query_layout.head_count; }
  Index get_statistics_offset(Index sequence, Index head) const {
    return 2 * (query_layout.get_start(sequence) * query_layout.head_count +
                head * query_layout.get_length(sequence));
  }
};

}  // namespace fastnn::FASTNN_ISA
