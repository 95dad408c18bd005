// Losses and metrics: mean = sum(weights * score(x, targets)) / sum(weights), over the rows of x (...,
// columns).
//
// Inputs: x; targets of the same shape or, for a score over classes, int32 labels, one for each row; and
// optionally weights, one for each row or for each group of consecutive rows.
// Outputs: mean, and optionally the total weight and the gradient of the mean with respect to x, which is
// overwritten. With "inverse_mean_weight", the gradient is divided by the row count times that mean instead
// of the total weight.
//
// Metrics request "sums" instead of the mean: the weighted sum of the scores and the total weight, followed
// by the rounding residual of each, so that counts above 2^24 stay exact. Scores are summed in chunks whose
// bounds depend only on the shape, and the chunks are summed in float64.
#include <numeric>

#include "kernels/loss/label_scores.h"
#include "kernels/normalization/softmax.h"
#include "kernels/registry.h"
#include "simd/row_operations.h"

namespace fastnn::FASTNN_ISA {
namespace {

constexpr Index max_chunk_rows = 256;
constexpr Index max_chunk_size = 4096;

// A range of rows to score. `factors` are their weights divided by the total weight.
struct LossChunk {
  const float* x;
  const float* targets;  // null if there are labels
  const std::int32_t* labels;
  const float* factors;
  float* gradient;  // may be null
  float* scores;    // padded to full vectors
  float* scratch;
  Index row_count;
  Index column_count;
};

// score = -sum(target * log(softmax(x)))
struct CrossEntropy {
  static constexpr bool accepts_labels = true;

  float smoothing;  // the probability mass that is distributed over all classes

  static double estimate_cycles(Index column_count) { return estimate_softmax_cycles(column_count); }

  // Each pass runs over all rows, so that the latencies of short rows overlap.
  void operator()(const LossChunk& chunk) const {
    const Index stride = round_up(chunk.column_count, lanes);
    std::array<float, max_chunk_rows> maxima;
    std::array<float, max_chunk_rows> sums;
    std::array<float, max_chunk_rows> target_sums;
    for (Index row = 0; row < chunk.row_count; ++row) {
      maxima[row] = find_row_maximum(chunk.x + row * chunk.column_count, chunk.column_count);
    }
    for (Index row = 0; row < chunk.row_count; ++row) {
      sums[row] = compute_shifted_exponentials(chunk.x + row * chunk.column_count, chunk.column_count,
                                               maxima[row], chunk.scratch + row * stride);
    }
    for (Index row = 0; row < chunk.row_count; ++row) {
      const Row view{chunk, row, maxima[row], sums[row], chunk.scratch + row * stride};
      target_sums[row] = chunk.labels != nullptr ? score_label(view) : score_probabilities(view);
    }
    for_each_vector(chunk.row_count, [&](Index index, auto access) {
      const Vector logarithm = xsimd::log(access.fill_unused_lanes(access.load(&sums[index]), 1.0F));
      FullAccess::store(chunk.scores + index, xsimd::fms(logarithm, access.load(&target_sums[index]),
                                                         access.load(chunk.scores + index)));
    });
  }

 private:
  struct Row {
    const LossChunk& chunk;
    Index index;
    float maximum;
    float sum;
    const float* exponentials;
  };

  // Both methods store sum(target * (x - maximum)) as the score, write the gradient, and return sum(target).
  float score_label(const Row& row) const {
    const LossChunk& chunk = row.chunk;
    const Index first = row.index * chunk.column_count;
    const Index label = validate_index(chunk.labels[row.index], chunk.column_count, "labels");
    chunk.scores[row.index] = chunk.x[first + label] - row.maximum;
    if (smoothing > 0) {
      const float smoothing_per_class = smoothing / static_cast<float>(chunk.column_count);
      chunk.scores[row.index] =
          chunk.scores[row.index] * (1 - smoothing) +
          sum_shifted_row(chunk.x + first, chunk.column_count, row.maximum) * smoothing_per_class;
    }
    if (chunk.gradient != nullptr) {
      store_logit_gradient({row.exponentials, row.sum, chunk.column_count}, label, chunk.factors[row.index],
                           smoothing, chunk.gradient + first);
    }
    return 1;
  }

  static float score_probabilities(const Row& row) {
    const LossChunk& chunk = row.chunk;
    const Index first = row.index * chunk.column_count;
    Vector target_sums(0.0F);
    Vector scores(0.0F);
    for_each_vector(chunk.column_count, [&](Index index, auto access) {
      const Vector target = access.load(chunk.targets + first + index);
      const Vector shifted = access.load(chunk.x + first + index) - Vector(row.maximum);
      target_sums += target;
      scores += zero_where(target == Vector(0.0F), target * shifted);
    });
    const float target_sum = xsimd::reduce_add(target_sums);
    chunk.scores[row.index] = xsimd::reduce_add(scores);
    if (chunk.gradient != nullptr) {
      for_each_vector(chunk.column_count, [&](Index index, auto access) {
        const Vector difference =
            xsimd::fms(FullAccess::load(row.exponentials + index), Vector(target_sum / row.sum),
                       access.load(chunk.targets + first + index));
        access.store(chunk.gradient + first + index, difference * Vector(chunk.factors[row.index]));
      });
    }
    return target_sum;
  }
};

// score = 1 if the target class is among the `top_k` largest values of x. Ties are broken by lowest index.
struct Accuracy {
  static constexpr bool accepts_labels = true;

  float top_k;

  static double estimate_cycles(Index column_count) { return estimate_softmax_cycles(column_count) / 2; }

  static Index find_argmax(const float* row, Index count) {
    return std::find(row, row + count, find_row_maximum(row, count)) - row;
  }

  void operator()(const LossChunk& chunk) const {
    for (Index row = 0; row < chunk.row_count; ++row) {
      const Index first = row * chunk.column_count;
      const Index target = chunk.labels != nullptr
                               ? validate_index(chunk.labels[row], chunk.column_count, "labels")
                               : find_argmax(chunk.targets + first, chunk.column_count);
      chunk.scores[row] = compute_class_rank(chunk.x + first, chunk.column_count, target) < top_k ? 1 : 0;
    }
  }
};

struct ScoreAndDerivative {
  Vector score;
  Vector derivative;  // with respect to x
};

// score = the mean over a row of function(x, target)
template <class Function>
struct ElementwiseScore {
  static constexpr bool accepts_labels = false;

  Function function;

  static double estimate_cycles(Index column_count) {
    return 20.0 * static_cast<double>(ceil_div(column_count, lanes));
  }

  void operator()(const LossChunk& chunk) const {
    if (chunk.column_count == 1) {  // vectorize across rows
      for_each_vector(chunk.row_count, [&](Index index, auto access) {
        FullAccess::store(chunk.scores + index,
                          compute_score(chunk, index, access.load(chunk.factors + index), access));
      });
      return;
    }
    const float inverse_count = 1.0F / static_cast<float>(chunk.column_count);
    for (Index row = 0; row < chunk.row_count; ++row) {
      const Vector factor(chunk.factors[row] * inverse_count);
      Vector sum(0.0F);
      for_each_vector(chunk.column_count, [&](Index index, auto access) {
        sum += compute_score(chunk, row * chunk.column_count + index, factor, access);
      });
      chunk.scores[row] = xsimd::reduce_add(sum) * inverse_count;
    }
  }

 private:
  template <class Access>
  FASTNN_INLINE Vector compute_score(const LossChunk& chunk, Index index, Vector factor,
                                     Access access) const {
    const ScoreAndDerivative result =
        function(access.load(chunk.x + index), access.load(chunk.targets + index));
    if (chunk.gradient != nullptr) {
      access.store(chunk.gradient + index, result.derivative * factor);
    }
    return access.fill_unused_lanes(result.score, 0.0F);
  }
};

template <class Score>
class WeightedMean {
 public:
  WeightedMean(Call& call, Score score)
      : score_(score),
        x_(call.input("x")),
        labels_(Score::accepts_labels ? call.optional_input<std::int32_t>("labels", x_.row_count())
                                      : IndicesIn()),
        sums_(call.optional_output("sums", 4)),
        targets_(labels_ ? In() : call.input("targets", x_.size())),
        weights_(call.optional_input("weights")),
        inverse_mean_weight_(call.optional_input("inverse_mean_weight", 1)),
        mean_(sums_ ? Out() : call.output("mean", 1)),
        total_(call.optional_output("total", 1)),
        gradient_(call.optional_output("gradient", x_.size())),
        chunks_(Partition::create_with_max_chunk_size(
            x_.row_count(), std::min(max_chunk_rows, max_chunk_size / x_.column_count()))),
        parallel_range_(call.create_parallel_range(
            chunks_.chunk_count(),
            Score::estimate_cycles(x_.column_count()) * static_cast<double>(chunks_.max_chunk_size()))) {
    call.require(!weights_ || x_.row_count() % weights_.size() == 0, "'weights' has ",
                 weights_ ? weights_.size() : 0, " elements, expected a divisor of the ", x_.row_count(),
                 " rows of 'x'");
    call.reserve_scratch(chunks_.max_chunk_size() * round_up(x_.column_count(), lanes));
    call.reserve_shared(chunks_.chunk_count());
  }

  void operator()(Context& context) const {
    const double total = compute_total_weight();
    const auto inverse_total = static_cast<float>(sums_ || total == 0 ? 1 : 1 / total);
    const float scale = inverse_mean_weight_
                            ? *inverse_mean_weight_.data() / static_cast<float>(x_.row_count())
                            : inverse_total;
    parallel_range_.run(context, [&](Range range, float* scratch) {
      for (Index chunk = range.begin; chunk < range.end; ++chunk) {
        context.shared[chunk] = run_chunk(chunks_[chunk], scale, scratch);
      }
    });
    const double sum = std::accumulate(context.shared, context.shared + chunks_.chunk_count(), 0.0);
    if (sums_) {
      std::ranges::copy(std::array{static_cast<float>(sum), static_cast<float>(total),
                                   get_rounding_residual(sum), get_rounding_residual(total)},
                        sums_.data());
    } else {
      *mean_.data() = static_cast<float>(sum * (static_cast<double>(inverse_total) / scale));
    }
    if (total_) {
      *total_.data() = static_cast<float>(total);
    }
  }

 private:
  Index rows_per_weight() const { return x_.row_count() / weights_.size(); }

  double compute_total_weight() const {
    if (!weights_) {
      return static_cast<double>(x_.row_count());
    }
    return std::reduce(weights_.data(), weights_.data() + weights_.size(), 0.0) *
           static_cast<double>(rows_per_weight());
  }

  float run_chunk(Range row_range, float scale, float* scratch) const {
    std::array<float, max_chunk_rows> factors;
    std::array<float, max_chunk_rows> scores;
    std::fill_n(factors.begin(), row_range.size(), scale);
    for (Index row = 0; weights_ && row < row_range.size(); ++row) {
      factors[row] *= weights_.data()[(row_range.begin + row) / rows_per_weight()];
    }
    const Index first = row_range.begin * x_.column_count();
    score_({.x = x_.data() + first,
            .targets = targets_ ? targets_.data() + first : nullptr,
            .labels = labels_ ? labels_.data() + row_range.begin : nullptr,
            .factors = factors.data(),
            .gradient = gradient_ ? gradient_.data() + first : nullptr,
            .scores = scores.data(),
            .scratch = scratch,
            .row_count = row_range.size(),
            .column_count = x_.column_count()});
    return dot_product(scores.data(), factors.data(), row_range.size());
  }

  Score score_;
  In x_;
  IndicesIn labels_;
  Out sums_;
  In targets_;
  In weights_;
  In inverse_mean_weight_;
  Out mean_;
  Out total_;
  Out gradient_;
  Partition chunks_;
  ParallelRange parallel_range_;
};

template <class Function>
Kernel create_elementwise_loss_kernel(Call& call, Function function) {
  return WeightedMean(call, ElementwiseScore<Function>{function});
}

Kernel create_binary_cross_entropy_kernel(Call& call) {
  // max(x, 0) - x * target + log(1 + exp(-|x|)), which cannot overflow
  return create_elementwise_loss_kernel(call, [](Vector x, Vector target) {
    const Vector exponential = Exponential(-xsimd::abs(x)).value();
    const Vector probability =
        divide(xsimd::select(x < Vector(0.0F), exponential, Vector(1.0F)), exponential + Vector(1.0F));
    return ScoreAndDerivative{xsimd::fnma(x, target, relu(x)) + xsimd::log1p(exponential),
                              probability - target};
  });
}

Kernel create_squared_error_kernel(Call& call) {
  return create_elementwise_loss_kernel(call, [](Vector x, Vector target) {
    const Vector error = x - target;
    return ScoreAndDerivative{error * error, error + error};
  });
}

Kernel create_absolute_error_kernel(Call& call) {
  return create_elementwise_loss_kernel(call, [](Vector x, Vector target) {
    return ScoreAndDerivative{xsimd::abs(x - target), multiply_by_sign(Vector(1.0F), x - target)};
  });
}

// error^2 / 2 for |error| <= delta, and linear beyond it
Kernel create_huber_kernel(Call& call) {
  return create_elementwise_loss_kernel(call, [delta = call.get_float("delta")](Vector x, Vector target) {
    const Vector derivative = clip(x - target, Vector(-delta), Vector(delta));
    return ScoreAndDerivative{derivative * xsimd::fnma(derivative, Vector(0.5F), x - target), derivative};
  });
}

// score = x
Kernel create_weighted_mean_kernel(Call& call) {
  return create_elementwise_loss_kernel(call,
                                        [](Vector x, Vector) { return ScoreAndDerivative{x, Vector(1.0F)}; });
}

Kernel create_binary_accuracy_kernel(Call& call) {
  return create_elementwise_loss_kernel(
      call, [threshold = call.get_float("threshold")](Vector x, Vector target) {
        const Mask is_incorrect = (x > Vector(threshold)) ^ (target > Vector(0.5F));
        return ScoreAndDerivative{zero_where(is_incorrect, Vector(1.0F)), Vector(0.0F)};
      });
}

}  // namespace

void add_loss_kernels(Registry& registry) {
  registry["cross_entropy"] = [](Call& call) {
    return Kernel(WeightedMean(call, CrossEntropy{call.get_float("smoothing", 0)}));
  };
  registry["binary_cross_entropy"] = create_binary_cross_entropy_kernel;
  registry["squared_error"] = create_squared_error_kernel;
  registry["absolute_error"] = create_absolute_error_kernel;
  registry["huber"] = create_huber_kernel;
  registry["weighted_mean"] = create_weighted_mean_kernel;
  registry["accuracy"] = [](Call& call) {
    return Kernel(WeightedMean(call, Accuracy{call.get_float("top")}));
  };
  registry["binary_accuracy"] = create_binary_accuracy_kernel;
}

}  // namespace fastnn::FASTNN_ISA
