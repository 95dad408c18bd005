// Creates and validates the indices that gather.cpp reads. y is overwritten.
//
//     arange            y[i] = start + i * step
//     resolve_indices   y = base * bound + x, with `bound` added to a negative x if the flag "wraps" is set
//
// The user's indices are "x" in float32, or "integers" in int32. y is (outer, middle, 1) and may be ragged,
// and "bound" may differ between outer indices. The optional "base" holds the flat indices of earlier axes.
#include <cmath>

#include "base/buffer.h"
#include "kernels/common/axes.h"
#include "kernels/registry.h"

namespace fastnn::FASTNN_ISA {
namespace {

Kernel create_arange_kernel(Call& call) {
  const Out y = call.output("y");
  const Index start = call.get_integer("start", -max_size);
  const Index step = call.get_integer("step", -max_size);
  const Index last = start + (y.size() - 1) * step;
  call.require(std::abs(last) <= std::numeric_limits<std::int32_t>::max(), "the last value is ", last,
               ", expected a magnitude below 2**31");
  const ParallelRange parallel_range = call.create_parallel_range(y.size(), 2.0 / lanes, cache_line_floats);
  return [=](Context& context) {
    parallel_range.run(context, [&](Range range, float*) {
      // Unsigned, since unused lanes may overflow.
      const Bits offsets = get_lane_indices<std::uint32_t>() * Bits(static_cast<std::uint32_t>(step));
      for_each_vector(range, [=, destination = y.data()](Index index, auto access) {
        const Bits values = offsets + Bits(static_cast<std::uint32_t>(start + index * step));
        access.store(destination + index, xsimd::to_float(xsimd::bitwise_cast<std::int32_t>(values)));
      });
    });
  };
}

class IndexResolver {
 public:
  explicit IndexResolver(Call& call)
      : y_(call.output<std::int32_t>("y")),
        axes_(call, y_, "y"),
        integers_(call.optional_input<std::int32_t>("integers", y_.size())),
        x_(integers_ ? In() : call.input("x", y_.size())),
        base_(call.optional_input<std::int32_t>("base", y_.size())),
        bounds_(call.get_integers_per_sequence("bound", axes_.outer)),
        wraps_(call.get_flag("wraps")),
        subject_(call.get_string("subject")),
        domain_(call.get_string("domain")),
        parallel_range_(call.create_parallel_range(y_.size(), 6.0 / lanes, cache_line_floats)) {
    call.require(axes_.inner == 1, "'y' has shape ", y_.shape(), ", expected a last axis of 1");
    call.require(std::ranges::min(bounds_) > 0, "'bound' is ", bounds_, ", expected positive integers");
  }

  void operator()(Context& context) const {
    parallel_range_.run(context, [&](Range all_rows, float*) {
      axes_.for_each_segment(all_rows, [&](Index outer, Range rows) {
        const Index start = axes_.get_start(outer);
        resolve_range({start + rows.begin, start + rows.end}, bounds_[bounds_.size() > 1 ? outer : 0]);
      });
    });
  }

 private:
  static constexpr auto exact_limit = static_cast<float>(max_exact_float_integer);

  void resolve_range(Range range, Index bound) const {
    const float* x = x_.data();
    const std::int32_t* integers = integers_.data();
    const std::int32_t* base = base_.data();
    std::int32_t* y = y_.data();
    const IntVector limit = broadcast_index(bound);
    const IntVector wrap_offset = broadcast_index(wraps_ ? bound : 0);
    Mask are_valid(true);
    for_each_vector(range, [&](Index index, auto access) FASTNN_INLINE_LAMBDA {
      IntVector value;
      if (x != nullptr) {
        const Vector number = access.load(x + index);
        value = xsimd::to_int(xsimd::select(xsimd::abs(number) < Vector(exact_limit), number, Vector(0.0F)));
        are_valid = are_valid && xsimd::to_float(value) == number;
      } else {
        value = load_integers(access, integers + index);
      }
      value += (value >> 31) & wrap_offset;
      are_valid = are_valid && xsimd::batch_bool_cast<float>(value >= IntVector(0) && value < limit);
      store_integers(access, y + index,
                     base != nullptr ? load_integers(access, base + index) * limit + value : value);
    });
    if (!xsimd::all(are_valid)) {
      throw_first_invalid(range, bound);
    }
  }

  // Throws std::out_of_range, which is an IndexError in Python.
  [[gnu::cold]] void throw_first_invalid(Range range, Index bound) const {
    const Index minimum = wraps_ ? -bound : 0;
    for (Index index = range.begin; index < range.end; ++index) {
      const double value = x_ ? double{x_.data()[index]} : static_cast<double>(integers_.data()[index]);
      const bool is_integer = value == std::floor(value) && std::abs(value) < static_cast<double>(max_size);
      const std::string text = is_integer ? format_message(static_cast<Index>(value)) : format_message(value);
      if (!is_integer || value < static_cast<double>(minimum) || value >= static_cast<double>(bound)) {
        throw std::out_of_range(format_message(subject_, " ", text, " is out of range for ", domain_, bound,
                                               ": expected an integer in [", minimum, ", ", bound, ")"));
      }
      if (x_ && std::abs(value) >= exact_limit) {
        throw std::out_of_range(format_message(
            subject_, " ", text, " may have been rounded in float32: expected a magnitude below 2**24"));
      }
    }
  }

  IndicesOut y_;
  Axes axes_;
  IndicesIn integers_;
  In x_;
  IndicesIn base_;
  std::vector<Index> bounds_;
  bool wraps_;
  std::string subject_;  // precedes the index in errors, as in "ops.take: index"
  std::string domain_;   // precedes the bound, as in "axis 0 of size "
  ParallelRange parallel_range_;
};

}  // namespace

void add_index_resolution_kernels(Registry& registry) {
  registry["arange"] = create_arange_kernel;
  registry["resolve_indices"] = create_kernel<IndexResolver>;
}

}  // namespace fastnn::FASTNN_ISA
