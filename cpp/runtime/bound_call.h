// A kernel that is specialized for the shapes and attributes of one call.
#pragma once

#include "runtime/program_descriptor.h"

namespace fastnn {

class BoundCall {
 public:
  // Runs the kernel's factory, which validates the call and must read all of it. `descriptor` must outlive
  // this.
  BoundCall(const CallDescriptor& descriptor, const TensorLookup& get_tensor, const std::vector<Size>& sizes,
            Threading threading);

  const CallDescriptor& descriptor() const { return *descriptor_; }
  const ResourceRequirements& requirements() const { return requirements_; }

  void run(Context& context) const {
    try {
      kernel_(context);
    } catch (const IndexOutOfRange& error) {
      throw_invalid_argument(descriptor_->kernel, ": ", error.what());
    }
  }

 private:
  const CallDescriptor* descriptor_;
  Kernel kernel_;
  ResourceRequirements requirements_;
};

}  // namespace fastnn
