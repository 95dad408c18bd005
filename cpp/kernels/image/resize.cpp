// y[n, i, j, c] = the sum over a and b of rows[i, a] * columns[j, b] * x[n, a, b, c]
//
// `rows` and `columns` are the sparse matrices of linear interpolation, with PyTorch's coordinates. With
// "nearest", they select the pixel that contains each output pixel's center. If "transposed", they are the
// transposes of the matrices that resize y to the size of x. y is overwritten.
#include <cmath>
#include <map>
#include <numeric>

#include "kernels/image/pixels.h"
#include "kernels/registry.h"

namespace fastnn::FASTNN_ISA {
namespace {

struct ResizeTap {
  Index offset;  // of the source, in floats
  float weight;
};

// The matrix of one axis, in compressed sparse row format.
class ResizeAxis {
 public:
  // `stride` is the number of floats between two input positions.
  ResizeAxis(const Call& call, Index input_length, Index output_length, Index stride)
      : starts_(output_length + 1) {
    const bool is_transposed = call.get_flag("transposed");
    const bool aligns_corners = call.get_flag("align_corners");
    const bool is_nearest = call.get_flag("nearest");
    const Index source_length = is_transposed ? output_length : input_length;
    const Index resized_length = is_transposed ? input_length : output_length;
    std::multimap<Index, ResizeTap> entries;  // by output, in the order of insertion
    for (Index resized = 0; resized < resized_length; ++resized) {
      const double center = (static_cast<double>(resized) + 0.5) * static_cast<double>(source_length) /
                            static_cast<double>(resized_length);
      const double aligned = static_cast<double>(resized) * static_cast<double>(source_length - 1) /
                             static_cast<double>(std::max<Index>(resized_length - 1, 1));
      const double linear = aligns_corners ? aligned : std::max(center - 0.5, 0.0);
      const double position = is_nearest ? std::floor(center) : linear;
      const Index first = std::min(static_cast<Index>(position), source_length - 1);
      const Index second = is_nearest ? first : std::min(first + 1, source_length - 1);
      const double fraction = first == second ? 0 : position - static_cast<double>(first);
      for (const auto& [source, weight] : {std::pair(first, 1 - fraction), std::pair(second, fraction)}) {
        entries.emplace(is_transposed ? source : resized,
                        ResizeTap{(is_transposed ? resized : source) * stride, static_cast<float>(weight)});
      }
    }
    for (const auto& [output, tap] : entries) {
      ++starts_[output + 1];
      taps_.push_back(tap);
    }
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
  }

  // Returns a function of `source` and an access: the weighted sum for `output`. Without transposition, every
  // output has two taps.
  template <bool IsTransposed>
  FASTNN_INLINE auto bind_output(Index output) const {
    if constexpr (IsTransposed) {
      return [begin = taps_.data() + starts_[output], end = taps_.data() + starts_[output + 1]](
                 const float* source, auto access) FASTNN_INLINE_LAMBDA {
        Vector sum(0.0F);
        for (const ResizeTap* tap = begin; tap != end; ++tap) {
          sum = xsimd::fma(access.load(source + tap->offset), Vector(tap->weight), sum);
        }
        return sum;
      };
    } else {
      return [first = taps_[2 * output], second = taps_[2 * output + 1]](const float* source, auto access)
                 FASTNN_INLINE_LAMBDA {
                   return xsimd::fma(access.load(source + second.offset), Vector(second.weight),
                                     access.load(source + first.offset) * Vector(first.weight));
                 };
    }
  }

 private:
  std::vector<Index> starts_;
  std::vector<ResizeTap> taps_;
};

// Each output row is interpolated vertically into scratch memory, and horizontally from there.
template <bool IsTransposed>
Kernel create_directed_resize_kernel(Call& call) {
  const ImageOperands images(call);
  const Index channel_count = images.input.channels;
  const Index row_size = images.input.width * channel_count;
  const ResizeAxis rows(call, images.input.height, images.output.height, row_size);
  const ResizeAxis columns(call, images.input.width, images.output.width, channel_count);
  call.reserve_scratch(row_size + lanes);
  const Index vector_count = ceil_div(row_size, lanes) + images.output.width * ceil_div(channel_count, lanes);
  const ParallelRange parallel_range =
      call.create_parallel_range(images.output.batch_size * images.output.height,
                                 (IsTransposed ? 6 : 3) * static_cast<double>(vector_count));
  return [=](Context& context) {
    parallel_range.run(context, [&](Range output_rows, float* scratch) {
      zero_floats(scratch + row_size, lanes);
      for (Index row = output_rows.begin; row < output_rows.end; ++row) {
        for_each_vector(row_size,
                        [scratch, sum_rows = rows.bind_output<IsTransposed>(row % images.output.height),
                         source = images.x.data() + images.input.get_offset(row / images.output.height, 0)](
                            Index index, auto access) FASTNN_INLINE_LAMBDA {
                          FullAccess::store(scratch + index, sum_rows(source + index, access));
                        });
        store_pixels(images.y.data() + images.output.get_offset(0, row), images.output.width, channel_count,
                     [&columns, scratch](Index column) FASTNN_INLINE_LAMBDA {
                       return
                           [scratch, sum_columns = columns.bind_output<IsTransposed>(column)](Index channel)
                               FASTNN_INLINE_LAMBDA { return sum_columns(scratch + channel, FullAccess{}); };
                     });
      }
    });
  };
}

}  // namespace

void add_resize_kernels(Registry& registry) {
  registry["resize"] = [](Call& call) {
    return call.get_flag("transposed") ? create_directed_resize_kernel<true>(call)
                                       : create_directed_resize_kernel<false>(call);
  };
}

}  // namespace fastnn::FASTNN_ISA
