// Convolution of stride 1 by Winograd's minimal filtering, with the equation, shapes and layouts of
// direct.cpp.
//
// A task transforms a block of tiles to the Winograd domain, runs one GEMM of (tiles, channels) by (channels,
// filters) for each point, and applies the inverse transform, all in cache. The input gradient is the same
// with flipped, transposed filters. The weight gradient is a GEMM of (channels, tiles) by (tiles, filters)
// for each point, inverse-transformed after all tiles are accumulated. Tiles that contain a very large or
// non-finite input are computed directly instead (winograd_outliers.h). Outputs are overwritten.
#include <numeric>

#include "base/buffer.h"
#include "gemm/gemm.h"
#include "kernels/common/epilogue.h"
#include "kernels/convolution/winograd_outliers.h"
#include "kernels/convolution/winograd_transforms.h"
#include "kernels/normalization/batch_statistics.h"
#include "kernels/optimizer/update.h"
#include "kernels/registry.h"
#include "simd/row_operations.h"

namespace fastnn::FASTNN_ISA {
namespace {

Planes create_planes(float* data, Index row_count, Index column_count) {
  const Index padded_width = round_up(column_count, lanes);
  const Index row_stride =
      padded_width % (8 * cache_line_floats) == 0 ? round_up_to_odd_cache_lines(padded_width) : padded_width;
  return {data, round_up_to_odd_cache_lines(checked_multiply(row_count, row_stride)), row_stride};
}

// Returns the tiles of `output_shape` as a grid over `images`, with the first tile at (-top, -left).
TileGrid create_tile_grid(const WinogradScheme& scheme, const ImageShape& images,
                          const ImageShape& output_shape, Index top = 0, Index left = 0) {
  if (!scheme.is_planar) {
    return {1, images.height, images.channels, 1, ceil_div(output_shape.height, scheme.tile_size), 0, -top};
  }
  return {images.height,
          images.width,
          images.channels,
          ceil_div(output_shape.height, scheme.tile_size),
          ceil_div(output_shape.width, scheme.tile_size),
          -top,
          -left};
}

// Returns the pixels from the first tile of `tiles` to the first tile after it. These are exactly the pixels
// of `tiles` if it consists of complete tile rows, and an approximation otherwise.
Range get_pixel_range(const WinogradScheme& scheme, const TileGrid& grid, Range tiles) {
  const auto get_first_pixel = [&](Index tile) {
    const Index tile_row = tile / grid.tile_column_count;
    const Index row =
        tile_row / grid.tile_row_count * grid.height + tile_row % grid.tile_row_count * scheme.tile_size;
    return row * grid.width +
           tile % grid.tile_column_count * scheme.tile_size * (scheme.is_planar ? scheme.tile_size : 1);
  };
  return {get_first_pixel(tiles.begin), get_first_pixel(tiles.end)};
}

template <class Value>
void add_prefetch_regions(Value* images, const WinogradScheme& scheme, const TileGrid& grid, Range tiles,
                          Prefetcher& prefetcher) {
  const Range pixels = get_pixel_range(scheme, grid, tiles);
  if (images != nullptr) {
    prefetcher.add_region(images + pixels.begin * grid.channels, pixels.size() * grid.channels);
  }
}

double estimate_winograd_cycles(const WinogradScheme& scheme, Index tile_count, Index channel_count,
                                Index filter_count) {
  const double transform_cycles =
      4.0 *
      static_cast<double>(tile_count * (ceil_div(channel_count, lanes) + ceil_div(filter_count, lanes)));
  return static_cast<double>(scheme.point_count()) *
         (estimate_gemm_cycles({tile_count, filter_count, channel_count}) + transform_cycles);
}

void validate_image_shapes(const Call& call, const WinogradScheme& scheme, const ImageShape& input_shape,
                           const ImageShape& output_shape, const char* output_name) {
  call.require(input_shape.batch_size == output_shape.batch_size, "'", output_name, "' has batch size ",
               output_shape.batch_size, ", expected ", input_shape.batch_size, " to match 'x'");
  call.require(scheme.is_planar || (input_shape.width == 1 && output_shape.width == 1), "'x' has width ",
               input_shape.width, " and '", output_name, "' has width ", output_shape.width,
               ", expected 1 for a one-dimensional 'size'");
}

// Each point's packed matrix is followed by one padding row.
Index get_filter_plane_stride(const PackedLayout& packed_layout) {
  return PackedLayout{packed_layout.depth + 1, packed_layout.column_count}.size();
}

Kernel create_winograd_filters_kernel(Call& call) {
  constexpr Index target_chunk_size = 512;  // floats per tap; all taps' chunks stay in L1
  const In weight = call.input("weight");
  const WinogradScheme scheme = find_winograd_scheme(call);
  const Index tap_count = scheme.tap_count();
  const Index filter_count = weight.column_count();
  const Index channel_count = weight.row_count() / tap_count;
  call.require(channel_count * tap_count == weight.row_count(), "'weight' has shape ", weight.shape(),
               ", expected (taps..., channels, filters) with the ", tap_count, " taps of 'size'");
  const bool is_transposed = call.get_flag("transposed");
  const PackedLayout packed_layout =
      is_transposed ? PackedLayout{filter_count, channel_count} : PackedLayout{channel_count, filter_count};
  const Out packed =
      call.output("packed", checked_multiply(scheme.point_count(), get_filter_plane_stride(packed_layout)));
  const Partition chunks = Partition::create_with_max_chunk_size(
      packed_layout.depth, target_chunk_size / packed_layout.row_stride(), 8);
  const Index panel_count = ceil_div(packed_layout.column_count, panel_width);
  const ParallelRange parallel_range =
      call.create_parallel_range(chunks.chunk_count() * panel_count,
                                 3.0 * static_cast<double>(scheme.point_count() * target_chunk_size) / lanes);
  const Index tap_stride = round_up_to_odd_cache_lines(chunks.max_chunk_size() * packed_layout.row_stride());
  call.reserve_scratch(tap_count * tap_stride);

  return [=](Context& context) {
    parallel_range.run(context, [&](Range tasks, float* scratch) {
      for (Index task = tasks.begin; task < tasks.end; ++task) {
        const Range rows = chunks[task % chunks.chunk_count()];
        const Index column = task / chunks.chunk_count() * panel_width;
        for (Index tap = 0; tap < tap_count; ++tap) {
          const float* source =
              weight.data() + (is_transposed ? tap_count - 1 - tap : tap) * channel_count * filter_count;
          const UnpackedMatrix matrix = is_transposed ? UnpackedMatrix{source, 1, filter_count}
                                                      : UnpackedMatrix{source, filter_count, 1};
          pack_panels(matrix.slice_from(rows.begin, column), packed_layout, scratch + tap * tap_stride,
                      {0, rows.size()}, {0, std::min(panel_width, packed_layout.column_count - column)});
        }
        float* destination =
            packed.data() + packed_layout.view_panels(nullptr).get_offset(rows.begin, column);
        scheme.transform_filters({scratch, tap_stride, 0},
                                 {destination, get_filter_plane_stride(packed_layout), 0},
                                 rows.size() * packed_layout.row_stride());
      }
    });
  };
}

// The forward pass or, if "transposed", the input gradient, for which x is dy and y is dx.
class Winograd {
 public:
  explicit Winograd(Call& call)
      : x_(call.input("x")),
        y_(call.output("y")),
        scheme_(find_winograd_scheme(call)),
        packed_layout_{x_.column_count(), y_.column_count()},
        packed_(call.input("packed",
                           checked_multiply(scheme_.point_count(), get_filter_plane_stride(packed_layout_)))),
        weight_(call.input("weight", checked_multiply(scheme_.tap_count() * packed_layout_.depth,
                                                      packed_layout_.column_count))),
        is_transposed_(call.get_flag("transposed")),
        epilogue_(call, y_.size(), y_.column_count()) {
    const ImageShape input_shape(call, x_.shape(), "x");
    const ImageShape output_shape(call, y_.shape(), "y");
    validate_image_shapes(call, scheme_, input_shape, output_shape, "y");
    std::vector<Index> padding = call.get_integers("padding", 2, 0);
    for (Index& amount : padding) {
      amount = is_transposed_ ? scheme_.filter_size - 1 - amount : amount;
    }
    input_grid_ = create_tile_grid(scheme_, input_shape, output_shape, padding[0], padding[1]);
    output_grid_ = create_tile_grid(scheme_, output_shape, output_shape);
    const GemmShape shape{
        output_shape.batch_size * output_grid_.tile_row_count * output_grid_.tile_column_count,
        packed_layout_.column_count, packed_layout_.depth};
    thread_count_ = call.request_threads(
        estimate_winograd_cycles(scheme_, shape.row_count, shape.depth, shape.column_count));
    partition_blocks(shape.row_count, call.has_output("mean"));
    statistics_ = BatchStatistics(call, packed_layout_.column_count, tiles_.chunk_count());
    call.reserve_scratch(statistics_.scratch_size());
    const Index max_width = std::max(packed_layout_.depth, columns_.max_chunk_size());
    call.reserve_scratch(planes_size() + scheme_.get_scratch_size(max_width));
    call.reserve_scratch(OutlierFallback::get_scratch_size(packed_layout_.depth, columns_.max_chunk_size()));
    call.requirements.flops = count_gemm_flops({output_shape.pixel_count(), packed_layout_.column_count,
                                                scheme_.tap_count() * packed_layout_.depth});
  }

  void operator()(Context& context) const {
    context.team.parallel_for(
        tiles_.chunk_count() * columns_.chunk_count(), thread_count_, [&](Index task, float* scratch) {
          run_block(tiles_[task % tiles_.chunk_count()], columns_[task / tiles_.chunk_count()], scratch);
          if (statistics_) {
            const Range pixels = get_pixel_range(scheme_, output_grid_, tiles_[task]);
            statistics_.accumulate_part(context, task, y_.data() + pixels.begin * packed_layout_.column_count,
                                        pixels.size(), scratch);
          }
        });
    statistics_.reduce_parts(context);
  }

 private:
  // Blocks are small enough to stay in L2, but have enough tiles to amortize streaming the filters. If
  // threads would be idle, the columns are partitioned too, and each task repeats the input transform.
  void partition_blocks(Index tile_count, bool has_statistics) {
    constexpr Index target_block_size = Index{48} * 1024;
    const Index max_width = std::max(packed_layout_.depth, packed_layout_.column_count);
    const Index target_tile_count =
        std::clamp<Index>(target_block_size / (scheme_.point_count() * max_width), 2 * strip_rows, 192);
    if (has_statistics) {  // blocks must be complete pixel rows, independent of the thread count
      tiles_ = Partition(tile_count, round_up(ceil_div(tile_count, target_tile_count), 2),
                         scheme_.is_planar ? output_grid_.tile_column_count : 1);
      columns_ = Partition(packed_layout_.column_count, 1);
      return;
    }
    const Index block_count = std::min(round_up(ceil_div(tile_count, target_tile_count), thread_count_),
                                       ceil_div(tile_count, strip_rows));
    tiles_ =
        Partition(tile_count, block_count, tile_count >= 8 * strip_rows * thread_count_ ? panel_rows : 1);
    const bool has_enough_blocks = block_count / thread_count_ >= 4;
    columns_ = Partition(packed_layout_.column_count,
                         has_enough_blocks ? 1 : thread_count_ / std::gcd<Index>(thread_count_, block_count),
                         panel_width);
  }

  Planes input_planes() const {
    return create_planes(nullptr, tiles_.max_chunk_size(), packed_layout_.depth);
  }
  Planes product_planes() const {
    return create_planes(nullptr, tiles_.max_chunk_size(), columns_.max_chunk_size());
  }
  Index plane_stride() const { return std::max(input_planes().plane_stride, product_planes().plane_stride); }
  Index planes_size() const { return (scheme_.point_count() + 1) * plane_stride(); }

  void run_block(Range tiles, Range columns, float* scratch) const {
    // Each point's products overwrite the inputs of the previous point.
    const Index stride = plane_stride();
    const Planes products{scratch, stride, product_planes().row_stride};
    const Planes inputs{scratch + stride, stride, input_planes().row_stride};
    float* const line_buffer = scratch + planes_size();
    const bool may_have_outliers = scheme_.transform_inputs(
        x_.data(), input_grid_, {tiles, {0, packed_layout_.depth}, line_buffer}, inputs);
    Prefetcher prefetcher(
        scheme_.point_count() *
        GemmShape{tiles.size(), columns.size(), packed_layout_.depth}.count_prefetch_steps());
    add_prefetch_regions(epilogue_.get_epilogue().addend, scheme_, output_grid_, tiles, prefetcher);
    add_prefetch_regions(epilogue_.get_epilogue().mask, scheme_, output_grid_, tiles, prefetcher);
    add_prefetch_regions(y_.data(), scheme_, output_grid_, tiles, prefetcher);
    add_prefetch_regions(
        x_.data(), scheme_, input_grid_,
        {tiles.end, std::min(tiles.end + tiles.size(), tiles_[tiles_.chunk_count() - 1].end)}, prefetcher);
    for (Index point = 0; point < scheme_.point_count(); ++point) {
      const PanelMatrix filters =
          packed_layout_.view_panels(packed_.data() + point * get_filter_plane_stride(packed_layout_));
      gemm_tiles(StridedMatrix{inputs.get_plane(point), inputs.row_stride, 1},
                 filters.slice_from(0, columns.begin),
                 OutputMatrix{.data = products.get_plane(point),
                              .row_stride = products.row_stride,
                              .prefetcher = &prefetcher},
                 {tiles.size(), round_up(columns.size(), lanes), packed_layout_.depth});
    }
    scheme_.inverse_transform_outputs(products, output_grid_, {tiles, columns, line_buffer},
                                      epilogue_.get_epilogue(), y_.data());
    if (may_have_outliers) {
      OutlierFallback(scheme_, input_grid_, output_grid_, x_.data())
          .recompute_outputs({weight_.data(), is_transposed_}, {tiles, columns, scratch},
                             epilogue_.get_epilogue(), y_.data());
    }
  }

  In x_;
  Out y_;
  WinogradScheme scheme_;
  PackedLayout packed_layout_;
  In packed_;
  In weight_;  // untransformed, for outliers
  bool is_transposed_;
  EpilogueOperands epilogue_;
  TileGrid input_grid_{};
  TileGrid output_grid_{};
  int thread_count_ = 1;
  Partition tiles_;
  Partition columns_;
  BatchStatistics statistics_;
};

class WinogradWeightGradient {
 public:
  explicit WinogradWeightGradient(Call& call)
      : x_(call.input("x")),
        upstream_(call.input("upstream")),
        scheme_(find_winograd_scheme(call)),
        output_grid_(create_tile_grid(scheme_, {call, upstream_.shape(), "upstream"},
                                      {call, upstream_.shape(), "upstream"})),
        gemm_shape_{x_.column_count(), upstream_.column_count(),
                    upstream_.shape()[0] * output_grid_.tile_row_count * output_grid_.tile_column_count},
        weight_size_(checked_multiply(scheme_.tap_count() * gemm_shape_.row_count, gemm_shape_.column_count)),
        cycles_(estimate_winograd_cycles(scheme_, gemm_shape_.depth, gemm_shape_.row_count,
                                         gemm_shape_.column_count)),
        chunks_(Partition::create_with_max_chunk_size(
            gemm_shape_.depth,
            std::clamp<Index>(target_chunk_size / (scheme_.point_count() *
                                                   (gemm_shape_.row_count + gemm_shape_.column_count)),
                              64, 256))),
        parts_(chunks_.chunk_count(), count_parts()),
        weight_(call, GradientSink(call, "weight", weight_size_), weight_size_, parts_.chunk_count()),
        bias_(call, GradientSink(call, "bias", gemm_shape_.column_count), gemm_shape_.column_count,
              parts_.chunk_count()),
        thread_count_(call.request_threads(cycles_)) {
    const ImageShape input_shape(call, x_.shape(), "x");
    const ImageShape output_shape(call, upstream_.shape(), "upstream");
    validate_image_shapes(call, scheme_, input_shape, output_shape, "upstream");
    validate_sink(call, static_cast<bool>(weight_), "weight");
    const std::vector<Index> padding = call.get_integers("padding", 2, 0);
    input_grid_ = create_tile_grid(scheme_, input_shape, output_shape, padding[0], padding[1]);
    partition_blocks();
    call.reserve_scratch(create_scratch_layout(nullptr).size);
    call.requirements.flops = count_gemm_flops(
        {output_shape.pixel_count(), gemm_shape_.column_count, weight_size_ / gemm_shape_.column_count});
  }

  void operator()(Context& context) const {
    const Index block_count = channels_.chunk_count() * filters_.chunk_count();
    context.team.parallel_for(
        parts_.chunk_count() * block_count, thread_count_, [&](Index task, float* scratch) {
          run_block(context, task / block_count, channels_[task % channels_.chunk_count()],
                    filters_[task % block_count / channels_.chunk_count()], create_scratch_layout(scratch));
        });
    weight_.reduce_parts(context);
    bias_.reduce_parts(context);
  }

 private:
  // The tiles of one GEMM fill half of L2, but number at least 64 to amortize loading the sums.
  static constexpr Index target_chunk_size = Index{64} * 1024;
  static constexpr Index max_width = 128;  // channels or filters per block

  struct ScratchLayout {
    Planes inputs;
    Planes gradients;
    Planes sums;
    Planes taps;  // one row per tap
    float* line_buffer;
    float* outlier_scratch;
    Index size;
  };

  // If the gradient is a single block, splitting its reduction in two is cheaper than transforming tiles
  // twice.
  Index count_parts() const {
    const bool should_split =
        std::max(gemm_shape_.row_count, gemm_shape_.column_count) <= max_width && chunks_.chunk_count() >= 4;
    return std::max<Index>(PartialSums::choose_part_count(weight_size_, chunks_.chunk_count(), cycles_),
                           should_split ? 2 : 1);
  }

  // Each block of the gradient repeats the transforms of its channels and filters, so blocks are large.
  void partition_blocks() {
    Index channel_block_count = ceil_div(gemm_shape_.row_count, max_width);
    Index filter_block_count = ceil_div(gemm_shape_.column_count, max_width);
    while (parts_.chunk_count() * channel_block_count * filter_block_count < thread_count_) {
      (gemm_shape_.row_count / channel_block_count >= gemm_shape_.column_count / filter_block_count
           ? channel_block_count
           : filter_block_count) *= 2;
    }
    channels_ = Partition(gemm_shape_.row_count, channel_block_count, lanes);
    filters_ = Partition(gemm_shape_.column_count, filter_block_count, panel_width);
  }

  ScratchLayout create_scratch_layout(float* scratch) const {
    Index size = 0;
    const auto allocate_planes = [&](Index count, Index row_count, Index column_count) {
      const Planes planes =
          create_planes(scratch != nullptr ? scratch + size : nullptr, row_count, column_count);
      size += checked_multiply(count, planes.plane_stride);
      return planes;
    };
    const Index point_count = scheme_.point_count();
    return {
        allocate_planes(point_count, chunks_.max_chunk_size(), channels_.max_chunk_size()),
        allocate_planes(point_count, chunks_.max_chunk_size(), filters_.max_chunk_size()),
        allocate_planes(point_count, channels_.max_chunk_size(), filters_.max_chunk_size()),
        allocate_planes(scheme_.tap_count(), 1, filters_.max_chunk_size()),
        allocate_planes(
            1, 1, scheme_.get_scratch_size(std::max(channels_.max_chunk_size(), filters_.max_chunk_size())))
            .data,
        allocate_planes(
            1, 1, OutlierFallback::get_scratch_size(channels_.max_chunk_size(), filters_.max_chunk_size()))
            .data,
        size};
  }

  void run_block(Context& context, Index part, Range channels, Range filters,
                 const ScratchLayout& buffers) const {
    const Index width = round_up(filters.size(), lanes);
    OutlierFallback::GradientBlock outlier_gradient{upstream_.data(), filters,
                                                    weight_.get_part(context, part)};
    for (Index chunk = parts_[part].begin; chunk < parts_[part].end; ++chunk) {
      const Range tiles = chunks_[chunk];
      const bool accumulate = chunk > parts_[part].begin;
      if (scheme_.transform_inputs(x_.data(), input_grid_, {tiles, channels, buffers.line_buffer},
                                   buffers.inputs)) {
        OutlierFallback(scheme_, input_grid_, output_grid_, x_.data())
            .extract_weight_gradient({tiles, channels, buffers.outlier_scratch}, buffers.inputs,
                                     outlier_gradient);
      }
      scheme_.transform_gradients(upstream_.data(), output_grid_, {tiles, filters, buffers.line_buffer},
                                  buffers.gradients);
      Prefetcher prefetcher(scheme_.point_count() *
                            GemmShape{channels.size(), width, tiles.size()}.count_prefetch_steps());
      if (chunk + 1 < chunks_.chunk_count()) {  // a thread processes adjacent parts
        add_prefetch_regions(x_.data(), scheme_, input_grid_, chunks_[chunk + 1], prefetcher);
        add_prefetch_regions(upstream_.data(), scheme_, output_grid_, chunks_[chunk + 1], prefetcher);
      }
      for (Index point = 0; point < scheme_.point_count(); ++point) {
        gemm_tiles(StridedMatrix{buffers.inputs.get_plane(point), 1, buffers.inputs.row_stride},
                   PanelMatrix{buffers.gradients.get_plane(point), panel_width, buffers.gradients.row_stride},
                   OutputMatrix{.data = buffers.sums.get_plane(point),
                                .row_stride = buffers.sums.row_stride,
                                .accumulate = accumulate,
                                .prefetcher = &prefetcher},
                   {channels.size(), width, tiles.size()});
      }
      if (bias_ && channels.begin == 0) {  // a tile's value at the point 1 is its sum
        const Index unit_point = scheme_.is_planar ? scheme_.tile_size + scheme_.filter_size : 1;
        sum_columns(buffers.gradients.get_plane(unit_point), buffers.gradients.row_stride, tiles.size(),
                    filters.size(), bias_.get_part(context, part) + filters.begin, accumulate);
      }
    }
    for (Index channel = channels.begin; channel < channels.end; ++channel) {
      float* sums = buffers.sums.data + (channel - channels.begin) * buffers.sums.row_stride;
      scheme_.inverse_transform_filters({sums, buffers.sums.plane_stride, 0}, buffers.taps, width);
      for (Index tap = 0; tap < scheme_.tap_count(); ++tap) {
        float* destination = weight_.get_part(context, part) +
                             (tap * gemm_shape_.row_count + channel) * gemm_shape_.column_count;
        if (outlier_gradient.is_initialized) {
          add_scaled(buffers.taps.get_plane(tap), 1, destination + filters.begin, filters.size());
        } else {
          copy_floats(buffers.taps.get_plane(tap), destination + filters.begin, filters.size());
        }
      }
    }
  }

  In x_;
  In upstream_;
  WinogradScheme scheme_;
  TileGrid input_grid_{};
  TileGrid output_grid_;
  GemmShape gemm_shape_;
  Index weight_size_;
  double cycles_;
  Partition chunks_;  // of tiles
  Partition parts_;   // of chunks
  PartialSums weight_;
  PartialSums bias_;
  int thread_count_;
  Partition channels_;
  Partition filters_;
};

}  // namespace

void add_winograd_kernels(Registry& registry) {
  registry["winograd_filters"] = create_winograd_filters_kernel;
  registry["winograd"] = create_kernel<Winograd>;
  registry["winograd_weight_gradient"] = create_kernel<WinogradWeightGradient>;
}

}  // namespace fastnn::FASTNN_ISA
