// The gradients of a convolution followed by max pooling, computed from the pooled gradient.
//
// In each pooling window, only the argmax pixel has a gradient, which ReLU often zeroes. So each nonzero
// element of "upstream" is processed separately, with the patch at its pixel in "argmax":
//
//     dW[:, filter] += upstream * x[patch]          dx[patch] += upstream * W[:, filter]
//
// Layouts are those of direct.cpp, and "upstream" and "argmax" have the pooled shape. Vectorization is along
// the rows of a patch. There is one group and no dilation, and the pooling windows tile the convolution's
// output, whose height and width are the attribute "unpooled". Outputs are overwritten.
#include <utility>

#include "base/buffer.h"
#include "kernels/common/epilogue.h"
#include "kernels/convolution/bands.h"
#include "kernels/optimizer/update.h"
#include "kernels/registry.h"
#include "simd/row_operations.h"
#include "simd/transpose.h"

namespace fastnn::FASTNN_ISA {
namespace {

struct PooledGeometry {
  ImageShape input_shape;
  ImageShape pooled_shape;
  Window window;
  ReceptiveField rows;
  ReceptiveField columns;
  Index pool_height;

  PooledGeometry(const Call& call, const Shape& input, const char* input_name, const Shape& upstream)
      : input_shape(call, input, input_name),
        pooled_shape(call, upstream, "upstream"),
        window(call),
        rows(call.get_integers("unpooled", 2, 1)[0], window.rows),
        columns(call.get_integers("unpooled", 2, 1)[1], window.columns),
        pool_height(call.get_integers("pool", 2, 1)[0]) {
    call.require(input_shape.batch_size == pooled_shape.batch_size &&
                     pooled_shape.height == rows.output_count / pool_height,
                 "'upstream' has batch size ", pooled_shape.batch_size, " and height ", pooled_shape.height,
                 ", expected ", input_shape.batch_size, " and ", rows.output_count / pool_height,
                 " for pool height ", pool_height);
    call.require(window.rows.dilation == 1 && window.columns.dilation == 1, "'dilation' is (",
                 window.rows.dilation, ", ", window.columns.dilation, "), expected (1, 1)");
    // `PatchLocator` divides pixel indices in float32, since there is no vector integer division.
    call.require(rows.output_count * columns.output_count <= Index{1} << 23, "'unpooled' is (",
                 rows.output_count, ", ", columns.output_count, "), expected at most 2**23 pixels");
  }

  double estimate_cycles(Index patch_vectors) const {
    return static_cast<double>(pooled_shape.pixel_count()) * static_cast<double>(pooled_shape.channels) *
           (3 + 0.5 * static_cast<double>(patch_vectors));
  }
  double count_direct_flops() const {
    return 2.0 * static_cast<double>(input_shape.batch_size * rows.output_count * columns.output_count) *
           static_cast<double>(window.tap_count() * input_shape.channels) *
           static_cast<double>(pooled_shape.channels);
  }
};

// Converts argmax indices to patch offsets. Invalid indices are clamped, so the offsets are always in range.
struct PatchLocator {
  Index width;  // of the unpooled image
  Index row_stride;
  Index column_stride;

  // Converts `count` indices of pixels in `rows`. `offsets` is padded to full vectors.
  void compute_offsets(const std::int32_t* argmax, Index count, Range rows, Index origin,
                       std::uint32_t* offsets) const {
    const auto broadcast_integer = [](Index value) { return Bits(static_cast<std::uint32_t>(value)); };
    const auto convert_to_integers = [](Vector value) {
      return xsimd::bitwise_cast<std::uint32_t>(xsimd::to_int(value));
    };
    const Bits first = broadcast_integer(rows.begin * width);
    const Bits last = broadcast_integer(rows.size() * width - 1);
    const Bits row_skip = broadcast_integer(row_stride - width * column_stride);
    const Bits step = broadcast_integer(column_stride);
    const Vector divisor(static_cast<float>(width));
    for_each_vector(count, [&](Index index, auto access) FASTNN_INLINE_LAMBDA {
      const Bits pixel_index =
          xsimd::min(xsimd::bitwise_cast<std::uint32_t>(load_integers(access, argmax + index)) - first, last);
      const Bits row = convert_to_integers(
          divide(xsimd::to_float(xsimd::bitwise_cast<std::int32_t>(pixel_index)), divisor));
      (broadcast_integer(origin) + row * row_skip + pixel_index * step).store_unaligned(offsets + index);
    });
  }
};

// A nonzero gradient and the offset of its patch.
struct GradientEntry {
  float gradient;
  std::uint32_t offset;
};

// sums[row * Vectors + v] += the sum over entries of gradient * the vector v at rows[row] + offset
template <int Rows, int Vectors>
void add_patches(const float* input, const Index* row_offsets, const GradientEntry* entries, Index count,
                 float* sums) {
  std::array<const float*, Rows> rows;
  Vector accumulators[Rows * Vectors];  // NOLINT(*-avoid-c-arrays): std::array drops vector alignment
#pragma GCC unroll 24
  for (int index = 0; index < Rows * Vectors; ++index) {
    rows[index / Vectors] = input + row_offsets[index / Vectors];
    accumulators[index] = FullAccess::load(sums + index * lanes);
  }
  for (Index entry = 0; entry < count; ++entry) {
    const Vector gradient(entries[entry].gradient);
    const Index offset = entries[entry].offset;
#pragma GCC unroll 24
    for (int index = 0; index < Rows * Vectors; ++index) {
      accumulators[index] =
          xsimd::fma(gradient, FullAccess::load(rows[index / Vectors] + offset + index % Vectors * lanes),
                     accumulators[index]);
    }
  }
#pragma GCC unroll 24
  for (int index = 0; index < Rows * Vectors; ++index) {
    FullAccess::store(sums + index * lanes, accumulators[index]);
  }
}

class PooledWeightGradient {
 public:
  explicit PooledWeightGradient(Call& call)
      : x_(call.input("x")),
        upstream_(call.input("upstream")),
        argmax_(call.input<std::int32_t>("argmax", upstream_.size())),
        geometry_(call, x_.shape(), "x", upstream_.shape()),
        patch_row_size_(checked_multiply(geometry_.window.columns.size, geometry_.input_shape.channels)),
        segment_vectors_(ceil_div(patch_row_size_, lanes) % 2 == 0 ? 2 : 1),
        patch_size_(checked_multiply(geometry_.window.rows.size, round_up(patch_row_size_, lanes))),
        weight_size_(
            checked_multiply(geometry_.window.rows.size * patch_row_size_, geometry_.pooled_shape.channels)),
        bands_(create_bands()),
        parts_(bands_.band_count(), count_parts()),
        weight_(call, GradientSink(call, "weight", weight_size_), weight_size_, parts_.chunk_count()),
        bias_(call, GradientSink(call, "bias", geometry_.pooled_shape.channels),
              geometry_.pooled_shape.channels, parts_.chunk_count()),
        thread_count_(call.request_threads(geometry_.estimate_cycles(patch_size_ / lanes))),
        filters_(geometry_.pooled_shape.channels, ceil_div(thread_count_, parts_.chunk_count())) {
    validate_sink(call, static_cast<bool>(weight_), "weight");
    const Index max_offset = bands_.pixel_offsets()[bands_[0].pixel_count - 1];
    call.require(max_offset < Index{1} << 32, "'x' of shape ", x_.shape(), " has a patch at offset ",
                 max_offset, ", expected offsets below 2**32");
    for (Index row = 0; row < geometry_.window.rows.size; ++row) {
      for (Index index = 0; index < patch_row_size_; index += segment_vectors_ * lanes) {
        segment_offsets_.push_back(bands_.get_tap_offset(geometry_.window.rows.get_tap_offset(row),
                                                         geometry_.window.columns.get_tap_offset(0)) +
                                   index);
      }
    }
    tiles_ =
        Partition::create_with_max_chunk_size(std::ssize(segment_offsets_), segment_vectors_ == 2 ? 6 : 8);
    call.reserve_scratch(sum_buffer_size() + bands_.get_scratch_size() +
                         (max_window_count() + 1) * (2 + geometry_.pooled_shape.channels) + lanes);
    call.requirements.flops = geometry_.count_direct_flops();
  }

  void operator()(Context& context) const {
    context.team.parallel_for(
        parts_.chunk_count() * filters_.chunk_count(), thread_count_, [&](Index task, float* scratch) {
          run_part(context, task / filters_.chunk_count(), filters_[task % filters_.chunk_count()], scratch);
        });
    weight_.reduce_parts(context);
    bias_.reduce_parts(context);
  }

 private:
  // A band has enough windows to amortize loading a filter's sums, and an input small enough to stay in
  // cache.
  Bands create_bands() const {
    constexpr Index window_count = 64;
    constexpr Index max_input_size = Index{128} * 1024;
    const Index area = geometry_.rows.output_count * geometry_.columns.output_count /
                       (geometry_.pooled_shape.height * geometry_.pooled_shape.width);
    const Index pixel_count = std::min(std::max(window_count * area, 4096 / geometry_.input_shape.channels),
                                       max_input_size / geometry_.input_shape.channels);
    return {geometry_.input_shape, geometry_.rows,        geometry_.columns,
            pixel_count,           geometry_.pool_height, patch_row_size_ % lanes != 0};
  }

  // Threads that partition the filters each read all of x. If x is much larger than the weights, splitting
  // the reduction in two is cheaper.
  Index count_parts() const {
    const Index part_count = PartialSums::choose_part_count(weight_size_, bands_.band_count(),
                                                            geometry_.estimate_cycles(patch_size_ / lanes));
    return std::max<Index>(part_count, x_.size() >= 4 * weight_size_ ? 2 : 1);
  }

  Index sum_buffer_size() const {
    return round_up(checked_multiply(filters_.max_chunk_size(), patch_size_), cache_line_floats);
  }

  void run_part(Context& context, Index part, Range filters, float* sums) const {
    const Index filter_count = geometry_.pooled_shape.channels;
    float* const input_copy = sums + sum_buffer_size();
    auto* const entries = reinterpret_cast<GradientEntry*>(input_copy + bands_.get_scratch_size());
    auto* const offsets = reinterpret_cast<std::uint32_t*>(entries + max_window_count() + 1);
    zero_floats(sums, filters.size() * patch_size_);
    for (Index index = parts_[part].begin; index < parts_[part].end; ++index) {
      const Band band = bands_[index];
      const float* input = bands_.fetch_input(x_.data(), band, input_copy);
      const Index first = geometry_.pooled_shape.get_offset(band.image, band.row / geometry_.pool_height);
      const Index window_count =
          band.row_count / geometry_.pool_height * geometry_.pooled_shape.width;  // per image
      compute_offsets(band, first, window_count, offsets);
      for (Index filter = filters.begin; filter < filters.end; ++filter) {
        const Index count = collect_nonzero_entries(upstream_.data() + first + filter, offsets + filter,
                                                    band.image_count * window_count, entries);
        accumulate_entries(input, entries, count, sums + (filter - filters.begin) * patch_size_);
      }
      if (bias_) {
        sum_columns(upstream_.data() + first + filters.begin, filter_count, band.image_count * window_count,
                    filters.size(), bias_.get_part(context, part) + filters.begin,
                    index > parts_[part].begin);
      }
    }
    for (Index row = 0; row < geometry_.window.rows.size; ++row) {
      transpose(sums + row * round_up(patch_row_size_, lanes), patch_size_,
                weight_.get_part(context, part) + row * patch_row_size_ * filter_count + filters.begin,
                filter_count, filters.size(), patch_row_size_);
    }
  }

  // Computes the offset in the band's input of the patch at each argmax.
  void compute_offsets(const Band& band, Index first, Index window_count, std::uint32_t* offsets) const {
    const Index value_count = window_count * geometry_.pooled_shape.channels;
    const Index pixel_count = band.row_count * geometry_.columns.output_count;
    const Index* pixel_offsets = bands_.pixel_offsets();
    const PatchLocator locator{geometry_.columns.output_count,
                               band.row_count > 1 ? pixel_offsets[geometry_.columns.output_count] : 0,
                               geometry_.columns.output_count > 1 ? pixel_offsets[1] : 0};
    for (Index image = 0; image < band.image_count; ++image) {
      locator.compute_offsets(argmax_.data() + first + image * value_count, value_count,
                              {band.row, band.row + band.row_count}, pixel_offsets[image * pixel_count],
                              offsets + image * value_count);
    }
  }

  Index collect_nonzero_entries(const float* gradients, const std::uint32_t* offsets, Index window_count,
                                GradientEntry* entries) const {
    const Index stride = geometry_.pooled_shape.channels;
    Index count = 0;
#pragma GCC unroll 4
    for (Index window = 0; window < window_count; ++window) {
      const float gradient = gradients[window * stride];
      entries[count] = {gradient, offsets[window * stride]};
      count += is_nonzero(gradient);
    }
    return count;
  }

  Index max_window_count() const {
    return bands_[0].image_count * bands_[0].row_count / geometry_.pool_height * geometry_.pooled_shape.width;
  }

  void accumulate_entries(const float* input, const GradientEntry* entries, Index count, float* sums) const {
    static constexpr auto kernels = []<int... Indices>(std::integer_sequence<int, Indices...>) {
      return std::array{std::array{&add_patches<Indices + 1, 1>...},
                        std::array{&add_patches<std::min(Indices + 1, 6), 2>...}};
    }(std::make_integer_sequence<int, 8>());
    for (Index tile = 0; count > 0 && tile < tiles_.chunk_count(); ++tile) {
      const Range segments = tiles_[tile];
      kernels[segment_vectors_ - 1][segments.size() - 1](input, &segment_offsets_[segments.begin], entries,
                                                         count,
                                                         sums + segments.begin * segment_vectors_ * lanes);
    }
  }

  In x_;
  In upstream_;
  IndicesIn argmax_;
  PooledGeometry geometry_;
  Index patch_row_size_;  // in floats
  Index segment_vectors_;
  Index patch_size_;  // with each row padded to full vectors
  Index weight_size_;
  Bands bands_;
  Partition parts_;
  PartialSums weight_;
  PartialSums bias_;
  int thread_count_;
  Partition filters_;
  std::vector<Index> segment_offsets_;  // a segment is `segment_vectors_` vectors of a patch
  Partition tiles_;                     // segments that are accumulated in registers together
};

// Accumulates patches into a padded copy of each image. Its pixels are padded to full vectors, so that a load
// never spans two earlier stores, which would defeat store forwarding.
class PooledInputGradient {
 public:
  explicit PooledInputGradient(Call& call)
      : upstream_(call.input("upstream")),
        argmax_(call.input<std::int32_t>("argmax", upstream_.size())),
        y_(call.output("y")),
        geometry_(call, y_.shape(), "y", upstream_.shape()),
        weight_(call.input("weight", checked_multiply(geometry_.window.tap_count() * y_.column_count(),
                                                      upstream_.column_count()))),
        epilogue_(call, y_.size(), y_.column_count()),
        pixel_stride_(round_up(y_.column_count(), lanes)),
        patch_row_size_(checked_multiply(geometry_.window.columns.size, pixel_stride_)),
        add_patch_(select_patch_function(patch_row_size_ / lanes)),
        patch_size_(checked_multiply(geometry_.window.rows.size, patch_row_size_)),
        row_stride_(
            checked_multiply(std::max(geometry_.columns.get_input_size(geometry_.columns.output_count),
                                      geometry_.input_shape.width + geometry_.window.columns.padding),
                             pixel_stride_)),
        image_size_(checked_multiply(std::max(geometry_.rows.get_input_size(geometry_.rows.output_count),
                                              geometry_.input_shape.height + geometry_.window.rows.padding),
                                     row_stride_)),
        packing_range_(call.create_parallel_range(upstream_.column_count(), static_cast<double>(patch_size_),
                                                  transpose_tile_size)),
        image_range_(call.create_parallel_range(geometry_.input_shape.batch_size,
                                                2 * geometry_.estimate_cycles(patch_size_ / lanes) /
                                                    static_cast<double>(geometry_.input_shape.batch_size))) {
    call.require(image_size_ < Index{1} << 32, "'y' of shape ", y_.shape(), " has ", image_size_,
                 " elements per padded image, expected fewer than 2**32");
    call.reserve_shared(checked_multiply(upstream_.column_count(), patch_size_));
    call.reserve_scratch(image_size_ + 2 * upstream_.column_count() + 1 + lanes);
    call.requirements.flops = geometry_.count_direct_flops();
  }

  void operator()(Context& context) const {
    const Index channel_count = y_.column_count();
    const Index filter_count = upstream_.column_count();
    packing_range_.run(context, [&](Range range, float*) {
      float* destination = context.shared + range.begin * patch_size_;
      zero_floats(destination, pixel_stride_ > channel_count ? range.size() * patch_size_ : 0);
      for (Index tap = 0; tap < geometry_.window.tap_count(); ++tap) {
        transpose(weight_.data() + tap * channel_count * filter_count + range.begin, filter_count,
                  destination + tap * pixel_stride_, patch_size_, channel_count, range.size());
      }
    });
    image_range_.run(context, [&](Range range, float* sums) {
      for (Index image = range.begin; image < range.end; ++image) {
        zero_floats(sums, image_size_);
        for (Index index = geometry_.pooled_shape.get_offset(image, 0);
             index < geometry_.pooled_shape.get_offset(image + 1, 0); index += filter_count) {
          add_window(upstream_.data() + index, argmax_.data() + index, context.shared, sums);
        }
        write_image(image, sums);
      }
    });
  }

 private:
  void add_window(const float* gradients, const std::int32_t* argmax, const float* patches,
                  float* sums) const {
    const Index filter_count = upstream_.column_count();
    auto* const active_filters = reinterpret_cast<std::uint32_t*>(sums + image_size_);
    std::uint32_t* const offsets = active_filters + filter_count + 1;
    const PatchLocator locator{geometry_.columns.output_count,
                               geometry_.rows.output_count > 1 ? geometry_.rows.stride * row_stride_ : 0,
                               geometry_.columns.stride * pixel_stride_};
    locator.compute_offsets(argmax, filter_count, {0, geometry_.rows.output_count}, 0, offsets);
    Index count = 0;
    for (Index filter = 0; filter < filter_count; ++filter) {
      active_filters[count] = static_cast<std::uint32_t>(filter);
      count += is_nonzero(gradients[filter]);
    }
    for (Index entry = 0; entry < count; ++entry) {
      const Index filter = active_filters[entry];
      add_patch_(gradients[filter], patches + filter * patch_size_, sums + offsets[filter],
                 geometry_.window.rows.size, patch_row_size_, row_stride_);
    }
  }

  // destination[row * stride + i] += gradient * source[row * patch_row_size + i], where `patch_row_size` is a
  // multiple of `Vectors` vectors.
  template <int Vectors>
  static void add_patch(float gradient, const float* source, float* destination, Index row_count,
                        Index patch_row_size, Index stride) {
    for (Index row = 0; row < row_count; ++row, destination += stride - patch_row_size) {
      for (const float* end = source + patch_row_size; source < end;
           source += Vectors * lanes, destination += Vectors * lanes) {
#pragma GCC unroll 8
        for (Index index = 0; index < Vectors * lanes; index += lanes) {
          FullAccess::store(destination + index,
                            xsimd::fma(Vector(gradient), FullAccess::load(source + index),
                                       FullAccess::load(destination + index)));
        }
      }
    }
  }

  using PatchFunction = void (*)(float, const float*, float*, Index, Index, Index);

  static PatchFunction select_patch_function(Index vector_count) {
    const std::array functions{add_patch<1>, add_patch<2>, add_patch<3>, add_patch<4>,
                               add_patch<5>, add_patch<6>, add_patch<7>};
    Index length = std::ssize(functions);
    while (vector_count % length != 0) {
      --length;
    }
    return functions[length - 1];
  }

  void write_image(Index image, const float* sums) const {
    const ImageShape input_shape = geometry_.input_shape;
    const Epilogue epilogue = epilogue_.get_epilogue();
    float* const destination = y_.data();
    for (Index row = 0; row < input_shape.height; ++row) {
      const float* source = sums + (row + geometry_.window.rows.padding) * row_stride_ +
                            geometry_.window.columns.padding * pixel_stride_;
      for (Index index = input_shape.get_offset(image, row); index < input_shape.get_offset(image, row + 1);
           index += input_shape.channels, source += pixel_stride_) {
        store_row(epilogue, source, input_shape.channels, destination, index);
      }
    }
  }

  In upstream_;
  IndicesIn argmax_;
  Out y_;
  PooledGeometry geometry_;
  In weight_;
  EpilogueOperands epilogue_;
  Index pixel_stride_;
  Index patch_row_size_;  // in floats
  PatchFunction add_patch_;
  Index patch_size_;
  Index row_stride_;
  Index image_size_;
  ParallelRange packing_range_;
  ParallelRange image_range_;
};

}  // namespace

void add_pooled_gradient_kernels(Registry& registry) {
  registry["pooled_weight_gradient"] = create_kernel<PooledWeightGradient>;
  registry["pooled_input_gradient"] = create_kernel<PooledInputGradient>;
}

}  // namespace fastnn::FASTNN_ISA
