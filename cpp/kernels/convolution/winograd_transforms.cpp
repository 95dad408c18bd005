// A tile is transformed along its columns and then its rows, or in the reverse order. The vertical pass
// processes a span of adjacent tiles at once, into lines of scratch memory. It therefore reads the image as a
// few long streams, transforms overlapping pixels once, and does not need the channel count to be a multiple
// of `lanes`.
#include "kernels/convolution/winograd_transforms.h"

#include "base/buffer.h"
#include "kernels/common/epilogue.h"
#include "kernels/convolution/winograd_points.h"

namespace fastnn::FASTNN_ISA {
namespace {

// In floats. All lines of a span stay in L1.
constexpr Index target_line_size = 640;

Index get_line_stride(Index channel_count) {
  return round_up_to_odd_cache_lines(std::max(target_line_size, max_point_count * channel_count) +
                                     max_point_count * channel_count + lanes);
}

// Adjacent tiles in one tile row.
struct TileSpan {
  Index first;  // row of the first tile in the planes
  Index tile_count;
  Index origin;  // offset of the image
  Index row;     // of the top left pixel
  Index column;
};

template <class Body>
FASTNN_INLINE void for_each_span(const TileGrid& grid, const TileBlock& block, Index tile_height,
                                 Index tile_width, const Body& body) {
  const Index max_span_tiles = std::max<Index>(target_line_size / (tile_width * block.channels.size()), 2);
  Index tile_column = block.tiles.begin % grid.tile_column_count;
  Index tile_row = block.tiles.begin / grid.tile_column_count % grid.tile_row_count;
  Index image = block.tiles.begin / grid.tile_column_count / grid.tile_row_count;
  for (Index tile = block.tiles.begin; tile < block.tiles.end;) {
    const Index count =
        std::min({max_span_tiles, grid.tile_column_count - tile_column, block.tiles.end - tile});
    body(TileSpan{tile - block.tiles.begin, count, image * grid.height * grid.width * grid.channels,
                  grid.top + tile_row * tile_height, grid.left + tile_column * tile_width});
    tile += count;
    tile_column += count;
    if (tile_column == grid.tile_column_count) {
      tile_column = 0;
      tile_row = tile_row + 1 < grid.tile_row_count ? tile_row + 1 : 0;
      image += tile_row == 0 ? 1 : 0;
    }
  }
}

// Calls body(offset in an image row, offset in a line, access) for the block's channels of `pixels`.
template <class Body>
FASTNN_INLINE void for_each_line_vector(const TileGrid& grid, Range channels, Range pixels, Index line_start,
                                        const Body& body) {
  const bool has_all_channels = channels.size() == grid.channels;
  const Index contiguous_size = has_all_channels ? pixels.size() * grid.channels : channels.size();
  for (Index pixel = pixels.begin; pixel < (has_all_channels ? pixels.begin + 1 : pixels.end); ++pixel) {
    const Index image_offset = pixel * grid.channels + channels.begin;
    const Index line_offset = (pixel - line_start) * channels.size();
    for_each_vector(contiguous_size, [&](Index index, auto access) FASTNN_INLINE_LAMBDA {
      body(image_offset + index, line_offset + index, access);
    });
  }
}

// F(Tile, Count - Tile + 1) along one axis.
template <int Count, int Tile>
struct WinogradAxis {
  static constexpr int point_count = Count;
  static constexpr int tile_size = Tile;
  static constexpr int tap_count = Count - Tile + 1;
  using Transform = WinogradPoints<Count>;

  template <bool IsInput>
  static constexpr int input_size = IsInput ? Count : Tile;

  template <bool IsInput>
  FASTNN_INLINE static Vectors<Count> apply_transform(const Vectors<input_size<IsInput>>& values) {
    if constexpr (IsInput) {
      return Transform::transform_inputs(values);
    } else {
      return Transform::evaluate_polynomial(values);
    }
  }
};

// An upper bound on the square of each value, at one instruction per value. Propagates NaN.
template <int Count>
FASTNN_INLINE Vector sum_squares(const Vectors<Count>& values) {
  Vector sum = values[0] * values[0];
#pragma GCC unroll 8
  for (int index = 1; index < Count; ++index) {
    sum = xsimd::fma(values[index], values[index], sum);
  }
  return sum;
}

// Fills the lines with the vertical transform of a span, with zeros for pixels outside the image. Returns
// whether the span may contain an outlier.
template <class Vertical, bool IsInput>
FASTNN_INLINE bool transform_columns(const float* images, const TileGrid& grid, const TileBlock& block,
                                     const TileSpan& span, Index width) {
  constexpr int height = Vertical::template input_size<IsInput>;
  const Index channel_count = block.channels.size();
  const Index stride = get_line_stride(channel_count);
  float* const lines = block.scratch;
  const Index left = std::clamp<Index>(-span.column, 0, width);
  const Index right = std::clamp<Index>(grid.width - span.column, left, width);
  const auto zero_pixels = [&](Index begin, Index end) FASTNN_INLINE_LAMBDA {
    for (Index index = begin * channel_count; index < end * channel_count; index += lanes) {
      for (Index point = 0; point < Vertical::point_count; ++point) {
        FullAccess::store(lines + point * stride + index, Vector(0.0F));
      }
    }
  };
  // Full-vector stores overrun to the right, so the regions are written from left to right.
  zero_pixels(0, left);
  const Index row_size = grid.width * grid.channels;
  const Index first_row = span.origin + span.row * row_size;
  const Range valid_rows{std::max<Index>(-span.row, 0), std::min<Index>(grid.height - span.row, height)};
  Mask is_in_range(true);  // NOLINT(misc-const-correctness): assigned only if `IsInput`
  const auto transform_pixels = [&](auto is_inside) FASTNN_INLINE_LAMBDA {
    for_each_line_vector(
        grid, block.channels, {span.column + left, span.column + right}, span.column,
        [&](Index image_offset, Index line_offset, auto access) FASTNN_INLINE_LAMBDA {
          Vectors<height> values;
#pragma GCC unroll 8
          for (int row = 0; row < height; ++row) {
            values[row] = is_inside(row) ? access.load(images + (first_row + row * row_size + image_offset))
                                         : Vector(0.0F);
          }
          if constexpr (IsInput) {
            is_in_range =
                is_in_range & (sum_squares(values) <= Vector(min_outlier_magnitude * min_outlier_magnitude));
          }
          Vertical::template apply_transform<IsInput>(values).store(lines + line_offset, stride);
        });
  };
  if (valid_rows.size() == height) {
    transform_pixels([](int) { return true; });
  } else {
    transform_pixels([&](int row) { return row >= valid_rows.begin && row < valid_rows.end; });
  }
  zero_pixels(right, width);
  return !xsimd::all(is_in_range);
}

template <class Vertical, class Horizontal, bool IsInput>
bool transform_tiles(const float* images, const TileGrid& grid, const TileBlock& block,
                     const Planes& planes) {
  constexpr int input_size = Horizontal::template input_size<IsInput>;
  const Index channel_count = block.channels.size();
  const Index stride = get_line_stride(channel_count);
  const Planes destination = planes;
  bool may_have_outliers = false;
  for_each_span(grid, block, Vertical::tile_size, Horizontal::tile_size,
                [&](const TileSpan& span) FASTNN_INLINE_LAMBDA {
                  may_have_outliers |= transform_columns<Vertical, IsInput>(
                      images, grid, block, span, (span.tile_count - 1) * Horizontal::tile_size + input_size);
                  for (Index point = 0; point < Vertical::point_count; ++point) {
                    const float* line = block.scratch + point * stride;
                    float* row = destination.get_plane(point * Horizontal::point_count) +
                                 span.first * destination.row_stride;
                    for (Index tile = 0; tile < span.tile_count; ++tile,
                               line += Horizontal::tile_size * channel_count, row += destination.row_stride) {
                      for (Index index = 0; index < channel_count; index += lanes) {
                        Horizontal::template apply_transform<IsInput>(
                            Vectors<input_size>::load(line + index, channel_count))
                            .store(row + index, destination.plane_stride);
                      }
                    }
                  }
                });
  return may_have_outliers;
}

// Fills the lines with the horizontal transform of a span.
template <class Vertical, class Horizontal>
FASTNN_INLINE void inverse_transform_rows(const Planes source, const TileBlock& block, const TileSpan& span,
                                          const float* bias) {
  // The point 1 has coefficient 1 in every output, so the bias is added there, once per tile.
  constexpr int bias_line = std::min(Vertical::point_count - 1, 1);
  const Index channel_count = block.channels.size();
  const Index last = (channel_count - 1) / lanes * lanes;
  const MaskedAccess tail(channel_count - last);
  for (Index point = 0; point < Vertical::point_count; ++point) {
    float* line = block.scratch + point * get_line_stride(channel_count);
    const float* row = source.get_plane(point * Horizontal::point_count) + span.first * source.row_stride;
    const bool adds_bias = bias != nullptr && point == bias_line;
    for (Index tile = 0; tile < span.tile_count;
         ++tile, line += Horizontal::tile_size * channel_count, row += source.row_stride) {
      // A pixel's last vector overruns into the next pixel, so it is written first.
      for (Index index = last; index >= 0; index -= lanes) {
        auto values = Vectors<Horizontal::point_count>::load(row + index, source.plane_stride);
        if (adds_bias) {
          values[1] += index == last ? tail.load(bias + index) : FullAccess::load(bias + index);
        }
        Horizontal::Transform::template project_values<Horizontal::tile_size>(values).store(line + index,
                                                                                            channel_count);
      }
    }
  }
}

template <class Vertical, class Horizontal>
void inverse_transform_tiles(const Planes& planes, const TileGrid& grid, const TileBlock& block,
                             const Epilogue& epilogue, float* images) {
  const Index stride = get_line_stride(block.channels.size());
  const Index row_size = grid.width * grid.channels;
  const float* const lines = block.scratch;
  const float* bias = epilogue.bias != nullptr ? epilogue.bias + block.channels.begin : nullptr;
  const Epilogue epilogue_without_bias{
      .addend = epilogue.addend, .relu = epilogue.relu, .mask = epilogue.mask};
  for_each_span(
      grid, block, Vertical::tile_size, Horizontal::tile_size,
      [&](const TileSpan& span) FASTNN_INLINE_LAMBDA {
        inverse_transform_rows<Vertical, Horizontal>(planes, block, span, bias);
        const Index row_count = grid.height - span.row;
        const Index first_row = span.origin + span.row * row_size;
        const Range pixels{span.column,
                           std::min(span.column + span.tile_count * Horizontal::tile_size, grid.width)};
        for_each_line_vector(
            grid, block.channels, pixels, span.column,
            [&](Index image_offset, Index line_offset, auto access) FASTNN_INLINE_LAMBDA {
              const auto outputs = Vertical::Transform::template project_values<Vertical::tile_size>(
                  Vectors<Vertical::point_count>::load(lines + line_offset, stride));
#pragma GCC unroll 8
              for (int row = 0; row < Vertical::tile_size; ++row) {
                if (row < row_count) {
                  const Index offset = first_row + row * row_size + image_offset;
                  access.store(images + offset,
                               apply_epilogue(epilogue_without_bias, outputs[row], offset, 0, access));
                }
              }
            });
      });
}

// Applies `transform_vertical` to the columns of a grid of planes, then `transform_horizontal` to the rows.
template <Index Rows, Index Columns, Index NewRows, Index NewColumns, class VerticalTransform,
          class HorizontalTransform>
FASTNN_INLINE void transform_planes(const Planes source, const Planes destination, Index count,
                                    VerticalTransform transform_vertical,
                                    HorizontalTransform transform_horizontal) {
  alignas(Vector) std::array<float, NewRows * Columns * lanes> intermediate;
  for (Index index = 0; index < count; index += lanes) {
    for (int column = 0; column < Columns; ++column) {
      transform_vertical(Vectors<Rows>::load(source.get_plane(column) + index, Columns * source.plane_stride))
          .store(&intermediate[column * lanes], Columns * lanes);
    }
    for (int row = 0; row < NewRows; ++row) {
      transform_horizontal(Vectors<Columns>::load(&intermediate[row * Columns * lanes], lanes))
          .store(destination.get_plane(row * NewColumns) + index, destination.plane_stride);
    }
  }
}

template <class Vertical, class Horizontal>
void transform_filters(const Planes& taps, const Planes& points, Index count) {
  const auto create_axis_transform = []<class AxisType>(AxisType) {
    return [](const Vectors<AxisType::tap_count>& filter) FASTNN_INLINE_LAMBDA {
      return AxisType::Transform::normalize_values(AxisType::Transform::evaluate_polynomial(filter));
    };
  };
  transform_planes<Vertical::tap_count, Horizontal::tap_count, Vertical::point_count,
                   Horizontal::point_count>(taps, points, count, create_axis_transform(Vertical()),
                                            create_axis_transform(Horizontal()));
}

template <class Vertical, class Horizontal>
void inverse_transform_filters(const Planes& points, const Planes& taps, Index count) {
  const auto create_axis_transform = []<class AxisType>(AxisType) {
    return [](const Vectors<AxisType::point_count>& sums) FASTNN_INLINE_LAMBDA {
      return AxisType::Transform::template project_values<AxisType::tap_count>(
          AxisType::Transform::normalize_values(sums));
    };
  };
  transform_planes<Vertical::point_count, Horizontal::point_count, Vertical::tap_count,
                   Horizontal::tap_count>(points, taps, count, create_axis_transform(Vertical()),
                                          create_axis_transform(Horizontal()));
}

template <int Tile, int Taps, bool IsPlanar>
constexpr WinogradScheme create_scheme() {
  using Horizontal = WinogradAxis<Tile + Taps - 1, Tile>;
  using Vertical = std::conditional_t<IsPlanar, Horizontal, WinogradAxis<1, 1>>;
  return {Tile,
          Taps,
          IsPlanar,
          transform_tiles<Vertical, Horizontal, true>,
          transform_tiles<Vertical, Horizontal, false>,
          inverse_transform_tiles<Vertical, Horizontal>,
          transform_filters<Vertical, Horizontal>,
          inverse_transform_filters<Vertical, Horizontal>};
}

// Must match the list in ops/algorithms.py.
constexpr std::array schemes{create_scheme<2, 3, true>(),  create_scheme<4, 3, true>(),
                             create_scheme<5, 3, true>(),  create_scheme<6, 3, true>(),
                             create_scheme<4, 5, true>(),  create_scheme<4, 3, false>(),
                             create_scheme<4, 5, false>(), create_scheme<2, 7, false>()};

}  // namespace

Index WinogradScheme::get_scratch_size(Index channel_count) const {
  return (is_planar ? tile_size + filter_size - 1 : 1) * get_line_stride(channel_count);
}

WinogradScheme find_winograd_scheme(const Call& call) {
  const std::vector<Index> size = call.get_integers("size", 2, 1);
  const Index tile_size = call.get_integer("tile", 1);
  const auto* match = std::ranges::find_if(schemes, [&](const WinogradScheme& scheme) {
    return scheme.tile_size == tile_size && scheme.filter_size == size[0] &&
           size[1] == (scheme.is_planar ? size[0] : 1);
  });
  call.require(match != schemes.end(), "'tile' is ", tile_size, " and 'size' is ", size,
               ", expected tile 2, 4, 5 or 6 for size (3, 3), tile 4 for (5, 5), (3, 1) or (5, 1), or tile 2 "
               "for (7, 1)");
  return *match;
}

}  // namespace fastnn::FASTNN_ISA
