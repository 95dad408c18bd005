// Reads and writes at int32 indices along the middle axis of row-major (outer, middle, inner) tensors:
//
//     gather        y[o, m, i] = x[o, indices[o, m, i], i]
//     scatter_add   y = addend or 0, and then y[o, indices[o, m, i], i] += x[o, m, i] in the order of m
//     segment_max   y[o, s, i] = the first maximum or NaN of x[o, m, i] over the m with indices[o, m] = s,
//                   and argmax[o, s, i] = that m. Both are 0 if there is no such m.
//
// `indices` broadcasts along the outer and inner axes. All tensors may be ragged, and y may alias addend.
#include "kernels/common/axes.h"
#include "kernels/common/row_prefetch.h"
#include "kernels/registry.h"
#include "simd/row_operations.h"

namespace fastnn::FASTNN_ISA {
namespace {

// The indices of a call, the tensor `table` that they point into, and `items`, which has a row for each.
class IndexedAxes {
 public:
  IndexedAxes(const Call& call, const Axes& table, const Axes& items)
      : table(table),
        items(items),
        indices_(call.input<std::int32_t>("indices")),
        index_axes_(call, indices_, "indices") {
    call.require(table.outer == items.outer && table.inner == items.inner, "'x' and 'y' have outer sizes ",
                 table.outer, " and ", items.outer, " and inner sizes ", table.inner, " and ", items.inner,
                 ", expected equal ones");
    bool is_match = (index_axes_.outer == 1 || index_axes_.outer == items.outer) &&
                    (index_axes_.inner == 1 || index_axes_.inner == items.inner);
    const Index checked_count = items.is_ragged() || index_axes_.is_ragged() ? items.outer : 1;
    for (Index outer = 0; is_match && outer < checked_count; ++outer) {
      is_match = index_axes_.get_length(index_axes_.outer == 1 ? 0 : outer) == items.get_length(outer);
    }
    call.require(is_match, "'indices' has shape ", indices_.shape(), ", expected one that broadcasts to (",
                 items.outer, ", ", items.mean_length(), ", ", items.inner, ")");
  }

  Axes table;
  Axes items;

  // Whether one index selects a whole row of `inner` elements.
  bool selects_rows() const { return index_axes_.inner == 1; }
  bool has_one_index_per_row() const {
    return items.inner == 1 && !items.is_ragged() && items.mean_length() == 1 &&
           indices_.size() == items.outer;
  }
  const std::int32_t* get_indices(Index outer) const {
    return indices_.data() + (index_axes_.outer == 1 ? 0 : index_axes_.get_start(outer) * index_axes_.inner);
  }
  double estimate_row_cycles() const {
    const double access_cycles = should_prefetch_rows(table.row_count() * table.inner) ? 10 : 2;
    return selects_rows() && items.inner > 1 ? access_cycles + estimate_copy_cycles(items.inner)
                                             : access_cycles * static_cast<double>(items.inner);
  }

 private:
  IndicesIn indices_;
  Axes index_axes_;
};

// destination[k] = source[indices[k] * stride + k * step], where each index is in [0, length). Scalar loads
// overlap more cache misses than a vector gather does.
FASTNN_INLINE void gather_elements(const float* source, Index length, Index stride, Index step,
                                   const std::int32_t* indices, Index count, float* destination) {
#pragma GCC unroll 4
  for (Index k = 0; k < count; ++k) {
    destination[k] = source[validate_index(indices[k], length, "indices") * stride + k * step];
  }
}

FASTNN_INLINE void gather_rows(const float* source, Index length, Index inner, const std::int32_t* indices,
                               Range rows, float* destination) {
  const auto get_row = [=](Index row) {
    return source + validate_index(indices[row], length, "indices") * inner;
  };
  const bool prefetches = should_prefetch_rows(length * inner);
  for (Index row = rows.begin; row < rows.end; ++row) {
    if (prefetches) {
      prefetch_row(get_row(std::min(row + indexed_row_lookahead, rows.end - 1)), inner);
    }
    copy_floats(get_row(row), destination + row * inner, inner);
  }
}

// One element for each outer index, such as the value of each row's action. The loop is short, so that many
// cache misses overlap.
void gather_one_per_row(const float* x, const Axes table, const std::int32_t* indices, Range rows, float* y) {
  for (Index row = rows.begin; row < rows.end; ++row) {
    y[row] = x[table.get_start(row) + validate_index(indices[row], table.get_length(row), "indices")];
  }
}

Kernel create_gather_kernel(Call& call) {
  const In x = call.input("x");
  const Out y = call.output("y");
  const IndexedAxes axes(call, Axes(call, x, "x"), Axes(call, y, "y"));
  const ParallelRange parallel_range =
      call.create_parallel_range(axes.items.row_count(), axes.estimate_row_cycles());
  return [=, inner = axes.items.inner](Context& context) {
    parallel_range.run(context, [&](Range all_rows, float*) {
      if (axes.has_one_index_per_row()) {
        gather_one_per_row(x.data(), axes.table, axes.get_indices(0), all_rows, y.data());
        return;
      }
      axes.items.for_each_segment(all_rows, [&](Index outer, Range rows) FASTNN_INLINE_LAMBDA {
        const float* source = x.data() + axes.table.get_start(outer) * inner;
        float* destination = y.data() + axes.items.get_start(outer) * inner;
        const std::int32_t* indices = axes.get_indices(outer);
        const Index length = axes.table.get_length(outer);
        if (inner == 1) {
          gather_elements(source, length, 1, 0, indices + rows.begin, rows.size(), destination + rows.begin);
        } else if (axes.selects_rows()) {
          gather_rows(source, length, inner, indices, rows, destination);
        } else {
          for (Index row = rows.begin; row < rows.end; ++row) {
            gather_elements(source, length, inner, 1, indices + row * inner, inner,
                            destination + row * inner);
          }
        }
      });
    });
  };
}

// The tasks of a scatter. Each owns a block of the output and visits the items of that block in their order,
// so no result depends on the partition.
class ScatterTasks {
 public:
  ScatterTasks(Call& call, const IndexedAxes& axes) : axes_(axes) {
    // Every task scans all indices of its outer index. For single elements, that costs as much as adding
    // them, unless the output misses L2.
    constexpr Index min_shared_scan_length = Index{1} << 17;
    const Axes& table = axes.table;
    const double cycles = static_cast<double>(axes.items.row_count()) * axes.estimate_row_cycles() +
                          estimate_copy_cycles(table.row_count() * table.inner);
    const bool is_divisible =
        table.inner > 1 || table.mean_length() >= min_shared_scan_length || call.threading.force_parallel;
    const Index part_count = is_divisible ? ceil_div(call.request_threads(cycles), table.outer) : 1;
    columns_ = Partition(table.inner, axes.selects_rows() ? 1 : part_count, cache_line_floats);
    part_count_ = axes.selects_rows() ? part_count : columns_.chunk_count();
    parallel_range_ = call.create_parallel_range(table.outer * part_count_,
                                                 cycles / static_cast<double>(table.outer * part_count_));
  }

  // Calls body(outer, rows, columns) for each block of the output.
  template <class Body>
  void run(Context& context, const Body& body) const {
    parallel_range_.run(context, [&](Range tasks, float*) {
      for (Index task = tasks.begin; task < tasks.end; ++task) {
        const Index outer = part_count_ == 1 ? task : task / part_count_;
        Range rows{0, axes_.table.get_length(outer)};
        Range columns{0, axes_.table.inner};
        if (const Index part = task - outer * part_count_; !axes_.selects_rows()) {
          columns = columns_[part];
        } else if (part_count_ > 1) {
          rows = {rows.end * part / part_count_, rows.end * (part + 1) / part_count_};
        }
        body(outer, rows, columns);
      }
    });
  }

  // Calls body(item row, table row) for each index of `outer` that is in `rows`. `items` and `table` are the
  // first rows of `outer`, from which it prefetches.
  template <class Body>
  FASTNN_INLINE void for_each_item(Index outer, Range rows, const float* items, const float* table,
                                   const Body& body) const {
    const std::int32_t* indices = axes_.get_indices(outer);
    const Index count = axes_.items.get_length(outer);
    const Index length = axes_.table.get_length(outer);
    const Index inner = axes_.table.inner;
    const bool prefetches = inner > 1 && should_prefetch_rows((count + length) * inner);
    if (!prefetches && rows.size() == length) {
      for (Index item = 0; item < count; ++item) {
        body(item, validate_index(indices[item], length, "indices"));
      }
      return;
    }
    // The items are selected first, without a branch, since it would be unpredictable.
    const auto owned_count = static_cast<std::uint64_t>(rows.size());
    std::array<std::int32_t, 1024> selected;  // NOLINT(*-member-init): written before it is read
    for (Index first = 0; first < count; first += std::ssize(selected)) {
      Index selected_count = 0;
      for (Index item = first; item < std::min(first + std::ssize(selected), count); ++item) {
        const auto offset =
            static_cast<std::uint64_t>(validate_index(indices[item], length, "indices") - rows.begin);
        selected[selected_count] = static_cast<std::int32_t>(item);
        selected_count += offset < owned_count ? 1 : 0;
      }
      for (Index k = 0; k < selected_count; ++k) {
        if (prefetches) {
          const Index next = selected[std::min(k + indexed_row_lookahead, selected_count - 1)];
          prefetch_row(items + next * inner, inner);
          prefetch_row(table + indices[next] * inner, inner);
        }
        body(selected[k], indices[selected[k]]);
      }
    }
  }

 private:
  IndexedAxes axes_;
  Partition columns_;
  Index part_count_ = 1;  // for each outer index
  ParallelRange parallel_range_;
};

// Copies a block of `source`, or zeros if it is null. Rows are `inner` floats apart.
FASTNN_INLINE void initialize_block(const float* source, Range rows, Range columns, Index inner,
                                    float* destination) {
  const bool is_contiguous = columns.size() == inner;
  const Index count = is_contiguous ? rows.size() * inner : columns.size();
  for (Index row = rows.begin; row < (is_contiguous ? rows.begin + 1 : rows.end); ++row) {
    const Index offset = row * inner + columns.begin;
    if (source == nullptr) {
      zero_floats(destination + offset, count);
    } else if (source != destination) {
      copy_floats(source + offset, destination + offset, count);
    }
  }
}

Kernel create_scatter_add_kernel(Call& call) {
  const In x = call.input("x");
  const Out y = call.output("y");
  const In addend = call.optional_input("addend", y.size());
  const IndexedAxes axes(call, Axes(call, y, "y"), Axes(call, x, "x"));
  return [=, tasks = ScatterTasks(call, axes), inner = axes.table.inner](Context& context) {
    tasks.run(context, [&](Index outer, Range rows, Range columns) FASTNN_INLINE_LAMBDA {
      const Index origin = axes.table.get_start(outer) * inner;
      const float* source = x.data() + axes.items.get_start(outer) * inner;
      float* destination = y.data() + origin;
      initialize_block(addend ? addend.data() + origin : nullptr, rows, columns, inner, destination);
      if (inner == 1) {
        tasks.for_each_item(outer, rows, source, destination,
                            [=](Index item, Index row) { destination[row] += source[item]; });
      } else if (axes.selects_rows()) {
        tasks.for_each_item(outer, rows, source, destination, [=](Index item, Index row) {
          add_scaled(source + item * inner, 1.0F, destination + row * inner, inner);
        });
      } else {
        const std::int32_t* indices = axes.get_indices(outer);
        for (Index first = 0; first < axes.items.get_length(outer) * inner; first += inner) {
          for (Index column = columns.begin; column < columns.end; ++column) {
            destination[validate_index(indices[first + column], rows.end, "indices") * inner + column] +=
                source[first + column];
          }
        }
      }
    });
  };
}

Kernel create_segment_max_kernel(Call& call) {
  const In x = call.input("x");
  const Out y = call.output("y");
  const IndicesOut argmax = call.output<std::int32_t>("argmax", y.size());
  const IndexedAxes axes(call, Axes(call, y, "y"), Axes(call, x, "x"));
  call.require(axes.selects_rows(), "'indices' has several columns, expected one index for each row of 'x'");
  return [=, tasks = ScatterTasks(call, axes), inner = axes.table.inner](Context& context) {
    tasks.run(context, [&](Index outer, Range rows, Range columns) {
      const float* source = x.data() + axes.items.get_start(outer) * inner;
      float* maxima = y.data() + axes.table.get_start(outer) * inner;
      std::int32_t* positions = argmax.data() + axes.table.get_start(outer) * inner;
      initialize_block(nullptr, rows, columns, inner, maxima);
      std::fill_n(positions + rows.begin * inner, rows.size() * inner, -1);
      tasks.for_each_item(outer, rows, source, maxima, [=](Index item, Index row) {
        for_each_vector(inner, [=](Index column, auto access) FASTNN_INLINE_LAMBDA {
          const Index offset = row * inner + column;
          const Vector value = access.load(source + item * inner + column);
          const Vector maximum = access.load(maxima + offset);
          const IntVector position = load_integers(access, positions + offset);
          const Mask is_new = (!(value <= maximum) && !xsimd::isnan(maximum)) ||
                              xsimd::batch_bool_cast<float>(position < IntVector(0));
          access.store(maxima + offset, xsimd::select(is_new, value, maximum));
          store_integers(
              access, positions + offset,
              xsimd::select(xsimd::batch_bool_cast<std::int32_t>(is_new), broadcast_index(item), position));
        });
      });
      for_each_vector({rows.begin * inner, rows.end * inner}, [=](Index index, auto access) {
        store_integers(access, positions + index,
                       xsimd::max(load_integers(access, positions + index), IntVector(0)));
      });
    });
  };
}

}  // namespace

void add_gather_kernels(Registry& registry) {
  registry["gather"] = create_gather_kernel;
  registry["scatter_add"] = create_scatter_add_kernel;
  registry["segment_max"] = create_segment_max_kernel;
}

}  // namespace fastnn::FASTNN_ISA
