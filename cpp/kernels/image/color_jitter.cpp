// Random brightness b, contrast c, saturation s and hue of channels-last images, as one linear map:
//
//     y = b * (c * (L + s * (I - L) R) x + (1 - c) * L mean(x))
//
// x is a pixel, and mean(x) the mean pixel of its image. L replaces each channel by the luma, and R rotates
// about the gray axis. The four adjustments commute. Unless there are 3 channels, s is 1, R is I, and the
// luma is the mean of the channels. "transposed" applies the transposed map. y is overwritten.
#include <numbers>

#include "kernels/common/dropout.h"
#include "kernels/image/pixels.h"
#include "kernels/image/random_draws.h"
#include "kernels/registry.h"
#include "simd/row_operations.h"

namespace fastnn::FASTNN_ISA {
namespace {

constexpr Index rgb_channel_count = 3;
constexpr std::array<double, rgb_channel_count> luma_weights{0.299, 0.587, 0.114};  // ITU-R BT.601

class ColorJitter {
 public:
  explicit ColorJitter(Call& call)
      : x_(call.input("x")),
        y_(call.output("y", x_.size())),
        images_(call, y_.shape(), "y"),
        keys_(call, y_),
        brightness_(call, "brightness"),
        contrast_(call, "contrast"),
        saturation_(call, "saturation"),
        hue_(call, "hue"),
        is_transposed_(call.get_flag("transposed")),
        parallel_range_(
            call.create_parallel_range(images_.batch_size, static_cast<double>(keys_.sample_size()))) {}

  void operator()(Context& context) const {
    parallel_range_.run(context, [&](Range range, float*) {
      for (Index image = range.begin; image < range.end; ++image) {
        RandomDraws draws(keys_.get_key(context, image));
        const double brightness = draws.draw_uniform(brightness_);
        const double gain = brightness * draws.draw_uniform(contrast_);
        const Index offset = images_.get_offset(image, 0);
        if (images_.channels == rgb_channel_count) {
          jitter_rgb_image(draws, gain, brightness - gain, x_.data() + offset, y_.data() + offset);
        } else {
          scale_image(gain, brightness - gain, x_.data() + offset, y_.data() + offset);
        }
      }
    });
  }

 private:
  using Color = std::array<double, rgb_channel_count>;

  // Returns the sums of the values at the indices that are 0, 1 and 2 modulo 3.
  Color sum_interleaved(const float* source) const {
    constexpr Index period = rgb_channel_count * lanes;
    const Index row_count = keys_.sample_size() / period;
    std::array<float, period> lane_sums{};
    sum_columns(source, period, row_count, period, lane_sums.data(), false);
    sum_columns(source + row_count * period, period, 1, keys_.sample_size() % period, lane_sums.data(), true);
    Color sums{};
    for (Index index = 0; index < period; ++index) {
      sums[index % rgb_channel_count] += lane_sums[index];
    }
    return sums;
  }

  void scale_image(double gain, double mean_gain, const float* source, float* destination) const {
    const Color sums = sum_interleaved(source);
    const double mean = (sums[0] + sums[1] + sums[2]) / static_cast<double>(keys_.sample_size());
    for_each_vector(keys_.sample_size(), [=, scale = Vector(static_cast<float>(gain)),
                                          offset = Vector(static_cast<float>(mean_gain * mean))](
                                             Index index, auto access) {
      access.store(destination + index, xsimd::fma(access.load(source + index), scale, offset));
    });
  }

  // Returns the columns of L + s * (I - L) R.
  std::array<Color, rgb_channel_count> draw_color_matrix(RandomDraws& draws) const {
    const double saturation = draws.draw_uniform(saturation_);
    const double angle = 2 * std::numbers::pi * draws.draw_uniform(hue_);
    // R by Rodrigues' formula, without its term along the gray axis, which I - L removes.
    const double sine = std::sin(angle) * std::numbers::inv_sqrt3;
    const Color circulant{std::cos(angle), sine, -sine};
    std::array<Color, rgb_channel_count> columns{};
    for (Index input = 0; input < rgb_channel_count; ++input) {
      double luma = 0;
      for (Index output = 0; output < rgb_channel_count; ++output) {
        columns[input][output] = circulant[(output - input + rgb_channel_count) % rgb_channel_count];
        luma += luma_weights[output] * columns[input][output];
      }
      for (double& entry : columns[input]) {
        entry = luma_weights[input] + saturation * (entry - luma);
      }
    }
    return columns;
  }

  void jitter_rgb_image(RandomDraws& draws, double gain, double mean_gain, const float* source,
                        float* destination) const {
    const Index pixel_count = images_.height * images_.width;
    const auto matrix = draw_color_matrix(draws);
    const Color sums = sum_interleaved(source);
    std::array<std::array<float, lanes>, rgb_channel_count> columns{};
    std::array<float, lanes> offsets{};
    for (Index output = 0; output < rgb_channel_count; ++output) {
      double weighted_sum = 0;
      for (Index input = 0; input < rgb_channel_count; ++input) {
        columns[input][output] =
            static_cast<float>(gain * (is_transposed_ ? matrix[output][input] : matrix[input][output]));
        weighted_sum += luma_weights[is_transposed_ ? output : input] * sums[input];
      }
      offsets[output] = static_cast<float>(mean_gain * weighted_sum / static_cast<double>(pixel_count));
    }
    store_pixels(destination, pixel_count, rgb_channel_count,
                 [source, red = FullAccess::load(columns[0].data()),
                  green = FullAccess::load(columns[1].data()), blue = FullAccess::load(columns[2].data()),
                  offset = FullAccess::load(offsets.data())](Index pixel) FASTNN_INLINE_LAMBDA {
                   const float* color = source + pixel * rgb_channel_count;
                   const Vector partial =
                       xsimd::fma(Vector(color[1]), green, xsimd::fma(Vector(color[0]), red, offset));
                   return [result = xsimd::fma(Vector(color[2]), blue, partial)](Index)
                              FASTNN_INLINE_LAMBDA { return result; };
                 });
  }

  In x_;
  Out y_;
  ImageShape images_;
  SampleKeys keys_;
  UniformRange brightness_;
  UniformRange contrast_;
  UniformRange saturation_;
  UniformRange hue_;
  bool is_transposed_;
  ParallelRange parallel_range_;
};

}  // namespace

void add_color_jitter_kernels(Registry& registry) { registry["color_jitter"] = create_kernel<ColorJitter>; }

}  // namespace fastnn::FASTNN_ISA
