#include "kernels/attention/problem.h"

#include "kernels/common/precision.h"

namespace fastnn::FASTNN_ISA {

HeadLayout::HeadLayout(const Call& call, In tensor, const char* name) : starts_(tensor.starts()) {
  const Shape& shape = tensor.shape();
  const bool is_ragged = !starts_.empty();
  call.require(
      shape.size() == (is_ragged ? 3 : 4), "'", name, "' has shape ", shape, ", expected ",
      is_ragged ? "(total length, heads, size) for ragged sequences" : "(batch, length, heads, size)");
  batch_size = is_ragged ? std::ssize(starts_) - 1 : shape[0];
  head_count = shape[shape.size() - 2];
  size = shape.back();
  length_ = shape[1];
}

AttentionMask::AttentionMask(const Call& call, const HeadLayout& queries, const HeadLayout& keys)
    : tensor(call.optional_input("mask")) {
  if (!tensor) {
    return;
  }
  const Shape& shape = tensor.shape();
  const std::vector<Index>& starts = tensor.starts();
  const auto is_broadcastable = [&](Index sequence) {
    if (!starts.empty()) {
      return shape.size() == 1 && std::ssize(starts) == keys.batch_size + 1 &&
             starts[sequence + 1] == keys.get_start(sequence + 1);
    }
    const std::array full_shape{queries.batch_size, queries.head_count, queries.get_length(sequence),
                                keys.get_length(sequence)};
    return std::ranges::equal(shape, full_shape,
                              [](Index size, Index full_size) { return size == 1 || size == full_size; });
  };
  for (Index sequence = 0; sequence < queries.batch_size; ++sequence) {
    call.require(is_broadcastable(sequence), "'mask' has shape ", shape, ", expected it to broadcast to (",
                 queries.batch_size, ", ", queries.head_count, ", ", queries.get_length(sequence), ", ",
                 keys.get_length(sequence), ") or to have the ragged lengths of 'key'");
  }
  if (starts.empty()) {
    key_stride = shape[3] > 1 ? 1 : 0;
    query_stride = shape[2] > 1 ? shape[3] : 0;
    head_stride_ = shape[1] > 1 ? shape[2] * shape[3] : 0;
    batch_stride_ = shape[0] > 1 ? shape[1] * shape[2] * shape[3] : 0;
  }
}

void AttentionMask::validate_values(Range elements) const {
  const float* values = tensor.data();
  Mask is_valid(true);
  for_each_vector(elements, [&](Index index, auto access) FASTNN_INLINE_LAMBDA {
    is_valid = is_valid & (access.load(values + index) >= Vector(0.0F));
  });
  if (!xsimd::all(is_valid)) {
    throw std::invalid_argument(format_message(
        "ops.attention: mask contains ",
        *std::find_if_not(values + elements.begin, values + elements.end, [](float x) { return x >= 0; }),
        ", expected a positive value or True to attend, and 0 or False not to. For an additive mask of 0 and "
        "-inf, pass mask == 0"));
  }
}

AttentionProblem::AttentionProblem(const Call& call)
    : query(call.input("query")),
      key(call.input("key")),
      value(call.input("value")),
      query_layout(call, query, "query"),
      key_layout(call, key, "key"),
      value_layout(call, value, "value"),
      output_layout(query_layout.replace_size(value_layout.size)),
      group_size(query_layout.head_count / key_layout.head_count),
      is_causal(call.get_flag("causal")),
      is_paired(uses_bfloat16(call)),
      scale(call.get_float("scale")),
      dropout_rate(call.get_float("rate", 0)),
      stream(call.has_attribute("stream") ? call.get_integer("stream", 0) : 0) {
  call.require(key_layout.batch_size == query_layout.batch_size && key_layout.size == query_layout.size &&
                   query_layout.head_count % key_layout.head_count == 0,
               "'key' has shape ", key.shape(),
               ", expected the batch size and head size of 'query' with shape ", query.shape(),
               ", and a head count that divides its head count");
  bool is_aligned =
      value_layout.batch_size == key_layout.batch_size && value_layout.head_count == key_layout.head_count;
  for (Index sequence = 0; is_aligned && sequence < key_layout.batch_size; ++sequence) {
    is_aligned = value_layout.get_length(sequence) == key_layout.get_length(sequence);
    max_key_length = std::max(max_key_length, key_layout.get_length(sequence));
  }
  call.require(is_aligned, "'value' has shape ", value.shape(),
               ", expected the batch size, lengths and head count of 'key' with shape ", key.shape());
  call.require(dropout_rate >= 0 && dropout_rate <= 1, "'rate' is ", dropout_rate,
               ", expected a number in [0, 1]");
  mask = AttentionMask(call, query_layout, key_layout);
}

}  // namespace fastnn::FASTNN_ISA
