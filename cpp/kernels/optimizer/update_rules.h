// Optimizer update rules, as PyTorch defines them. Every coefficient is a run-time input.
//
// `squared_slot` is the index of the slot that can overflow while the parameter stays finite, or -1.
#pragma once

#include "simd/math.h"

namespace fastnn::FASTNN_ISA {

// parameter -= learning_rate * gradient
struct Sgd {
  static constexpr int slot_count = 0;
  static constexpr int squared_slot = -1;
  static constexpr Index coefficient_count = 1;
  static constexpr double cycles = 2;  // per vector

  Vector learning_rate;

  explicit Sgd(const float* coefficients) : learning_rate(coefficients[0]) {}

  FASTNN_INLINE Vector operator()(Vector parameter, Vector gradient, Vector* /*slots*/) const {
    return xsimd::fnma(learning_rate, gradient, parameter);
  }
};

// velocity = momentum * velocity + gradient;  parameter -= learning_rate * velocity
// With `Nesterov`: parameter -= learning_rate * (momentum * velocity + gradient)
template <bool Nesterov>
struct Momentum {
  static constexpr int slot_count = 1;
  static constexpr int squared_slot = -1;
  static constexpr Index coefficient_count = 2;
  static constexpr double cycles = 4;

  Vector learning_rate;
  Vector momentum;

  explicit Momentum(const float* coefficients) : learning_rate(coefficients[0]), momentum(coefficients[1]) {}

  FASTNN_INLINE Vector operator()(Vector parameter, Vector gradient, Vector* slots) const {
    slots[0] = xsimd::fma(momentum, slots[0], gradient);
    return xsimd::fnma(learning_rate, Nesterov ? xsimd::fma(momentum, slots[0], gradient) : slots[0],
                       parameter);
  }
};

// Updates the moving averages of the gradient (mean) and its square, then parameter -= learning_rate * mean /
// (sqrt(square) + epsilon). Bias corrections are folded into `learning_rate` and `epsilon`.
struct Adam {
  static constexpr int slot_count = 2;
  static constexpr int squared_slot = 1;
  static constexpr Index coefficient_count = 4;
  static constexpr double cycles = 10;

  Vector learning_rate;
  Vector epsilon;
  Vector one_minus_beta1;  // for the mean
  Vector one_minus_beta2;  // for the square

  explicit Adam(const float* coefficients)
      : learning_rate(coefficients[0]),
        epsilon(coefficients[1]),
        one_minus_beta1(coefficients[2]),
        one_minus_beta2(coefficients[3]) {}

  FASTNN_INLINE Vector operator()(Vector parameter, Vector gradient, Vector* slots) const {
    slots[0] = xsimd::fma(one_minus_beta1, gradient - slots[0], slots[0]);
    slots[1] = xsimd::fma(one_minus_beta2, xsimd::fms(gradient, gradient, slots[1]), slots[1]);
    return xsimd::fnma(learning_rate, divide(slots[0], sqrt_exact(slots[1]) + epsilon), parameter);
  }
};

// Adam with decoupled weight decay: the parameter is first multiplied by `decay_factor`.
struct AdamW {
  static constexpr int slot_count = Adam::slot_count;
  static constexpr int squared_slot = Adam::squared_slot;
  static constexpr Index coefficient_count = Adam::coefficient_count + 1;
  static constexpr double cycles = Adam::cycles;

  Adam inner_rule;
  Vector decay_factor;

  explicit AdamW(const float* coefficients)
      : inner_rule(coefficients), decay_factor(coefficients[Adam::coefficient_count]) {}

  FASTNN_INLINE Vector operator()(Vector parameter, Vector gradient, Vector* slots) const {
    return inner_rule(parameter * decay_factor, gradient, slots);
  }
};

// square = decay_factor * square + gradient_weight * gradient^2, then `InnerRule` with gradient /
// (sqrt(square) + epsilon). This is RMSprop, and Adagrad if both factors are 1.
template <class InnerRule>
struct RmsProp {
  static constexpr int slot_count = 1 + InnerRule::slot_count;
  static constexpr int squared_slot = 0;
  static constexpr Index coefficient_count = 3 + InnerRule::coefficient_count;
  static constexpr double cycles = 7 + InnerRule::cycles;

  Vector epsilon;
  Vector decay_factor;
  Vector gradient_weight;
  InnerRule inner_rule;

  explicit RmsProp(const float* coefficients)
      : epsilon(coefficients[0]),
        decay_factor(coefficients[1]),
        gradient_weight(coefficients[2]),
        inner_rule(coefficients + 3) {}

  FASTNN_INLINE Vector operator()(Vector parameter, Vector gradient, Vector* slots) const {
    slots[0] = xsimd::fma(gradient_weight * gradient, gradient, decay_factor * slots[0]);
    return inner_rule(parameter, divide(gradient, sqrt_exact(slots[0]) + epsilon), slots + 1);
  }
};

}  // namespace fastnn::FASTNN_ISA
