// The one-dimensional transforms of Winograd's F(m, r), which computes m outputs of an r-tap filter with n =
// m + r - 1 multiplications. With E = `evaluate_polynomial`, P = `project_values`, N = `normalize_values` and
// T = `transform_inputs`:
//
//     outputs = P<m>(N(E<r>(filter)) * T(inputs))
//     filter gradient = P<r>(N(E<m>(output gradients) * T(inputs)))
//
// The n points are 0, pairs +p and -p, and infinity. If n is odd, infinity replaces 0. Each pair shares an
// even and an odd sum. All loops unroll completely, and their coefficients fold into constants.
#pragma once

#include "simd/vector.h"

namespace fastnn::FASTNN_ISA {

template <int Count>
struct Vectors {
  Vector elements[Count];  // NOLINT(*-avoid-c-arrays): std::array drops vector alignment

  FASTNN_INLINE Vector& operator[](int index) { return elements[index]; }
  FASTNN_INLINE const Vector& operator[](int index) const { return elements[index]; }

  FASTNN_INLINE static Vectors load(const float* source, Index stride) {
    Vectors values;
#pragma GCC unroll 8
    for (int index = 0; index < Count; ++index) {
      values[index] = FullAccess::load(source + index * stride);
    }
    return values;
  }

  FASTNN_INLINE void store(float* destination, Index stride) const {
#pragma GCC unroll 8
    for (int index = 0; index < Count; ++index) {
      FullAccess::store(destination + index * stride, elements[index]);
    }
  }
};

// If `Count` is 1, every transform is the identity. Sequences use this for their axis of size 1.
template <int Count>
class WinogradPoints {
 public:
  static constexpr int pair_count = (Count - 1) / 2;

  // Returns the values at the points of the polynomial with coefficients `terms`.
  template <int Terms>
  FASTNN_INLINE static Vectors<Count> evaluate_polynomial(const Vectors<Terms>& terms) {
    Vectors<Count> values;
    values[0] = terms[0];
    values[infinity_index] = terms[Terms - 1];
    if constexpr (pair_count > 0) {
#pragma GCC unroll 4
      for (int pair = 0; pair < pair_count; ++pair) {
        Vectors<2> sums{terms[0], terms[1]};
#pragma GCC unroll 8
        for (int term = 2; term < Terms; ++term) {
          sums[term % 2] = multiply_add(sums[term % 2], get_power(pair, term - term % 2), terms[term]);
        }
        set_pair(values, pair, sums);
      }
    }
    return values;
  }

  // The transpose of `evaluate_polynomial`.
  template <int Terms>
  FASTNN_INLINE static Vectors<Terms> project_values(const Vectors<Count>& values) {
    Vectors<Terms> terms;
    terms[0] = values[0];
    if constexpr (pair_count > 0) {
#pragma GCC unroll 4
      for (int pair = 0; pair < pair_count; ++pair) {
        const Vectors<2> sums{values[2 * pair + 1] + values[2 * pair + 2],
                              values[2 * pair + 1] - values[2 * pair + 2]};
#pragma GCC unroll 8
        for (int term = 0; term < Terms; ++term) {
          const bool is_first = pair == 0 && term >= zero_point_count;
          terms[term] =
              is_first ? sums[term % 2] : multiply_add(terms[term], get_power(pair, term), sums[term % 2]);
        }
      }
      terms[Terms - 1] += values[infinity_index];
    }
    return terms;
  }

  // Returns, for each point, the dot product of `inputs` with the coefficients of the monic polynomial that
  // vanishes at all other finite points.
  FASTNN_INLINE static Vectors<Count> transform_inputs(const Vectors<Count>& inputs) {
    Vectors<Count> values = inputs;
    if constexpr (pair_count > 0) {
      values[0] = sum_strided_terms<pair_count>(inputs, 0, vanishing_polynomials[pair_count]);
      values[infinity_index] =
          sum_strided_terms<pair_count>(inputs, zero_point_count, vanishing_polynomials[pair_count]);
#pragma GCC unroll 4
      for (int pair = 0; pair < pair_count; ++pair) {
        set_pair(
            values, pair,
            {sum_strided_terms<pair_count - 1>(inputs, zero_point_count + 1, vanishing_polynomials[pair]),
             sum_strided_terms<pair_count - 1>(inputs, zero_point_count, vanishing_polynomials[pair])});
      }
    }
    return values;
  }

  // Divides each point's value by the value of its vanishing polynomial at that point.
  FASTNN_INLINE static Vectors<Count> normalize_values(Vectors<Count> values) {
#pragma GCC unroll 8
    for (int point = first_finite; point < Count - zero_point_count; ++point) {
      values[point] *= Vector(normalization_factors[point]);
    }
    return values;
  }

 private:
  static constexpr int zero_point_count = 1 - Count % 2;  // 1 if 0 is a point
  static constexpr int infinity_index = zero_point_count * (Count - 1);
  static constexpr int first_finite = 1 - zero_point_count;

  // Multiplying by small powers of two is exact, so only the additions round.
  static constexpr std::array<float, 3> magnitudes{1, 2, 0.5};

  using Polynomial = std::array<float, pair_count + 1>;

  // Polynomials in x^2. Entry i is the product of (x^2 - p^2) over all pairs except i; the last omits none.
  static constexpr std::array<Polynomial, pair_count + 1> vanishing_polynomials = [] {
    std::array<Polynomial, pair_count + 1> table{};
    for (int skipped = 0; skipped <= pair_count; ++skipped) {
      Polynomial& product = table[skipped];
      product[0] = 1;
      for (int pair = 0; pair < pair_count; ++pair) {
        for (int term = pair_count; pair != skipped && term >= 0; --term) {
          product[term] =
              (term > 0 ? product[term - 1] : 0) - magnitudes[pair] * magnitudes[pair] * product[term];
        }
      }
    }
    return table;
  }();

  static constexpr std::array<float, Count> normalization_factors = [] {
    std::array<double, Count> points{};
    for (int pair = 0; pair < pair_count; ++pair) {
      points[2 * pair + 1] = magnitudes[pair];
      points[2 * pair + 2] = -magnitudes[pair];
    }
    std::array<float, Count> table{};
    for (int point = first_finite; point < Count - zero_point_count; ++point) {
      double product = 1;
      for (int other = first_finite; other < Count - zero_point_count; ++other) {
        product *= other == point ? 1 : points[point] - points[other];
      }
      table[point] = static_cast<float>(1 / product);
    }
    return table;
  }();

  FASTNN_INLINE static constexpr float get_power(int pair, int exponent) {
    const auto power_of_two = static_cast<float>(1 << exponent);
    return std::array{1.0F, power_of_two, 1 / power_of_two}[pair];
  }

  FASTNN_INLINE static Vector multiply_add(Vector sum, float factor, Vector value) {
    if (factor == 1 || factor == -1) {
      return factor == 1 ? sum + value : sum - value;
    }
    return factor < 0 ? xsimd::fnma(Vector(-factor), value, sum) : xsimd::fma(Vector(factor), value, sum);
  }

  FASTNN_INLINE static void set_pair(Vectors<Count>& values, int pair, const Vectors<2>& even_and_odd) {
    values[2 * pair + 1] = multiply_add(even_and_odd[0], magnitudes[pair], even_and_odd[1]);
    values[2 * pair + 2] = multiply_add(even_and_odd[0], -magnitudes[pair], even_and_odd[1]);
  }

  template <int Degree>
  FASTNN_INLINE static Vector sum_strided_terms(const Vectors<Count>& inputs, int first,
                                                const Polynomial& monic) {
    Vector sum = inputs[first + 2 * Degree];
#pragma GCC unroll 4
    for (int term = Degree - 1; term >= 0; --term) {
      sum = multiply_add(sum, monic[term], inputs[first + 2 * term]);
    }
    return sum;
  }
};

}  // namespace fastnn::FASTNN_ISA
