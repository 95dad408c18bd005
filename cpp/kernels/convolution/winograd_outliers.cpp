// The convolution of direct.cpp, with its equation and layouts, for single tiles. See winograd_outliers.h.
#include "kernels/convolution/winograd_outliers.h"

#include <bit>

#include "gemm/gemm.h"
#include "kernels/common/epilogue.h"

namespace fastnn::FASTNN_ISA {
namespace {

// An output is recomputed if its tile's largest input exceeds its window's by this factor, which loses four
// bits of precision.
constexpr float max_magnitude_ratio = 16;
// The transforms amplify values by up to 2^18 and could overflow above this, where a direct sum does not.
constexpr float max_transformable_magnitude = 1e30F;

// Returns the largest absolute value, treating NaN as infinity. Non-negative floats order like their bits.
float find_max_magnitude(const float* values, Index count) {
  using Integers = xsimd::batch<std::int32_t, FASTNN_ARCH>;
  Integers maxima(0);
  for_each_vector(count, [&](Index index, auto access) FASTNN_INLINE_LAMBDA {
    maxima = xsimd::max(maxima, xsimd::bitwise_cast<std::int32_t>(xsimd::abs(access.load(values + index))));
  });
  return std::bit_cast<float>(std::min(xsimd::reduce_max(maxima), std::bit_cast<std::int32_t>(infinity)));
}

}  // namespace

OutlierFallback::OutlierFallback(const WinogradScheme& scheme, const TileGrid& input_grid,
                                 const TileGrid& output_grid, const float* x)
    : input_grid_(input_grid),
      output_grid_(output_grid),
      x_(x),
      window_{scheme.is_planar ? scheme.filter_size : 1, scheme.filter_size},
      output_tile_{scheme.is_planar ? scheme.tile_size : 1, scheme.tile_size},
      input_tile_{output_tile_.height + window_.height - 1, output_tile_.width + window_.width - 1} {}

Index OutlierFallback::get_scratch_size(Index channel_count, Index filter_count) {
  return gemm_scratch_size + checked_multiply(batch_capacity, channel_count + round_up(filter_count, lanes));
}

void OutlierFallback::recompute_outputs(const Weight& weight, const TileBlock& block,
                                        const Epilogue& epilogue, float* y) const {
  PixelList outputs;
  for (Index tile = block.tiles.begin; tile < block.tiles.end; ++tile) {
    append_inaccurate_outputs(tile, outputs);
    const bool is_full = outputs.count + output_tile_.area() > batch_capacity;
    if (outputs.count > 0 && (is_full || tile + 1 == block.tiles.end)) {
      compute_outputs(outputs.view(), weight, block, epilogue, y);
      outputs.count = 0;
    }
  }
}

void OutlierFallback::extract_weight_gradient(const TileBlock& block, const Planes& inputs,
                                              GradientBlock& gradient) const {
  const Range block_channels = block.channels;
  for (Index tile = block.tiles.begin; tile < block.tiles.end; ++tile) {
    PixelList inaccurate;
    append_inaccurate_outputs(tile, inaccurate);
    // The thread count determines the blocks of channels, so each vector of channels is decided separately.
    for (Index begin = block_channels.begin; inaccurate.count > 0 && begin < block_channels.end;) {
      Range channels{begin, begin};
      while (channels.end < block_channels.end &&
             contains_large_value(tile, {channels.end, std::min(channels.end + lanes, block_channels.end)})) {
        channels.end = std::min(channels.end + lanes, block_channels.end);
      }
      begin = channels.end + lanes;
      if (channels.size() == 0) {
        continue;
      }
      const Index offset =
          (tile - block.tiles.begin) * inputs.row_stride + channels.begin - block_channels.begin;
      for (Index point = 0; point < input_tile_.area(); ++point) {
        zero_floats(inputs.get_plane(point) + offset, channels.size());
      }
      initialize_sums(block_channels, gradient);
      add_tile_gradient(tile, channels, gradient, block.scratch);
    }
  }
}

Index OutlierFallback::get_offset(const TileGrid& grid, const Pixel& pixel) {
  if (pixel.row < 0 || pixel.row >= grid.height || pixel.column < 0 || pixel.column >= grid.width) {
    return -1;
  }
  return ((pixel.image * grid.height + pixel.row) * grid.width + pixel.column) * grid.channels;
}

OutlierFallback::Pixel OutlierFallback::get_first_output(Index tile) const {
  const Index tile_row = tile / output_grid_.tile_column_count;
  return {tile_row / output_grid_.tile_row_count,
          tile_row % output_grid_.tile_row_count * output_tile_.height,
          tile % output_grid_.tile_column_count * output_tile_.width};
}

// Returns the input at a shift from the top left of the window of `output`, or null in the padding.
const float* OutlierFallback::find_input(const Pixel& output, Index row_shift, Index column_shift) const {
  const Index offset = get_offset(input_grid_, {output.image, input_grid_.top + output.row + row_shift,
                                                input_grid_.left + output.column + column_shift});
  return offset >= 0 ? x_ + offset : nullptr;
}

bool OutlierFallback::contains_large_value(Index tile, Range channels) const {
  const Pixel first = get_first_output(tile);
  for (Index row = 0; row < input_tile_.height; ++row) {
    for (Index column = 0; column < input_tile_.width; ++column) {
      const float* input = find_input(first, row, column);
      if (input != nullptr &&
          find_max_magnitude(input + channels.begin, channels.size()) > min_outlier_magnitude) {
        return true;
      }
    }
  }
  return false;
}

void OutlierFallback::append_outputs(Index tile, PixelList& outputs) const {
  const Pixel first = get_first_output(tile);
  const Index row_end = std::min(first.row + output_tile_.height, output_grid_.height);
  const Index column_end = std::min(first.column + output_tile_.width, output_grid_.width);
  for (Index row = first.row; row < row_end; ++row) {
    for (Index column = first.column; column < column_end; ++column) {
      outputs.append({first.image, row, column});
    }
  }
}

void OutlierFallback::append_inaccurate_outputs(Index tile, PixelList& outputs) const {
  const Pixel first = get_first_output(tile);
  std::array<std::array<float, max_point_count>, max_point_count> magnitudes;
  float tile_maximum = 0;
  for (Index row = 0; row < input_tile_.height; ++row) {
    for (Index column = 0; column < input_tile_.width; ++column) {
      const float* input = find_input(first, row, column);
      magnitudes[row][column] = input != nullptr ? find_max_magnitude(input, input_grid_.channels) : 0;
      tile_maximum = std::max(tile_maximum, magnitudes[row][column]);
    }
  }
  if (tile_maximum <= min_outlier_magnitude) {
    return;
  }
  const auto is_accurate = [&](const Pixel& output) {
    for (Index row = 0; row < window_.height; ++row) {
      const auto window_row = std::span(magnitudes[output.row - first.row + row])
                                  .subspan(output.column - first.column, window_.width);
      if (std::ranges::max(window_row) * max_magnitude_ratio >= tile_maximum) {
        return true;
      }
    }
    return false;
  };
  const Index old_count = outputs.count;
  append_outputs(tile, outputs);
  if (tile_maximum <= max_transformable_magnitude) {
    const auto appended = std::span(outputs.pixels).subspan(old_count, outputs.count - old_count);
    outputs.count -= std::ssize(std::ranges::remove_if(appended, is_accurate));
  }
}

// Writes a row of `channels` for each output: the input that `tap` multiplies.
void OutlierFallback::gather_tap(std::span<const Pixel> outputs, Index tap, Range channels,
                                 float* rows) const {
  const Index row_shift = tap / window_.width;
  const Index column_shift = tap % window_.width;
  for (const Pixel& output : outputs) {
    if (const float* input = find_input(output, row_shift, column_shift)) {
      copy_floats(input + channels.begin, rows, channels.size());
    } else {
      zero_floats(rows, channels.size());
    }
    rows += channels.size();
  }
}

void OutlierFallback::compute_outputs(std::span<const Pixel> outputs, const Weight& weight,
                                      const TileBlock& block, const Epilogue& epilogue, float* y) const {
  const Range columns = block.channels;
  const Index depth = input_grid_.channels;
  const Index sum_stride = round_up(columns.size(), lanes);
  float* const rows = block.scratch + gemm_scratch_size;
  float* sums = rows + batch_capacity * depth;
  for (Index tap = 0; tap < window_.area(); ++tap) {
    const Index weight_tap = weight.is_transposed ? window_.area() - 1 - tap : tap;
    const float* values = weight.data + weight_tap * depth * output_grid_.channels;
    const UnpackedMatrix matrix = weight.is_transposed ? UnpackedMatrix{values, 1, depth}
                                                       : UnpackedMatrix{values, output_grid_.channels, 1};
    gather_tap(outputs, tap, {0, depth}, rows);
    gemm(StridedMatrix{rows, depth, 1}, matrix.slice_from(0, columns.begin),
         OutputMatrix{.data = sums, .row_stride = sum_stride, .accumulate = tap > 0},
         {std::ssize(outputs), columns.size(), depth}, block.scratch);
  }
  for (const Pixel& output : outputs) {
    store_row(epilogue.slice_from(0, columns.begin), sums, columns.size(), y,
              get_offset(output_grid_, output) + columns.begin);
    sums += sum_stride;
  }
}

// Adding -0 preserves the bits of every value, so channels without outliers are unaffected.
void OutlierFallback::initialize_sums(Range channels, GradientBlock& gradient) const {
  for (Index tap = 0; !gradient.is_initialized && tap < window_.area(); ++tap) {
    for (Index channel = channels.begin; channel < channels.end; ++channel) {
      float* row = gradient.sums + (tap * input_grid_.channels + channel) * output_grid_.channels;
      std::fill_n(row + gradient.filters.begin, gradient.filters.size(), -0.0F);
    }
  }
  gradient.is_initialized = true;
}

void OutlierFallback::add_tile_gradient(Index tile, Range channels, const GradientBlock& gradient,
                                        float* scratch) const {
  PixelList outputs;
  append_outputs(tile, outputs);
  const Range filters = gradient.filters;
  const Index upstream_stride = round_up(filters.size(), lanes);
  float* const upstream = scratch;
  float* const rows = upstream + outputs.count * upstream_stride;
  for (Index index = 0; index < outputs.count; ++index) {
    const float* values = gradient.upstream + get_offset(output_grid_, outputs.pixels[index]) + filters.begin;
    for_each_vector(filters.size(), [&](Index column, auto access) {
      FullAccess::store(upstream + index * upstream_stride + column, access.load(values + column));
    });
  }
  for (Index tap = 0; tap < window_.area(); ++tap) {
    gather_tap(outputs.view(), tap, channels, rows);
    float* sums =
        gradient.sums + (tap * input_grid_.channels + channels.begin) * output_grid_.channels + filters.begin;
    gemm_tiles(StridedMatrix{rows, 1, channels.size()}, PanelMatrix{upstream, panel_width, upstream_stride},
               OutputMatrix{.data = sums, .row_stride = output_grid_.channels, .accumulate = true},
               {channels.size(), filters.size(), outputs.count});
  }
}

}  // namespace fastnn::FASTNN_ISA
