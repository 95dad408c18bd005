#include "gemm/bfloat16_pairs.h"

#include "simd/bfloat16.h"

namespace fastnn::FASTNN_ISA {

void pair_adjacent_values(const float* source, Index count, float* destination) {
  for (; count >= 2 * lanes; count -= 2 * lanes, source += 2 * lanes, destination += lanes) {
    FullAccess::store(destination,
                      pair_adjacent_lanes(FullAccess::load(source), FullAccess::load(source + lanes)));
  }
  if (count > 0) {
    const Vector first = count >= lanes ? FullAccess::load(source) : MaskedAccess(count).load(source);
    const Vector second = count > lanes ? MaskedAccess(count - lanes).load(source + lanes) : Vector(0.0F);
    const Vector pairs = pair_adjacent_lanes(first, second);
    for_each_vector(ceil_div(count, 2), [&](Index, auto access) { access.store(destination, pairs); });
  }
}

StridedMatrix pair_rows(const StridedMatrix& a, Index row_count, Index depth, float* destination) {
  const Index stride = get_paired_stride(depth);
  for (Index row = 0; row < row_count; ++row) {
    pair_adjacent_values(a.data + a.get_row_offset(row), depth, destination + row * stride);
  }
  return {destination, stride, 1};
}

void interleave_pairs(const float* first, const float* second, Index count, float* destination) {
  for_each_vector(count, [=](Index index, auto access) FASTNN_INLINE_LAMBDA {
    const Vector second_values = second != nullptr ? access.load(second + index) : Vector(0.0F);
    access.store(destination + index, pair_lanes(access.load(first + index), second_values));
  });
}

}  // namespace fastnn::FASTNN_ISA
