// Transforms blocks of image tiles and of filters to and from the Winograd domain.
#pragma once

#include "gemm/microkernel.h"
#include "kernels/convolution/window.h"

namespace fastnn::FASTNN_ISA {

constexpr Index max_point_count = 8;  // along one axis

// An input of at most this magnitude is never an outlier (winograd_outliers.h). Without this threshold, every
// edge against a background near zero would be one. It is above 8-bit pixels and below the magnitude of the
// fill value -999.
constexpr float min_outlier_magnitude = 512;

// Tiles over a batch of images, numbered by image, row and column. A sequence is an image of one row.
struct TileGrid {
  Index height;  // of the images that are read or written
  Index width;
  Index channels;
  Index tile_row_count;  // per image
  Index tile_column_count;
  Index top = 0;  // origin of the first tile; negative in the padding
  Index left = 0;
};

// A matrix for each point, with a row for each tile (or input channel) and a column for each channel. Rows
// are padded to full vectors, and the values of the padding lanes are never used.
struct Planes {
  float* data;
  Index plane_stride;
  Index row_stride;

  float* get_plane(Index point) const { return data + point * plane_stride; }
};

// A range of channels of a range of tiles. `scratch` holds `WinogradScheme::get_scratch_size` floats.
struct TileBlock {
  Range tiles;
  Range channels;
  float* scratch;
};

// The transforms of one F(m, r), along both axes of images or along sequences.
struct WinogradScheme {
  Index tile_size;    // m
  Index filter_size;  // r
  bool is_planar;

  // Both return whether they may have read an outlier. Only `transform_inputs` checks for one.
  bool (*transform_inputs)(const float* images, const TileGrid&, const TileBlock&, const Planes&);
  bool (*transform_gradients)(const float* images, const TileGrid&, const TileBlock&, const Planes&);
  void (*inverse_transform_outputs)(const Planes&, const TileGrid&, const TileBlock&, const Epilogue&,
                                    float* images);
  // Convert between per-tap and per-point planes. `count` floats of each are processed, a multiple of
  // `lanes`.
  void (*transform_filters)(const Planes& taps, const Planes& points, Index count);
  void (*inverse_transform_filters)(const Planes& points, const Planes& taps, Index count);

  Index get_area(Index side) const { return is_planar ? side * side : side; }
  Index tap_count() const { return get_area(filter_size); }
  Index point_count() const { return get_area(tile_size + filter_size - 1); }
  Index get_scratch_size(Index channel_count) const;
};

// Returns the scheme for the attributes "tile" and "size".
WinogradScheme find_winograd_scheme(const Call& call);

}  // namespace fastnn::FASTNN_ISA
