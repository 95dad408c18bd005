// The kernel calls of each pass of a square convolution with "same" padding.
#pragma once

#include "fixture.h"
#include "runtime/dispatch.h"

namespace fastnn {

inline Attributes create_window_attributes(Index size, Index stride, Index padding) {
  return {{"size", Integers{size, size}},
          {"stride", Integers{stride, stride}},
          {"dilation", Integers{1, 1}},
          {"padding", Integers{padding, padding}}};
}

struct ConvolutionLayer {
  Index batch_size;
  Index image_size;
  Index channel_count;
  Index filter_count;
  Index window_size;
  Index stride = 1;
  Index group_count = 1;

  Shape input_shape() const { return {batch_size, image_size, image_size, channel_count}; }
  Shape output_shape() const { return {batch_size, image_size / stride, image_size / stride, filter_count}; }
  Shape weight_shape() const { return {window_size, window_size, channel_count / group_count, filter_count}; }

  Attributes create_geometry_attributes() const {
    return create_window_attributes(window_size, stride, window_size / 2);
  }

  Attributes create_attributes(Index tile_size) const {
    Attributes attributes = create_geometry_attributes();
    if (tile_size == 0) {
      return merge_attributes(attributes, {{"groups", Integers{group_count}}});
    }
    return {{"size", attributes["size"]}, {"padding", attributes["padding"]}, {"tile", Integers{tile_size}}};
  }

  // A positive `tile_size` selects Winograd's algorithm.
  std::vector<NamedCall> create_pass_calls(bool is_backward, Index tile_size) const {
    const Index input_channels = (is_backward ? filter_count : channel_count) / group_count;
    const Index output_channels = (is_backward ? channel_count : filter_count) / group_count;
    const Index column_count = group_count > 1 && input_channels * output_channels == 1
                                   ? 1
                                   : get_active_isa().count_packed_columns(output_channels);
    const Shape packed = tile_size > 0
                             ? Shape{(tile_size + window_size - 1) * (tile_size + window_size - 1),
                                     input_channels + 1, column_count}
                             : Shape{group_count * window_size * window_size * input_channels, column_count};
    const Attributes attributes =
        merge_attributes(create_attributes(tile_size), create_transposed_attribute(is_backward));
    Attributes packing_attributes = attributes;
    packing_attributes.erase("padding");
    if (!is_backward) {
      packing_attributes.erase("stride");
      packing_attributes.erase("dilation");
    }
    std::vector<NamedCall> calls{{tile_size > 0 ? "winograd_filters" : "pack_filters",
                                  {{"weight", weight_shape()}},
                                  {{"packed", packed}},
                                  packing_attributes},
                                 {tile_size > 0 ? "winograd" : "convolution",
                                  {{"x", is_backward ? output_shape() : input_shape()}, {"packed", packed}},
                                  {{"y", is_backward ? input_shape() : output_shape()}},
                                  attributes}};
    if (tile_size > 0) {
      calls.back().inputs.emplace("weight", weight_shape());
    }
    return calls;
  }

  std::vector<NamedCall> create_weight_gradient_calls(Index tile_size) const {
    return {{tile_size > 0 ? "winograd_weight_gradient" : "convolution_weight_gradient",
             {{"x", input_shape()}, {"upstream", output_shape()}},
             {{"weight", weight_shape()}},
             create_attributes(tile_size)}};
  }
};

}  // namespace fastnn
