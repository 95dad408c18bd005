// y = f(a, b, ...), elementwise over contiguous tensors of any shape. y may alias an input.
//
// An input has the size of y, unless the call has a view of it. It is then broadcast in cache, as by the
// kernel "repeat", or read in slices, as by "slice_pad".
#include "base/buffer.h"
#include "kernels/common/axes.h"
#include "kernels/registry.h"
#include "simd/self_gated.h"
#include "simd/special_functions.h"

namespace fastnn::FASTNN_ISA {
namespace {

// Cycles per vector, for memory-bound functions and for functions that evaluate an exponential.
constexpr double memory_bound_cycles = 3;
constexpr double exponential_cycles = 14;

// The staged inputs for this many elements stay in L1.
constexpr Index staging_size = 1024;

class ElementwiseInput {
 public:
  ElementwiseInput(const Call& call, const std::string& name, Index size) {
    if (const std::optional<SliceView> slice = call.find_slice_view(name)) {
      call.require(slice->run_length > 0 && size % slice->run_length == 0 &&
                       slice->offset + slice->run_length <= slice->stride,
                   "the slice of '", name, "' has run length ", slice->run_length, ", stride ", slice->stride,
                   " and offset ", slice->offset,
                   ", expected offset + run length <= stride and a run length that divides the ", size,
                   " elements of 'y'");
      values_ = call.input(name, checked_multiply(size / slice->run_length, slice->stride));
      slice_ = *slice;
    } else if (const std::optional<BroadcastView> broadcast = call.find_broadcast_view(name)) {
      values_ = call.input(name);
      call.require(values_.size() % broadcast->inner_size == 0 &&
                       checked_multiply(values_.size(), broadcast->repeat_count) == size,
                   "the broadcast of '", name, "' has repeat count ", broadcast->repeat_count,
                   " and inner size ", broadcast->inner_size, ", expected it to expand ", values_.size(),
                   " elements to the ", size, " of 'y'");
      axes_ = Axes(values_.size() / broadcast->inner_size, broadcast->repeat_count, broadcast->inner_size);
      is_mean_ = broadcast->is_mean;
      is_repeated_ = true;
    } else {
      values_ = call.input(name, size);
    }
  }

  bool is_staged() const { return is_repeated_ || slice_.run_length > 0; }

  // Returns the elements in `range`, at most `staging_size` if they are staged. `staging_buffer` holds twice
  // that many, and persists between the ranges of a task.
  const float* read_range(Range range, float* staging_buffer, bool is_first) const {
    if (slice_.run_length > 0) {
      return read_slices(range, staging_buffer);
    }
    if (!is_repeated_) {
      return values_.data() + range.begin;
    }
    if (axes_.outer > 1 || axes_.inner > staging_size) {
      repeat_values(axes_, values_.data(), is_mean_, range, staging_buffer);
      return staging_buffer;
    }
    if (is_first) {  // a single short row repeats, so one buffer serves every range
      const Index count = std::min(axes_.inner + staging_size, axes_.row_count() * axes_.inner);
      repeat_values(axes_, values_.data(), is_mean_, {0, count}, staging_buffer);
    }
    return staging_buffer + range.begin % axes_.inner;
  }

 private:
  const float* read_slices(Range range, float* staging_buffer) const {
    const float* slice = values_.data() + range.begin / slice_.run_length * slice_.stride + slice_.offset;
    for (Index copied_count = 0, index = range.begin % slice_.run_length; copied_count < range.size();
         index = 0, slice += slice_.stride) {
      const Index count = std::min(slice_.run_length - index, range.size() - copied_count);
      copy_floats(slice + index, staging_buffer + copied_count, count);
      copied_count += count;
    }
    return staging_buffer;
  }

  In values_;
  SliceView slice_;
  Axes axes_;
  bool is_mean_ = false;
  bool is_repeated_ = false;
};

// The code shared by all elementwise kernels. `apply(inputs, count, y)` does the arithmetic.
using InputPointers = std::array<const float*, 4>;
using InputNames = std::initializer_list<const char*>;

Kernel create_blocked_map_kernel(Call& call, double cycles, InputNames names,
                                 const std::function<void(const InputPointers&, Index, float*)>& apply) {
  const Out y = call.output("y");
  std::vector<ElementwiseInput> operands;
  bool is_staged = false;
  for (const char* name : names) {
    operands.emplace_back(call, name, y.size());
    is_staged = is_staged || operands.back().is_staged();
  }
  call.reserve_scratch(std::ssize(operands) * 2 * staging_size);
  const ParallelRange parallel_range =
      call.create_parallel_range(y.size(), cycles / lanes, cache_line_floats);
  return [=, block_size = is_staged ? staging_size : y.size()](Context& context) {
    parallel_range.run(context, [&](Range range, float* scratch) {
      for (Index first = range.begin; first < range.end; first += block_size) {
        const Range part{first, std::min(first + block_size, range.end)};
        InputPointers inputs{};
        for (std::size_t input = 0; input < operands.size(); ++input) {
          inputs[input] =
              operands[input].read_range(part, scratch + input * 2 * staging_size, first == range.begin);
        }
        apply(inputs, part.size(), y.data() + first);
      }
    });
  };
}

template <class Function, class... Name>
Kernel create_map_kernel(Call& call, double cycles, Function function, Name... names) {
  return [&]<std::size_t... Input>(std::index_sequence<Input...>) {
    return create_blocked_map_kernel(
        call, cycles, {names...}, [function](const InputPointers& inputs, Index count, float* destination) {
          for_each_vector(
              count, [function, destination, inputs](Index index, auto access) FASTNN_INLINE_LAMBDA {
                access.store(destination + index, function(access.load(inputs[Input] + index)...));
              });
        });
  }(std::index_sequence_for<Name...>());
}

// Unary functions. `compute_gradient` multiplies the upstream gradient by the derivative, computed from the
// operand that `gradient_operand` names.
struct Relu {
  static constexpr double cycles = memory_bound_cycles;
  static constexpr const char* gradient_operand = "output";
  static Vector compute_value(Vector x) { return relu(x); }
  static Vector compute_gradient(Vector upstream, Vector y) { return relu_gradient(upstream, y); }
};

struct Sigmoid {
  static constexpr double cycles = exponential_cycles;
  static constexpr const char* gradient_operand = "output";
  static Vector compute_value(Vector x) { return sigmoid(x); }
  static Vector compute_gradient(Vector upstream, Vector y) { return sigmoid_gradient(upstream, y); }
};

struct Tanh {
  static constexpr double cycles = exponential_cycles;
  static constexpr const char* gradient_operand = "output";
  static Vector compute_value(Vector x) { return tanh(x); }
  static Vector compute_gradient(Vector upstream, Vector y) { return tanh_gradient(upstream, y); }
};

struct Exp {
  static constexpr double cycles = exponential_cycles;
  static constexpr const char* gradient_operand = "output";
  static Vector compute_value(Vector x) { return xsimd::exp(x); }
  static Vector compute_gradient(Vector upstream, Vector y) { return upstream * y; }
};

struct Log {
  static constexpr double cycles = exponential_cycles;
  static constexpr const char* gradient_operand = "input";
  static Vector compute_value(Vector x) { return xsimd::log(x); }
  static Vector compute_gradient(Vector upstream, Vector x) { return divide(upstream, x); }
};

struct Sqrt {
  static constexpr double cycles = 2 * memory_bound_cycles;
  static constexpr const char* gradient_operand = "output";
  static Vector compute_value(Vector x) { return sqrt_exact(x); }
  static Vector compute_gradient(Vector upstream, Vector y) { return divide(upstream, y + y); }
};

struct Abs {
  static constexpr double cycles = memory_bound_cycles;
  static constexpr const char* gradient_operand = "input";
  static Vector compute_value(Vector x) { return xsimd::abs(x); }
  static Vector compute_gradient(Vector upstream, Vector x) { return multiply_by_sign(upstream, x); }
};

struct Sine {
  static constexpr double cycles = exponential_cycles;
  static constexpr const char* gradient_operand = "input";
  static FASTNN_INLINE Vector compute_value(Vector x) { return compute_sine(x); }
  static FASTNN_INLINE Vector compute_gradient(Vector upstream, Vector x) {
    return upstream * compute_cosine(x);
  }
};

struct Cosine {
  static constexpr double cycles = exponential_cycles;
  static constexpr const char* gradient_operand = "input";
  static FASTNN_INLINE Vector compute_value(Vector x) { return compute_cosine(x); }
  static FASTNN_INLINE Vector compute_gradient(Vector upstream, Vector x) {
    return -upstream * compute_sine(x);
  }
};

struct Erf {
  static constexpr double cycles = 2 * exponential_cycles;
  static constexpr const char* gradient_operand = "input";
  static FASTNN_INLINE Vector compute_value(Vector x) { return compute_erf(x); }
  static Vector compute_gradient(Vector upstream, Vector x) { return upstream * compute_erf_derivative(x); }
};

struct HardSwish {
  static constexpr double cycles = memory_bound_cycles;
  static constexpr const char* gradient_operand = "input";
  static Vector compute_value(Vector x) {
    return x * clip((x + Vector(3.0F)) * Vector(1.0F / 6), Vector(0.0F), Vector(1.0F));
  }
  static Vector compute_gradient(Vector upstream, Vector x) {
    const Vector inner = upstream * xsimd::fma(x, Vector(1.0F / 3), Vector(0.5F));
    return zero_where(x <= Vector(-3.0F), xsimd::select(x >= Vector(3.0F), upstream, inner));
  }
};

template <ValueAndDerivative (*Evaluate)(Vector)>
struct SelfGated {
  static constexpr double cycles = exponential_cycles;
  static constexpr const char* gradient_operand = "input";
  static Vector compute_value(Vector x) { return Evaluate(x).value; }
  static Vector compute_gradient(Vector upstream, Vector x) { return upstream * Evaluate(x).derivative; }
};

struct Softplus {
  static constexpr double cycles = 2 * exponential_cycles;
  static constexpr const char* gradient_operand = "input";
  static Vector compute_value(Vector x) { return softplus(x); }
  static Vector compute_gradient(Vector upstream, Vector x) { return upstream * sigmoid(x); }
};

template <class Function>
void register_unary_function(Registry& registry, const std::string& name) {
  registry[name] = [](Call& call) {
    return create_map_kernel(
        call, Function::cycles, [](Vector x) { return Function::compute_value(x); }, "x");
  };
  registry[name + "_gradient"] = [](Call& call) {
    const auto compute_gradient = [](Vector upstream, Vector operand) {
      return Function::compute_gradient(upstream, operand);
    };
    return create_map_kernel(
        call,
        std::string_view(Function::gradient_operand) == "input" ? Function::cycles : memory_bound_cycles,
        compute_gradient, "upstream", Function::gradient_operand);
  };
}

// Unary functions with attributes.
void register_parametric_functions(Registry& registry) {
  registry["affine"] = [](Call& call) {
    return create_map_kernel(
        call, memory_bound_cycles,
        [scale = call.get_float("scale"), offset = call.get_float("offset")](Vector x) {
          return xsimd::fma(x, Vector(scale), Vector(offset));
        },
        "x");
  };
  registry["power"] = [](Call& call) {
    return create_map_kernel(
        call, 3 * exponential_cycles,
        [exponent = call.get_float("exponent")](Vector x) { return xsimd::pow(x, Vector(exponent)); }, "x");
  };
  registry["elu"] = [](Call& call) {
    return create_map_kernel(
        call, exponential_cycles,
        [alpha = call.get_float("alpha")](Vector x) {
          return xsimd::select(x > Vector(0.0F), x, Exponential(x).add_offset(-1) * Vector(alpha));
        },
        "x");
  };
  registry["elu_gradient"] = [](Call& call) {
    return create_map_kernel(
        call, memory_bound_cycles,
        [alpha = call.get_float("alpha")](Vector upstream, Vector y) {
          return xsimd::select(y > Vector(0.0F), upstream, upstream * (y + Vector(alpha)));
        },
        "upstream", "output");
  };
  registry["clip"] = [](Call& call) {
    return create_map_kernel(
        call, memory_bound_cycles,
        [low = call.get_float("low"), high = call.get_float("high")](Vector x) {
          return clip(x, Vector(low), Vector(high));
        },
        "x");
  };
  registry["clip_gradient"] = [](Call& call) {
    return create_map_kernel(
        call, memory_bound_cycles,
        [low = call.get_float("low"), high = call.get_float("high")](Vector upstream, Vector x) {
          return zero_where(x < Vector(low) || x > Vector(high), upstream);
        },
        "upstream", "input");
  };
  registry["l1_l2_penalty_gradient"] = [](Call& call) {
    return create_map_kernel(
        call, memory_bound_cycles,
        [l1 = call.get_float("l1"), l2 = call.get_float("l2")](Vector upstream, Vector x) {
          return upstream * xsimd::fma(x, Vector(2 * l2), multiply_by_sign(Vector(l1), x));
        },
        "upstream", "input");
  };
}

template <class Function>
void register_binary_function(Registry& registry, const std::string& name, Function /*function*/) {
  registry[name] = [](Call& call) {
    return create_map_kernel(call, memory_bound_cycles, Function(), "left", "right");
  };
}

FASTNN_INLINE Vector convert_mask_to_float(Mask mask) {
  return xsimd::select(mask, Vector(1.0F), Vector(0.0F));
}

void register_binary_functions(Registry& registry) {
  register_binary_function(registry, "add", std::plus<>());
  register_binary_function(registry, "subtract", std::minus<>());
  register_binary_function(registry, "multiply", std::multiplies<>());
  register_binary_function(registry, "divide", [](Vector left, Vector right) { return divide(left, right); });
  register_binary_function(registry, "less",
                           [](Vector left, Vector right) { return convert_mask_to_float(left < right); });
  register_binary_function(registry, "less_equal",
                           [](Vector left, Vector right) { return convert_mask_to_float(left <= right); });
  register_binary_function(registry, "equal",
                           [](Vector left, Vector right) { return convert_mask_to_float(left == right); });
  register_binary_function(registry, "maximum", [](Vector left, Vector right) {
    return xsimd::select(left > right || xsimd::isnan(left), left, right);
  });
  register_binary_function(registry, "minimum", [](Vector left, Vector right) {
    return xsimd::select(left < right || xsimd::isnan(left), left, right);
  });
}

Kernel create_where_kernel(Call& call) {
  return create_map_kernel(
      call, memory_bound_cycles,
      [](Vector condition, Vector left, Vector right) {
        return xsimd::select(condition == Vector(0.0F), right, left);
      },
      "condition", "left", "right");
}

// y = scale * left * middle * right, plus the optional "addend". Every second derivative of a unary function
// has this form.
Kernel create_triple_product_kernel(Call& call) {
  const auto multiply = [scale = call.get_float("scale")](Vector left, Vector middle, Vector right) {
    return (left * middle) * (right * Vector(scale));
  };
  if (!call.has_input("addend")) {
    return create_map_kernel(call, memory_bound_cycles, multiply, "left", "middle", "right");
  }
  return create_map_kernel(
      call, memory_bound_cycles,
      [multiply](Vector left, Vector middle, Vector right, Vector addend) {
        return multiply(left, middle, right) + addend;
      },
      "left", "middle", "right", "addend");
}

// y = x where it is positive, else x * slope.
Kernel create_leaky_relu_kernel(Call& call) {
  return create_map_kernel(
      call, memory_bound_cycles,
      [](Vector x, Vector slope) { return xsimd::select(x > Vector(0.0F), x, x * slope); }, "x", "slope");
}

Kernel create_leaky_relu_gradient_kernel(Call& call) {
  return create_map_kernel(
      call, memory_bound_cycles,
      [](Vector upstream, Vector x, Vector slope) {
        return xsimd::select(x > Vector(0.0F), upstream, upstream * slope);
      },
      "upstream", "input", "slope");
}

// The gradient of "leaky_relu" with respect to each element's slope.
Kernel create_leaky_relu_slope_gradient_kernel(Call& call) {
  return create_map_kernel(
      call, memory_bound_cycles,
      [](Vector upstream, Vector x) { return zero_where(x > Vector(0.0F), upstream * x); }, "upstream",
      "input");
}

}  // namespace

void add_elementwise_kernels(Registry& registry) {
  register_unary_function<Relu>(registry, "relu");
  register_unary_function<Sigmoid>(registry, "sigmoid");
  register_unary_function<Tanh>(registry, "tanh");
  register_unary_function<Exp>(registry, "exp");
  register_unary_function<Log>(registry, "log");
  register_unary_function<Sqrt>(registry, "sqrt");
  register_unary_function<Abs>(registry, "abs");
  register_unary_function<Sine>(registry, "sin");
  register_unary_function<Cosine>(registry, "cos");
  register_unary_function<Erf>(registry, "erf");
  register_unary_function<SelfGated<evaluate_gelu>>(registry, "gelu");
  register_unary_function<SelfGated<evaluate_gelu_tanh>>(registry, "gelu_tanh");
  register_unary_function<SelfGated<evaluate_silu>>(registry, "silu");
  register_unary_function<Softplus>(registry, "softplus");
  register_unary_function<HardSwish>(registry, "hard_swish");
  register_parametric_functions(registry);
  register_binary_functions(registry);
  registry["triple_product"] = create_triple_product_kernel;
  registry["where"] = create_where_kernel;
  registry["leaky_relu"] = create_leaky_relu_kernel;
  registry["leaky_relu_gradient"] = create_leaky_relu_gradient_kernel;
  registry["leaky_relu_slope_gradient"] = create_leaky_relu_slope_gradient_kernel;
}

}  // namespace fastnn::FASTNN_ISA
