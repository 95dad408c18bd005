#include "runtime/bound_call.h"

#include "runtime/dispatch.h"

namespace fastnn {

BoundCall::BoundCall(const CallDescriptor& descriptor, const TensorLookup& get_tensor,
                     const std::vector<Size>& sizes, Threading threading)
    : descriptor_(&descriptor) {
  const Registry& registry = get_active_isa().kernels;
  const auto factory = registry.find(descriptor.kernel);
  require(factory != registry.end(), "'kernel' is '", descriptor.kernel,
          "', expected the name of a registered kernel");
  // NOLINTNEXTLINE(misc-const-correctness): the factory modifies it through a function pointer
  Call call(descriptor, get_tensor, sizes, threading);
  kernel_ = factory->second(call);
  requirements_ = call.requirements;
  call.validate_all_read();
}

}  // namespace fastnn
