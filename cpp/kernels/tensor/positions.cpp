// Token positions, and the encodings that are computed from them.
//
//   positions   y[n, t] = starts[n] + t, where y is (rows, steps, 1) and may be ragged
//   sinusoids   y[i, c] = sin(2 pi (positions[i] * (waves[0, c] + waves[1, c]) + waves[2, c]))
//   rotary      rotates the pairs (x[i, h, c], x[i, h, half + c]) by the angle whose cosine is table[i, c]
//   and
//               whose sine is table[i, half + c], or by its negative if "inverse". x and y may alias.
#include <numbers>

#include "kernels/common/axes.h"
#include "kernels/registry.h"

namespace fastnn::FASTNN_ISA {
namespace {

Kernel create_positions_kernel(Call& call) {
  const Out y = call.output("y");
  const Axes axes(call, y, "y");
  call.require(axes.inner == 1, "'y' has shape ", y.shape(), ", expected a last axis of 1");
  const IndicesIn starts = call.optional_input<std::int32_t>("starts", axes.outer);
  return [=](Context&) {
    for (Index row = 0; row < axes.outer; ++row) {
      const auto start = static_cast<float>(starts ? starts.data()[row] : 0);
      float* destination = y.data() + axes.get_start(row);
      const auto length = static_cast<std::int32_t>(axes.get_length(row));
      for (std::int32_t step = 0; step < length; ++step) {
        destination[step] = start + static_cast<float>(step);
      }
    }
  };
}

// Reduces the angles to [-pi, pi] in float64, so that their error does not grow with `position`.
void compute_reduced_angles(double position, const float* waves, Index width, float* angles) {
  constexpr double rounding_offset = 0x1.8p52;  // adding it rounds to an integer
  for (Index column = 0; column < width; ++column) {
    const double frequency = static_cast<double>(waves[column]) + waves[width + column];
    const double turns = position * frequency + waves[2 * width + column];
    const double whole_turns = (turns + rounding_offset) - rounding_offset;
    angles[column] = static_cast<float>((turns - whole_turns) * (2 * std::numbers::pi));
  }
}

Kernel create_sinusoids_kernel(Call& call) {
  constexpr double cycles_per_value = 5;
  const In positions = call.input("positions");
  const Index width = call.output("y").column_count();
  const In waves = call.input("waves", 3 * width);
  const Out y = call.output("y", checked_multiply(positions.size(), width));
  const ParallelRange parallel_range =
      call.create_parallel_range(positions.size(), cycles_per_value * static_cast<double>(width));
  return [=](Context& context) {
    parallel_range.run(context, [&](Range tokens, float*) {
      for (Index token = tokens.begin; token < tokens.end; ++token) {
        float* row = y.data() + token * width;
        compute_reduced_angles(positions.data()[token], waves.data(), width, row);
        for_each_vector(width, [=](Index index, auto access) {
          access.store(row + index, xsimd::sin(access.load(row + index)));
        });
      }
    });
  };
}

Kernel create_rotary_kernel(Call& call) {
  const In x = call.input("x");
  const In table = call.input("table");
  const Out y = call.output("y", x.size());
  const Index head_size = table.column_count();
  call.require(head_size % 2 == 0 && x.size() % table.size() == 0, "'table' has shape ", table.shape(),
               ", expected an even last axis and a size that divides the ", x.size(), " elements of 'x'");
  const Index half = head_size / 2;
  const Index head_count = x.size() / table.size();
  const ParallelRange parallel_range =
      call.create_parallel_range(table.row_count(), 2 * estimate_copy_cycles(head_count * head_size));
  return [=, sign = call.get_flag("inverse") ? -1.0F : 1.0F](Context& context) {
    parallel_range.run(context, [&](Range tokens, float*) {
      for (Index token = tokens.begin; token < tokens.end; ++token) {
        const float* cosines = table.data() + token * head_size;
        for (Index head = token * head_count; head < (token + 1) * head_count; ++head) {
          const float* source = x.data() + head * head_size;
          float* destination = y.data() + head * head_size;
          for_each_vector(half, [=](Index index, auto access) {
            const Vector cosine = access.load(cosines + index);
            const Vector sine = access.load(cosines + half + index) * sign;
            const Vector first = access.load(source + index);
            const Vector second = access.load(source + half + index);
            access.store(destination + index, xsimd::fnma(second, sine, first * cosine));
            access.store(destination + half + index, xsimd::fma(first, sine, second * cosine));
          });
        }
      }
    });
  };
}

}  // namespace

void add_position_kernels(Registry& registry) {
  registry["positions"] = create_positions_kernel;
  registry["sinusoids"] = create_sinusoids_kernel;
  registry["rotary"] = create_rotary_kernel;
}

}  // namespace fastnn::FASTNN_ISA
