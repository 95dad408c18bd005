// Direct convolution for the few tiles on which Winograd's algorithm is inaccurate.
//
// Every output of a tile has a rounding error proportional to the tile's largest input, even if its own
// window does not contain that input. A fill value such as -9999 or 1e20 would therefore corrupt the whole
// tile, as would an infinity or NaN. The input transform reports whether a block of tiles may contain such an
// outlier, and only then is this class used. Its decisions depend on the values of one tile alone, never on
// the block, the thread count or other rows of the batch.
#pragma once

#include <span>

#include "kernels/convolution/winograd_transforms.h"

namespace fastnn::FASTNN_ISA {

class OutlierFallback {
 public:
  // `x` contains the images of `input_grid`. `output_grid` describes the same tiles in the output.
  OutlierFallback(const WinogradScheme& scheme, const TileGrid& input_grid, const TileGrid& output_grid,
                  const float* x);

  // Returns the scratch floats that either method needs for up to `channel_count` inputs and `filter_count`
  // filters.
  static Index get_scratch_size(Index channel_count, Index filter_count);

  struct Weight {
    const float* data;  // (taps, channels, filters) of the forward pass
    bool is_transposed;
  };

  // Overwrites the columns `block.channels` of the inaccurate outputs of `block.tiles` in `y`.
  void recompute_outputs(const Weight& weight, const TileBlock& block, const Epilogue& epilogue,
                         float* y) const;

  struct GradientBlock {
    const float* upstream;
    Range filters;
    float* sums;  // (taps, all channels, all filters), of which only this block is accessed
    bool is_initialized = false;
  };

  // Zeroes the vectors of `inputs` that contain outliers, and adds their weight gradient to `gradient.sums`,
  // which is initialized at the first outlier. `block.channels` begins at a multiple of `lanes`.
  void extract_weight_gradient(const TileBlock& block, const Planes& inputs, GradientBlock& gradient) const;

 private:
  struct Pixel {
    Index image;
    Index row;
    Index column;
  };

  // Outputs per GEMM: enough to amortize packing the weights, and more than a tile has.
  static constexpr Index batch_capacity = 128;

  struct PixelList {
    std::array<Pixel, batch_capacity> pixels;
    Index count = 0;

    void append(const Pixel& pixel) { pixels[count++] = pixel; }
    std::span<const Pixel> view() const { return std::span(pixels).first(count); }
  };

  // Returns -1 for a pixel in the padding.
  static Index get_offset(const TileGrid& grid, const Pixel& pixel);
  Pixel get_first_output(Index tile) const;
  const float* find_input(const Pixel& output, Index row_shift, Index column_shift) const;
  bool contains_large_value(Index tile, Range channels) const;
  void append_outputs(Index tile, PixelList& outputs) const;
  void append_inaccurate_outputs(Index tile, PixelList& outputs) const;
  void gather_tap(std::span<const Pixel> outputs, Index tap, Range channels, float* rows) const;
  void compute_outputs(std::span<const Pixel> outputs, const Weight& weight, const TileBlock& block,
                       const Epilogue& epilogue, float* y) const;
  void initialize_sums(Range channels, GradientBlock& gradient) const;
  void add_tile_gradient(Index tile, Range channels, const GradientBlock& gradient, float* scratch) const;

  struct Size {
    Index height;
    Index width;

    Index area() const { return height * width; }
  };

  TileGrid input_grid_;
  TileGrid output_grid_;
  const float* x_;
  Size window_;
  Size output_tile_;
  Size input_tile_;
};

}  // namespace fastnn::FASTNN_ISA
