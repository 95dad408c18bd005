// One time step of each recurrent cell type, for one vector of units.
//
// Each gate has two terms: `input`, which is x W + bias, and `product`, which is the previous hidden state
// times the recurrent weights. The forward step saves in `gate` and `extra` what the backward step needs.
// `carry` is passed between time steps in addition to the hidden state or its gradient. The first
// `early_gate_count` gates are `activate_gate` of the sum of their two terms, and are set before
// `compute_forward`.
#pragma once

#include "simd/math.h"

namespace fastnn::FASTNN_ISA {

// NOLINTBEGIN(*-avoid-c-arrays): std::array drops vector alignment
struct ForwardStep {
  Vector input[4];
  Vector product[4];
  Vector gate[4];
  Vector extra[2];
  Vector hidden;
  Vector carry;
};

struct BackwardStep {
  Vector gate[4];
  Vector extra[2];
  Vector hidden;  // this and the following fields are gradients
  Vector carry;
  Vector input[4];
  Vector product[4];
};
// NOLINTEND(*-avoid-c-arrays)

// cell = forget * cell + input * candidate;  hidden = output * tanh(cell).  `carry` is the cell state.
struct LstmCell {
  static constexpr int gate_count = 4;
  static constexpr int early_gate_count = 4;
  static constexpr int extra_count = 2;
  static constexpr bool has_gated_product = false;
  static constexpr double cycles = 80;

  enum : std::uint8_t { input, forget, candidate, output };
  enum : std::uint8_t { previous_cell, tanh_cell };

  FASTNN_INLINE static Vector activate_gate(int gate, Vector sum) {
    return gate == candidate ? tanh(sum) : sigmoid(sum);
  }

  FASTNN_INLINE static void compute_forward(ForwardStep& step) {
    step.extra[previous_cell] = step.carry;
    step.carry = xsimd::fma(step.gate[forget], step.carry, step.gate[input] * step.gate[candidate]);
    step.extra[tanh_cell] = tanh(step.carry);
    step.hidden = step.gate[output] * step.extra[tanh_cell];
  }

  FASTNN_INLINE static void compute_backward(BackwardStep& step) {
    const Vector cell = step.carry + tanh_gradient(step.hidden * step.gate[output], step.extra[tanh_cell]);
    step.input[input] = sigmoid_gradient(cell * step.gate[candidate], step.gate[input]);
    step.input[forget] = sigmoid_gradient(cell * step.extra[previous_cell], step.gate[forget]);
    step.input[candidate] = tanh_gradient(cell * step.gate[input], step.gate[candidate]);
    step.input[output] = sigmoid_gradient(step.hidden * step.extra[tanh_cell], step.gate[output]);
    step.carry = cell * step.gate[forget];
  }
};

// candidate = tanh(input + reset * (product + bias));  hidden += (1 - update) * (candidate - hidden).
// In the forward pass, `carry` is that bias. In the backward pass, it is the gradient that bypasses the GEMM.
struct GruCell {
  static constexpr int gate_count = 3;
  static constexpr int early_gate_count = 2;
  static constexpr int extra_count = 2;
  static constexpr bool has_gated_product = true;  // the two terms have different gradients
  static constexpr double cycles = 50;

  enum : std::uint8_t { reset, update, candidate };
  enum : std::uint8_t { biased_product, hidden_minus_candidate };

  FASTNN_INLINE static Vector activate_gate(int /*gate*/, Vector sum) { return sigmoid(sum); }

  FASTNN_INLINE static void compute_forward(ForwardStep& step) {
    step.extra[biased_product] = step.product[candidate] + step.carry;
    step.gate[candidate] =
        tanh(xsimd::fma(step.gate[reset], step.extra[biased_product], step.input[candidate]));
    step.extra[hidden_minus_candidate] = step.hidden - step.gate[candidate];
    step.hidden = xsimd::fma(step.gate[update], step.extra[hidden_minus_candidate], step.gate[candidate]);
  }

  FASTNN_INLINE static void compute_backward(BackwardStep& step) {
    const Vector hidden = step.hidden + step.carry;
    step.carry = hidden * step.gate[update];
    step.input[candidate] = tanh_gradient(hidden - step.carry, step.gate[candidate]);
    step.input[update] = sigmoid_gradient(hidden * step.extra[hidden_minus_candidate], step.gate[update]);
    step.input[reset] =
        sigmoid_gradient(step.input[candidate] * step.extra[biased_product], step.gate[reset]);
    step.product[reset] = step.input[reset];
    step.product[update] = step.input[update];
    step.product[candidate] = step.input[candidate] * step.gate[reset];
  }
};

// hidden = tanh(input + product)
struct RnnCell {
  static constexpr int gate_count = 1;
  static constexpr int early_gate_count = 1;
  static constexpr int extra_count = 0;
  static constexpr bool has_gated_product = false;
  static constexpr double cycles = 20;

  FASTNN_INLINE static Vector activate_gate(int /*gate*/, Vector sum) { return tanh(sum); }

  FASTNN_INLINE static void compute_forward(ForwardStep& step) { step.hidden = step.gate[0]; }

  FASTNN_INLINE static void compute_backward(BackwardStep& step) {
    step.input[0] = tanh_gradient(step.hidden, step.gate[0]);
  }
};

}  // namespace fastnn::FASTNN_ISA
