// y[n, o, g, k] = epilogue(the sum over taps t and channels c of x[n, tap t of o, g, c] W[t, c, g, k])
//
// x and y are (batch, height, width, channels), g is the group, and W is (taps..., channels / groups,
// filters). Each pass is a GEMM whose left operand is gathered from a band of the image:
//
//     forward          rows: pixels of y         depth: taps and channels     right: W
//     input gradient   rows: pixels of dx        depth: taps and filters      right: W transposed
//
// With a stride, the pixels of dx form subgrids that each use a disjoint subset of the taps. Gradients are
// not accumulated.
#include "gemm/gemm.h"
#include "kernels/common/epilogue.h"
#include "kernels/convolution/patches.h"
#include "kernels/convolution/planar_gemm.h"
#include "kernels/convolution/pooling.h"
#include "kernels/normalization/batch_statistics.h"
#include "kernels/registry.h"

namespace fastnn::FASTNN_ISA {
namespace {

Kernel create_pack_filters_kernel(Call& call) {
  const In weight = call.input("weight");
  const bool is_transposed = call.get_flag("transposed");
  const Window window = Window::create_for_packing(call, is_transposed);
  const Index filter_count = weight.column_count();
  const Index channel_count = weight.row_count() / window.tap_count();
  call.require(channel_count * window.tap_count() == weight.row_count(), "'weight' has shape ",
               weight.shape(), ", expected (taps..., channels, filters) with the ", window.tap_count(),
               " taps of 'size'");
  const Index total_channel_count = checked_multiply(channel_count, call.get_integer("groups", 1));
  const Groups groups = is_transposed ? Groups(call, filter_count, total_channel_count)
                                      : Groups(call, total_channel_count, filter_count);
  const PackedLayout packed_layout = groups.get_packed_layout(window.tap_count());
  const Index packed_size = groups.get_packed_size(window.tap_count());
  const Out packed = get_packed_output(call, packed_size, groups.is_paired);
  const Index chunk_count = window.tap_count() * groups.gemm_count();
  const ParallelRange parallel_range = call.create_parallel_range(
      chunk_count, 0.5 * static_cast<double>(packed_size) / static_cast<double>(chunk_count));

  return [=, taps = get_ordered_taps(window, is_transposed)](Context& context) {
    parallel_range.run(context, [&](Range range, float*) {
      for (Index chunk = range.begin; chunk < range.end; ++chunk) {
        const Index group = chunk / window.tap_count();
        const Index tap_index = chunk % window.tap_count();
        const Index tap = taps[tap_index].row * window.columns.size + taps[tap_index].column;
        const float* source =
            weight.data() + tap * channel_count * filter_count + group * (filter_count / groups.count);
        if (groups.is_depthwise()) {
          copy_floats(source, packed.data() + tap_index * filter_count, filter_count);
          continue;
        }
        const UnpackedMatrix matrix =
            is_transposed ? UnpackedMatrix{source, 1, filter_count} : UnpackedMatrix{source, filter_count, 1};
        pack_panels(matrix.view_as_pairs(groups.is_paired, groups.inputs_per_group), packed_layout,
                    packed.data() + group * packed_layout.size(),
                    {tap_index * groups.depth(), (tap_index + 1) * groups.depth()},
                    {0, groups.outputs_per_group});
      }
    });
  };
}

bool contains_nan(const float* values, Index count) {
  Mask is_nan(false);
  for_each_vector(count, [&](Index index, auto access) FASTNN_INLINE_LAMBDA {
    is_nan = is_nan | xsimd::isnan(access.load(values + index));
  });
  return xsimd::any(is_nan);
}

// The output pixels that one subset of the taps computes: origin + index * stride, along each axis.
struct Subgrid {
  Bands bands;
  Tap origin;
  Tap stride;
  Index first_tap;  // index in the packed weights
  std::vector<Index> patch_offsets;
  std::vector<Index> output_offsets;  // of a band's pixels; empty if they are contiguous
  TaskGrid grid = {};
  PlanarGemm planar_gemm = {};
};

// The forward pass or, if "transposed", the input gradient, for which x is dy and y is dx.
//
// The forward pass can post-process each band while it is in cache. With a fused pool, the band is
// max-pooled, y is the pooled result, and "argmax" is optional. The outputs "mean" and "variance" receive
// batch statistics. With "pixels_per_vector", the GEMM treats that many adjacent pixels as one, and the
// window, filters and bias describe the merged pixel.
class Convolution {
 public:
  explicit Convolution(Call& call)
      : x_(call.input("x")),
        y_(call.output("y")),
        input_shape_(call, x_.shape(), "x"),

        output_shape_(call, y_.shape(), "y"),
        pixels_per_vector_(call.has_attribute("pixels_per_vector") ? call.get_integer("pixels_per_vector", 1)
                                                                   : 1),
        window_(call),
        groups_(call, input_shape_.channels, checked_multiply(output_shape_.channels, pixels_per_vector_)),
        packed_(get_packed_input(call, groups_.get_packed_size(window_.tap_count()), groups_.is_paired)),
        epilogue_(call, y_.size(), output_shape_.channels * pixels_per_vector_) {
    call.require(input_shape_.batch_size == output_shape_.batch_size, "'y' has batch size ",
                 output_shape_.batch_size, ", expected ", input_shape_.batch_size, " to match 'x'");
    if (const std::optional<PoolSizes> pool = call.find_pool()) {
      configure_pooling(call, *pool);
    }
    call.require(output_shape_.width % pixels_per_vector_ == 0, "'pixels_per_vector' is ", pixels_per_vector_,
                 ", expected a divisor of the output width ", output_shape_.width);
    if (pixels_per_vector_ > 1) {
      validate_pixels_per_vector(call);
    }
    output_shape_.width /= pixels_per_vector_;
    output_shape_.channels *= pixels_per_vector_;
    if (call.get_flag("transposed")) {
      call.require(!pool_, "'transposed' is 1, expected 0 with a fused pool");
      call.require(pixels_per_vector_ == 1, "'pixels_per_vector' is ", pixels_per_vector_,
                   ", expected 1 when 'transposed' is 1");
      call.require(!call.has_output("mean"), "'transposed' is 1, expected 0 with the output 'mean'");
      add_transposed_subgrids(call);
    } else {
      add_subgrid(call, {output_shape_.height, window_.rows}, {output_shape_.width, window_.columns},
                  get_tap_shifts(window_), {0, 0}, {1, 1}, 0);
    }
    statistics_ = BatchStatistics(call, y_.column_count(), subgrids_[0].bands.band_count());
    call.reserve_scratch(statistics_.scratch_size());
  }

  void operator()(Context& context) const {
    // Subgrids share output cache lines, so consecutive tasks process the same region of each subgrid.
    const Index count = std::ssize(subgrids_);
    context.team.parallel_for(max_task_count_ * count, thread_count_, [&](Index task_index, float* scratch) {
      const Subgrid& subgrid = subgrids_[task_index % count];
      const Index task = task_index / count;
      if (task >= subgrid.bands.band_count() * subgrid.grid.task_count()) {
        return;
      }
      const Band band = subgrid.bands[task / subgrid.grid.task_count()];
      run_band(subgrid, band, task % subgrid.grid.task_count(), scratch);
      if (statistics_) {
        statistics_.accumulate_part(context, task, y_.data() + output_shape_.get_offset(band.image, band.row),
                                    band.pixel_count * pixels_per_vector_, scratch);
      }
    });
    statistics_.reduce_parts(context);
  }

 private:
  void validate_pixels_per_vector(const Call& call) const {
    call.require(groups_.count == 1, "'groups' is ", groups_.count,
                 ", expected 1 when 'pixels_per_vector' is ", pixels_per_vector_);
    call.require(groups_.outputs_per_group <= lanes, "'pixels_per_vector' is ", pixels_per_vector_,
                 ", expected at most ", lanes / output_shape_.channels, " for ", output_shape_.channels,
                 " filters and ", lanes, " lanes");
    call.require(get_filter_width() > 0, "'size' has width ", window_.columns.size, ", expected more than ",
                 (pixels_per_vector_ - 1) * get_pixel_step(), " when 'pixels_per_vector' is ",
                 pixels_per_vector_);
  }

  void configure_pooling(const Call& call, const PoolSizes& sizes) {
    argmax_ = call.optional_output<std::int32_t>("argmax", y_.size());
    pool_ = PoolTiling::create(call, sizes, output_shape_,
                               pixels_per_vector_ > 1 ? output_shape_.channels : padded_channel_count());
    call.require(
        !epilogue_.has_full_size_operand(),
        "got an 'addend' or 'mask' with a fused pool, expected no epilogue other than 'bias' and ReLU");
    call.require(!call.has_output("mean"),
                 "got the output 'mean' with a fused pool, expected only one of them");
    output_shape_.height *= pool_.height;  // rows that no window covers are not computed
    output_shape_.width = pool_.image_width;
  }

  void add_transposed_subgrids(Call& call) {
    const std::vector<Tap> taps = get_ordered_taps(window_, true);
    const Tap stride{window_.rows.stride, window_.columns.stride};
    for (Index row = 0; row < std::min(stride.row, output_shape_.height); ++row) {
      for (Index column = 0; column < std::min(stride.column, output_shape_.width); ++column) {
        std::vector<Tap> shifts;
        Index end_tap = 0;
        for (Index tap_index = 0; tap_index < std::ssize(taps); ++tap_index) {
          const Tap distance{row - window_.rows.get_tap_offset(taps[tap_index].row),
                             column - window_.columns.get_tap_offset(taps[tap_index].column)};
          if (distance.row % stride.row == 0 && distance.column % stride.column == 0) {
            shifts.push_back({distance.row / stride.row, distance.column / stride.column});
            end_tap = tap_index + 1;
          }
        }
        // Shifts decrease with the tap index.
        const Tap first = shifts.empty() ? Tap{0, 0} : shifts.back();
        const Tap last = shifts.empty() ? Tap{0, 0} : shifts.front();
        add_subgrid(call, {ceil_div(output_shape_.height - row, stride.row), 1, first.row, last.row},
                    {ceil_div(output_shape_.width - column, stride.column), 1, first.column, last.column},
                    shifts, {row, column}, stride, end_tap - std::ssize(shifts));
      }
    }
  }

  void add_subgrid(Call& call, const ReceptiveField& rows, const ReceptiveField& columns,
                   const std::vector<Tap>& shifts, Tap origin, Tap stride, Index first_tap) {
    const GemmShape subgrid_shape{output_shape_.batch_size * rows.output_count * columns.output_count,
                                  output_shape_.channels, std::ssize(shifts) * groups_.depth()};
    const int thread_count = call.request_threads(
        estimate_gemm_cycles({subgrid_shape.row_count, subgrid_shape.column_count, subgrid_shape.depth + 4}));
    // A pooled band is a single task, so there must be at least one band per thread.
    const Index pixel_count = std::min(Bands::choose_pixel_count(input_shape_, rows, columns),
                                       ceil_div(subgrid_shape.row_count, pool_ ? thread_count : 1));
    const Bands bands(input_shape_, rows, columns, pixel_count, pool_ ? pool_.height : 1);
    Subgrid subgrid{bands,
                    origin,
                    stride,
                    first_tap,
                    compute_patch_offsets(bands, shifts, groups_.inputs_per_group, groups_.is_paired ? 2 : 1),
                    {}};
    if (stride.row > 1 || stride.column > 1) {
      subgrid.output_offsets = bands.compute_pixel_offsets(
          output_shape_.get_offset(1, 0),
          output_shape_.get_offset(0, std::min(stride.row, output_shape_.height)),
          output_shape_.get_offset(0, 0, std::min(stride.column, output_shape_.width)));
      if (groups_.count == 1 && !groups_.is_paired && !shifts.empty() &&
          PlanarGemm::is_profitable(input_shape_.channels, output_shape_.channels)) {
        subgrid.planar_gemm = PlanarGemm(bands, subgrid.patch_offsets, input_shape_.channels);
      }
    }
    const GemmShape band{bands[0].pixel_count, groups_.column_count(), subgrid_shape.depth};
    const bool is_staged = static_cast<bool>(pool_) || !subgrid.output_offsets.empty();
    const bool is_single_task = is_staged || call.has_output("mean");
    subgrid.grid = is_single_task
                       ? TaskGrid(band)
                       : TaskGrid(band, static_cast<int>(ceil_div(thread_count, bands.band_count())));
    call.reserve_scratch(gemm_scratch_size + bands.get_scratch_size(groups_.is_paired) +
                         subgrid.planar_gemm.scratch_size() +
                         (pixels_per_vector_ > 1 ? (band.row_count + 1) * lanes : 0) +
                         (is_staged ? checked_multiply(band.row_count, padded_channel_count()) : 0));
    call.requirements.flops += count_gemm_flops(
        {subgrid_shape.row_count, subgrid_shape.column_count, std::ssize(shifts) * groups_.inputs_per_group});
    thread_count_ = std::max(thread_count_, thread_count);
    max_task_count_ = std::max(max_task_count_, bands.band_count() * subgrid.grid.task_count());
    subgrids_.push_back(std::move(subgrid));
  }

  void run_band(const Subgrid& subgrid, const Band& band, Index block, float* scratch) const {
    const Range rows = subgrid.grid.get_row_range(block);
    const Range columns = subgrid.grid.get_column_range(block);
    const GemmShape shape{std::min(rows.end, band.pixel_count) - rows.begin, columns.size(),
                          std::ssize(subgrid.patch_offsets)};
    if (shape.row_count <= 0) {
      return;
    }
    float* const input_copy = scratch + gemm_scratch_size;
    const float* input = groups_.is_paired ? subgrid.bands.fetch_channel_pairs(
                                                 x_.data(), band, groups_.inputs_per_group, input_copy)
                                           : subgrid.bands.fetch_input(x_.data(), band, input_copy);
    const GatheredMatrix patches{input, subgrid.bands.pixel_offsets() + rows.begin,
                                 subgrid.patch_offsets.data()};
    float* const staged = input_copy + subgrid.bands.get_scratch_size(groups_.is_paired);
    if (pool_) {
      const OutputMatrix output{staged, pool_.pixel_stride * pixels_per_vector_, epilogue_.get_epilogue()};
      run_group_gemms(subgrid, patches, output, 0, shape, scratch);
      recompute_nan_pixels(patches, output, shape.row_count,
                           staged + shape.row_count * padded_channel_count(), scratch);
      pool_band(band, staged);
      return;
    }
    const Index first = output_shape_.get_offset(
        band.image, subgrid.origin.row + band.row * subgrid.stride.row, subgrid.origin.column);
    if (subgrid.output_offsets.empty()) {
      const OutputMatrix output{y_.data() + first, output_shape_.channels,
                                epilogue_.get_epilogue().slice_from(first, 0)};
      run_group_gemms(subgrid, patches, output.slice_from(rows.begin, 0), columns.begin, shape, scratch);
      recompute_nan_pixels(patches, output.slice_from(rows.begin, 0), shape.row_count, staged, scratch);
      return;
    }
    const OutputMatrix sums{staged, padded_channel_count()};
    if (subgrid.planar_gemm) {
      const PanelMatrix weights = groups_.get_packed_layout(window_.tap_count()).view_panels(packed_.data());
      subgrid.planar_gemm.compute_sums(input, weights.slice_from(subgrid.first_tap * groups_.depth(), 0),
                                       sums, shape, staged + shape.row_count * padded_channel_count());
    } else {
      run_group_gemms(subgrid, patches, sums, 0, shape, scratch);
    }
    scatter_pixels(staged, subgrid.output_offsets.data() + rows.begin, shape.row_count, first);
  }

  Index padded_channel_count() const { return round_up(output_shape_.channels, lanes); }

  // With "pixels_per_vector", the columns between the windows of adjacent pixels, and the columns of each
  // one's window.
  Index get_pixel_step() const { return window_.columns.stride / pixels_per_vector_; }
  Index get_filter_width() const {
    return window_.columns.size - (pixels_per_vector_ - 1) * get_pixel_step();
  }

  // With "pixels_per_vector", each pixel's filters are zero-padded to the common window, where a non-finite
  // input yields NaN. So if `output` contains NaN, each pixel is recomputed from its unpadded taps, which
  // leaves the other results bit-identical. `sums` holds `row_count + 1` vectors.
  void recompute_nan_pixels(const GatheredMatrix& patches, const OutputMatrix& output, Index row_count,
                            float* sums, float* scratch) const {
    if (pixels_per_vector_ == 1 || !contains_nan(output.data, row_count * output.row_stride)) {
      return;
    }
    const PanelMatrix weights = groups_.get_packed_layout(window_.tap_count()).view_panels(packed_.data());
    const Index filter_count = y_.column_count();
    for (Index pixel = 0; pixel < pixels_per_vector_; ++pixel) {
      for (Index tap_row = 0; tap_row < window_.rows.size; ++tap_row) {
        const Index first = (tap_row * window_.columns.size + pixel * get_pixel_step()) * groups_.depth();
        gemm(patches.slice_from(0, first), weights.slice_from(first, 0),
             OutputMatrix{.data = sums, .row_stride = lanes, .accumulate = tap_row > 0},
             {row_count, lanes, get_filter_width() * groups_.depth()}, scratch);
      }
      for (Index row = 0; row < row_count; ++row) {
        const OutputMatrix target = output.slice_from(row, pixel * filter_count);
        store_row(target.epilogue, sums + row * lanes + pixel * filter_count, filter_count, target.data, 0);
      }
    }
  }

  void scatter_pixels(const float* source, const Index* output_offsets, Index pixel_count,
                      Index first) const {
    const Epilogue epilogue = epilogue_.get_epilogue();
    float* const destination = y_.data();
    for (Index pixel = 0; pixel < pixel_count; ++pixel, source += padded_channel_count()) {
      store_row(epilogue, source, output_shape_.channels, destination, first + output_offsets[pixel]);
    }
  }

  void run_group_gemms(const Subgrid& subgrid, GatheredMatrix patches, const OutputMatrix& output,
                       Index column, const GemmShape& shape, float* scratch) const {
    if (groups_.is_depthwise()) {
      patches.data += column;
      gemm_tiles(LanewiseMatrix{patches}, packed_.data() + subgrid.first_tap * groups_.count + column,
                 groups_.count, output.slice_from(0, column), shape);
      return;
    }
    const PackedLayout packed_layout = groups_.get_packed_layout(window_.tap_count());
    for (Index group = 0; group < groups_.count; ++group, patches.data += groups_.inputs_per_group) {
      const PanelMatrix weights = packed_layout.view_panels(packed_.data() + group * packed_layout.size());
      gemm(patches, weights.slice_from(subgrid.first_tap * groups_.depth(), column),
           output.slice_from(0, group * groups_.outputs_per_group + column), shape, scratch);
    }
  }

  void pool_band(const Band& band, const float* unpooled) const {
    Index offset = (band.image * output_shape_.height + band.row) / pool_.height * pool_.pooled_row_size();
    for (Index row = 0; row < band.image_count * band.row_count;
         row += pool_.height, offset += pool_.pooled_row_size()) {
      max_pool_row(pool_, unpooled + row * pool_.image_width * pool_.pixel_stride,
                   band.row + row % band.row_count, y_.data() + offset,
                   argmax_ ? argmax_.data() + offset : nullptr);
    }
  }

  In x_;
  Out y_;
  ImageShape input_shape_;
  IndicesOut argmax_;
  ImageShape output_shape_;
  Index pixels_per_vector_;
  Window window_;
  Groups groups_;
  In packed_;
  EpilogueOperands epilogue_;
  PoolTiling pool_;
  BatchStatistics statistics_;
  std::vector<Subgrid> subgrids_;
  Index max_task_count_ = 0;  // over all subgrids
  int thread_count_ = 1;
};

}  // namespace

void add_convolution_kernels(Registry& registry) {
  registry["pack_filters"] = create_pack_filters_kernel;
  registry["convolution"] = create_kernel<Convolution>;
}

}  // namespace fastnn::FASTNN_ISA
