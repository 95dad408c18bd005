// The geometry of a window that slides over images, for convolution and pooling.
#pragma once

#include "core/kernel.h"

namespace fastnn {

// (batch_size, height, width, channels). A batch of sequences is a batch of images of width 1.
struct ImageShape {
  Index batch_size = 0;
  Index height = 0;
  Index width = 0;
  Index channels = 0;

  ImageShape(const Call& call, const Shape& shape, const char* name) {
    call.require(shape.size() == 3 || shape.size() == 4, "'", name, "' has shape ", shape,
                 ", expected (batch, length, channels) or (batch, height, width, channels)");
    batch_size = shape[0];
    height = shape[1];
    width = shape.size() == 4 ? shape[2] : 1;
    channels = shape.back();
  }

  Index pixel_count() const { return batch_size * height * width; }
  Index get_offset(Index image, Index row, Index column = 0) const {
    return ((image * height + row) * width + column) * channels;
  }
};

// Along one axis, tap t of output o reads input o * stride + t * dilation - padding.
struct WindowAxis {
  Index size;
  Index stride;
  Index dilation;
  Index padding;

  Index get_tap_offset(Index tap) const { return tap * dilation - padding; }
};

// Reads the attributes "size", "stride", "dilation" and "padding", each of which is (height, width).
struct Window {
  WindowAxis rows;
  WindowAxis columns;

  Window(const Shape& size, const Shape& stride, const Shape& dilation, const Shape& padding)
      : rows{size[0], stride[0], dilation[0], padding[0]},
        columns{size[1], stride[1], dilation[1], padding[1]} {}
  explicit Window(const Call& call)
      : Window{call.get_integers("size", 2, 1), call.get_integers("stride", 2, 1),
               call.get_integers("dilation", 2, 1), call.get_integers("padding", 2, 0)} {}

  // Reads only what determines the order of packed taps: "size" and, if `is_transposed`, "stride" and
  // "dilation".
  static Window create_for_packing(const Call& call, bool is_transposed) {
    const auto get_factors = [&](const char* name) {
      return is_transposed ? call.get_integers(name, 2, 1) : Shape{1, 1};
    };
    return {call.get_integers("size", 2, 1), get_factors("stride"), get_factors("dilation"), {0, 0}};
  }

  Index tap_count() const { return checked_multiply(rows.size, columns.size); }
};

}  // namespace fastnn
