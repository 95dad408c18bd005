// weight[t, c, g, k] = the sum over images n and pixels o of x[n, tap t of o, g, c] upstream[n, o, g, k]
// bias = the sum of upstream over images and pixels
//
// Shapes and layouts are those of direct.cpp. So is the GEMM, with its offsets swapped: there is a row for
// each tap and channel, and the depth is the pixels. Gradients are not accumulated.
#include <optional>

#include "base/buffer.h"
#include "gemm/gemm.h"
#include "kernels/convolution/patches.h"
#include "kernels/convolution/pooling.h"
#include "kernels/optimizer/update.h"
#include "kernels/registry.h"
#include "simd/math.h"
#include "simd/row_operations.h"

namespace fastnn::FASTNN_ISA {
namespace {

constexpr Index quad_size = 4;

// result[lane] = values[indices[lane]], for indices below 4. A full vector must be readable at `values`.
FASTNN_INLINE Vector select_from_quad(const float* values, Bits indices) {
#ifdef __AVX512F__
  return _mm512_permutevar_ps(_mm512_broadcast_f32x4(_mm_loadu_ps(values)), indices);
#elif defined(__AVX2__)
  return _mm256_permutevar_ps(_mm256_broadcast_ps(reinterpret_cast<const __m128*>(values)), indices);
#else
  return xsimd::swizzle(FullAccess::load(values), indices);
#endif
}

// The GEMM for a convolution followed by a max pool of at most four pixels, from the pooled gradient and its
// argmax. The depth is pooling windows instead of pixels: the inputs of a tap within a window are stored
// contiguously as a quad, and each filter's lane selects the input at its argmax. Unlike
// pooled_gradients.cpp, this is efficient for short patches.
class ArgmaxSelectGemm {
 public:
  ArgmaxSelectGemm(const PoolTiling& pool, const Bands& bands, const std::vector<Index>& patch_offsets)
      : pool_(pool), patch_span_(patch_offsets.back() + 1) {
    const Index* pixels = bands.pixel_offsets();
    for (Index window_index = 0; window_index < pool.height * pool.width; ++window_index) {
      window_offsets_[window_index] =
          pixels[window_index / pool.width * pool.image_width + window_index % pool.width];
    }
    for (Index first = 0; first < bands[0].pixel_count; first += pool.height * pool.image_width) {
      for (Index window = 0; window < pool.pooled_width(); ++window) {
        quad_offsets_.push_back(quad_size * pixels[first + window * pool.width]);
      }
    }
  }

  Index scratch_size() const {
    return selection_buffer_size() + quad_offsets_.back() + quad_size * patch_span_ + lanes;
  }

  // The pooled tensors, offset to a band's first window and a block's first filter.
  struct PooledOperands {
    const float* upstream;
    const std::int32_t* argmax;

    PooledOperands slice_from(Index offset) const { return {upstream + offset, argmax + offset}; }
  };

  void run_band_gemm(const Band& band, const GatheredMatrix& patches, const PooledOperands& pooled,
                     const OutputMatrix& sums, const GemmShape& shape, float* scratch) const {
    float* const quads = scratch + selection_buffer_size();
    interleave_quads(patches.data, quad_offsets_[shape.depth - 1] / quad_size + patch_span_, quads);
    const Partition tiles = Partition::create_with_max_chunk_size(shape.row_count, max_tile_rows);
    for_each_vector(shape.column_count, [&](Index column, auto access) {
      write_selections(band, pooled.slice_from(column), access, scratch);
      for (Index tile = 0; tile < tiles.chunk_count(); ++tile) {
        const Range rows = tiles[tile];
        accumulate_tile({quads, patches.row_offsets + rows.begin, quad_offsets_.data()}, scratch,
                        pooled.slice_from(shape.depth * pool_.channels + column),
                        sums.slice_from(rows.begin, column),
                        {rows.size(), std::min(lanes, shape.column_count - column), shape.depth});
      }
    });
  }

 private:
  static constexpr int max_tile_rows = 9;  // one general-purpose register per row

  Index selection_buffer_size() const {
    return round_up(2 * lanes * std::ssize(quad_offsets_), cache_line_floats);
  }

  void interleave_quads(const float* __restrict input, Index count, float* __restrict quads) const {
    const std::array<Index, quad_size> window_offsets = window_offsets_;
    for (Index index = 0; index < count; ++index) {
      for (Index window_index = 0; window_index < quad_size; ++window_index) {
        quads[quad_size * index + window_index] = input[index + window_offsets[window_index]];
      }
    }
  }

  // Writes two vectors for each window: the gradients, and their argmax indices within the window.
  template <class Access>
  void write_selections(const Band& band, const PooledOperands pooled, Access access,
                        float* selections) const {
    const PoolTiling pool = pool_;
    const IntVector second_row = broadcast_index(pool.image_width);
    const IntVector row_gap = broadcast_index(pool.image_width - pool.width);
    const IntVector step = broadcast_index(pool.width);
    const Index pooled_width = pool.pooled_width();
    Index index = 0;
    for (Index image = 0; image < band.image_count; ++image) {
      for (Index row = band.row; row < band.row + band.row_count; row += pool.height) {
        IntVector first = broadcast_index(row * pool.image_width);
        for (Index window = 0; window < pooled_width;
             ++window, first += step, index += pool.channels, selections += 2 * lanes) {
          const IntVector distance = load_integers(access, pooled.argmax + index) - first;
          const IntVector window_index =
              distance - xsimd::select(distance < second_row, IntVector(0), row_gap);
          FullAccess::store(selections, access.load(pooled.upstream + index));
          FullAccess::store(selections + lanes,
                            xsimd::bitwise_cast<float>(window_index & (int{quad_size} - 1)));
        }
      }
    }
  }

  // Accumulates one vector of filters. In `quads`, row offsets count inputs and depth offsets count floats of
  // the quad buffer. Also prefetches the `next` band.
  template <int Rows = max_tile_rows>
  void accumulate_tile(const GatheredMatrix quads, const float* selections, const PooledOperands next,
                       const OutputMatrix& sums, const GemmShape& shape) const {
    if constexpr (Rows > 1) {
      if (shape.row_count < Rows) {
        accumulate_tile<Rows - 1>(quads, selections, next, sums, shape);
        return;
      }
    }
    std::array<const float*, Rows> rows;
    Vector accumulators[Rows];  // NOLINT(*-avoid-c-arrays): std::array drops vector alignment
#pragma GCC unroll 9
    for (int row = 0; row < Rows; ++row) {
      rows[row] = quads.data + quad_size * quads.get_row_offset(row);
      accumulators[row] = Vector(0.0F);
    }
    for (Index window = 0; window < shape.depth; ++window, selections += 2 * lanes) {
      const Vector gradient = FullAccess::load(selections);
      const Bits indices = xsimd::bitwise_cast<std::uint32_t>(FullAccess::load(selections + lanes));
      const Index offset = quads.get_column_offset(window);
      __builtin_prefetch(next.upstream + window * pool_.channels, 0, 2);
      __builtin_prefetch(next.argmax + window * pool_.channels, 0, 2);
#pragma GCC unroll 9
      for (int row = 0; row < Rows; ++row) {
        accumulators[row] =
            xsimd::fma(select_from_quad(rows[row] + offset, indices), gradient, accumulators[row]);
      }
    }
    for_each_vector(shape.column_count, [&](Index, auto access) FASTNN_INLINE_LAMBDA {
#pragma GCC unroll 9
      for (int row = 0; row < Rows; ++row) {
        float* destination = sums.data + row * sums.row_stride;
        access.store(destination,
                     sums.accumulate ? access.load(destination) + accumulators[row] : accumulators[row]);
      }
    });
  }

  PoolTiling pool_;
  Index patch_span_;                               // input elements spanned by one patch
  std::array<Index, quad_size> window_offsets_{};  // of each pixel, relative to the window
  std::vector<Index> quad_offsets_;                // of each window
};

// The bfloat16 GEMM, which pairs adjacent pixels of a line. A line of odd length is padded with a zero
// gradient.
class PairedGemm {
 public:
  // A line is a row of `width` pixels or, if `width` is 1, a column of the band.
  PairedGemm(const Bands& bands, Index width) : line_length_(width > 1 ? width : bands[0].row_count) {
    const Index* pixels = bands.pixel_offsets();
    distance_ = line_length_ > 1 ? pixels[1] : 1;
    for (Index first = 0; first < bands[0].pixel_count; first += line_length_) {
      for (Index pixel = first; pixel < first + line_length_; pixel += 2) {
        pair_offsets_.push_back(pixels[pixel]);
      }
    }
  }

  Index distance() const { return distance_; }
  Index get_scratch_size(Index column_count) const {
    return PackedLayout{std::ssize(pair_offsets_), column_count}.size();
  }

  // `shape.depth` counts pixels, not pairs.
  void run_band_gemm(GatheredMatrix patches, const UnpackedMatrix& upstream, const OutputMatrix& sums,
                     const GemmShape& shape, float* scratch) const {
    const PackedLayout packed_layout{std::ssize(pair_offsets_), shape.column_count, true};
    const Index chunk_size = line_length_ % 2 == 0 ? shape.depth : line_length_;
    Index depth = 0;
    for (Index first = 0; first < shape.depth; first += chunk_size) {
      const Index count = std::min(chunk_size, shape.depth - first);
      pack_panels(upstream.slice_from(first, 0).view_as_pairs(true, count), packed_layout, scratch,
                  {depth, depth + ceil_div(count, 2)}, {0, shape.column_count});
      depth += ceil_div(count, 2);
    }
    patches.depth_offsets = pair_offsets_.data();
    gemm(patches, packed_layout.view_panels(scratch), sums, {shape.row_count, shape.column_count, depth},
         nullptr);
  }

 private:
  Index line_length_;
  Index distance_;                   // input offset between the patches of adjacent pixels
  std::vector<Index> pair_offsets_;  // patch offset of each pair's first pixel
};

// With "argmax", and the attributes "pool" and "unpooled", "upstream" is a max pool's gradient.
class ConvolutionWeightGradient {
 public:
  explicit ConvolutionWeightGradient(Call& call)
      : x_(call.input("x")),
        upstream_(call.input("upstream")),
        argmax_(call.optional_input<std::int32_t>("argmax", upstream_.size())),
        input_shape_(call, x_.shape(), "x"),
        output_shape_(call, upstream_.shape(), "upstream"),
        pool_(create_pool_tiling(call)),
        window_(call),
        groups_(call, input_shape_.channels, output_shape_.channels),
        gemm_shape_{checked_multiply(window_.tap_count(), groups_.inputs_per_group), output_shape_.channels,
                    output_shape_.pixel_count()},
        weight_size_(checked_multiply(gemm_shape_.row_count, gemm_shape_.column_count)),
        sink_(call, "weight", weight_size_),
        bands_(create_bands()),
        parts_(bands_.band_count(), PartialSums::choose_part_count(weight_size_, bands_.band_count(),
                                                                   estimate_gemm_cycles(gemm_shape_))),
        weight_(call, sink_, weight_size_, parts_.chunk_count()),
        bias_(call, GradientSink(call, "bias", gemm_shape_.column_count), gemm_shape_.column_count,
              parts_.chunk_count()),
        thread_count_(call.request_threads(estimate_gemm_cycles(gemm_shape_))),
        grid_({gemm_shape_.row_count, groups_.column_count(), gemm_shape_.depth},
              static_cast<int>(ceil_div(thread_count_, parts_.chunk_count()))) {
    call.require(input_shape_.batch_size == output_shape_.batch_size, "'upstream' has batch size ",
                 output_shape_.batch_size, ", expected ", input_shape_.batch_size, " to match 'x'");
    validate_sink(call, static_cast<bool>(sink_), "weight");
    patch_offsets_ = compute_patch_offsets(bands_, get_tap_shifts(window_), groups_.inputs_per_group);
    if (argmax_) {
      call.require(groups_.count == 1, "'groups' is ", groups_.count, ", expected 1 with the input 'argmax'");
      select_gemm_.emplace(pool_, bands_, patch_offsets_);
      call.reserve_scratch(bands_.get_scratch_size() + select_gemm_->scratch_size());
    } else if (groups_.is_paired) {
      paired_gemm_.emplace(bands_, output_shape_.width);
      call.reserve_scratch(bands_.get_scratch_size(true) +
                           paired_gemm_->get_scratch_size(grid_.get_column_range(0).size()));
    } else {
      call.reserve_scratch(bands_.get_scratch_size() + gemm_scratch_size);
    }
    call.requirements.flops = count_gemm_flops(gemm_shape_) * static_cast<double>(pool_.height * pool_.width);
  }

  void operator()(Context& context) const {
    context.team.parallel_for(parts_.chunk_count() * grid_.task_count(), thread_count_,
                              [&](Index task, float* scratch) {
                                const Index part = task / grid_.task_count();
                                for (Index band = parts_[part].begin; band < parts_[part].end; ++band) {
                                  accumulate_band(context, part, band, task % grid_.task_count(), scratch);
                                }
                              });
    weight_.reduce_parts(context);
    bias_.reduce_parts(context);
  }

 private:
  // Without pooling, each pixel is a 1 x 1 window.
  PoolTiling create_pool_tiling(const Call& call) const {
    if (!argmax_) {
      return {1, 1, output_shape_.width, output_shape_.channels, output_shape_.channels};
    }
    const PoolSizes sizes{call.get_integers("pool", 2, 1), call.get_integers("unpooled", 2, 1)};
    const PoolTiling pool = PoolTiling::create(call, sizes, output_shape_, output_shape_.channels);
    call.require(pool.height * pool.width <= quad_size && (pool.height <= 2 || pool.image_width == 1),
                 "'pool' is (", pool.height, ", ", pool.width, ") on images of width ", pool.image_width,
                 ", expected at most ", quad_size, " pixels, in at most 2 rows unless the width is 1");
    return pool;
  }

  Bands create_bands() const {
    const ReceptiveField rows(output_shape_.height * pool_.height, window_.rows);
    const ReceptiveField columns(pool_.image_width, window_.columns);
    return {input_shape_, rows, columns, Bands::choose_pixel_count(input_shape_, rows, columns),
            pool_.height};
  }

  void accumulate_band(Context& context, Index part, Index index, Index block, float* scratch) const {
    const Band band = bands_[index];
    const Range rows = grid_.get_row_range(block);
    const Range columns = grid_.get_column_range(block);
    const GemmShape shape{rows.size(), columns.size(),
                          band.image_count * band.row_count / pool_.height * output_shape_.width};
    const float* input = paired_gemm_ ? bands_.fetch_pairs(x_.data(), band, paired_gemm_->distance(), scratch)
                                      : bands_.fetch_input(x_.data(), band, scratch);
    scratch += bands_.get_scratch_size(paired_gemm_.has_value());
    const OutputMatrix sums{.data = weight_.get_part(context, part),
                            .row_stride = output_shape_.channels,
                            .accumulate = index > parts_[part].begin};
    for (Index group = 0; group < groups_.gemm_count(); ++group) {
      const Index column = group * groups_.outputs_per_group + columns.begin;
      const Index first = output_shape_.get_offset(band.image, band.row / pool_.height) + column;
      const float* upstream = upstream_.data() + first;
      const Index channel = groups_.is_depthwise() ? column : group * groups_.inputs_per_group;
      const GatheredMatrix patches{input + channel, patch_offsets_.data() + rows.begin,
                                   bands_.pixel_offsets()};
      if (select_gemm_) {
        select_gemm_->run_band_gemm(band, patches, {upstream, argmax_.data() + first},
                                    sums.slice_from(rows.begin, column), shape, scratch);
      } else if (paired_gemm_) {
        paired_gemm_->run_band_gemm(patches, {upstream, output_shape_.channels, 1},
                                    sums.slice_from(rows.begin, column), shape, scratch);
      } else if (groups_.is_depthwise()) {
        gemm_tiles(LanewiseMatrix{patches}, upstream, output_shape_.channels,
                   sums.slice_from(rows.begin, column), shape);
      } else {
        gemm(patches, UnpackedMatrix{upstream, output_shape_.channels, 1},
             sums.slice_from(rows.begin, column), shape, scratch);
      }
      if (bias_ && rows.begin == 0) {
        sum_columns(upstream, output_shape_.channels, shape.depth, columns.size(),
                    bias_.get_part(context, part) + column, sums.accumulate);
      }
    }
  }

  In x_;
  In upstream_;
  IndicesIn argmax_;
  ImageShape input_shape_;
  ImageShape output_shape_;
  PoolTiling pool_;
  Window window_;
  Groups groups_;
  GemmShape gemm_shape_;
  Index weight_size_;
  GradientSink sink_;
  Bands bands_;
  Partition parts_;
  PartialSums weight_;
  PartialSums bias_;
  int thread_count_;
  TaskGrid grid_;
  std::vector<Index> patch_offsets_;
  std::optional<ArgmaxSelectGemm> select_gemm_;
  std::optional<PairedGemm> paired_gemm_;
};

}  // namespace

void add_convolution_weight_kernels(Registry& registry) {
  registry["convolution_weight_gradient"] = create_kernel<ConvolutionWeightGradient>;
  registry["pooled_select_weight_gradient"] = create_kernel<ConvolutionWeightGradient>;
}

}  // namespace fastnn::FASTNN_ISA
