// Online perceptron training: processes the rows of x (rows, features) in order and, if "is_training",
// updates "weight" (features, units) and "bias" (units) after each row.
//
// Two classes use one unit; otherwise each class has a unit. With net = x weight + bias:
// - Rosenblatt's rule, after a misclassification, adds rate * x to the label's unit and subtracts it from the
//   highest-scoring other unit.
// - The delta rule ("is_smooth") adds rate * (target - y) * y * (1 - y) * x to each unit, where y =
//   sigmoid(net).
//
// For each row, "mistakes" is 1 or 0. "errors" is the same or, for the delta rule, the sum of (target - y)^2.
// Each row depends on the previous row's update, so this kernel is single-threaded.
#include "kernels/registry.h"
#include "simd/math.h"
#include "simd/row_operations.h"
#include "simd/transpose.h"

namespace fastnn::FASTNN_ISA {
namespace {

FASTNN_INLINE float compute_unrolled_dot_product(const float* left, const float* right, Index count) {
  Vector even(0.0F);
  Vector odd(0.0F);
  Index index = 0;
  for (; index + 2 * lanes <= count; index += 2 * lanes) {
    even = xsimd::fma(FullAccess::load(left + index), FullAccess::load(right + index), even);
    odd = xsimd::fma(FullAccess::load(left + index + lanes), FullAccess::load(right + index + lanes), odd);
  }
  for_each_vector({index, count}, [&](Index tail_index, auto access) FASTNN_INLINE_LAMBDA {
    even = xsimd::fma(access.load(left + tail_index), access.load(right + tail_index), even);
  });
  return xsimd::reduce_add(even + odd);
}

class Perceptron {
 public:
  explicit Perceptron(Call& call)
      : x_(call.input("x")),
        labels_(call.input<std::int32_t>("labels", x_.row_count())),
        unit_count_(call.input("bias").size()),
        stride_(round_up(x_.column_count(), lanes)),
        weight_(call.input("weight", checked_multiply(x_.column_count(), unit_count_))),
        bias_(call.input("bias")),
        new_weight_(call.get_flag("is_training") ? call.get_state("weight") : Out()),
        new_bias_(new_weight_ ? call.get_state("bias") : Out()),
        errors_(call.output("errors", x_.row_count())),
        mistakes_(call.output("mistakes", x_.row_count())),
        learning_rate_(call.get_float("rate")),
        is_smooth_(call.get_flag("is_smooth")) {
    call.reserve_shared(
        checked_multiply(unit_count_, stride_ + 1));  // each unit's weights, then the net inputs
    call.requirements.flops = 2.0 * static_cast<double>(x_.size()) * static_cast<double>(unit_count_);
  }

  void operator()(Context& context) const {
    const Index feature_count = x_.column_count();
    float* const weights = context.shared;
    float* const net_inputs = weights + unit_count_ * stride_;
    transpose(weight_.data(), unit_count_, weights, stride_, feature_count, unit_count_);
    for (Index row = 0; row < x_.row_count(); ++row) {
      const float* x = x_.data() + row * feature_count;
      for (Index unit = 0; unit < unit_count_; ++unit) {
        net_inputs[unit] =
            compute_unrolled_dot_product(x, weights + unit * stride_, feature_count) + bias_.data()[unit];
      }
      train_row(row, validate_index(labels_.data()[row], std::max<Index>(unit_count_, 2), "labels"), weights,
                net_inputs);
    }
    if (new_weight_) {
      transpose(weights, stride_, new_weight_.data(), unit_count_, unit_count_, feature_count);
      if (find_invalid(new_weight_.data(), new_weight_.size()) < new_weight_.size()) {
        context.diverged = true;
      }
    }
  }

 private:
  // A margin below this fraction of one update counts as a misclassification, since rounding could reverse
  // it.
  static constexpr float min_relative_margin = 1.0F / 1024;

  void train_row(Index row, Index label, float* weights, float* net_inputs) const {
    const float* x = x_.data() + row * x_.column_count();
    Index best_other_unit = label == 0 ? 1 : 0;
    for (Index unit = 0; unit < unit_count_ && unit_count_ > 1; ++unit) {
      best_other_unit =
          unit != label && net_inputs[unit] > net_inputs[best_other_unit] ? unit : best_other_unit;
    }
    const float sign = label == 0 ? -1.0F : 1.0F;
    const float score_margin =
        unit_count_ == 1 ? sign * net_inputs[0] : net_inputs[label] - net_inputs[best_other_unit];
    const bool is_correct =
        score_margin > (is_smooth_ ? 0
                                   : min_relative_margin * learning_rate_ *
                                         (compute_unrolled_dot_product(x, x, x_.column_count()) + 1));
    mistakes_.data()[row] = errors_.data()[row] = is_correct ? 0 : 1;
    if (is_smooth_) {
      errors_.data()[row] = apply_delta_rule(x, unit_count_ == 1 ? label - 1 : label, weights, net_inputs);
    } else if (!is_correct && unit_count_ == 1) {
      update_unit(x, 0, sign, weights);
    } else if (!is_correct) {
      update_unit(x, label, 1, weights);
      update_unit(x, best_other_unit, -1, weights);
    }
  }

  // Returns the squared error. The target is 1 for `target_unit`, which may be -1, and 0 for the other units.
  float apply_delta_rule(const float* x, Index target_unit, float* weights, float* net_inputs) const {
    for_each_vector(unit_count_, [=](Index index, auto access) {
      access.store(net_inputs + index, sigmoid(access.load(net_inputs + index)));
    });
    float squared_error = 0;
    for (Index unit = 0; unit < unit_count_; ++unit) {
      const float error = (unit == target_unit ? 1.0F : 0.0F) - net_inputs[unit];
      squared_error += error * error;
      update_unit(x, unit, error * net_inputs[unit] * (1 - net_inputs[unit]), weights);
    }
    return squared_error;
  }

  void update_unit(const float* x, Index unit, float amount, float* weights) const {
    if (new_weight_) {
      new_bias_.data()[unit] += learning_rate_ * amount;
      add_scaled(x, learning_rate_ * amount, weights + unit * stride_, x_.column_count());
    }
  }

  In x_;
  IndicesIn labels_;
  Index unit_count_;
  Index stride_;
  In weight_;
  In bias_;
  Out new_weight_;
  Out new_bias_;
  Out errors_;
  Out mistakes_;
  float learning_rate_;
  bool is_smooth_;
};

}  // namespace

void add_perceptron_kernels(Registry& registry) { registry["perceptron"] = create_kernel<Perceptron>; }

}  // namespace fastnn::FASTNN_ISA
