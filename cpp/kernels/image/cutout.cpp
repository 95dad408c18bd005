// y = x, except for "fill" in one rectangle of "size" in each channels-last image.
//
// The rectangle's center is uniform over the image, so it may extend past the edges (DeVries and Taylor
// 2017). y may alias x. The gradient is the same kernel with a "fill" of zero.
#include "kernels/common/axes.h"
#include "kernels/common/dropout.h"
#include "kernels/convolution/window.h"
#include "kernels/image/random_draws.h"
#include "kernels/registry.h"

namespace fastnn::FASTNN_ISA {
namespace {

Range draw_cutout_range(RandomDraws& draws, Index size, Index length) {
  const Index first = draws.draw_index(length) - size / 2;
  return {std::max<Index>(first, 0), std::min(first + size, length)};
}

Kernel create_cutout_kernel(Call& call) {
  const In x = call.input("x");
  const Out y = call.output("y", x.size());
  const ImageShape images(call, y.shape(), "y");
  const SampleKeys keys(call, y);
  const ParallelRange parallel_range =
      call.create_parallel_range(images.batch_size, estimate_copy_cycles(keys.sample_size()));
  return [=, size = call.get_integers("size", 2, 1), fill_value = call.get_float("fill")](Context& context) {
    parallel_range.run(context, [&](Range range, float*) {
      for (Index image = range.begin; image < range.end; ++image) {
        if (const Index offset = images.get_offset(image, 0); x.data() != y.data()) {
          copy_span(x.data() + offset, y.data() + offset, keys.sample_size());
        }
        RandomDraws draws(keys.get_key(context, image));
        const Range rows = draw_cutout_range(draws, size[0], images.height);
        const Range columns = draw_cutout_range(draws, size[1], images.width);
        for (Index row = rows.begin; row < rows.end; ++row) {
          fill_floats(y.data() + images.get_offset(image, row, columns.begin),
                      columns.size() * images.channels, fill_value);
        }
      }
    });
  };
}

}  // namespace

void add_cutout_kernels(Registry& registry) { registry["cutout"] = create_cutout_kernel; }

}  // namespace fastnn::FASTNN_ISA
