// Random kernels: dropout, Bernoulli samples, Gaussian noise, and crops and flips of channels-last images.
//
// Tensors are contiguous, and a row is one index of the first axis. A random number is a function of the
// seed, the attribute "stream", the step, the row and the index in the row. So nothing is stored for the
// backward pass, which regenerates the same numbers. y is overwritten.
#include "simd/random.h"

#include <cmath>

#include "kernels/common/axes.h"
#include "kernels/common/dropout.h"
#include "kernels/convolution/window.h"
#include "kernels/registry.h"
#include "simd/math.h"

namespace fastnn::FASTNN_ISA {
namespace {

// The kernel calls body(key, row, column count) for each index of the first axis of `y`.
template <class Body>
Kernel create_random_row_kernel(Call& call, Out y, double cycles, const Body& body) {
  const SampleKeys keys(call, y);
  const ParallelRange parallel_range = call.create_parallel_range(
      keys.sample_count(), cycles * static_cast<double>(ceil_div(keys.sample_size(), lanes)));
  return [=](Context& context) {
    parallel_range.run(context, [&](Range range, float*) {
      for (Index row = range.begin; row < range.end; ++row) {
        body(keys.get_key(context, row), row, keys.sample_size());
      }
    });
  };
}

Kernel create_dropout_kernel(Call& call) {
  const In x = call.input("x");
  const Out y = call.output("y", x.size());
  const DropoutFunction dropout(call);
  return create_random_row_kernel(call, y, 8, [=](std::uint64_t key, Index row, Index column_count) {
    for_each_vector(column_count, [key, dropout, source = x.data() + row * column_count,
                                   destination = y.data() + row * column_count](
                                      Index index, auto access) FASTNN_INLINE_LAMBDA {
      access.store(destination + index, dropout(access.load(source + index), key, index));
    });
  });
}

// y = 1 with probability x, and 0 otherwise. Propagates NaN.
Kernel create_bernoulli_kernel(Call& call) {
  const In x = call.input("x");
  const Out y = call.output("y", x.size());
  return create_random_row_kernel(call, y, 8, [=](std::uint64_t key, Index row, Index column_count) {
    for_each_vector(column_count, [key, source = x.data() + row * column_count,
                                   destination = y.data() + row * column_count](
                                      Index index, auto access) FASTNN_INLINE_LAMBDA {
      const Vector probability = access.load(source + index);
      const Vector zero_or_nan = zero_where(probability <= Vector(1.0F), probability);
      access.store(destination + index,
                   xsimd::select(generate_uniform(key, index) < probability, Vector(1.0F), zero_or_nan));
    });
  });
}

// y = x + deviation * a standard normal sample, by the Box-Muller transform. x is optional.
Kernel create_noise_kernel(Call& call) {
  // The transform yields two samples. Their distance in y is fixed, so a seed gives the same samples on every
  // instruction set.
  constexpr Index pair_distance = 16;
  const Out y = call.output("y");
  const In x = call.optional_input("x", y.size());
  return create_random_row_kernel(
      call, y, 30,
      [=, deviation = call.get_float("deviation")](std::uint64_t key, Index row, Index column_count) {
        const auto store_samples = [&](Index column, Vector samples) FASTNN_INLINE_LAMBDA {
          const Index first = row * column_count + column;
          for_each_vector({first, first + std::min(lanes, column_count - column)},
                          [&](Index index, auto access) FASTNN_INLINE_LAMBDA {
                            access.store(y.data() + index,
                                         x ? access.load(x.data() + index) + samples : samples);
                          });
        };
        for (Index index = 0; index < column_count;
             index += (index + lanes) % pair_distance == 0 ? pair_distance + lanes : lanes) {
          const Vector radius =
              sqrt_exact(xsimd::log(Vector(1.0F) - generate_uniform(key, index)) * Vector(-2.0F)) *
              Vector(deviation);
          const auto [sine, cosine] =
              xsimd::sincos((generate_uniform(key, index + pair_distance) - Vector(0.5F)) *
                            Vector(2 * std::numbers::pi_v<float>));
          store_samples(index, radius * cosine);
          store_samples(index + pair_distance, radius * sine);
        }
      });
}

// Returns an integer in [0, count), determined by `key` and `draw_index`.
Index generate_random_index(std::uint64_t key, std::uint64_t draw_index, Index count) {
  return static_cast<Index>(hash_random_key({key, draw_index}) % static_cast<std::uint64_t>(count));
}

// Each image of y is a uniformly sampled crop of its image in x, zero-padded by "padding". If "transposed", x
// holds the crops, and y receives each at its original offset.
Kernel create_random_crop_kernel(Call& call) {
  const In x = call.input("x");
  const Out y = call.output("y");
  const ImageShape input_shape(call, x.shape(), "x");
  const ImageShape output_shape(call, y.shape(), "y");
  const Index sign = call.get_flag("transposed") ? -1 : 1;
  const std::vector<Index> padding = call.get_integers("padding", 2, 0);
  const Index top_offset_count = sign * (input_shape.height - output_shape.height) + 2 * padding[0] + 1;
  const Index left_offset_count = sign * (input_shape.width - output_shape.width) + 2 * padding[1] + 1;
  call.require(
      input_shape.batch_size == output_shape.batch_size && input_shape.channels == output_shape.channels,
      "'y' has shape ", y.shape(), ", expected batch size ", input_shape.batch_size, " and ",
      input_shape.channels, " channels to match 'x'");
  call.require(top_offset_count > 0 && left_offset_count > 0, "'x' has shape ", x.shape(),
               " and 'y' has shape ", y.shape(), ", expected the crop to fit in the image with 'padding' ",
               padding);
  return create_random_row_kernel(call, y, 2, [=](std::uint64_t key, Index image, Index) {
    const Index top = sign * (generate_random_index(key, 0, top_offset_count) - padding[0]);
    const Index left = sign * (generate_random_index(key, 1, left_offset_count) - padding[1]);
    const Index first = std::clamp<Index>(-left, 0, output_shape.width);
    const Index end = std::clamp(input_shape.width - left, first, output_shape.width);
    for (Index row = 0; row < output_shape.height; ++row) {
      zero_floats(y.data() + output_shape.get_offset(image, row), output_shape.width * output_shape.channels);
      if (top + row >= 0 && top + row < input_shape.height && end > first) {
        copy_floats(x.data() + input_shape.get_offset(image, top + row, left + first),
                    y.data() + output_shape.get_offset(image, row, first),
                    (end - first) * output_shape.channels);
      }
    }
  });
}

template <class Channels>
void mirror_pixels(const float* __restrict source, Index width, Channels channels,
                   float* __restrict destination) {
  for (Index column = 0; column < width; ++column) {
    const float* pixel = source + (width - 1 - column) * channels;
    if constexpr (std::is_same_v<Channels, Index>) {
      copy_floats(pixel, destination + column * channels, channels);
    } else {
      std::memcpy(destination + column * channels, pixel, channels * sizeof(float));
    }
  }
}

// Flips each image with probability 1/2 along each axis whose flag is set. The gradient is the same kernel.
Kernel create_random_flip_kernel(Call& call) {
  const In x = call.input("x");
  const Out y = call.output("y", x.size());
  const ImageShape images(call, y.shape(), "y");
  const bool vertical = call.get_flag("vertical");
  const bool horizontal = call.get_flag("horizontal");
  return create_random_row_kernel(call, y, 4, [=](std::uint64_t key, Index image, Index) {
    const bool flips_rows = vertical && generate_random_index(key, 0, 2) == 1;
    const bool flips_columns = horizontal && generate_random_index(key, 1, 2) == 1;
    for (Index row = 0; row < images.height; ++row) {
      const float* source = x.data() + images.get_offset(image, flips_rows ? images.height - 1 - row : row);
      float* destination = y.data() + images.get_offset(image, row);
      if (!flips_columns) {
        copy_floats(source, destination, images.width * images.channels);
      } else if (images.channels == 1) {
        mirror_pixels(source, images.width, std::integral_constant<Index, 1>(), destination);
      } else if (images.channels == 3) {
        mirror_pixels(source, images.width, std::integral_constant<Index, 3>(), destination);
      } else {
        mirror_pixels(source, images.width, images.channels, destination);
      }
    }
  });
}

}  // namespace

void add_random_kernels(Registry& registry) {
  registry["dropout"] = create_dropout_kernel;
  registry["bernoulli"] = create_bernoulli_kernel;
  registry["noise"] = create_noise_kernel;
  registry["random_crop"] = create_random_crop_kernel;
  registry["random_flip"] = create_random_flip_kernel;
}

}  // namespace fastnn::FASTNN_ISA
