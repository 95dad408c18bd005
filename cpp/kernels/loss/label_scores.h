// The passes over one row of logits that accuracy and cross-entropy take for a label.
#pragma once

#include "simd/math.h"

namespace fastnn::FASTNN_ISA {

// Returns how many of the `count` values of `row` precede `row[target]` in descending order. Ties are broken
// by lowest index, and a NaN on either side of a comparison counts against the target.
FASTNN_INLINE float compute_class_rank(const float* row, Index count, Index target) {
  const Vector target_logit(row[std::min(target, count - 1)]);
  Vector rank(0.0F);
  for_each_vector(count, [&](Index index, auto access) {
    const Vector other = access.load(row + index);
    const Mask is_earlier = get_lane_indices<float>() < Vector(static_cast<float>(target - index));
    const Mask is_ranked_lower = other < target_logit || (other == target_logit && !is_earlier);
    rank += access.fill_unused_lanes(zero_where(is_ranked_lower, Vector(1.0F)), 0.0F);
  });
  return xsimd::reduce_add(rank);
}

// Returns sum(row - maximum).
FASTNN_INLINE float sum_shifted_row(const float* row, Index count, float maximum) {
  Vector sum(0.0F);
  for_each_vector(count, [&](Index index, auto access) {
    sum += access.fill_unused_lanes(access.load(row + index) - Vector(maximum), 0.0F);
  });
  return xsimd::reduce_add(sum);
}

// softmax = exponentials / sum. `exponentials` is padded to full vectors.
struct UnnormalizedSoftmax {
  const float* exponentials;
  float sum;
  Index class_count;
};

// gradient = factor * (softmax - target), where the target distributes `smoothing` over all classes and
// assigns the rest to `label`. `gradient` may alias the exponentials.
FASTNN_INLINE void store_logit_gradient(const UnnormalizedSoftmax softmax, Index label, float factor,
                                        float smoothing, float* gradient) {
  const float smoothing_per_class = smoothing / static_cast<float>(softmax.class_count);
  const float scale = factor / softmax.sum;
  const float label_exponential = softmax.exponentials[label];
  for_each_vector(softmax.class_count, [&](Index index, auto access) {
    access.store(gradient + index, xsimd::fms(FullAccess::load(softmax.exponentials + index), Vector(scale),
                                              Vector(factor * smoothing_per_class)));
  });
  gradient[label] = label_exponential * scale - factor * (1 - smoothing + smoothing_per_class);
}

}  // namespace fastnn::FASTNN_ISA
