// Data movement along the middle axis of row-major (outer, middle, inner) tensors, which may be ragged:
//
//     repeat        y[o, m, i] = x[o, i]
//     slice_pad     y[o, m, i] = x[o, start + m * step, i]
//     concatenate   y[o, :, i] = (x0[o, :, i], x1[o, :, i], ...)
//     transpose     y[o, c, r, i] = x[o, r, c, i]
//     densify       y[o, indices[o, m]] = the sum of values[o, m]
//
// y is overwritten. "slice_indices" is "slice_pad" for int32, with a fill of zero.
#include "base/buffer.h"
#include "kernels/common/axes.h"
#include "kernels/registry.h"
#include "simd/transpose.h"

namespace fastnn::FASTNN_ISA {
namespace {

// destination[k] = row[(first + k) % inner] * scale
FASTNN_INLINE void repeat_row(const float* row, Index inner, float scale, Index first, Index count,
                              float* destination) {
  // A short row is computed only once or twice. The remainder is copied from it, doubling the length each
  // time.
  const Index computed_count = inner < 4 * lanes ? std::min(count, inner) : count;
  for (Index written_count = 0, index = first; written_count < computed_count;
       written_count += inner - index, index = 0) {
    for_each_vector(std::min(inner - index, computed_count - written_count), [&](Index offset, auto access) {
      access.store(destination + written_count + offset, access.load(row + index + offset) * Vector(scale));
    });
  }
  for (Index written_count = computed_count; written_count < count; written_count *= 2) {
    copy_floats(destination, destination + written_count, std::min(written_count, count - written_count));
  }
}

Kernel create_repeat_kernel(Call& call) {
  const Out y = call.output("y");
  const Axes axes(call, y, "y");
  const In x = call.input("x", axes.outer * axes.inner);
  const ParallelRange parallel_range = call.create_parallel_range(y.size(), 2.0 / lanes, cache_line_floats);
  return [=, is_mean = call.get_flag("mean")](Context& context) {
    parallel_range.run(context, [&](Range values, float*) {
      repeat_values(axes, x.data(), is_mean, values, y.data() + values.begin);
    });
  };
}

// Whether rows are so short, such as the coordinates of points, that a loop over each column is faster than a
// copy of each row.
bool has_short_rows(const Axes& axes) {
  constexpr Index max_length = 4;
  return !axes.is_ragged() && axes.inner == 1 && axes.mean_length() <= max_length;
}

// destination[o, m] = source[o, start + m], for those `elements` of `destination` that have a source. The
// rows have `length` and `source_length` elements, which may be integers.
void copy_columns(const float* source, Index source_length, Index start, float* destination, Index length,
                  Range elements) {
  for (Index column = std::max<Index>(-start, 0); column < std::min(length, source_length - start);
       ++column) {
    const Index end = (elements.end - column + length - 1) / length;
    for (Index row = (elements.begin - column + length - 1) / length; row < end; ++row) {
      std::memcpy(destination + row * length + column, source + row * source_length + start + column,
                  sizeof(float));
    }
  }
}

// y[o, m, i] = x[o, start + m * step, i], or "fill" if that index is outside x: a slice, a padding, or both.
// If "transposed", y[o, start + m * step, i] = x[o, m, i]. Any `Element` of four bytes is copied as a float.
template <class Element>
class SlicePad {
 public:
  explicit SlicePad(Call& call)
      : x_(call.input<Element>("x").template reinterpret_as<const float>()),
        y_(call.output<Element>("y").template reinterpret_as<float>()),
        input_axes_(call, x_, "x"),
        output_axes_(call, y_, "y"),
        starts_(call.get_integers_per_sequence("start", output_axes_.outer)),
        stride_(call.get_integer("step", -max_size)),
        fill_value_(std::is_same_v<Element, float> ? call.get_float("fill", 0) : 0),
        is_transposed_(call.get_flag("transposed")),
        parallel_range_(call.create_parallel_range(
            output_axes_.row_count(), stride_ == 1 ? 2.0 * static_cast<double>(output_axes_.inner) / lanes
                                                   : 4 + estimate_copy_cycles(output_axes_.inner))) {
    call.require(input_axes_.outer == output_axes_.outer && input_axes_.inner == output_axes_.inner,
                 "'y' has outer size ", output_axes_.outer, " and inner size ", output_axes_.inner,
                 ", expected ", input_axes_.outer, " and ", input_axes_.inner, " to match 'x'");
    call.require(stride_ != 0, "'step' is 0, expected a nonzero integer");
  }

  void operator()(Context& context) const {
    const bool is_by_column =
        has_short_rows(output_axes_) && !input_axes_.is_ragged() && stride_ == 1 && starts_.size() == 1;
    parallel_range_.run(context, [&](Range rows, float*) {
      if (is_by_column) {
        fill_floats(y_.data() + rows.begin, rows.size(), fill_value_);
        copy_columns(x_.data(), input_axes_.mean_length(), is_transposed_ ? -starts_[0] : starts_[0],
                     y_.data(), output_axes_.mean_length(), rows);
        return;
      }
      output_axes_.for_each_segment(rows, [&](Index outer, Range part) FASTNN_INLINE_LAMBDA {
        const Index start = starts_[starts_.size() > 1 ? outer : 0];
        const float* source = x_.data() + input_axes_.get_start(outer) * output_axes_.inner;
        float* destination = y_.data() + output_axes_.get_start(outer) * output_axes_.inner;
        if (stride_ == 1) {
          copy_contiguous_rows(source, input_axes_.get_length(outer), is_transposed_ ? -start : start, part,
                               destination);
        } else {
          copy_strided_rows(source, input_axes_.get_length(outer), start, part, destination);
        }
      });
    });
  }

 private:
  FASTNN_INLINE void copy_contiguous_rows(const float* source, Index length, Index start, Range part,
                                          float* destination) const {
    const Index inner = output_axes_.inner;
    const Index first = std::clamp(-start, part.begin, part.end);
    const Index end = std::clamp(length - start, first, part.end);
    fill_floats(destination + part.begin * inner, (first - part.begin) * inner, fill_value_);
    if (end > first) {
      copy_span(source + (first + start) * inner, destination + first * inner, (end - first) * inner);
    }
    fill_floats(destination + end * inner, (part.end - end) * inner, fill_value_);
  }

  void copy_strided_rows(const float* source, Index length, Index start, Range part,
                         float* destination) const {
    const Index inner = output_axes_.inner;
    fill_floats(destination + part.begin * inner, part.size() * inner, fill_value_);
    const Range iteration_range = is_transposed_ ? Range{0, length} : part;
    for (Index m = iteration_range.begin; m < iteration_range.end; ++m) {
      const Index source_row = is_transposed_ ? m : start + m * stride_;
      const Index destination_row = is_transposed_ ? start + m * stride_ : m;
      if (source_row < 0 || source_row >= length || destination_row < part.begin ||
          destination_row >= part.end) {
        continue;
      }
      if (inner == 1) {
        std::memcpy(destination + destination_row, source + source_row, sizeof(Element));
      } else {
        copy_floats(source + source_row * inner, destination + destination_row * inner, inner);
      }
    }
  }

  In x_;
  Out y_;
  Axes input_axes_;
  Axes output_axes_;
  std::vector<Index> starts_;
  Index stride_;
  float fill_value_;
  bool is_transposed_;
  ParallelRange parallel_range_;
};

// Concatenates the inputs "0", "1", ... along the middle axis.
Kernel create_concatenate_kernel(Call& call) {
  const Out y = call.output("y");
  const Axes output_axes(call, y, "y");
  std::vector<std::pair<In, Axes>> inputs;
  for (std::size_t input_index = 0; input_index < call.input_count(); ++input_index) {
    const std::string name = std::to_string(input_index);
    const In x = call.input(name);
    const Axes& axes = inputs.emplace_back(x, Axes(call, x, name.c_str())).second;
    call.require(axes.outer == output_axes.outer && axes.inner == output_axes.inner, "input '", name,
                 "' has outer size ", axes.outer, " and inner size ", axes.inner, ", expected ",
                 output_axes.outer, " and ", output_axes.inner, " to match 'y'");
    call.require(output_axes.is_ragged() || !axes.is_ragged(), "'y' has the fixed shape ", y.shape(),
                 ", expected ragged sequences to match input '", name, "'");
  }
  for (Index outer = 0; outer < (output_axes.is_ragged() ? output_axes.outer : 1); ++outer) {
    Index length = 0;
    for (const auto& [x, axes] : inputs) {
      length += axes.get_length(outer);
    }
    call.require(length == output_axes.get_length(outer), "'y' has length ", output_axes.get_length(outer),
                 " at outer index ", outer, ", expected ", length, ", the sum of the input lengths");
  }
  const ParallelRange parallel_range = call.create_parallel_range(
      output_axes.row_count(), 2.0 * static_cast<double>(output_axes.inner) / lanes);
  return [=](Context& context) {
    parallel_range.run(context, [&](Range rows, float*) {
      if (has_short_rows(output_axes)) {
        Index offset = 0;
        for (const auto& [x, axes] : inputs) {
          copy_columns(x.data(), axes.mean_length(), -offset, y.data(), output_axes.mean_length(), rows);
          offset += axes.mean_length();
        }
        return;
      }
      output_axes.for_each_segment(rows, [&](Index outer, Range segment) FASTNN_INLINE_LAMBDA {
        Index offset = 0;
        for (const auto& [x, axes] : inputs) {
          const Index first = std::max(segment.begin, offset);
          const Index end = std::min(segment.end, offset + axes.get_length(outer));
          if (end > first) {
            copy_span(x.data() + (axes.get_start(outer) + first - offset) * output_axes.inner,
                      y.data() + (output_axes.get_start(outer) + first) * output_axes.inner,
                      (end - first) * output_axes.inner);
          }
          offset += axes.get_length(outer);
        }
      });
    });
  };
}

// y[o, c, r, i] = x[o, r, c, i], in blocks that stay in L1.
Kernel create_transpose_kernel(Call& call) {
  const In x = call.input("x");
  const Out y = call.output("y", x.size());
  call.require(x.shape().size() == 4, "'x' has shape ", x.shape(),
               ", expected (outer, rows, columns, inner)");
  const Index height = x.shape()[1];
  const Index width = x.shape()[2];
  const Index inner = x.shape()[3];
  const Index block_size = inner == 1 ? 64 : 16;
  const Partition rows = Partition::create_with_max_chunk_size(height, block_size, transpose_tile_size);
  const Partition columns = Partition::create_with_max_chunk_size(width, block_size, transpose_tile_size);
  const Index block_count = rows.chunk_count() * columns.chunk_count();
  const ParallelRange parallel_range = call.create_parallel_range(
      x.shape()[0] * block_count,
      2 * estimate_copy_cycles(rows.max_chunk_size() * columns.max_chunk_size() * inner));
  return [=](Context& context) {
    parallel_range.run(context, [&](Range tasks, float*) {
      for (Index task = tasks.begin; task < tasks.end; ++task) {
        const Range row_range = rows[task % rows.chunk_count()];
        const Range column_range = columns[task % block_count / rows.chunk_count()];
        const Index origin = task / block_count * height * width;
        const float* source = x.data() + (origin + row_range.begin * width + column_range.begin) * inner;
        float* destination = y.data() + (origin + column_range.begin * height + row_range.begin) * inner;
        if (inner == 1) {
          transpose(source, width, destination, height, row_range.size(), column_range.size());
          continue;
        }
        for (Index column = 0; column < column_range.size(); ++column) {
          for (Index row = 0; row < row_range.size(); ++row) {
            copy_floats(source + (row * width + column) * inner,
                        destination + (column * height + row) * inner, inner);
          }
        }
      }
    });
  };
}

// Converts sparse rows of ("indices", "values") pairs to dense rows. Values with the same index are summed.
Kernel create_densify_kernel(Call& call) {
  const In values = call.input("values");
  const IndicesIn indices = call.input<std::int32_t>("indices", values.size());
  const Out y = call.output("y");
  const Axes axes(call, values, "values");
  call.require(axes.inner == 1 && axes.outer == y.row_count(), "'values' has ", axes.outer,
               " sequences of width ", axes.inner, ", expected ", y.row_count(),
               " of width 1, one per row of 'y'");
  const ParallelRange parallel_range = call.create_parallel_range(
      axes.outer, estimate_copy_cycles(y.column_count()) + 4.0 * static_cast<double>(axes.mean_length()));
  return [=](Context& context) {
    parallel_range.run(context, [&](Range rows, float*) {
      for (Index row = rows.begin; row < rows.end; ++row) {
        float* destination = y.data() + row * y.column_count();
        zero_floats(destination, y.column_count());
        for (Index index = axes.get_start(row); index < axes.get_start(row + 1); ++index) {
          destination[validate_index(indices.data()[index], y.column_count(), "indices")] +=
              values.data()[index];
        }
      }
    });
  };
}

}  // namespace

void repeat_values(const Axes& axes, const float* x, bool is_mean, Range values, float* destination) {
  const Index inner = axes.inner;
  axes.for_each_segment(
      {values.begin / inner, ceil_div(values.end, inner)}, [&](Index outer, Range part) FASTNN_INLINE_LAMBDA {
        const Index origin = (axes.get_start(outer) + part.begin) * inner;
        const Index first = std::max(origin, values.begin);
        const Index count = std::min(origin + part.size() * inner, values.end) - first;
        const float scale = is_mean ? 1.0F / static_cast<float>(axes.get_length(outer)) : 1.0F;
        if (inner == 1) {
          fill_floats(destination + (first - values.begin), count, x[outer] * scale);
        } else {
          repeat_row(x + outer * inner, inner, scale, first - origin, count,
                     destination + (first - values.begin));
        }
      });
}

void add_layout_kernels(Registry& registry) {
  registry["repeat"] = create_repeat_kernel;
  registry["slice_pad"] = create_kernel<SlicePad<float>>;
  registry["slice_indices"] = create_kernel<SlicePad<std::int32_t>>;
  registry["concatenate"] = create_concatenate_kernel;
  registry["transpose"] = create_transpose_kernel;
  registry["densify"] = create_densify_kernel;
}

}  // namespace fastnn::FASTNN_ISA
