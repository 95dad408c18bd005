// Passes a call's tensors to the user callback with index "function", on the thread that started the run.
//
// "callback" computes outputs = function(inputs), with any names and shapes. "exchange" copies x to y, which
// has the same size and may alias it, and applies the function to y in place.
#include "kernels/registry.h"
#include "simd/vector.h"

namespace fastnn::FASTNN_ISA {

void add_callback_kernels(Registry& registry) {
  registry["callback"] = [](Call& call) -> Kernel {
    return [function_index = call.get_integer("function", 0), inputs = call.get_all_inputs(),
            outputs = call.get_all_outputs()](const Context& context) {
      context.callback->compute(function_index, inputs, outputs);
    };
  };
  registry["exchange"] = [](Call& call) -> Kernel {
    const In x = call.input("x");
    return [x, y = call.output("y", x.size()),
            function_index = call.get_integer("function", 0)](const Context& context) {
      if (y.data() != x.data()) {
        copy_span(x.data(), y.data(), x.size());
      }
      context.callback->transform_in_place(function_index, {y.data(), static_cast<std::size_t>(y.size())});
    };
  };
}

}  // namespace fastnn::FASTNN_ISA
