// Max pooling with windows that tile the image, which a convolution can apply to its output in cache.
#pragma once

#include "kernels/convolution/window.h"
#include "simd/vector.h"

namespace fastnn::FASTNN_ISA {

// The running maximum of each lane, and its index.
struct RunningArgmax {
  Vector value;
  IntVector index;

  FASTNN_INLINE void update(Vector other, IntVector other_index) {
    const Mask keeps_current = other <= value || xsimd::isnan(value);
    value = xsimd::select(keeps_current, value, other);
    index = xsimd::bitwise_cast<std::int32_t>(xsimd::select(keeps_current, xsimd::bitwise_cast<float>(index),
                                                            xsimd::bitwise_cast<float>(other_index)));
  }
};

struct PoolTiling {
  Index height = 0;  // of a window
  Index width = 0;
  Index image_width = 0;
  Index channels = 0;
  Index pixel_stride = 0;  // of the image, in floats

  static PoolTiling create(const Call& call, const PoolSizes& sizes, const ImageShape& pooled,
                           Index pixel_stride) {
    const auto& [size, unpooled] = sizes;
    call.require(unpooled[0] / size[0] == pooled.height && unpooled[1] / size[1] == pooled.width,
                 "the pool's window size ", size, " and unpooled size ", unpooled, " give the pooled size (",
                 unpooled[0] / size[0], ", ", unpooled[1] / size[1], "), expected (", pooled.height, ", ",
                 pooled.width, ") to match the pooled tensor");
    return {size[0], size[1], unpooled[1], pooled.channels, pixel_stride};
  }

  explicit operator bool() const { return height > 0; }
  Index pooled_width() const { return image_width / width; }
  Index pooled_row_size() const { return pooled_width() * channels; }
};

// Pools one row of windows, which begins at image row `row` and address `source`. `argmax` may be null.
void max_pool_row(PoolTiling tiling, const float* source, Index row, float* destination,
                  std::int32_t* argmax);

}  // namespace fastnn::FASTNN_ISA
