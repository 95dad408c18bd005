// Random affine transformations and resized crops: y[n, p] = x[n, warp_n(p)], for channels-last images.
//
// Coordinates are those of pixel centers. Interpolation is bilinear or, with "nearest", takes the nearest
// pixel. A pixel of y whose center comes from outside the image is "fill", unless "reflect" mirrors the image
// at its edges. No other pixel blends with "fill", so an image and its mask have the same padded pixels.
//
// A warp is a function of the seed, the attribute "stream", the step, n and the image size. If "transposed",
// x is the upstream gradient and y the gradient of the images. y is overwritten.
#include <numbers>

#include "kernels/common/dropout.h"
#include "kernels/image/pixels.h"
#include "kernels/image/random_draws.h"
#include "kernels/registry.h"

namespace fastnn::FASTNN_ISA {
namespace {

// One source coordinate: origin + row * per_row + column * per_column, clamped to [low, high].
struct WarpAxis {
  double origin;
  double per_row;
  double per_column;
  Index low;
  Index high;
};

// The source row, then the source column.
using Warp = std::array<WarpAxis, 2>;

// Scales, shears horizontally and rotates about the center, then translates.
class AffineSampler {
 public:
  explicit AffineSampler(const Call& call)
      : degrees_(call, "degrees"),
        shear_(call, "shear"),
        scale_(call, "scale"),
        vertical_shift_(call, "vertical_shift"),
        horizontal_shift_(call, "horizontal_shift") {}

  Warp draw_warp(RandomDraws draws, const ImageShape& source, const ImageShape& warped) const {
    constexpr double radians_per_degree = std::numbers::pi / 180;
    const double angle = draws.draw_uniform(degrees_) * radians_per_degree;
    const double slant = std::tan(draws.draw_uniform(shear_) * radians_per_degree);
    const double scale = draws.draw_uniform(scale_);
    const auto get_center = [](Index length) { return static_cast<double>(length - 1) / 2; };
    const double center_row =
        get_center(warped.height) + draws.draw_uniform(vertical_shift_) * static_cast<double>(warped.height);
    const double center_column =
        get_center(warped.width) + draws.draw_uniform(horizontal_shift_) * static_cast<double>(warped.width);
    const auto create_axis = [&](double per_row, double per_column, Index length) {
      const double origin = get_center(length) - per_row * center_row - per_column * center_column;
      return WarpAxis{origin, per_row, per_column, 0, length - 1};
    };
    const double cosine = std::cos(angle) / scale;
    const double sine = std::sin(angle) / scale;
    return {create_axis(cosine, sine, source.height),
            create_axis(slant * cosine - sine, slant * sine + cosine, source.width)};
  }

 private:
  UniformRange degrees_;
  UniformRange shear_;
  UniformRange scale_;
  UniformRange vertical_shift_;
  UniformRange horizontal_shift_;
};

// Draws a box of whole pixels with a uniform fraction "scale" of the area and a log-uniform aspect "ratio".
// After ten boxes that do not fit, it takes the largest central one with an allowed ratio.
class ResizedCropSampler {
 public:
  explicit ResizedCropSampler(const Call& call) : scale_(call, "scale"), ratio_(call, "ratio") {
    call.require(scale_.low > 0 && ratio_.low > 0, "'min_scale' is ", scale_.low, " and 'min_ratio' is ",
                 ratio_.low, ", expected positive numbers");
  }

  Warp draw_warp(RandomDraws draws, const ImageShape& source, const ImageShape& warped) const {
    constexpr int max_attempt_count = 10;
    const auto height = static_cast<double>(source.height);
    const auto width = static_cast<double>(source.width);
    for (int attempt = 0; attempt < max_attempt_count; ++attempt) {
      const double area = draws.draw_uniform(scale_) * height * width;
      const double ratio = std::exp(draws.draw_uniform({std::log(ratio_.low), std::log(ratio_.high)}));
      const double box_height = std::round(std::sqrt(area / ratio));
      const double box_width = std::round(std::sqrt(area * ratio));
      if (box_height >= 1 && box_height <= height && box_width >= 1 && box_width <= width) {
        const Index top = draws.draw_index(source.height - static_cast<Index>(box_height) + 1);
        const Index left = draws.draw_index(source.width - static_cast<Index>(box_width) + 1);
        return create_warp({top, top + static_cast<Index>(box_height)},
                           {left, left + static_cast<Index>(box_width)}, warped);
      }
    }
    const auto center_box = [](double box_length, double length) {
      const double size = std::clamp(std::round(box_length), 1.0, length);
      const auto first = static_cast<Index>((length - size) / 2);
      return Range{first, first + static_cast<Index>(size)};
    };
    return create_warp(center_box(width / ratio_.low, height), center_box(height * ratio_.high, width),
                       warped);
  }

 private:
  static Warp create_warp(Range rows, Range columns, const ImageShape& warped) {
    const double row_step = static_cast<double>(rows.size()) / static_cast<double>(warped.height);
    const double column_step = static_cast<double>(columns.size()) / static_cast<double>(warped.width);
    return {
        WarpAxis{static_cast<double>(rows.begin) + (row_step - 1) / 2, row_step, 0, rows.begin, rows.end - 1},
        WarpAxis{static_cast<double>(columns.begin) + (column_step - 1) / 2, 0, column_step, columns.begin,
                 columns.end - 1}};
  }

  UniformRange scale_;
  UniformRange ratio_;
};

// Resamples one image, a row at a time. A first pass computes the taps of each pixel, with a pixel in each
// lane. A second pass applies them, with a channel in each lane.
class ImageWarper {
 public:
  ImageWarper(const Call& call, const ImageShape& source, const ImageShape& warped)
      : source_(source),
        warped_(warped),
        source_size_(source.get_offset(1, 0)),
        table_stride_(round_up(warped.width, lanes)),
        corner_offsets_{0, source.width > 1 ? source.channels : 0, 0, 0},
        fill_value_(call.get_float("fill", 0)),
        reflects_(call.get_flag("reflect")),
        is_nearest_(call.get_flag("nearest")) {
    call.require(source_size_ < (Index{1} << 31), "an image has ", source_size_,
                 " values, expected fewer than 2^31");
    corner_offsets_[2] = source.height > 1 ? source.get_offset(0, 1) : 0;
    corner_offsets_[3] = corner_offsets_[1] + corner_offsets_[2];
  }

  // The table of a row, then an image and one more vector.
  Index scratch_size() const { return table_row_count * table_stride_ + source_size_ + lanes; }

  // `source_end` is the end of the tensor, beyond which no vector may be loaded.
  void gather_image(const Warp& warp, const float* source, const float* source_end, float* destination,
                    float* scratch) const {
    if (source_end - source < source_size_ + lanes) {
      float* copy = scratch + table_row_count * table_stride_;
      copy_span(source, copy, source_size_);
      zero_floats(copy + source_size_, lanes);
      source = copy;
    }
    for (Index row = 0; row < warped_.height; ++row) {
      compute_taps(warp, row, scratch);
      store_pixels(destination + warped_.get_offset(0, row), warped_.width, warped_.channels,
                   [source, scratch, stride = table_stride_, corners = corner_offsets_](Index column)
                       FASTNN_INLINE_LAMBDA {
                         return [stride, corners, entry = scratch + column,
                                 pixel = source + read_offset(scratch + offset_row * stride + column)](
                                    Index channel) FASTNN_INLINE_LAMBDA {
                           Vector sum(entry[fill_row * stride]);
#pragma GCC unroll 4
                           for (Index corner = 0; corner < corner_count; ++corner) {
                             sum = xsimd::fma(FullAccess::load(pixel + corners[corner] + channel),
                                              Vector(entry[corner * stride]), sum);
                           }
                           return sum;
                         };
                       });
    }
  }

  void scatter_image(const Warp& warp, const float* upstream, float* destination, float* scratch) const {
    float* sums = scratch + table_row_count * table_stride_;
    zero_floats(sums, source_size_ + lanes);
    for (Index row = 0; row < warped_.height; ++row) {
      compute_taps(warp, row, scratch);
      for (Index column = 0; column < warped_.width; ++column) {
        float* pixel = sums + read_offset(scratch + offset_row * table_stride_ + column);
        for_each_vector(warped_.channels, [&](Index channel, auto access) FASTNN_INLINE_LAMBDA {
          const Vector gradient = access.load(upstream + warped_.get_offset(0, row, column) + channel);
          for (Index corner = 0; corner < corner_count; ++corner) {
            float* sum = pixel + corner_offsets_[corner] + channel;
            access.store(sum, xsimd::fma(gradient, Vector(scratch[corner * table_stride_ + column]),
                                         access.load(sum)));
          }
        });
      }
    }
    copy_span(sums, destination, source_size_);
  }

 private:
  // The table has a column for each pixel: the weights of four corners, the fill term, and the int32 offset
  // of the first corner.
  static constexpr Index corner_count = 4;
  static constexpr Index fill_row = 4;
  static constexpr Index offset_row = 5;
  static constexpr Index table_row_count = 6;

  struct AxisTaps {
    IntVector first;
    Vector fraction;  // the weight of `first + 1`
    Mask is_inside;
  };

  FASTNN_INLINE static Index read_offset(const float* entry) {
    std::int32_t offset = 0;
    std::memcpy(&offset, entry, sizeof(offset));
    return offset;
  }

  FASTNN_INLINE AxisTaps locate_taps(const WarpAxis& axis, Index row, Vector columns, Index length) const {
    const Vector half(0.5F);
    const Vector extent(static_cast<float>(length));
    const auto start = static_cast<float>(axis.origin + axis.per_row * static_cast<double>(row));
    Vector position = xsimd::fma(columns, Vector(static_cast<float>(axis.per_column)), Vector(start));
    const Mask is_inside = position >= -half && position <= extent - half;
    if (reflects_) {
      const Vector period = extent + extent;
      const Vector phase =
          xsimd::fnma(xsimd::floor(divide(position + half, period)), period, position + half);
      position = xsimd::select(is_inside, position, extent - half - xsimd::abs(phase - extent));
    }
    position = clip(is_nearest_ ? xsimd::floor(position + half) : position,
                    Vector(static_cast<float>(axis.low)), Vector(static_cast<float>(axis.high)));
    // Clamping the integer keeps both taps inside the image, also for a position that is NaN.
    const IntVector first =
        xsimd::max(xsimd::min(xsimd::to_int(position), broadcast_index(length - 2)), broadcast_index(0));
    return {first, position - xsimd::to_float(first), is_inside || Mask(reflects_)};
  }

  void compute_taps(const Warp& warp, Index row, float* table) const {
    for (Index column = 0; column < warped_.width; column += lanes) {
      const Vector columns = get_lane_indices<float>() + Vector(static_cast<float>(column));
      const AxisTaps vertical = locate_taps(warp[0], row, columns, source_.height);
      const AxisTaps horizontal = locate_taps(warp[1], row, columns, source_.width);
      const Mask is_inside = vertical.is_inside && horizontal.is_inside;
      for (Index corner = 0; corner < corner_count; ++corner) {
        const auto get_weight = [&](Vector fraction, Index side) FASTNN_INLINE_LAMBDA {
          return side == 0 ? Vector(1.0F) - fraction : fraction;
        };
        const Vector weight =
            get_weight(vertical.fraction, corner / 2) * get_weight(horizontal.fraction, corner % 2);
        FullAccess::store(table + corner * table_stride_ + column,
                          xsimd::select(is_inside, weight, Vector(0.0F)));
      }
      FullAccess::store(table + fill_row * table_stride_ + column,
                        zero_where(is_inside, Vector(fill_value_)));
      const IntVector pixel = vertical.first * broadcast_index(source_.width) + horizontal.first;
      FullAccess::store(table + offset_row * table_stride_ + column,
                        xsimd::bitwise_cast<float>(pixel * broadcast_index(source_.channels)));
    }
  }

  ImageShape source_;
  ImageShape warped_;
  Index source_size_;
  Index table_stride_;
  std::array<Index, corner_count> corner_offsets_;
  float fill_value_;
  bool reflects_;
  bool is_nearest_;
};

template <class Sampler>
Kernel create_warp_kernel(Call& call) {
  const ImageOperands images(call);
  const bool is_transposed = call.get_flag("transposed");
  const ImageShape source = is_transposed ? images.output : images.input;
  const ImageShape warped = is_transposed ? images.input : images.output;
  const Sampler sampler(call);
  const ImageWarper warper(call, source, warped);
  const SampleKeys keys(call, images.y);
  call.reserve_scratch(warper.scratch_size());
  const Index vector_count = warped.height * warped.width * ceil_div(warped.channels, lanes);
  const ParallelRange parallel_range = call.create_parallel_range(
      source.batch_size, (is_transposed ? 40 : 10) * static_cast<double>(vector_count));
  return [=](Context& context) {
    parallel_range.run(context, [&](Range range, float* scratch) {
      for (Index image = range.begin; image < range.end; ++image) {
        const Warp warp = sampler.draw_warp(RandomDraws(keys.get_key(context, image)), source, warped);
        const float* input = images.x.data() + images.input.get_offset(image, 0);
        float* output = images.y.data() + images.output.get_offset(image, 0);
        if (is_transposed) {
          warper.scatter_image(warp, input, output, scratch);
        } else {
          warper.gather_image(warp, input, images.x.data() + images.x.size(), output, scratch);
        }
      }
    });
  };
}

}  // namespace

void add_warp_kernels(Registry& registry) {
  registry["random_affine"] = create_warp_kernel<AffineSampler>;
  registry["random_resized_crop"] = create_warp_kernel<ResizedCropSampler>;
}

}  // namespace fastnn::FASTNN_ISA
