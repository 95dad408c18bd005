// Vectorization over the channels of a pixel, for channels-last images.
#pragma once

#include "kernels/convolution/window.h"
#include "simd/vector.h"

namespace fastnn::FASTNN_ISA {

// The float32 operands "x" and "y": images with the same batch size and channel count.
struct ImageOperands {
  In x;
  Out y;
  ImageShape input;
  ImageShape output;

  explicit ImageOperands(const Call& call)
      : x(call.input("x")), y(call.output("y")), input(call, x.shape(), "x"), output(call, y.shape(), "y") {
    call.require(input.batch_size == output.batch_size && input.channels == output.channels, "'y' has shape ",
                 y.shape(), ", expected batch size ", input.batch_size, " and ", input.channels,
                 " channels to match 'x'");
  }
};

// Writes `pixel_count` consecutive pixels. `bind_pixel(pixel)` returns a function from a channel index to the
// vector that starts there.
//
// A store covers a whole vector wherever later pixels overwrite its excess lanes, so only the last few pixels
// need masks.
template <class BindPixel>
FASTNN_INLINE void store_pixels(float* destination, Index pixel_count, Index channel_count,
                                const BindPixel bind_pixel) {
  const Index excess_lane_count = round_up(channel_count, lanes) - channel_count;
  const Index unmasked_count = pixel_count - ceil_div(excess_lane_count, channel_count);
  Index pixel = 0;
  if (channel_count <= lanes) {
    for (; pixel < unmasked_count; ++pixel) {
      FullAccess::store(destination + pixel * channel_count, bind_pixel(pixel)(0));
    }
  }
  for (; pixel < unmasked_count; ++pixel) {
    const auto compute_channels = bind_pixel(pixel);
    for (Index channel = 0; channel < channel_count; channel += lanes) {
      FullAccess::store(destination + pixel * channel_count + channel, compute_channels(channel));
    }
  }
  for (; pixel < pixel_count; ++pixel) {
    const auto compute_channels = bind_pixel(pixel);
    for_each_vector(channel_count, [&](Index channel, auto access) FASTNN_INLINE_LAMBDA {
      access.store(destination + pixel * channel_count + channel, compute_channels(channel));
    });
  }
}

}  // namespace fastnn::FASTNN_ISA
