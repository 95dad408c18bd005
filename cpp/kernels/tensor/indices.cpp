// Elementwise kernels on int32 labels, tokens and indices. Outputs are overwritten.
//
//     cast_to_int32     y = floor(x)
//     cast_to_float32   y = x
//     drop_ignored      y = x and weights = 1, or both 0 where x equals the attribute "ignored"
//
// The casts throw for a value that float32 may have rounded, or would round.
#include <cmath>

#include "base/buffer.h"
#include "kernels/registry.h"
#include "simd/vector.h"

namespace fastnn::FASTNN_ISA {
namespace {

ParallelRange create_index_range(Call& call, Index count) {
  constexpr double cycles_per_vector = 4;
  return call.create_parallel_range(count, cycles_per_vector / lanes, cache_line_floats);
}

Kernel create_cast_to_int32_kernel(Call& call) {
  const In x = call.input("x");
  const IndicesOut y = call.output<std::int32_t>("y", x.size());
  return [=, parallel_range = create_index_range(call, x.size())](Context& context) {
    parallel_range.run(context, [&](Range range, float*) {
      constexpr auto limit = static_cast<float>(max_exact_float_integer);
      for_each_vector(range, [source = x.data(), destination = y.data()](Index index, auto access) {
        const Vector value = access.load(source + index);
        if (!xsimd::all(xsimd::abs(value) < Vector(limit))) {
          const float* invalid = source + index;
          while (std::abs(*invalid) < limit) {
            ++invalid;
          }
          throw IndexOutOfRange(
              format_message("a computed token or label is ", *invalid,
                             ", expected an integer below 2**24, since the model computes it in float32"));
        }
        store_integers(access, destination + index, xsimd::to_int(xsimd::floor(value)));
      });
    });
  };
}

Kernel create_cast_to_float32_kernel(Call& call) {
  const IndicesIn x = call.input<std::int32_t>("x");
  const Out y = call.output("y", x.size());
  return [=, parallel_range = create_index_range(call, x.size())](Context& context) {
    parallel_range.run(context, [&](Range range, float*) {
      for (Index index = range.begin; index < range.end; ++index) {
        const Index value = x.data()[index];
        if (std::abs(value) > max_exact_float_integer) {
          throw IndexOutOfRange(format_message("an argmax or label is ", value,
                                               ", expected at most 2**24, since it is used as a float32"));
        }
        y.data()[index] = static_cast<float>(value);
      }
    });
  };
}

Kernel create_drop_ignored_kernel(Call& call) {
  const IndicesIn x = call.input<std::int32_t>("x");
  const IndicesOut y = call.output<std::int32_t>("y", x.size());
  const Out weights = call.output("weights", x.size());
  const Index ignored = call.get_integer("ignored", -max_size);
  return [=, parallel_range = create_index_range(call, x.size())](Context& context) {
    parallel_range.run(context, [&](Range range, float*) {
      for_each_vector(range, [&](Index index, auto access) {
        const IntVector labels = load_integers(access, x.data() + index);
        const auto is_ignored = labels == broadcast_index(ignored);
        store_integers(access, y.data() + index, xsimd::select(is_ignored, IntVector(0), labels));
        access.store(weights.data() + index,
                     xsimd::to_float(xsimd::select(is_ignored, IntVector(0), IntVector(1))));
      });
    });
  };
}

}  // namespace

void add_index_kernels(Registry& registry) {
  registry["cast_to_int32"] = create_cast_to_int32_kernel;
  registry["cast_to_float32"] = create_cast_to_float32_kernel;
  registry["drop_ignored"] = create_drop_ignored_kernel;
}

}  // namespace fastnn::FASTNN_ISA
