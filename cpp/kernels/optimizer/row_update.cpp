// Optimizer updates of single rows of a (vocabulary, size) table and of its slots. No other row is accessed.
//
// "update_rows" updates the rows of a `RowGradient`, and "row_gradient_norm" returns the L2 norm of one.
// "update_nonzero_rows" takes a stored gradient of the table's shape, and skips its rows of zeros.
#include <cmath>
#include <numeric>

#include "kernels/optimizer/row_gradient.h"
#include "kernels/optimizer/update.h"
#include "kernels/registry.h"
#include "simd/row_operations.h"

namespace fastnn::FASTNN_ISA {
namespace {

using TouchedRows = std::span<const RowGradient::Row>;

// An undo log, to which a row's values are appended before its first update. "journal_flags" has a bit for
// each row that it holds, and the first "journal_length" rows of "journal_indices" and "journal_values" are
// used. Their order depends on the timing of threads, but the table that they restore does not.
class RowJournal {
 public:
  RowJournal(const Call& call, Out table) : table_(table) {
    if (call.has_input("journal_length")) {
      length_ = call.get_state<std::int32_t>("journal_length", 1);
      flags_ = call.get_state<std::int32_t>("journal_flags", ceil_div(table.row_count(), 32))
                   .reinterpret_as<std::uint8_t>();
      indices_ = call.get_state<std::int32_t>("journal_indices", table.row_count());
      values_ = call.get_state("journal_values", table.size());
    }
  }

  // Reserves an entry for each of `rows` that the journal does not hold, and returns their range.
  Range reserve_entries(TouchedRows rows) const {
    std::int32_t count = 0;
    for (const RowGradient::Row row : length_ ? rows : TouchedRows()) {
      count += has_row(row.index) ? 0 : 1;
    }
    if (count == 0) {
      return {};
    }
    const Index first = __atomic_fetch_add(length_.data(), count, __ATOMIC_RELAXED);
    validate_index(first, indices_.size() - count + 1, "journal_length");
    return {first, first + count};
  }

  // Copies `row` to the first of `entries` and consumes that, unless the journal holds the row.
  FASTNN_INLINE void save_row(Index row, Index column_count, Range& entries) const {
    if (entries.size() > 0 && !has_row(row)) {
      flags_.data()[row / 8] |= 1U << (row % 8);
      indices_.data()[entries.begin] = static_cast<std::int32_t>(row);
      copy_floats(table_.data() + row * column_count, values_.data() + entries.begin * column_count,
                  column_count);
      ++entries.begin;
    }
  }

 private:
  static_assert(1 << RowGradient::shared_index_bits == 8, "a byte of flags must belong to one task");

  bool has_row(Index row) const { return (flags_.data()[row / 8] & (1U << (row % 8))) != 0; }

  Out table_;
  IndicesOut length_;
  Operand<std::uint8_t> flags_;
  IndicesOut indices_;
  Out values_;
};

// Calls body(row) for each of `rows`, and prefetch(row) `distance` rows earlier.
template <class Prefetch, class Body>
FASTNN_INLINE void for_each_row_with_prefetch(TouchedRows rows, Index distance, const Prefetch& prefetch,
                                              const Body& body) {
  for (Index index = -distance; index < std::ssize(rows); ++index) {
    if (index + distance < std::ssize(rows)) {
      prefetch(rows[index + distance]);
    }
    if (index >= 0) {
      body(rows[index]);
    }
  }
}

class RowUpdate {
 public:
  explicit RowUpdate(Call& call)
      : gradient_(call, call.get_integer("vocabulary", 1)),
        tables_(find_updated_tables(call, gradient_.column_count())),
        sink_(call, "weight", tables_[0].size()),
        journal_(call, tables_[0]),
        prefetch_distance_(
            choose_row_prefetch_distance(gradient_.column_count() * (std::ssize(tables_) + 1))) {
    const double row_cycles = static_cast<double>(tables_.size()) *
                                  estimate_row_miss_cycles(tables_[0].row_count(), gradient_.column_count()) +
                              sink_.cycles_per_item() * static_cast<double>(gradient_.column_count());
    thread_count_ = call.request_threads(gradient_.estimate_cycles() +
                                         row_cycles * static_cast<double>(gradient_.term_count()));
  }

  void operator()(Context& context) const {
    gradient_.for_each_bucket(context, thread_count_, [&](Index, TouchedRows rows, float* scratch) {
      update_rows(context, rows, scratch);
    });
  }

 private:
  // Returns the parameter, followed by its slots.
  static std::vector<Out> find_updated_tables(const Call& call, Index column_count) {
    const Index size = checked_multiply(call.get_integer("vocabulary", 1), column_count);
    const std::optional<FusedUpdate> update = call.find_update("weight", size);
    validate_sink(call, update.has_value(), "weight");
    std::vector<Out> tables = update->slots;           // NOLINT(bugprone-unchecked-optional-access)
    tables.insert(tables.begin(), update->parameter);  // NOLINT(bugprone-unchecked-optional-access)
    call.require(tables[0].column_count() == column_count, "the parameter has shape ", tables[0].shape(),
                 ", expected rows of ", column_count, " elements, as in 'upstream0'");
    return tables;
  }

  void update_rows(Context& context, TouchedRows rows, float* scratch) const {
    const Index column_count = gradient_.column_count();
    Range journal_entries = journal_.reserve_entries(rows);
    const auto prefetch_operands = [&](RowGradient::Row row) FASTNN_INLINE_LAMBDA {
      for (const Out& table : tables_) {
        prefetch_row(table.data() + row.index * column_count, column_count);
      }
      gradient_.prefetch_first_term(context, row);
    };
    for_each_row_with_prefetch(
        rows, prefetch_distance_, prefetch_operands, [&](RowGradient::Row row) FASTNN_INLINE_LAMBDA {
          const float* sums = gradient_.sum_terms(context, row, scratch);
          journal_.save_row(row.index, column_count, journal_entries);
          sink_.apply_gradient(context, {sums, row.index * column_count, column_count});
        });
  }

  RowGradient gradient_;
  std::vector<Out> tables_;
  GradientSink sink_;
  RowJournal journal_;
  Index prefetch_distance_;
  int thread_count_ = 1;
};

// The sum is computed again in float64 if it overflows float32.
double sum_row_squares(const float* row, Index count) {
  const float sum = dot_product(row, row, count);
  const auto multiply = [](double left, double right) { return left * right; };
  return std::isinf(sum) ? std::inner_product(row, row + count, row, 0.0, std::plus<>(), multiply) : sum;
}

Kernel create_row_gradient_norm_kernel(Call& call) {
  const RowGradient gradient(call, call.get_integer("vocabulary", 1));
  const Out y = call.output("y", 1);
  const Index sums_offset = call.reserve_shared(2 * gradient.bucket_count());
  const int thread_count = call.request_threads(gradient.estimate_cycles());
  const Index distance = choose_row_prefetch_distance(gradient.column_count());
  return [=](Context& context) {
    auto* const bucket_sums = reinterpret_cast<double*>(context.shared + sums_offset);
    gradient.for_each_bucket(context, thread_count, [&](Index bucket, TouchedRows rows, float* scratch) {
      double sum = 0;
      for_each_row_with_prefetch(
          rows, distance, [&](RowGradient::Row row) { gradient.prefetch_first_term(context, row); },
          [&](RowGradient::Row row) {
            sum += sum_row_squares(gradient.sum_terms(context, row, scratch), gradient.column_count());
          });
      bucket_sums[bucket] = sum;
    });
    const double sum = std::accumulate(bucket_sums, bucket_sums + gradient.bucket_count(), 0.0);
    *y.data() = static_cast<float>(std::sqrt(sum));
  };
}

// NaN counts as nonzero.
bool has_nonzero_element(const float* values, Index count) {
  Mask is_nonzero(false);
  for_each_vector(count, [&](Index index, auto access) FASTNN_INLINE_LAMBDA {
    is_nonzero = is_nonzero | !(access.load(values + index) == Vector(0.0F));
  });
  return xsimd::any(is_nonzero);
}

Kernel create_update_nonzero_rows_kernel(Call& call) {
  const In gradient = call.input("gradient");
  const GradientSink sink(call, "gradient", gradient.size());
  validate_sink(call, static_cast<bool>(sink), "gradient");
  const Index column_count = gradient.column_count();
  const ParallelRange parallel_range = call.create_parallel_range(
      gradient.row_count(), 5 + sink.cycles_per_item() * static_cast<double>(column_count));
  return [=](Context& context) {
    parallel_range.run(context, [&](Range rows, float*) {
      for (Index offset = rows.begin * column_count; offset < rows.end * column_count;
           offset += column_count) {
        if (has_nonzero_element(gradient.data() + offset, column_count)) {
          sink.apply_gradient(context, {gradient.data() + offset, offset, column_count});
        }
      }
    });
  };
}

}  // namespace

void add_row_update_kernels(Registry& registry) {
  registry["update_rows"] = create_kernel<RowUpdate>;
  registry["update_nonzero_rows"] = create_update_nonzero_rows_kernel;
  registry["row_gradient_norm"] = create_row_gradient_norm_kernel;
}

}  // namespace fastnn::FASTNN_ISA
