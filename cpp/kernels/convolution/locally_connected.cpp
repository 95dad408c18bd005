// y[n, p, k] = bias[p, k] + the sum over the patch of output pixel p of x[n, patch] weight[p, patch, k]
//
// x and y are (batch, height, width, channels). Each output pixel is a separate GEMM over the batch, whose
// left operand is read in place. There is no padding. Gradients are not accumulated.
#include <numeric>

#include "gemm/gemm.h"
#include "kernels/convolution/window.h"
#include "kernels/optimizer/update.h"
#include "kernels/registry.h"

namespace fastnn::FASTNN_ISA {
namespace {

struct LocalPatches {
  ImageShape input_shape;
  ImageShape output_shape;
  Window window;
  Index pixel_count;                 // per output image
  GemmShape gemm_shape;              // of one pixel's forward pass
  std::vector<Index> image_offsets;  // in x
  std::vector<Index> patch_offsets;

  LocalPatches(Call& call, const Shape& input, const char* input_name, const Shape& output,
               const char* output_name)
      : input_shape(call, input, input_name),
        output_shape(call, output, output_name),
        window(call),
        pixel_count(output_shape.height * output_shape.width),
        gemm_shape{output_shape.batch_size, output_shape.channels,
                   checked_multiply(window.tap_count(), input_shape.channels)} {
    const auto validate_axis = [&](const char* axis_name, const WindowAxis& axis, Index input_size,
                                   Index output_size) {
      call.require(axis.padding == 0 && axis.dilation == 1, "'padding' is ", axis.padding,
                   " and 'dilation' is ", axis.dilation, " along the ", axis_name, ", expected 0 and 1");
      const Index min_size = checked_multiply(output_size - 1, axis.stride) + axis.size;
      call.require(min_size <= input_size, "'", input_name, "' has ", axis_name, " ", input_size,
                   ", expected at least ", min_size, " for '", output_name, "' of shape ", output);
    };
    call.require(input_shape.batch_size == output_shape.batch_size, "'", output_name, "' has batch size ",
                 output_shape.batch_size, ", expected ", input_shape.batch_size, " to match '", input_name,
                 "'");
    validate_axis("height", window.rows, input_shape.height, output_shape.height);
    validate_axis("width", window.columns, input_shape.width, output_shape.width);
    for (Index image = 0; image < input_shape.batch_size; ++image) {
      image_offsets.push_back(input_shape.get_offset(image, 0));
    }
    patch_offsets.resize(gemm_shape.depth);
    for (Index row = 0; row < window.rows.size; ++row) {
      std::iota(&patch_offsets[row * patch_row_size()],
                &patch_offsets[row * patch_row_size()] + patch_row_size(), input_shape.get_offset(0, row));
    }
    call.requirements.flops = count_gemm_flops(gemm_shape) * static_cast<double>(pixel_count);
  }

  // The number of contiguous elements in each row of a patch.
  Index patch_row_size() const { return window.columns.size * input_shape.channels; }
  Index get_patch_offset(Index pixel) const {
    return input_shape.get_offset(0, pixel / output_shape.width * window.rows.stride,
                                  pixel % output_shape.width * window.columns.stride);
  }
  // in floats
  Index weights_per_pixel() const { return checked_multiply(gemm_shape.depth, gemm_shape.column_count); }
  Index output_image_size() const { return pixel_count * output_shape.channels; }
  double estimate_cycles_per_pixel() const { return 100 + estimate_gemm_cycles(gemm_shape); }
};

Kernel create_locally_connected_kernel(Call& call) {
  const In x = call.input("x");
  const Out y = call.output("y");
  const LocalPatches geometry(call, x.shape(), "x", y.shape(), "y");
  const In weight =
      call.input("weight", checked_multiply(geometry.pixel_count, geometry.weights_per_pixel()));
  const In bias = call.optional_input("bias", geometry.output_image_size());
  const ParallelRange parallel_range =
      call.create_parallel_range(geometry.pixel_count, geometry.estimate_cycles_per_pixel());
  call.reserve_scratch(gemm_scratch_size);
  return [=, filters = geometry.gemm_shape.column_count](Context& context) {
    parallel_range.run(context, [&](Range pixel_range, float* scratch) {
      for (Index pixel = pixel_range.begin; pixel < pixel_range.end; ++pixel) {
        gemm(GatheredMatrix{x.data() + geometry.get_patch_offset(pixel), geometry.image_offsets.data(),
                            geometry.patch_offsets.data()},
             UnpackedMatrix{weight.data() + pixel * geometry.weights_per_pixel(), filters, 1},
             OutputMatrix{y.data(), geometry.output_image_size(), {.bias = bias.data()}}.slice_from(
                 0, pixel * filters),
             geometry.gemm_shape, scratch);
      }
    });
  };
}

Kernel create_locally_connected_weight_gradient_kernel(Call& call) {
  const In x = call.input("x");
  const In upstream = call.input("upstream");
  const LocalPatches geometry(call, x.shape(), "x", upstream.shape(), "upstream");
  const GradientSink weight(call, "weight",
                            checked_multiply(geometry.pixel_count, geometry.weights_per_pixel()));
  validate_sink(call, static_cast<bool>(weight), "weight");
  const ParallelRange parallel_range = call.create_parallel_range(
      geometry.pixel_count, geometry.estimate_cycles_per_pixel() +
                                weight.cycles_per_item() * static_cast<double>(geometry.weights_per_pixel()));
  call.reserve_scratch(gemm_scratch_size + geometry.weights_per_pixel());
  return [=, filters = geometry.gemm_shape.column_count](Context& context) {
    parallel_range.run(context, [&](Range pixel_range, float* scratch) {
      float* const sums = scratch + gemm_scratch_size;
      for (Index pixel = pixel_range.begin; pixel < pixel_range.end; ++pixel) {
        gemm(GatheredMatrix{x.data() + geometry.get_patch_offset(pixel), geometry.patch_offsets.data(),
                            geometry.image_offsets.data()},
             UnpackedMatrix{upstream.data() + pixel * filters, geometry.output_image_size(), 1},
             OutputMatrix{sums, filters}, {geometry.gemm_shape.depth, filters, geometry.gemm_shape.row_count},
             scratch);
        weight.apply_gradient(context,
                              {sums, pixel * geometry.weights_per_pixel(), geometry.weights_per_pixel()});
      }
    });
  };
}

// Patches overlap, so the batch is partitioned across threads, and each image's patches are accumulated in
// order.
Kernel create_locally_connected_input_gradient_kernel(Call& call) {
  const In upstream = call.input("upstream");
  const Out y = call.output("y");
  const LocalPatches geometry(call, y.shape(), "y", upstream.shape(), "upstream");
  const In weight =
      call.input("weight", checked_multiply(geometry.pixel_count, geometry.weights_per_pixel()));
  const int thread_count =
      call.request_threads(geometry.estimate_cycles_per_pixel() * static_cast<double>(geometry.pixel_count));
  const Partition chunks(geometry.input_shape.batch_size,
                         round_up(ceil_div(geometry.input_shape.batch_size, 2 * strip_rows), thread_count));
  const Index depth = geometry.gemm_shape.depth;
  call.reserve_scratch(gemm_scratch_size + checked_multiply(chunks.max_chunk_size(), depth));
  return [=, filters = geometry.gemm_shape.column_count](Context& context) {
    context.team.parallel_for(chunks.chunk_count(), thread_count, [&](Index chunk, float* scratch) {
      const Range image_range = chunks[chunk];
      float* const patches = scratch + gemm_scratch_size;
      zero_floats(y.data() + geometry.image_offsets[image_range.begin],
                  geometry.input_shape.get_offset(image_range.size(), 0));
      for (Index pixel = 0; pixel < geometry.pixel_count; ++pixel) {
        gemm(StridedMatrix{upstream.data(), geometry.output_image_size(), 1}.slice_from(image_range.begin,
                                                                                        pixel * filters),
             UnpackedMatrix{weight.data() + pixel * geometry.weights_per_pixel(), 1, filters},
             OutputMatrix{patches, depth}, {image_range.size(), depth, filters}, scratch);
        float* const origin = y.data() + geometry.get_patch_offset(pixel);
        for (Index image = image_range.begin; image < image_range.end; ++image) {
          for (Index first = 0; first < depth; first += geometry.patch_row_size()) {
            const float* source = patches + (image - image_range.begin) * depth + first;
            float* destination = origin + geometry.image_offsets[image] + geometry.patch_offsets[first];
            for_each_vector(geometry.patch_row_size(), [&](Index index, auto access) FASTNN_INLINE_LAMBDA {
              access.store(destination + index,
                           access.load(destination + index) + access.load(source + index));
            });
          }
        }
      }
    });
  };
}

}  // namespace

void add_locally_connected_kernels(Registry& registry) {
  registry["locally_connected"] = create_locally_connected_kernel;
  registry["locally_connected_weight_gradient"] = create_locally_connected_weight_gradient_kernel;
  registry["locally_connected_input_gradient"] = create_locally_connected_input_gradient_kernel;
}

}  // namespace fastnn::FASTNN_ISA
