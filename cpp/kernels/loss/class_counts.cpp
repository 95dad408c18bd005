// The weighted counts from which precision, recall, F1 and IoU are computed. For each class c:
//
//     counts[0, :, c] = the sum over rows of weights * (predicted[c] * actual[c], predicted[c], actual[c])
//
// Inputs: in "class_counts", "predicted" and "actual" hold an int32 class index for each row. In
// "indicator_counts" they hold a float 0 or 1: for each class of each row with the flag "is_multilabel", and
// otherwise for each row, of two classes. The optional "weights" has one value for each row.
// Output: "counts" (2, 3, classes), overwritten. The three rows are true positives, predictions and
// occurrences. They are summed in float64, and stored as a float32 value and its rounding residual.
#include "kernels/registry.h"
#include "simd/vector.h"

namespace fastnn::FASTNN_ISA {
namespace {

// Each chunk of rows has its own table. Filling it must take far longer than clearing and merging it.
constexpr Index min_chunk_rows = 8192;
constexpr Index max_chunk_count = 16;

template <class Element>
class ClassCounts {
 public:
  explicit ClassCounts(Call& call)
      : class_count_(call.get_integer("classes", 1)),
        is_multilabel_(has_indicators && call.get_flag("is_multilabel")),
        predicted_(call.input<Element>("predicted")),
        actual_(call.input<Element>("actual", predicted_.size())),
        row_count_(is_multilabel_ ? predicted_.size() / class_count_ : predicted_.size()),
        weights_(call.optional_input("weights", row_count_)),
        counts_(call.output("counts", 6 * class_count_)) {
    call.require(row_count_ > 0, "'predicted' has ", predicted_.size(), " elements, expected at least ",
                 class_count_, " ('classes')");
    const Index chunk_rows = std::max(min_chunk_rows, is_multilabel_ ? 0 : class_count_);
    chunks_ = Partition(row_count_, std::clamp<Index>(row_count_ / chunk_rows, 1, max_chunk_count));
    const double row_cycles = is_multilabel_ ? 2.0 * static_cast<double>(class_count_) : 8.0;
    parallel_range_ = call.create_parallel_range(chunks_.chunk_count(),
                                                 row_cycles * static_cast<double>(chunks_.max_chunk_size()));
    call.reserve_shared(checked_multiply(chunks_.chunk_count(), 2 * get_table_stride()));
  }

  void operator()(Context& context) const {
    auto* const tables = reinterpret_cast<double*>(context.shared);
    const Index table_size = 3 * class_count_;
    parallel_range_.run(context, [&](Range range, float*) {
      for (Index chunk = range.begin; chunk < range.end; ++chunk) {
        double* const table = tables + chunk * get_table_stride();
        std::fill_n(table, table_size, 0.0);
        if constexpr (has_indicators) {
          if (is_multilabel_) {
            count_indicators(chunks_[chunk], table);
            continue;
          }
        }
        count_indices(chunks_[chunk], table);
      }
    });
    for (Index index = 0; index < table_size; ++index) {
      double count = 0;
      for (Index chunk = 0; chunk < chunks_.chunk_count(); ++chunk) {
        count += tables[chunk * get_table_stride() + index];
      }
      counts_.data()[index] = static_cast<float>(count);
      counts_.data()[table_size + index] = get_rounding_residual(count);
    }
  }

 private:
  static constexpr bool has_indicators = std::is_same_v<Element, float>;

  static Index get_class_index(std::int32_t index) { return index; }
  static Index get_class_index(float indicator) { return indicator != 0 ? 1 : 0; }

  // In doubles. A multiple of the cache line size, to avoid false sharing.
  Index get_table_stride() const { return round_up(3 * class_count_, 8); }

  double get_weight(Index row) const { return weights_ ? weights_.data()[row] : 1; }

  void count_indices(Range rows, double* table) const {
    for (Index row = rows.begin; row < rows.end; ++row) {
      const Index predicted =
          validate_index(get_class_index(predicted_.data()[row]), class_count_, "predicted");
      const Index actual = validate_index(get_class_index(actual_.data()[row]), class_count_, "actual");
      const double weight = get_weight(row);
      table[actual] += weight * static_cast<double>(predicted == actual);
      table[class_count_ + predicted] += weight;
      table[2 * class_count_ + actual] += weight;
    }
  }

  void count_indicators(Range rows, double* table) const {
    for (Index row = rows.begin; row < rows.end; ++row) {
      const float* predicted = predicted_.data() + row * class_count_;
      const float* actual = actual_.data() + row * class_count_;
      const double weight = get_weight(row);
      for (Index column = 0; column < class_count_; ++column) {
        table[column] += weight * (predicted[column] * actual[column]);
        table[class_count_ + column] += weight * predicted[column];
        table[2 * class_count_ + column] += weight * actual[column];
      }
    }
  }

  Index class_count_;
  bool is_multilabel_;
  Operand<const Element> predicted_;
  Operand<const Element> actual_;
  Index row_count_;
  In weights_;
  Out counts_;
  Partition chunks_;
  ParallelRange parallel_range_;
};

}  // namespace

void add_class_count_kernels(Registry& registry) {
  registry["class_counts"] = create_kernel<ClassCounts<std::int32_t>>;
  registry["indicator_counts"] = create_kernel<ClassCounts<float>>;
}

}  // namespace fastnn::FASTNN_ISA
