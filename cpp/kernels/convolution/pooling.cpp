// y[n, o, c] = the maximum or mean of x[n, p, c] over the pixels p in the window of o, excluding padding.
//
// x and y are (batch, height, width, channels). Max pooling writes to "argmax" the pixel index, within its
// image, of the first maximum or the first NaN. Windows that tile the image have a fast path. Otherwise
// gradients are gathered per input pixel, so overlapping windows need neither atomics nor zeroing. With the
// flag "sums", average pooling omits the division, which makes its gradient an upsampling. Outputs are
// overwritten.
#include "kernels/convolution/pooling.h"

#include "kernels/convolution/window.h"
#include "kernels/registry.h"
#include "simd/math.h"

namespace fastnn::FASTNN_ISA {
namespace {

// Along one axis: the input range of each output, and the output range of each input.
struct WindowRanges {
  std::vector<Range> inputs;
  std::vector<Range> outputs;

  WindowRanges(const Call& call, const WindowAxis& axis, Index input_count, Index output_count) {
    call.require(axis.padding < axis.size, "'padding' is ", axis.padding, ", expected less than 'size' ",
                 axis.size);
    const Index max_output_count = (input_count - 1 + axis.padding) / axis.stride + 1;
    call.require(output_count <= max_output_count, "the pooled tensor 'y' or 'upstream' has an axis of size ",
                 output_count, ", expected at most ", max_output_count, " for input size ", input_count,
                 ", 'stride' ", axis.stride, " and 'padding' ", axis.padding);
    for (Index output = 0; output < output_count; ++output) {
      const Index first = output * axis.stride - axis.padding;
      inputs.push_back({std::max<Index>(first, 0), std::min(first + axis.size, input_count)});
    }
    for (Index input = axis.padding; input < input_count + axis.padding; ++input) {
      outputs.push_back({std::max<Index>(floor_div(input - axis.size, axis.stride) + 1, 0),
                         std::min(input / axis.stride + 1, output_count)});
    }
  }
};

struct PoolGeometry {
  ImageShape unpooled_shape;
  ImageShape pooled_shape;
  Window window;
  WindowRanges rows;
  WindowRanges columns;
  bool is_sum;

  PoolGeometry(const Call& call, const Shape& unpooled, const char* unpooled_name, const Shape& pooled,
               const char* pooled_name)
      : unpooled_shape(call, unpooled, unpooled_name),
        pooled_shape(call, pooled, pooled_name),
        window(call),
        rows(call, window.rows, unpooled_shape.height, pooled_shape.height),
        columns(call, window.columns, unpooled_shape.width, pooled_shape.width),
        is_sum(call.get_flag("sums")) {
    call.require(unpooled_shape.batch_size == pooled_shape.batch_size &&
                     unpooled_shape.channels == pooled_shape.channels,
                 "'", pooled_name, "' has shape ", pooled, ", expected batch size ",
                 unpooled_shape.batch_size, " and ", unpooled_shape.channels, " channels to match '",
                 unpooled_name, "'");
  }

  // Partitions the rows of `images`, which is `unpooled_shape` or `pooled_shape`.
  ParallelRange create_row_range(Call& call, const ImageShape& images) const {
    const double access_count =
        static_cast<double>(pooled_shape.pixel_count()) * static_cast<double>(window.tap_count());
    const double cycles = 3 * access_count * static_cast<double>(ceil_div(unpooled_shape.channels, lanes));
    return call.create_parallel_range(images.batch_size * images.height,
                                      cycles / static_cast<double>(images.batch_size * images.height));
  }

  bool is_tiled() const {
    const auto is_axis_tiled = [](const WindowAxis& axis, Index input_count, Index output_count) {
      return axis.stride == axis.size && axis.padding == 0 && output_count == input_count / axis.size;
    };
    return is_axis_tiled(window.rows, unpooled_shape.height, pooled_shape.height) &&
           is_axis_tiled(window.columns, unpooled_shape.width, pooled_shape.width);
  }

  PoolTiling tiling() const {
    return {window.rows.size, window.columns.size, unpooled_shape.width, unpooled_shape.channels,
            unpooled_shape.channels};
  }

  // Calls body(unpooled offset, unpooled row, pooled offset) for each pooled row.
  template <class Body>
  void for_each_pooled_row(Context& context, const ParallelRange& parallel_range, const Body& body) const {
    parallel_range.run(context, [&](Range flat_rows, float*) {
      for (Index flat_row = flat_rows.begin; flat_row < flat_rows.end; ++flat_row) {
        const Index row = flat_row % pooled_shape.height * window.rows.size;
        body(unpooled_shape.get_offset(flat_row / pooled_shape.height, row), row,
             pooled_shape.get_offset(0, flat_row));
      }
    });
  }

  float get_scale(Index row, Index column) const {
    return is_sum ? 1 : 1.0F / static_cast<float>(rows.inputs[row].size() * columns.inputs[column].size());
  }
};

struct Pixel {
  Index image;
  Index row;
  Index column;
  Index offset;
};

// Calls body(pixel, channel, access) for each vector of each pixel of `images`, in parallel.
template <class Body>
void for_each_pixel_vector(Context& context, const ParallelRange& parallel_range, const ImageShape& images,
                           const Body& body) {
  parallel_range.run(context, [&](Range flat_rows, float*) {
    for (Index flat_row = flat_rows.begin; flat_row < flat_rows.end; ++flat_row) {
      Pixel pixel{flat_row / images.height, flat_row % images.height, 0, images.get_offset(0, flat_row)};
      for (; pixel.column < images.width; ++pixel.column, pixel.offset += images.channels) {
        for_each_vector(images.channels, [&](Index channel, auto access)
                                             FASTNN_INLINE_LAMBDA { body(pixel, channel, access); });
      }
    }
  });
}

template <class Body>
FASTNN_INLINE void for_each_window_pixel(Range rows, Range columns, const Body& body) {
  for (Index row = rows.begin; row < rows.end; ++row) {
    for (Index column = columns.begin; column < columns.end; ++column) {
      body(row, column);
    }
  }
}

// Calls body(height, width). The most common sizes are compile-time constants, so that their loops unroll.
template <class Body>
FASTNN_INLINE void dispatch_window_size(const PoolTiling& tiling, const Body& body) {
  using Two = std::integral_constant<Index, 2>;
  if (tiling.height == 2 && tiling.width == 2) {
    body(Two(), Two());
  } else if (tiling.height == 2 && tiling.width == 1) {
    body(Two(), std::integral_constant<Index, 1>());
  } else {
    body(tiling.height, tiling.width);
  }
}

// Returns `gradient` in the lanes where `argmax` equals `pixel_index`, and zero in the others.
FASTNN_INLINE Vector select_at_argmax(IntVector argmax, Index pixel_index, Vector gradient) {
  return xsimd::bitwise_cast<float>(xsimd::select(argmax == broadcast_index(pixel_index),
                                                  xsimd::bitwise_cast<std::int32_t>(gradient), IntVector(0)));
}

// The gradient of `max_pool_row` or, unless `IsMax`, of `average_pool_row`, which ignores `argmax`.
template <bool IsMax>
void unpool_row(const PoolTiling tiling, const float* source, const std::int32_t* argmax, Index row,
                float scale, float* destination) {
  const Index row_size = tiling.image_width * tiling.channels;
  dispatch_window_size(tiling, [&](auto height, auto width) FASTNN_INLINE_LAMBDA {
    for (Index column = 0, offset = 0; column + width <= tiling.image_width;
         column += width, offset += tiling.channels) {
      const IntVector first = broadcast_index(row * tiling.image_width + column);
      for_each_vector(tiling.channels, [&](Index channel, auto access) FASTNN_INLINE_LAMBDA {
        const Vector gradient = access.load(source + offset + channel);
        const IntVector argmax_index =
            IsMax ? load_integers(access, argmax + offset + channel) - first : first;
        for_each_window_pixel(
            {0, IsMax ? Index{height} : 1}, {0, width},
            [&](Index window_row, Index window_column) FASTNN_INLINE_LAMBDA {
              const Index pixel_index = window_row * tiling.image_width + window_column;
              access.store(
                  destination + window_row * row_size + (column + window_column) * tiling.channels + channel,
                  IsMax ? select_at_argmax(argmax_index, pixel_index, gradient) : gradient * Vector(scale));
            });
      });
    }
  });
  const Index covered_size = tiling.pooled_row_size() * tiling.width;
  for (Index window_row = 0; window_row < tiling.height; ++window_row) {
    if (!IsMax && window_row > 0) {  // all rows are equal
      copy_span(destination, destination + window_row * row_size, covered_size);
    }
    zero_floats(destination + window_row * row_size + covered_size, row_size - covered_size);
  }
}

void average_pool_row(const PoolTiling tiling, const float* source, float scale, float* destination) {
  dispatch_window_size(tiling, [&](auto height, auto width) FASTNN_INLINE_LAMBDA {
    for (Index column = 0; column + width <= tiling.image_width;
         column += width, destination += tiling.channels) {
      for_each_vector(tiling.channels, [&](Index channel, auto access) FASTNN_INLINE_LAMBDA {
        Vector sum(0.0F);
        for_each_window_pixel(
            {0, height}, {0, width}, [&](Index window_row, Index window_column) FASTNN_INLINE_LAMBDA {
              sum += access.load(
                  source + (window_row * tiling.image_width + column + window_column) * tiling.channels +
                  channel);
            });
        access.store(destination + channel, sum * Vector(scale));
      });
    }
  });
}

Kernel create_max_pool_kernel(Call& call) {
  const In x = call.input("x");
  const Out y = call.output("y");
  const IndicesOut argmax = call.optional_output<std::int32_t>("argmax", y.size());
  const PoolGeometry pool(call, x.shape(), "x", y.shape(), "y");
  if (pool.is_tiled()) {
    return [=, parallel_range = pool.create_row_range(call, pool.pooled_shape)](Context& context) {
      pool.for_each_pooled_row(context, parallel_range, [&](Index source, Index row, Index destination) {
        max_pool_row(pool.tiling(), x.data() + source, row, y.data() + destination,
                     argmax ? argmax.data() + destination : nullptr);
      });
    };
  }
  return [=, parallel_range = pool.create_row_range(call, pool.pooled_shape)](Context& context) {
    for_each_pixel_vector(
        context, parallel_range, pool.pooled_shape,
        [&pool, unpooled_shape = pool.unpooled_shape, source = x.data(), destination = y.data(),
         indices = argmax.data()](const Pixel& pixel, Index channel, auto access) FASTNN_INLINE_LAMBDA {
          const Range rows = pool.rows.inputs[pixel.row];
          const Range columns = pool.columns.inputs[pixel.column];
          RunningArgmax running_argmax{Vector(-infinity),
                                       broadcast_index(rows.begin * unpooled_shape.width + columns.begin)};
          for_each_window_pixel(rows, columns, [&](Index row, Index column) FASTNN_INLINE_LAMBDA {
            const Vector value =
                access.load(source + unpooled_shape.get_offset(pixel.image, row, column) + channel);
            running_argmax.update(value, broadcast_index(row * unpooled_shape.width + column));
          });
          access.store(destination + pixel.offset + channel, running_argmax.value);
          if (indices != nullptr) {
            store_integers(access, indices + pixel.offset + channel, running_argmax.index);
          }
        });
  };
}

Kernel create_average_pool_kernel(Call& call) {
  const In x = call.input("x");
  const Out y = call.output("y");
  const PoolGeometry pool(call, x.shape(), "x", y.shape(), "y");
  if (pool.is_tiled()) {
    return [=, parallel_range = pool.create_row_range(call, pool.pooled_shape)](Context& context) {
      pool.for_each_pooled_row(context, parallel_range, [&](Index source, Index, Index destination) {
        average_pool_row(pool.tiling(), x.data() + source, pool.get_scale(0, 0), y.data() + destination);
      });
    };
  }
  return [=, parallel_range = pool.create_row_range(call, pool.pooled_shape)](Context& context) {
    for_each_pixel_vector(
        context, parallel_range, pool.pooled_shape,
        [&pool, unpooled_shape = pool.unpooled_shape, source = x.data(), destination = y.data()](
            const Pixel& pixel, Index channel, auto access) FASTNN_INLINE_LAMBDA {
          Vector sum(0.0F);
          for_each_window_pixel(
              pool.rows.inputs[pixel.row], pool.columns.inputs[pixel.column],
              [&](Index row, Index column) FASTNN_INLINE_LAMBDA {
                sum += access.load(source + unpooled_shape.get_offset(pixel.image, row, column) + channel);
              });
          access.store(destination + pixel.offset + channel,
                       sum * Vector(pool.get_scale(pixel.row, pixel.column)));
        });
  };
}

template <bool IsMax>
Kernel create_pool_gradient_kernel(Call& call) {
  const In upstream = call.input("upstream");
  const IndicesIn argmax = IsMax ? call.input<std::int32_t>("argmax", upstream.size()) : IndicesIn();
  const Out y = call.output("y");
  const PoolGeometry pool(call, y.shape(), "y", upstream.shape(), "upstream");
  if (pool.is_tiled()) {
    return [=, parallel_range = pool.create_row_range(call, pool.pooled_shape)](Context& context) {
      pool.for_each_pooled_row(context, parallel_range, [&](Index destination, Index row, Index source) {
        const PoolTiling tiling = pool.tiling();
        unpool_row<IsMax>(tiling, upstream.data() + source, IsMax ? argmax.data() + source : nullptr, row,
                          pool.get_scale(0, 0), y.data() + destination);
        if (const Index uncovered_rows = pool.unpooled_shape.height - row - tiling.height;
            uncovered_rows < tiling.height) {
          zero_floats(y.data() + destination + pool.unpooled_shape.get_offset(0, tiling.height),
                      pool.unpooled_shape.get_offset(0, uncovered_rows));
        }
      });
    };
  }
  return [=, parallel_range = pool.create_row_range(call, pool.unpooled_shape)](Context& context) {
    for_each_pixel_vector(
        context, parallel_range, pool.unpooled_shape,
        [&pool, pooled_shape = pool.pooled_shape, width = pool.unpooled_shape.width, source = upstream.data(),
         indices = argmax.data(), destination = y.data()](const Pixel& pixel, Index channel, auto access)
            FASTNN_INLINE_LAMBDA {
              const Index pixel_index = pixel.row * width + pixel.column;
              Vector sum(0.0F);
              for_each_window_pixel(pool.rows.outputs[pixel.row], pool.columns.outputs[pixel.column],
                                    [&](Index row, Index column) FASTNN_INLINE_LAMBDA {
                                      const Index offset =
                                          pooled_shape.get_offset(pixel.image, row, column) + channel;
                                      const Vector gradient = access.load(source + offset);
                                      sum += IsMax ? select_at_argmax(load_integers(access, indices + offset),
                                                                      pixel_index, gradient)
                                                   : gradient * Vector(pool.get_scale(row, column));
                                    });
              access.store(destination + pixel.offset + channel, sum);
            });
  };
}

}  // namespace

void max_pool_row(PoolTiling tiling, const float* source, Index row, float* destination,
                  std::int32_t* argmax) {
  dispatch_window_size(tiling, [&](auto height, auto width) FASTNN_INLINE_LAMBDA {
    for (Index column = 0, offset = 0; column + width <= tiling.image_width;
         column += width, offset += tiling.channels) {
      const IntVector first = broadcast_index(row * tiling.image_width + column);
      for_each_vector(tiling.channels, [&](Index channel, auto access) FASTNN_INLINE_LAMBDA {
        const float* window = source + column * tiling.pixel_stride + channel;
        RunningArgmax running_argmax{access.load(window), IntVector(0)};
        for_each_window_pixel({0, height}, {0, width},
                              [&](Index window_row, Index window_column) FASTNN_INLINE_LAMBDA {
                                if (window_row + window_column > 0) {
                                  const Index pixel = window_row * tiling.image_width + window_column;
                                  running_argmax.update(access.load(window + pixel * tiling.pixel_stride),
                                                        broadcast_index(pixel));
                                }
                              });
        access.store(destination + offset + channel, running_argmax.value);
        if (argmax != nullptr) {
          store_integers(access, argmax + offset + channel, first + running_argmax.index);
        }
      });
    }
  });
}

void add_pooling_kernels(Registry& registry) {
  registry["max_pool"] = create_max_pool_kernel;
  registry["max_pool_gradient"] = create_pool_gradient_kernel<true>;
  registry["average_pool"] = create_average_pool_kernel;
  registry["average_pool_gradient"] = create_pool_gradient_kernel<false>;
}

}  // namespace fastnn::FASTNN_ISA
